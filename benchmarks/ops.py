"""What `--profile` says of a workload's step."""

import argparse
import os

import report
from sides import UNSET
from workload import WORKLOADS, Workload

STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    workload = Workload(**WORKLOADS[parser.parse_args().workload])
    for name in UNSET:  # before megac counts its threads
        os.environ.pop(name, None)
    from megac_side import build_model, profile_table, step_of

    import megac
    from megac.training import profiler
    from megac.training import profiler as profile

    if workload.device == "cuda":
        report.need_gpu()
    model = build_model(workload)
    limits, step = profiler.measure(model.config.params_dtype), step_of(workload, model)
    for number in range(workload.warm_up_steps):
        step(number)
    print(profile_table(step, range(workload.warm_up_steps, workload.warm_up_steps + STEPS), limits))
    print(f"\nOn {megac.describe_device()}; {profile.describe(limits)}.")


if __name__ == "__main__":
    main()
