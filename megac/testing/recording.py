"""Runs training scripts for a few steps on one rank, and records each step. `layouts` launches it on every rank."""

import json
import pickle
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from megac import global_vars, launch_env
from megac._C import Tensor
from megac.testing.layouts import StepRecord
from megac.training.trainer import StepResult, Trainer


class _StopTraining(Exception):
    pass


class _Recorder:
    """A StepCallback that keeps each step's unsharded gradients and weights, and stops the job after `steps` steps."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._gradients: dict[str, NDArray[Any]] = {}
        self.records: list[StepRecord] = []

    def before_optimizer_step(self, trainer: Trainer, grad_scale: Tensor | float) -> None:
        optimizer = trainer.optimizer
        optimizer.finish_grad_sync()
        self._gradients = {p.name: p.gather(optimizer.read(p, "grad") * grad_scale) for p in optimizer.parameters}

    def after_step(self, trainer: Trainer, result: StepResult) -> None:
        weights = {p.name: p.gather() for p in trainer.optimizer.parameters}
        self.records.append(StepRecord(result, self._gradients, weights))
        if len(self.records) == self._steps:
            raise _StopTraining


def record(script: str, argv: list[str], steps: int) -> list[StepRecord]:
    """Runs the script as `python SCRIPT ARGV` would."""
    recorder = _Recorder(steps)
    sys.argv = [script, *argv]
    sys.path.insert(0, str(Path(script).parent))
    with global_vars.temporarily_set(step_callback=recorder), suppress(_StopTraining):
        runpy.run_path(script, run_name="__main__")
    sys.path.remove(str(Path(script).parent))
    return recorder.records


def main(folder: Path) -> None:
    for number, job in enumerate(json.loads((folder / "jobs.json").read_text())):
        (folder / f"{number}-{launch_env.rank()}").write_bytes(pickle.dumps(record(**job)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
