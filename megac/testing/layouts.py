"""Checks that a script trains under a parallel layout as it does in one process."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac.training.trainer import StepResult

Flags: TypeAlias = str | Sequence[Any]


class StepRecord(NamedTuple):
    """One training step on one rank."""

    result: StepResult
    gradients: dict[str, NDArray[Any]]  # unsharded, by parameter name
    weights: dict[str, NDArray[Any]]  # unsharded, after the update


class Comparison(NamedTuple):
    script: str | os.PathLike[str]
    flags: Flags  # of both runs
    layout: Flags  # added for the parallel run


def _split(flags: Flags) -> list[str]:
    return shlex.split(flags) if isinstance(flags, str) else [str(word) for word in flags]


def _run(jobs: list[tuple[Any, list[str]]], ranks: int, steps: int) -> list[list[list[StepRecord]]]:
    """Runs all jobs in one launch. Returns the step records, indexed by job and then by rank."""
    with tempfile.TemporaryDirectory(prefix="megac-") as name:
        folder = Path(name)
        listed = [{"script": os.fspath(script), "argv": argv, "steps": steps} for script, argv in jobs]
        (folder / "jobs.json").write_text(json.dumps(listed))
        launch = [sys.executable, "-m", "megac", "launch", "--nproc-per-node", str(ranks)]
        command = [*launch, "-m", "megac.testing.recording", name]
        process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
        files = [[folder / f"{number}-{rank}" for rank in range(ranks)] for number in range(len(jobs))]
        if process.returncode:
            script, argv = next(
                (job for job, paths in zip(jobs, files, strict=True) if not paths[0].exists()), jobs[-1]
            )
            raise AssertionError(f"{script} {shlex.join(argv)} failed on {ranks} rank(s):\n{process.stderr}")
        return [[pickle.loads(path.read_bytes()) for path in paths] for paths in files]


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered.group() if numbered else name.rpartition(".")[0]


def _differences(single_rank: StepRecord, ranks: Sequence[StepRecord], tolerance: float) -> Iterator[str]:
    expected, gradients, _ = single_rank
    step = ranks[0].result
    if step.batch_size != expected.batch_size:
        yield f"the batch has {step.batch_size} samples, not {expected.batch_size}: pass --global-batch-size"
    metrics = step.losses | {"grad norm": step.grad_norm}
    for key, value in (expected.losses | {"grad norm": expected.grad_norm}).items():
        if not abs(metrics.get(key, np.nan) - value) <= tolerance * abs(value):
            yield f"{key} is {metrics.get(key)}, not {value}"
    if unmatched := gradients.keys() ^ {name for record in ranks for name in record.gradients}:
        yield f"only one of the runs has {', '.join(sorted(unmatched))}"
        return
    largest: dict[str, float] = defaultdict(float)
    for name, gradient in gradients.items():
        largest[_layer_of(name)] = max(largest[_layer_of(name)], np.abs(gradient).max(initial=0))
    first_copies: dict[str, bytes] = {}
    for rank, (_, rank_gradients, weights) in enumerate(ranks):
        for name, gradient in rank_gradients.items():
            error, scale = np.abs(gradient - gradients[name]).max(initial=0), largest[_layer_of(name)]
            if not error <= tolerance * scale:
                yield f"on rank {rank} the gradient of {name} is off by {error:.3g}; its layer's largest is {scale:.3g}"
            if first_copies.setdefault(name, weights[name].tobytes()) != weights[name].tobytes():
                yield f"rank {rank}'s copy of {name} differs from a lower rank's"


def compare_layouts(
    comparisons: Sequence[Comparison], ranks: int, *, steps: int = 1, tolerance: float = 1e-5
) -> list[list[str]]:
    """Returns the differences that `check_layout` would report for each comparison. The ranks start only once."""
    single_rank = _run([(one.script, _split(one.flags)) for one in comparisons], 1, steps)
    multi_rank = _run([(one.script, _split(one.flags) + _split(one.layout)) for one in comparisons], ranks, steps)
    return [
        [
            f"step {number}: {difference}"
            for number, (expected, *found) in enumerate(zip(baseline, *parallel, strict=True), 1)
            for difference in _differences(expected, found, tolerance)
        ]
        if baseline
        else ["the script took no training step"]
        for (baseline,), parallel in zip(single_rank, multi_rank, strict=True)
    ]


def check_layout(
    script: str | os.PathLike[str], flags: Flags, layout: Flags, ranks: int, *, steps: int = 1, tolerance: float = 1e-5
) -> None:
    """Runs a script with `flags` in one process, and on `ranks` ranks with the `layout` flags added.

    Raises AssertionError unless in each step the losses and the gradient's norm agree within `tolerance`, every
    gradient within `tolerance` of the largest in its layer, and all replicas of a weight bit for bit.
    """
    (differences,) = compare_layouts([Comparison(script, flags, layout)], ranks, steps=steps, tolerance=tolerance)
    if differences:
        raise AssertionError("\n".join([f"{script} trains differently under {layout}:", *differences[:20]]))
