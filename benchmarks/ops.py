"""What `--profile` says of a workload's step, and how near its GEMMs and attention come to the FLOP ceiling."""

import argparse
import os
from statistics import median

import numpy as np
import report
from sides import UNSET
from workload import WORKLOADS, Workload

CEILING_SIDE = 2048  # of the GEMM that gives the ceiling, as `--profile` finds it on two cores
TARGETS = {"attention": "70%", "attention backward": "70%"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if WORKLOADS[name]["device"] == "cpu"])
    parser.add_argument("--steps", type=int, default=30, help="profiled steps")
    args = parser.parse_args()
    workload = Workload(**WORKLOADS[args.workload])
    for name in UNSET:  # before megac counts its threads
        os.environ.pop(name, None)
    from megac_side import build_model, step_of

    import megac
    from megac.training import profiler

    def rate(spans: list[profiler.Span]) -> float:
        return sum(span.flops for span in spans) / sum(span.seconds for span in spans)

    model = build_model(workload)
    limits, step = profiler.measure(model.config.params_dtype), step_of(workload, model)
    square = megac.tensor(np.random.default_rng(0).normal(size=(CEILING_SIDE,) * 2), model.config.params_dtype)
    for number in range(workload.warm_up_steps):
        step(number)
    steps, ceilings = [], []
    for number in range(workload.warm_up_steps, workload.warm_up_steps + args.steps):
        with profiler.record_spans() as gemm:  # before each step, so that both meet the same load
            megac.nn.functional.linear(square, square)
        with profiler.record_spans() as spans:
            step(number)
        ceilings.append(rate(gemm[1:]))
        steps.append(profiler.ProfiledStep(number, 0, spans))

    def share(name: str) -> report.Estimate:
        rates = [rate([span for span in profiled.spans[1:] if span.name == name]) for profiled in steps]
        return report.estimate(np.divide(rates, ceilings))

    limits, column = limits._replace(flops=median(ceilings)), profiler.HEADER.index("of ceiling")
    rows = [list(row) for row in profiler.rows(steps, limits)]
    for row in rows[:-1]:
        if row[-1] == "FLOPs":
            row[column] = f"{share(row[0]):.0%}" + (f", target {TARGETS[row[0]]}" if row[0] in TARGETS else "")
    print(report.table(profiler.HEADER, rows))
    print(f"\nOn {megac.describe_device()}; {profiler.describe(limits)}.")


if __name__ == "__main__":
    main()
