"""What the two sides of a comparison share: the workload, its batches, and how its steps are timed."""

import argparse
import json
import os
import re
import signal
import statistics
import time
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

WEIGHT_DECAY, CLIP = 0.01, 1.0
WARM_UP_STEPS = 2
VARIANTS = {"masters": "bf16 weights", "autocast": "autocast"}  # of the peer on a GPU, and their names in tables
SELECTIVE = {"config": {"recompute_granularity": "selective"}}  # megac then keeps no output that it can recompute
# How far, relatively, the sides may differ in any step's loss and gradient norm.
TOLERANCES = {"float32": {"losses": 1e-5, "grad_norms": 1e-3}, "bfloat16": {"losses": 2e-3, "grad_norms": 5e-2}}
TOLERANCES["fp8"] = {"losses": 1e-2, "grad_norms": 1e-1}
# To try gpu_check.py in the simulator: the GPU benchmarks take small shapes, and their peers run on the CPU.
REHEARSAL = os.environ.get("MEGAC_BENCH_REHEARSAL") == "1"


def changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return settings | changes | {"config": settings["config"] | changes.get("config", {})}


def read_workloads() -> dict[str, dict[str, Any]]:
    listed = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    for name, own in listed.items():
        listed[name] = changed(listed[own.pop("like", name)], own)
    return listed


WORKLOADS = read_workloads()
FP8_WORKLOADS = [name for name, settings in WORKLOADS.items() if "fp8" in settings["config"]]
FP8_BASELINE = "llama-1b"  # the same model in bf16
FP8_PEER = "llama-1b-fp8-tensorwise"  # the only recipe that the peer has
GPU_WORKLOADS = [name for name, own in WORKLOADS.items() if own["device"] == "cuda" and name not in FP8_WORKLOADS]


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
    learning_rate: float = 1e-4

    def __post_init__(self) -> None:
        self.config = {
            "max_position_embeddings": self.seq_length,
            "hidden_dropout": 0,
            "attention_dropout": 0,
        } | self.config

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // self.micro_batch_size

    @property
    def has_dropout(self) -> bool:
        return bool(self.config["hidden_dropout"] or self.config["attention_dropout"])

    def shallow(self) -> "Workload":
        """With only a layer or two of each kind."""
        is_hybrid = "hybrid_layer_pattern" in self.config
        layers = {"num_layers": 4, "hybrid_layer_pattern": "M-*-"} if is_hybrid else {"num_layers": 2}
        return replace(self, config=self.config | layers)

    def small(self, length: int) -> "Workload":
        """Shallow and narrow, but with heads of the same size, so that the same kernels run."""
        config, heads = self.shallow().config, self.config["num_attention_heads"]
        few = 4 if "hybrid_layer_pattern" in config else 2  # Mamba's wide accesses need a multiple of 8 of its heads
        width = few * config["hidden_size"] // heads
        config |= {"hidden_size": width, "ffn_hidden_size": width, "num_attention_heads": few, "vocab_size": 256}
        config |= {"num_query_groups": few if config.get("num_query_groups", heads) == heads else few // 2}
        config |= {"mamba_num_groups": 2, "max_position_embeddings": length}
        if "num_experts" in config:
            config |= {"num_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 64}
        return replace(self, seq_length=length, micro_batch_size=2, global_batch_size=4, config=config)

    def as_dense(self) -> dict[str, Any]:
        """The changes that put an MLP of equal active FLOPs in the experts' place."""
        width = self.config["moe_router_topk"] * self.config["moe_ffn_hidden_size"]
        return {"config": {"num_experts": None, "moe_ffn_hidden_size": None, "ffn_hidden_size": width}}

    def disagreements(self, ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
        precision = "fp8" if "fp8" in self.config else self.config.get("params_dtype", "float32")
        for key, tolerance in TOLERANCES[precision].items():
            if not (found := gap(ours, theirs, key)) <= tolerance:
                yield f"the {key} differ by {found:.2g}, above {tolerance}"

    def batches(self, step: int) -> NDArray[np.int64]:
        """[micro-batches, tokens and labels, samples, columns]."""
        shape = (self.micro_batches, 2, self.micro_batch_size, self.seq_length)
        return np.random.default_rng(step).integers(self.config["vocab_size"], size=shape)

    def prefix_lengths(self) -> NDArray[np.int64]:
        """Of GLM's mask: each sample sees from 10% to 80% of itself in both directions."""
        return (np.linspace(0.1, 0.8, self.micro_batch_size) * self.seq_length).astype(np.int64)


def gap(ours: dict[str, Any], theirs: dict[str, Any], key: str) -> float:
    """The largest relative difference in any step."""
    return float(np.abs(np.divide(ours[key], theirs[key]) - 1).max())


def workload_named(name: str, changes: dict[str, Any] | None = None) -> Workload:
    workload = Workload(**changed(WORKLOADS[name], changes or {}))
    return workload.small(64) if REHEARSAL else workload


def peer_of(name: str) -> str:
    return Workload(**WORKLOADS[name]).peer


def side_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=8, help="timed steps, after the warm-up")
    parser.add_argument("--lockstep", action="store_true", help="stop between timed steps, until SIGCONT")
    parser.add_argument("--change", type=json.loads, default={}, help="JSON that replaces settings of the workload")
    return parser


def workload_of(args: argparse.Namespace) -> Workload:
    return workload_named(args.workload, args.change)


def peak_resident_bytes() -> int:
    """This program's own: getrusage would start from the size of the process that ran it."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_steps(
    workload: Workload, step: Callable[[int], tuple[float, float]], count: int, lockstep: bool = False
) -> dict[str, Any]:
    """`step(number)` trains, waits for the device, and returns the loss and the gradient's norm.

    With `lockstep`, the process stops itself before each timed step and after the last, for sides.run_in_lockstep.
    """
    spans, results = [], []
    for number in range(workload.warm_up_steps + count):
        start = time.time()
        results.append(step(number))
        spans.append((start, time.time()))
        if lockstep and number + 1 >= workload.warm_up_steps:
            signal.raise_signal(signal.SIGSTOP)
    step_seconds = [end - start for start, end in spans[workload.warm_up_steps :]]
    seconds = statistics.median(step_seconds)
    return {
        "tokens_per_s": workload.global_batch_size * workload.seq_length / seconds,
        "step_ms": 1e3 * seconds,
        "step_seconds": step_seconds,
        "first_step_ended": spans[0][1],
        "losses": [loss for loss, _ in results],
        "grad_norms": [norm for _, norm in results],
    }
