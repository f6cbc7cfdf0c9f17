"""What the two sides of a comparison share: the workload, its batches, and how its steps are timed."""

import argparse
import json
import re
import statistics
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORKLOADS = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
LEARNING_RATE, WEIGHT_DECAY, CLIP = 1e-4, 0.01, 1.0
WARM_UP_STEPS = 2


@dataclass
class Workload:
    device: str
    seq_length: int
    micro_batch_size: int
    global_batch_size: int
    config: dict[str, Any]
    target: dict[str, Any] = field(default_factory=dict)
    model: str = "GPTModel"
    peer: str = "PyTorch"
    prefix: bool = False
    warm_up_steps: int = WARM_UP_STEPS

    def __post_init__(self) -> None:
        self.config = {
            "max_position_embeddings": self.seq_length,
            "hidden_dropout": 0,
            "attention_dropout": 0,
        } | self.config

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // self.micro_batch_size

    def batches(self, step: int) -> NDArray[np.int64]:
        """[micro-batches, tokens and labels, samples, columns]."""
        shape = (self.micro_batches, 2, self.micro_batch_size, self.seq_length)
        return np.random.default_rng(step).integers(self.config["vocab_size"], size=shape)

    def prefix_lengths(self) -> NDArray[np.int64]:
        """Of GLM's mask: each sample sees from 10% to 80% of itself in both directions."""
        return (np.linspace(0.1, 0.8, self.micro_batch_size) * self.seq_length).astype(np.int64)


def peer_of(name: str) -> str:
    return Workload(**WORKLOADS[name]).peer


def side_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=8, help="timed steps, after the warm-up")
    parser.add_argument("--change", type=json.loads, default={}, help="JSON that replaces settings of the workload")
    return parser


def workload_of(args: argparse.Namespace) -> Workload:
    base = WORKLOADS[args.workload]
    return Workload(**base | args.change | {"config": base["config"] | args.change.get("config", {})})


def peak_resident_bytes() -> int:
    """This program's own: getrusage would start from the size of the process that ran it."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_steps(workload: Workload, step: Callable[[int], tuple[float, float]], count: int) -> dict[str, Any]:
    """`step(number)` trains, waits for the device, and returns the loss and the gradient's norm."""
    marks, results = [], []
    for number in range(workload.warm_up_steps + count):
        results.append(step(number))
        marks.append((time.time(), time.process_time()))
    seconds, cpu_seconds = map(statistics.median, np.diff(marks, axis=0)[workload.warm_up_steps - 1 :].T)
    return {
        "tokens_per_s": workload.global_batch_size * workload.seq_length / seconds,
        "step_ms": 1e3 * seconds,
        "cpu_ms": 1e3 * cpu_seconds,
        "first_step_ended": marks[0][0],
        "losses": [loss for loss, _ in results],
        "grad_norms": [norm for _, norm in results],
    }
