"""Training steps of megac beside PyTorch's, from the same weights on the same batches."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import report
from sides import run_megac, run_torch, tuned_environment
from workload import WORKLOADS, peer_of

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
        return median(self.runs["megac"][turn][key] / theirs[key] for turn, theirs in enumerate(self.runs[side]))

    def gap(self, side: str, key: str) -> float:
        ours, theirs = (np.array(self.runs[name][0][key]) for name in ("megac", side))
        return float(np.abs(ours / theirs - 1).max())

    def disagreements(self) -> Iterator[str]:
        for key, tolerance in TOLERANCES[WORKLOADS[self.workload]["config"].get("params_dtype", "float32")].items():
            for side in self.runs:
                if not (gap := self.gap(side, key)) <= tolerance:
                    yield f"{self.workload}: the {key} of megac and of {side} differ by {gap:.2g}, above {tolerance}"

    def ratios(self, mode: str) -> list[str]:
        """Speed against the faster of a mode's stock and tuned runs; memory and the start against the stock run."""
        stock, target = f"{peer_of(self.workload)} {mode}", WORKLOADS[self.workload].get("target", {})
        found = {
            "speed": min(self.ratio(side, "tokens_per_s") for side in self.runs if side.startswith(stock)),
            "memory": self.ratio(stock, "peak_bytes"),
            "start": self.runs[stock][0]["first_step_s"] / self.runs["megac"][0]["first_step_s"],
        }
        goals = {key: f" (target {target[key]}x)" for key in found if key in target and target["against"] == mode}
        return [stock, *(f"**{value:.2f}x**{goals.get(key, '')}" for key, value in found.items())]

    def details(self, side: str) -> list[str]:
        is_cold = not side.endswith("compiled, tuned")
        return [
            side,
            f"{self.figure(side, 'tokens_per_s'):,.0f}",
            f"{self.figure(side, 'peak_bytes') / 2**20:,.0f}",
            f"{self.runs[side][0]['first_step_s']:.1f}" if is_cold else "",
            "" if side == "megac" else f"{self.gap(side, 'losses'):.0e}",
        ]

    def chart(self) -> str:
        measures = {"Tokens a second": ("tokens_per_s", 1), "Peak MiB": ("peak_bytes", 2**20)}
        panels = {
            title: {side: self.figure(side, key) / unit for side in self.runs}
            for title, (key, unit) in measures.items()
        }
        return report.chart(self.workload, panels)


def peers_of(workload: str, modes: list[str]) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each peer's flags and environment."""
    peers = {}
    for mode in modes:
        flags = ["--eager"] if mode == "eager" else []
        peers[f"{peer_of(workload)} {mode}"] = flags, {}
        if WORKLOADS[workload]["device"] == "cpu" and (tuned := tuned_environment()):
            peers[f"{peer_of(workload)} {mode}, tuned"] = flags, tuned
    return peers


def compare(workload: str, rounds: int, steps: int, modes: list[str]) -> Comparison:
    """Runs the sides in turns. The first compiled run starts with an empty cache, and leaves it to the others.

    Only the first mode runs in every round. The others, which no target names, run in the first.
    """
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in ("megac", *peers_of(workload, modes))}
    with tempfile.TemporaryDirectory() as folder:
        weights, cache = f"{folder}/weights.npz", {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        run_megac(workload, "--save-weights", weights)
        for turn in range(rounds):
            print(f"{workload}: round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
            runs["megac"].append(run_megac(workload, "--steps", steps))
            for side, (flags, environment) in peers_of(workload, modes[:1] if turn else modes).items():
                runs[side].append(
                    run_torch(workload, "--steps", steps, "--weights", weights, *flags, **environment | cache)
                )
    return Comparison(workload, runs)


def need_bf16_instructions() -> None:
    """Without them PyTorch's bf16 products take several seconds a step, which is no comparison."""
    if "bf16" not in Path("/proc/cpuinfo").read_text():
        report.unmeasured("this processor has no bf16 instructions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=["eager", "compiled"], default=["compiled"])
    parser.add_argument("--rounds", type=int, default=1, help="how often each side runs")
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a run")
    parser.add_argument("--chart", action="store_true", help="draw one when the page is written")
    args = parser.parse_args()
    if WORKLOADS[args.workload]["device"] == "cuda":
        report.need_gpu()
    elif WORKLOADS[args.workload]["config"].get("params_dtype") == "bfloat16":
        need_bf16_instructions()
    found = compare(args.workload, args.rounds, args.steps, args.peers)
    peer = peer_of(args.workload)
    device, version = found.runs["megac"][0]["device"], found.runs[f"{peer} {args.peers[0]}"][0]["version"]
    parts = [
        report.table(["Against", "Tokens a second", "Peak memory", "Step 1 sooner"], map(found.ratios, args.peers)),
        found.chart() if args.chart else "",
        report.table(
            ["Side", "Tokens a second", "Peak MiB", "Seconds to the end of step 1", "Loss differs by"],
            map(found.details, found.runs),
        ),
        f"megac on {device}; {peer} {version}.",
    ]
    print(*filter(None, parts), sep="\n\n")
    sys.exit("\n".join(found.disagreements()) or None)


if __name__ == "__main__":
    main()
