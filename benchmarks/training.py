"""Training steps of megac beside PyTorch's, from the same weights on the same batches."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import report
from sides import PEER_PYTHON, Side, SideFailed, run_in_lockstep, run_megac, tuned_environment
from workload import VARIANTS, WORKLOADS, gap, peer_of, workload_named

DENSE = "megac dense"  # the side that has an MLP in place of the experts


@dataclass
class Comparison:
    """Each side's results, one for each round. megac's come first."""

    workload: str
    runs: dict[str, list[dict[str, Any]]]
    failures: list[str]

    def figure(self, side: str, key: str) -> float:
        return median(run[key] for run in self.runs[side])

    def speedups(self, side: str) -> list[report.Estimate]:
        """For each round, a peer's time divided by megac's, over the steps."""
        rounds = zip(self.runs["megac"], self.runs[side], strict=False)
        return [report.estimate(np.divide(theirs["step_seconds"], ours["step_seconds"])) for ours, theirs in rounds]

    def variants(self, mode: str) -> list[str]:
        """A mode's sides, the fastest in the first round first."""
        sides = [side for side in self.runs if side.startswith(f"{peer_of(self.workload)} {mode}")]
        return sorted(sides, key=lambda side: self.speedups(side)[0].value)

    def disagreements(self) -> Iterator[str]:
        """With dropout there are none to find: each side draws its own masks."""
        workload = workload_named(self.workload)
        for side, runs in {} if workload.has_dropout else self.runs.items():
            if side != DENSE:
                yield from (
                    f"megac and {side}: {how}" for how in workload.disagreements(self.runs["megac"][0], runs[0])
                )

    def speed(self, side: str) -> str:
        values, lows, highs = zip(*self.speedups(side), strict=True)
        return f"{report.Estimate(median(values), min(lows), max(highs)):.2f}"

    def ratios(self, mode: str) -> list[str]:
        """Speed against a mode's fastest side. Memory against that too, but on the CPU against the stock run."""
        stock, target = f"{peer_of(self.workload)} {mode}", WORKLOADS[self.workload].get("target", {})
        if stock not in self.runs:
            return [stock, *["unmeasured"] * 3]
        fastest = self.variants(mode)[0]
        memory_peer = stock if WORKLOADS[self.workload]["device"] == "cpu" else fastest
        cells = {
            "speed": self.speed(fastest),
            "memory": f"**{self.figure('megac', 'peak_bytes') / self.figure(memory_peer, 'peak_bytes'):.2f}x**",
            "start": f"**{self.runs[stock][0]['first_step_s'] / self.runs['megac'][0]['first_step_s']:.2f}x**",
        }
        target = target if target.get("against", mode) == mode else {}
        return [stock, *(f"{cell}, target {target[key]}x" if key in target else cell for key, cell in cells.items())]

    def agreement(self, modes: list[str]) -> str:
        """Each round's ratio, and how far the rounds are apart."""
        rounds, rows = len(self.runs["megac"]), []
        for side in (sides[0] for sides in map(self.variants, modes) if sides):
            if len(found := self.speedups(side)) == rounds:
                rows.append([side, *(f"{one:.2f}" for one in found), f"{max(found).value / min(found).value - 1:.1%}"])
        header = ["Speed against", *(f"Round {number + 1}" for number in range(rounds)), "Highest over lowest"]
        return report.table(header, rows) if rounds > 1 else ""

    def dense_ratios(self) -> list[str]:
        target = WORKLOADS[self.workload]["target"]["over_dense"]
        memory = self.figure("megac", "peak_bytes") / self.figure(DENSE, "peak_bytes")
        return [DENSE, f"{self.speed(DENSE)}, target {target}x", f"**{memory:.2f}x**", ""]

    def details(self, side: str) -> list[str]:
        is_cold = "compiled, " not in side
        return [
            side,
            f"{self.figure(side, 'tokens_per_s'):,.0f}",
            f"{self.figure(side, 'peak_bytes') / 2**20:,.0f}",
            f"{self.runs[side][0]['first_step_s']:.1f}" if is_cold else "",
            "" if side in ("megac", DENSE) else f"{gap(self.runs['megac'][0], self.runs[side][0], 'losses'):.0e}",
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
        if WORKLOADS[workload]["device"] == "cuda":
            peers[f"{peer_of(workload)} {mode}, {VARIANTS['masters']}"] = [*flags, "--variant=masters"], {}
        elif tuned := tuned_environment():
            peers[f"{peer_of(workload)} {mode}, tuned"] = flags, tuned
    return peers


def compare(workload: str, rounds: int, steps: int, modes: list[str]) -> Comparison:
    """Each round starts every side anew. On the CPU the sides then alternate step by step. On a GPU, whose memory
    they would have to share, they run one after another.

    The first compiled run starts with an empty cache, and leaves it to the others. After the first round, only each
    mode's fastest side goes on.
    """
    found, peers = Comparison(workload, {}, []), peers_of(workload, modes)
    with tempfile.TemporaryDirectory() as folder:
        common, weights, cache = [workload, "--steps", steps], [], {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        if WORKLOADS[workload]["device"] == "cpu":
            common, weights = [*common, "--lockstep"], ["--weights", f"{folder}/weights.npz"]
            run_megac(workload, "--save-weights", weights[1])
        for number in range(rounds):
            sides = {"megac": Side(sys.executable, "megac_side.py", *common)}
            if "over_dense" in WORKLOADS[workload].get("target", {}):
                change = json.dumps(workload_named(workload).as_dense())
                sides[DENSE] = Side(sys.executable, "megac_side.py", *common, "--change", change)
            for name, (flags, environment) in peers.items():
                sides[name] = Side(PEER_PYTHON, "torch_side.py", *common, *weights, *flags, **environment | cache)
            with ExitStack() as cleanup:
                run_in_lockstep(list(sides.values()), cleanup)
                found.runs.setdefault("megac", []).append(ours := sides.pop("megac").result())
                for name, side in sides.items():
                    try:
                        theirs = side.result()
                        found.runs.setdefault(name, []).append(theirs)
                    except SideFailed as error:  # it is left out of the later rounds
                        found.failures.append(str(error))
                        peers.pop(name, None)
            slower = {side for mode in modes for side in found.variants(mode)[1:]}
            peers = {name: peer for name, peer in peers.items() if name not in slower}
            print(f"{workload}, round {number + 1} of {rounds}: megac {report.speed_and_memory(ours)}", file=sys.stderr)
    return found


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
        report.need_bf16_instructions()
    found = compare(args.workload, args.rounds, args.steps, args.peers)
    ours, *others = (runs[0] for side, runs in found.runs.items() if side != DENSE)
    ratios = [*map(found.ratios, args.peers), *([found.dense_ratios()] if DENSE in found.runs else [])]
    device, peer, version = ours["device"], peer_of(args.workload), others[0]["version"] if others else "failed"
    parts = [
        report.table(["Against", "Tokens a second", "Peak memory", "Step 1 sooner"], ratios),
        found.agreement(args.peers),
        found.chart() if args.chart else "",
        report.table(
            ["Side", "Tokens a second", "Peak MiB", "Seconds to the end of step 1", "Loss differs by"],
            map(found.details, found.runs),
        ),
        f"megac on {device}; {peer} {version}.",
    ]
    print(*filter(None, parts), sep="\n\n")
    sys.exit("\n".join([*found.failures, *found.disagreements()]) or None)


if __name__ == "__main__":
    main()
