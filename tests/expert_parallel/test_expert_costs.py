"""What expert parallelism refuses, and what it costs in memory, traffic and waits."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.jobs import TINY, example, train, words
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_simulator, take_counts

from megac import _C, InputError
from megac.flags import parse_args

EP, ALL_TO_ALL = "--expert-model-parallel-size 2", "--moe-token-dispatcher-type alltoall"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (EP, "--expert-model-parallel-size 2 needs a model with experts"),
        (f"{EP} --num-experts 5", "--num-experts 5 does not divide by --expert-model-parallel-size 2"),
        ("--num-experts 4 --moe-ffn-hidden-size 6 --expert-tensor-parallel-size 4", "6 does not divide by --expert-t"),
        ("--num-experts 4 --moe-ffn-hidden-size 6 --tensor-model-parallel-size 4", "6 does not divide by --tensor-m"),
        (f"{EP} --num-experts 4 --tensor-model-parallel-size 4", "size 4 times .* does not divide the number of ranks"),
        (f"{EP} --num-experts 4 --moe-token-dispatcher-type ring", "invalid choice"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_args(words(TINY, flags, "--micro-batch-size 1"), world_size=4)


SKEWED = f"""{EP} --num-experts 8 --moe-router-topk 1 --moe-router-pre-softmax --moe-router-force-biased -1000 --bf16
    --num-layers 1 --moe-ffn-hidden-size 1024 --seq-length 128 --max-position-embeddings 128 --train-iters 1"""
SIZES = [f"--micro-batch-size {size} --global-batch-size {2 * size}" for size in (4, 8)]
JOBS = [f"{SKEWED} {dispatcher} {size}" for dispatcher in ("", ALL_TO_ALL) for size in SIZES]


def peak_and_load(flags):
    load = train(flags).history[0]["max expert load"]
    return _C.memory_stats()["max_allocated"], load


def run_jobs():
    return [peak_and_load(flags) for flags in JOBS]


def plans(*jobs):
    """A plan takes the place of the CUDA device, so it needs a new process."""
    program = "import json, sys; from megac import cli; [cli.main(argv) for argv in json.load(sys.stdin)]"
    commands = json.dumps([["plan", "gpt", "--json", *words(TINY, flags)] for flags in jobs])
    done = subprocess.run(
        [sys.executable, "-c", program], input=commands, stdout=subprocess.PIPE, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.long
@needs_mpi
def test_a_router_that_sends_every_token_to_one_expert_stays_within_the_plan():
    """A plan leaves out the kernels' workspace. That has a fixed size, so this compares what 512 more tokens add.

    The plan is for a GPU, and on the CPU the host's tensors count too.
    """
    planned = [each["job"]["stages"]["0"] for each in plans(*JOBS)]
    peaks, loads = np.max(on_ranks(2, run_jobs), 0).T
    found, expected = (np.diff(each)[::2] for each in (peaks, [each["peak"] for each in planned]))
    assert (loads == 8).all() and found == pytest.approx(expected, rel=0.01)
    one_way = 512 * (32 * 2 + 2 * 4 + 32 * 2)  # the input, the choices and the result
    assert [each["sent"]["expert"] for each in planned[::2]] == pytest.approx([2 * one_way, one_way], rel=0.01)


@pytest.mark.long
def test_the_search_lists_expert_parallel_layouts_whose_flags_reproduce_them():
    job = "--num-experts 8 --world-size 4 --global-batch-size 8"
    layouts = [each for each in plans(f"{job} --card-gib 1")[0]["layouts"] if each["expert"] > 1]
    assert {(each["tensor"], each["expert"], each["expert_tensor"]) for each in layouts} >= {(1, 4, 1), (2, 4, 1)}
    assert plans(f"{job} {layouts[0]['flags']}")[0]["job"]["stages"] == layouts[0]["stages"]


def waits_in_the_last_micro_batches():
    results, forward_step = [], example()["forward_step"]

    def counted(*args):
        results[-1].append(take_counts().get("waits for kernels", 0))
        return forward_step(*args)

    for dispatcher in "", ALL_TO_ALL:
        results.append([])
        flags = "--num-experts 4 --device cuda --train-iters 3 --micro-batch-size 1 --global-batch-size 4"
        train(EP, flags, dispatcher, forward_step=counted)
    return [waits[3:] for waits in results]


@pytest.mark.long
@needs_simulator
def test_a_step_waits_once_with_the_all_gather_and_once_more_a_layer_with_the_all_to_all():
    assert on_ranks(2, waits_in_the_last_micro_batches) == [[[0, 1, 0], [2, 3, 2]]] * 2
