"""How a step's time and memory grow at ten times the tokens, as more samples and as longer ones."""

import argparse
import json
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import report
from sides import PEER_PYTHON, Side, run_in_lockstep, tuned_environment
from workload import WORKLOADS, peer_of

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def sides_of(workload: str, samples: int, length: int, steps: int) -> dict[str, Side]:
    def arguments(**config: Any) -> list[object]:
        change = {"micro_batch_size": samples, "global_batch_size": samples, "seq_length": length, "config": config}
        return [workload, "--change", json.dumps(change | {"warm_up_steps": 1}), "--steps", steps, "--lockstep"]

    tuned = tuned_environment() or {}
    return {
        "megac": Side(sys.executable, "megac_side.py", *arguments()),
        "megac, full recompute": Side(sys.executable, "megac_side.py", *arguments(**RECOMPUTE)),
        f"{peer_of(workload)} eager, tuned": Side(PEER_PYTHON, "torch_side.py", *arguments(), "--eager", **tuned),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each side")
    args = parser.parse_args()
    samples, length = (WORKLOADS[args.workload][key] for key in ("micro_batch_size", "seq_length"))
    base, *grown = shapes = (samples, length), (10 * samples, length), (samples, 10 * length)
    sides = {shape: sides_of(args.workload, *shape, args.steps) for shape in shapes}
    with ExitStack() as cleanup:
        run_in_lockstep([sides[shape][name] for name in sides[base] for shape in shapes], cleanup)
        runs = {(shape, name): side.result() for shape in shapes for name, side in sides[shape].items()}

    def row(shape: tuple[int, int], name: str) -> list[str]:
        run, small = runs[shape, name], runs[base, name]
        return [
            "{} x {}".format(*shape),
            name,
            f"{run['step_ms'] / 1e3:.2f}",
            f"{report.estimate(np.divide(run['step_seconds'], small['step_seconds'])):.1f}",
            f"{run['peak_bytes'] / 2**20:,.0f}",
            f"{run['peak_bytes'] / small['peak_bytes']:.1f}x",
        ]

    rows = (row(shape, name) for shape in grown for name in sides[shape])
    print(report.table(["Batch", "Side", "Seconds a step", "Growth", "Peak MiB", "Growth"], rows))


if __name__ == "__main__":
    main()
