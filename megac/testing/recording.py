"""Runs training scripts for a few steps on this rank, and writes down each step. `layouts` starts it as a program."""

import json
import pickle
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from numpy.typing import NDArray

from megac import launch_env
from megac._C import Tensor
from megac.optim import Optimizer
from megac.testing.layouts import Record
from megac.training.trainer import Iterators, StepResult, Trainer


class _Enough(Exception):
    pass


def record(script: str, argv: list[str], steps: int) -> list[Record]:
    records: list[Record] = []
    gradients: dict[str, NDArray[Any]] = {}
    take_step, update = Trainer.step, Optimizer.step

    def recorded_update(optimizer: Optimizer, grad_scale: Tensor | float = 1.0) -> float:
        optimizer.finish_grad_sync()
        gradients.update({p.name: p.gather(optimizer.read(p, "grad") * grad_scale) for p in optimizer.parameters})
        return update(optimizer, grad_scale)

    def recorded_step(job: Trainer, iterators: Iterators) -> StepResult:
        step = take_step(job, iterators)
        records.append((step, dict(gradients), {p.name: p.gather() for p in job.optimizer.parameters}))
        if len(records) == steps:
            raise _Enough
        return step

    with (
        mock.patch.object(Trainer, "step", recorded_step),
        mock.patch.object(Optimizer, "step", recorded_update),
        mock.patch.object(sys, "argv", [script, *argv]),
        mock.patch.object(sys, "path", [str(Path(script).parent), *sys.path]),
        suppress(_Enough),
    ):
        runpy.run_path(script, run_name="__main__")
    return records


def main(folder: Path) -> None:
    for number, job in enumerate(json.loads((folder / "jobs.json").read_text())):
        (folder / f"{number}-{launch_env.rank()}").write_bytes(pickle.dumps(record(**job)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
