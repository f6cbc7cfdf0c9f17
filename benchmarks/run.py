"""Runs the benchmarks and prints their tables. Fails if a side fails or the sides' losses disagree."""

import argparse
import sys

import report
from sides import SideFailed
from training import compare
from workload import WORKLOADS

from megac.devices import why_no_cuda


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--rounds", type=int, help="how often each side runs; by default 5 on the CPU and 1 on a GPU")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a run")
    parser.add_argument("--eager-only", action="store_true", help="on the CPU, leave out the compiled peers")
    parser.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"there is no benchmark named {unknown.pop()}")
    comparisons, unmeasured, faults = [], {}, []
    for name in args.names or WORKLOADS:
        on_gpu = WORKLOADS[name]["device"] == "cuda"
        if on_gpu and why_no_cuda():
            unmeasured[name] = "unmeasured"
            continue
        try:
            modes = ["eager"] if args.eager_only else ["eager", "compiled"]
            comparisons.append(compare(name, args.rounds or (1 if on_gpu else 5), args.steps, modes))
            faults += comparisons[-1].disagreements()
        except SideFailed as error:
            unmeasured[name] = "failed"
            faults.append(str(error))
    sections = {"targets": report.targets(comparisons, unmeasured)}
    if comparisons:
        sections["details"] = f"{report.details(comparisons)}\n\n{report.hardware(comparisons)}"
    print(*sections.values(), sep="\n\n")
    if faults:
        sys.exit("\n".join(faults))
    if args.write:
        report.draw_chart(comparisons)
        for name, text in sections.items():
            report.write_section(name, text)


if __name__ == "__main__":
    main()
