"""The order of tiles in Hopper's backward pass: it cannot deadlock, and in a model of the GPU few blocks wait."""

import ctypes
import heapq
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from support.attention import Problem, causal

from megac import float16

KEYS = 128
# Assumed, not measured, in microseconds: a step's GEMMs, a tile's start and end, a copy of 32 KB to or from the L2
# cache, the time until the next block sees the semaphore, and the stores of a finished dq.
STEP, BETWEEN_TILES, COPY, SIGNAL, STORES = 2.4, 1.5, 0.7, 1.3, 0.3
MULTIPROCESSORS = 132


@pytest.fixture(scope="module")
def list_tiles(tmp_path_factory):
    """(head, tile) in the order in which the tiles start, for sequences of the given lengths."""
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    source, library = Path(__file__).with_name("tile_order.cc"), tmp_path_factory.mktemp("order") / "order.so"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{source.parents[2]}", source, "-o", library], check=True)
    function = ctypes.CDLL(library).list_tiles

    def call(lengths, heads, size, by_heads=False):
        tokens = int(sum(lengths))
        ranges = np.array([np.repeat(np.cumsum(lengths) - lengths, lengths), 1 + np.arange(tokens)], np.int32)
        pairs = np.empty((heads * -(-tokens // KEYS), 2), np.int32)
        function(ranges.ctypes, tokens, heads, size, by_heads, pairs.ctypes)
        return list(map(tuple, pairs.tolist()))

    return call


def test_every_tile_starts_once_and_after_those_that_it_waits_for(list_tiles):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        choices = rng.choice([1, 64, 128, 192, 256, 1000, 1024, 8192], rng.integers(1, 4))
        lengths, heads = rng.choice(choices, rng.integers(1, 13)), int(rng.integers(1, 8))
        order = list_tiles(lengths, heads, int(rng.choice([64, 128])))
        numbers, tiles = {pair: number for number, pair in enumerate(order)}, range(len(order) // heads)
        assert sorted(order) == [(head, tile) for head in range(heads) for tile in tiles], seed
        starts = set(np.cumsum(lengths) - lengths)
        waiting = [(head, tile) for head, tile in order if tile * KEYS not in starts]
        assert all(numbers[head, tile - 1] < numbers[head, tile] for head, tile in waiting), seed


@dataclass(order=True)
class Block:
    time: float = 0.0  # when its consumers are free
    buffer: float = 0.0  # and its buffer for a partial dq
    writers: list = field(default_factory=lambda: [0.0, 0.0])  # the next one first


def modeled_time(order, length, size, waits=True):
    """The time for causal sequences of one length. A free block takes the next tile, and its queries last to first."""
    queries, blocks, signaled = 8192 // size, [Block() for _ in range(MULTIPROCESSORS)], {}
    for head, tile in order:
        block, key = heapq.heappop(blocks), tile * KEYS
        block.time += BETWEEN_TILES
        for query in range(key - key % length + length - queries, key - 1, -queries):
            may_copy = max(block.buffer, block.writers.pop(0), signaled.get((head, query), 0) * waits)
            if query < key + KEYS:
                block.buffer = writer = max(block.time + STEP, may_copy + COPY)
                block.time = block.buffer + STORES
            else:
                block.time = max(block.time + STEP, block.buffer)
                block.buffer = max(block.time, may_copy) + COPY
                signaled[head, query] = writer = block.buffer + SIGNAL
            block.writers.append(writer)
        heapq.heappush(blocks, block)
    return max(block.time for block in blocks)


@pytest.mark.parametrize(
    "sequences, length, heads, size, gain",
    [
        (64, 1024, 12, 64, 1.2),
        (64, 1024, 3, 64, 1.4),
        (4, 4096, 16, 64, 1.1),
        (4, 4096, 16, 128, 1),
        (8, 2048, 4, 128, 1.2),
    ],
)
def test_in_a_model_of_an_h100_waiting_for_semaphores_costs_little(list_tiles, sequences, length, heads, size, gain):
    order, by_heads = (list_tiles([length] * sequences, heads, size, by_heads) for by_heads in (False, True))
    time = modeled_time(order, length, size)
    assert time < 1.15 * modeled_time(order, length, size, waits=False)
    assert modeled_time(by_heads, length, size) >= gain * time


@pytest.mark.parametrize("kernel", ["hopper"], indirect=True)
def test_the_order_changes_no_bit(kernel, monkeypatch, rng):
    """One megabyte holds four of these six pairs of a sequence and a head."""
    problem = Problem(rng, causal(3, 256), (2, 1, 128), float16)
    expected = problem.run()
    for order in ("heads", "1"):
        monkeypatch.setenv("MEGAC_CUDA_ATTENTION_ORDER", order)
        np.testing.assert_equal(problem.run(), expected)
    monkeypatch.setenv("MEGAC_CUDA_ATTENTION_ORDER", "2 MB")
    with pytest.raises(ValueError, match="MEGAC_CUDA_ATTENTION_ORDER is '2 MB', expected heads, or 1 to 1024"):
        problem.run()
