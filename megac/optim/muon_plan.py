"""Plans Muon's step for csrc/optim/muon.h: which rows form a matrix, and which rank orthogonalizes which matrix."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.distributed.comm import GroupName, ProcessGroup, get_group
from megac.nn import Parameter
from megac.nn.split import Ranges

Rows: TypeAlias = NDArray[Any]


class Layout(NamedTuple):
    """How the shards of one of a parameter's matrices are orthogonalized. mg_muon_task describes the fields."""

    transposes: bool
    gather_group: ProcessGroup | None
    reduce_group: ProcessGroup | None
    parts: tuple[tuple[Rows | None, float], ...]
    own_rows: Rows | None


class Task(NamedTuple):
    bucket: _C.Bucket
    parameter: Parameter
    first: int
    matrices: int
    owner: int
    layout: Layout


def _global_rows(ranges: Ranges, width: int) -> Rows:
    """The row of the full matrix that each row of a shard is, or -1 for padding."""
    rows = np.concatenate([np.arange(*span) for span in ranges])
    return np.pad(rows, (0, width - len(rows)), constant_values=-1)


def plan_layout(parameter: Parameter, parts: Rows | None, tp_mode: str, scale: Callable[[int, int], float]) -> Layout:
    """`parts` numbers the part of each of the full matrix's rows. `scale` maps a part's shape to its update's scale."""
    split, group, shape = parameter.split, get_group(parameter.shard_group), parameter.whole_shape[-2:]
    axis = split.axis - (parameter.ndim - 2) if split else -1  # negative if the matrices are whole
    if split and axis >= 0:
        shards, own = [_global_rows(ranges, split.width) for ranges in split.ranges], group.rank
        # A KV head that several ranks hold must count once, and get one update.
        tp_mode = "duplicated" if split.shared else tp_mode
    else:
        shards, own, tp_mode, axis = [np.arange(shape[0])], 0, "blockwise", 0
    if len(shards) == 1 and axis == 1:
        shards, axis = [np.arange(shape[0])], 0
    part_of = np.zeros(shape[axis], int) if parts is None else parts
    held = np.concatenate(shards) if tp_mode == "duplicated" else shards[own]
    distinct, first_held = np.unique(held, return_index=True)
    first_held, distinct = first_held[distinct >= 0], distinct[distinct >= 0]

    planned, place = [], np.full(shape[axis] + 1, -1)  # the last entry is for padding
    for part in range(part_of.max() + 1):
        is_in_part, start = part_of[distinct] == part, place.max() + 1
        place[distinct[is_in_part]] = start + np.arange(is_in_part.sum())
        length = max(int(np.sum(is_in_part if tp_mode == "blockwise" else part_of == part)), 1)
        planned.append((first_held[is_in_part], scale(shape[0], length) if axis else scale(length, shape[1])))
    groups = (group if tp_mode == mode else None for mode in ("duplicated", "distributed"))
    if len(planned) == 1 and len(distinct) == len(held):  # the order of the rows does not matter
        return Layout(axis == 1, next(groups), next(groups), ((None, planned[0][1]),), None)
    return Layout(axis == 1, next(groups), next(groups), tuple(planned), place[shards[own]])


def _tasks_of(bucket: _C.Bucket, parameter: Parameter, layout: Layout) -> Iterator[Task]:
    """Each task has one matrix, or as many as it takes for the next task to start at a block."""
    size = math.prod(parameter.local_shape[-2:])
    count, step = parameter.local_size // size, _C.STATE_BLOCK // math.gcd(_C.STATE_BLOCK, size)
    return (Task(bucket, parameter, first, min(step, count - first), 0, layout) for first in range(0, count, step))


def _cost(task: Task) -> int:
    short, long = sorted(task.parameter.whole_shape[-2:])
    return task.matrices * short * short * (2 * long + short)


def plan_tasks(matrices: Iterable[tuple[_C.Bucket, Parameter, Layout]]) -> tuple[Task, ...]:
    """Under ZeRO, deals the tasks to the ranks of each replica group by falling cost, so that a round's cost alike.

    The ranks of a shard group get the same plan, so they own the shards of a matrix in the same round.
    """
    unsharded: list[Task] = []
    sharded: dict[GroupName, list[Task]] = {}
    for bucket, parameter, layout in matrices:
        tasks = sharded.setdefault(parameter.replica_group, []) if bucket.zero_stage else unsharded
        tasks += _tasks_of(bucket, parameter, layout)
    dealt = (
        task._replace(owner=number % get_group(name).size)
        for name in sorted(sharded)
        for number, task in enumerate(sorted(sharded[name], key=_cost, reverse=True))
    )
    return (*unsharded, *dealt)
