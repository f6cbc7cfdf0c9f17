"""--check-for-spiky-loss and --check-for-large-grads: warnings of values far above those of a job's first steps."""

import math
from argparse import Namespace

from megac.training.trainer import StepResult

BASELINE_STEPS, FACTOR = 100, 10  # as in Megatron


class SpikeDetector:
    def __init__(self, args: Namespace) -> None:
        self._args, self._baselines = args, dict[str, list[float]]()

    def warnings(self, result: StepResult, iteration: int) -> list[str]:
        values = dict(result.losses) if self._args.check_for_spiky_loss else {}
        values |= {"grad norm": result.grad_norm} if self._args.check_for_large_grads else {}
        found = []
        for name, value in values.items():
            baseline = self._baselines.setdefault(name, [])
            if not math.isfinite(value):  # other checks report that
                continue
            if len(baseline) < BASELINE_STEPS:
                baseline.append(abs(value))
            elif value and abs(value) >= FACTOR * max(baseline):
                found.append(
                    f"WARNING: {name} is {value:.4g} at iteration {iteration}, and was at most {max(baseline):.4g} in "
                    f"this job's first {BASELINE_STEPS} steps"
                )
        return found
