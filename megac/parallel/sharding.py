"""Moving a model's parameters into units: flat buffers that know which ranks sum and keep each part."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from megac import _C, mpu
from megac.nn import Module, Parameter
from megac.parallel.engines import part_of
from megac.parallel.group import Group
from megac.parallel.units import UnitPlan, plan_units


def _tied_names(parts: Sequence[Module | Parameter]) -> set[str]:
    """A parameter is tied if both ends of the pipeline have one of its name."""
    ends = mpu.get_embedding_group()
    names = {member.parameter.name for plan in plan_units(parts) for member in plan.members}
    shared = set.intersection(*ends.gather_objects(names)) if ends.size > 1 else set()
    return {name for name in shared if not name.startswith("#")}


def _sums(plan: UnitPlan, size: int) -> Iterator[tuple[int, int, Group]]:
    tensor = mpu.get_tensor_model_parallel_group()
    if tensor.size > 1:
        yield from ((*span, tensor) for span in plan.partial_spans())
    for (parameter, _), (first, _) in plan.slots():
        if (split := parameter.split) and split.shared:
            sharers = part_of(tensor, [ranges[-1][0] for ranges in split.ranges])
            end = first + parameter.local_size
            yield end - parameter.local_size // split.width * split.shared, end, sharers
    if plan.is_tied:
        yield 0, size, mpu.get_embedding_group()


def _make_unit(plan: UnitPlan, zero_stage: int, two_moments: bool) -> _C.Unit:
    data = mpu.get_data_parallel_group()
    size, stage = plan.size(data.size), plan.stage(zero_stage if data.size > 1 else 0)
    slots = tuple((member.parameter, span.first) for member, span in plan.slots())
    is_copy = plan.is_tied and mpu.get_embedding_group().rank > 0
    counted = [] if is_copy else plan.counted_spans(mpu.get_tensor_model_parallel_rank())
    with whole_weights([parameter for parameter, _ in slots]):
        unit = _C.Unit(
            slots,
            size,
            plan.decayed(),
            tuple((*span, None) for span in counted),
            tuple(_sums(plan, size)),
            data,
            stage,
            plan.layer,
            stage < 2 and len(plan.callers) != 1,
            two_moments,
        )
    for slot, (parameter, _) in enumerate(slots):
        parameter.home = (unit, slot) if stage >= 2 else None
    return unit


@contextmanager
def _acquired(units: Sequence[_C.Unit], ahead: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in units:
            unit.acquire(ahead)
            stack.callback(unit.release)
        yield


def whole_weights(parameters: Sequence[Parameter]) -> Any:
    """A context in which ZeRO-3's parameters can be read and written. The whole data group must enter it."""
    return _acquired([parameter.home[0] for parameter in parameters if parameter.home], ahead=False)


def _call_with(units: list[_C.Unit], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _acquired(units, ahead=True):
        return forward(*args, **kwargs)


def make_units(
    parts: Sequence[Module | Parameter], zero_stage: int, two_moments: bool
) -> dict[int, tuple[_C.Unit, int]]:
    """Gives each trained parameter's unit and slot, by the parameter's id. Every rank must call.

    Units are made one at a time, so that under ZeRO-3 no more than one layer is ever whole.
    """
    plans = plan_units(parts, _tied_names(parts))
    pairs = [(plan, _make_unit(plan, zero_stage, two_moments)) for plan in plans]
    gathered = [(plan, unit) for plan, unit in pairs if unit.stage == 3]
    for (earlier, before), (later, unit) in itertools.pairwise(pair for pair in gathered if len(pair[0].callers) == 1):
        if earlier.chunk == later.chunk:
            unit.follow(before)
    needed: dict[int, list[_C.Unit]] = {}
    for plan, unit in pairs:
        for caller in plan.callers:
            needed.setdefault(id(caller), []).append(unit)
            caller.around_call = partial(_call_with, needed[id(caller)]) if unit.stage == 3 else None
    return {id(member.parameter): (unit, i) for plan, unit in pairs for i, (member, _) in enumerate(plan.slots())}
