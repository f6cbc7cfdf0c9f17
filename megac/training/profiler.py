"""`--profile` in a job."""

import itertools
import json
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megac import _C, mpu
from megac.checkpoint.together import together
from megac.errors import InputError
from megac.profiling import ceilings, report
from megac.profiling.spans import timed


def _write(path: Path, text: str) -> None:
    """An earlier file of that name gets a number."""
    if os.path.lexists(path):
        names = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
    path.write_text(text)


class Profiler:
    """Made before the model, so that measuring the ceilings has the device's memory to itself."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._rank = args, mpu.get_world_group().rank
        self._is_on = args.profile and self._rank in (args.profile_ranks or [self._rank])
        self._steps: list[report.ProfiledStep] = []
        if not args.profile:
            return
        if (last := max(args.profile_ranks or [0])) >= args.world_size:
            raise InputError(f"--profile-ranks names rank {last}, but the ranks are 0 to {args.world_size - 1}")
        if args.skip_train or args.profile_step_start >= args.train_iters:
            raise InputError(
                f"--profile-step-start is {args.profile_step_start}, and the run has no more steps than that"
            )
        together(self._prepare if self._is_on else lambda: None)

    def _prepare(self) -> None:
        Path(self._args.profile_dir).mkdir(parents=True, exist_ok=True)
        self._ceilings = ceilings.measure(self._args.params_dtype)
        _C.empty_cache()
        _C.reset_peak_memory()

    @contextmanager
    def step(self, iteration: int) -> Iterator[None]:
        """Around the step that will be logged as this iteration."""
        if not (self._is_on and self._args.profile_step_start < iteration <= self._args.profile_step_end):
            yield
            return
        began = time.perf_counter()
        with timed() as spans:
            yield
        self._steps.append(report.ProfiledStep(iteration, began, spans))

    def report_if_due(self, iteration: int, is_last: bool) -> str | None:
        """Writes the trace, and returns what to print."""
        args, steps = self._args, self._steps
        if not self._is_on or not (is_last or iteration == args.profile_step_end):
            return None
        self._is_on = False
        if not steps:
            wanted = f"iterations {args.profile_step_start + 1} to {args.profile_step_end}"
            return f"> nothing was profiled, as this run had none of {wanted}; see --profile-step-start"
        path = Path(args.profile_dir, f"rank-{self._rank}.json")
        try:
            _write(path, json.dumps(report.trace(steps, self._rank, _C.describe_device())))
            trace = f"trace: {path}"
        except OSError as error:
            trace = f"WARNING: the trace could not be written to {path}: {error.strerror}"
        title = f"[Rank {self._rank}] a step, over iterations {steps[0].iteration} to {steps[-1].iteration}"
        lines = f"{title}; {report.describe(self._ceilings)}", report.table(steps, self._ceilings), trace
        return "\n".join(lines)
