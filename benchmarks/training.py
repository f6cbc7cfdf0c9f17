"""Training steps of megac beside PyTorch's, from the same weights on the same batches."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from sides import run_megac, run_torch, tuned_environment
from workload import WORKLOADS

# How far, relatively, the sides may differ in any step's loss and gradient norm.
TOLERANCES = {"float32": {"losses": 1e-5, "grad_norms": 1e-3}, "bfloat16": {"losses": 2e-3, "grad_norms": 5e-2}}


@dataclass
class Comparison:
    """Each side's results, one for each round. megac's come first."""

    workload: str
    runs: dict[str, list[dict[str, Any]]]

    def figure(self, side: str, key: str) -> float:
        return median(run[key] for run in self.runs[side])

    def ratio(self, side: str, key: str) -> float:
        """megac's figure over a peer's: the median of the rounds, since a machine's speed drifts."""
        return median(ours[key] / theirs[key] for ours, theirs in zip(self.runs["megac"], self.runs[side], strict=True))

    def gap(self, side: str, key: str) -> float:
        ours, theirs = (np.array(self.runs[name][0][key]) for name in ("megac", side))
        return float(np.abs(ours / theirs - 1).max())

    def speed_ratio(self, mode: str) -> float:
        """Against the faster of a mode's stock and tuned runs."""
        return min(self.ratio(side, "tokens_per_s") for side in self.runs if side.startswith(f"PyTorch {mode}"))

    def disagreements(self) -> Iterator[str]:
        for key, tolerance in TOLERANCES[WORKLOADS[self.workload]["config"].get("params_dtype", "float32")].items():
            for side in self.runs:
                if not (gap := self.gap(side, key)) <= tolerance:
                    yield f"{self.workload}: the {key} of megac and of {side} differ by {gap:.2g}, above {tolerance}"


def peers_of(workload: str, modes: list[str]) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each peer's flags and environment. On a GPU there is one: the peer that the target names."""
    peers, on_cpu = {}, WORKLOADS[workload]["device"] == "cpu"
    for mode in modes if on_cpu else ["compiled"]:
        flags = ["--eager"] if mode == "eager" else []
        peers[f"PyTorch {mode}"] = flags, {}
        if on_cpu and (tuned := tuned_environment()):
            peers[f"PyTorch {mode}, tuned"] = flags, tuned
    return peers


def compare(workload: str, rounds: int, steps: int, modes: list[str]) -> Comparison:
    """Runs the sides in turns. Each compiled peer's first round starts with an empty cache."""
    peers = peers_of(workload, modes)
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in ("megac", *peers)}
    with tempfile.TemporaryDirectory() as folder:
        weights = f"{folder}/weights.npz"
        run_megac(workload, "--save-weights", weights)
        for turn in range(rounds):
            print(f"{workload}: round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
            runs["megac"].append(run_megac(workload, "--steps", steps))
            for number, (side, (flags, environment)) in enumerate(peers.items()):
                cache = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache{number}"}
                runs[side].append(
                    run_torch(workload, "--steps", steps, "--weights", weights, *flags, **environment | cache)
                )
    return Comparison(workload, runs)
