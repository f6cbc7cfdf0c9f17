"""How a step's time and memory grow at ten times the tokens, as more samples and as longer ones."""

import argparse
import json
from typing import Any

import report
from sides import run_megac, run_torch, tuned_environment
from workload import WORKLOADS, peer_of

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def arguments(samples: int, length: int, **config: Any) -> list[object]:
    change = {"micro_batch_size": samples, "global_batch_size": samples, "seq_length": length, "config": config}
    return ["--change", json.dumps(change | {"warm_up_steps": 1}), "--steps", 3]


def measure(workload: str, samples: int, length: int) -> dict[str, dict[str, Any]]:
    return {
        "megac": run_megac(workload, *arguments(samples, length)),
        "megac, full recompute": run_megac(workload, *arguments(samples, length, **RECOMPUTE)),
        f"{peer_of(workload)} eager, tuned": run_torch(
            workload, *arguments(samples, length), "--eager", **tuned_environment() or {}
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    workload = parser.parse_args().workload
    samples, length = (WORKLOADS[workload][key] for key in ("micro_batch_size", "seq_length"))
    base, rows = measure(workload, samples, length), []
    for shape in (10 * samples, length), (samples, 10 * length):
        for side, run in measure(workload, *shape).items():
            seconds, mebibytes = run["step_ms"] / 1e3, run["peak_bytes"] / 2**20
            slower, larger = (f"{run[key] / base[side][key]:.1f}x" for key in ("step_ms", "peak_bytes"))
            rows.append([f"{shape[0]} x {shape[1]}", side, f"{seconds:.2f}", slower, f"{mebibytes:,.0f}", larger])
    print(report.table(["Batch", "Side", "Seconds a step", "Growth", "Peak MiB", "Growth"], rows))


if __name__ == "__main__":
    main()
