"""What both sides of the fine-tuning benchmark share: the settings, the batches and the timing."""

import argparse
import json
import signal
import time
import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from workload import peak_resident_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATES = {"whole": 2e-5, "lora": 2e-4}
BATCHINGS = "varlen", "packed", "one-by-one", "padded"  # see finetuning_peft.py
DTYPES = "float32", "bfloat16"
RANK, ALPHA, CLIP, IGNORED = 16, 32, 1.0, -100

Sample = dict[str, NDArray[np.int64]]


def side_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("mode", choices=LEARNING_RATES)
    parser.add_argument("model", help="megac's checkpoint, or transformers' name or folder")
    parser.add_argument("samples", metavar="NPZ", help="a packed sample for each step; the first warms up")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--steps", type=int, help="timed steps; by default all")
    parser.add_argument("--lockstep", action="store_true", help="stop after each step, for sides.run_in_lockstep")
    return parser


def read_samples(path: str) -> list[Sample]:
    with np.load(path) as arrays:
        return [dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True)]


def initial_a(layer: int, target: str, inputs: int) -> NDArray[np.float32]:
    """PEFT's distribution, and the same values on both sides."""
    rng = np.random.default_rng([layer, zlib.crc32(target.encode())])
    return (rng.uniform(-1, 1, (RANK, inputs)) / inputs**0.5).astype(np.float32)


def time_and_print(args: argparse.Namespace, step: Callable[[Sample], float], imported_bytes: int, name: str) -> None:
    seconds, losses = [], []
    for sample in read_samples(args.samples)[: args.steps and args.steps + 1]:
        start = time.perf_counter()
        losses.append(step(sample))
        seconds.append(time.perf_counter() - start)
        if args.lockstep:
            signal.raise_signal(signal.SIGSTOP)
    peak = peak_resident_bytes() - imported_bytes
    print(json.dumps({"name": name, "step_seconds": seconds[1:], "losses": losses, "peak_bytes": peak}), flush=True)
