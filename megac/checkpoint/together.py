"""Failing on every rank when one fails."""

from collections.abc import Callable
from typing import TypeVar

from megac import mpu
from megac.errors import InputError, message_of

T = TypeVar("T")
FAULTS = (OSError, InputError, MemoryError)


def together(action: Callable[[], T], what: str = "") -> list[T]:
    """Every rank's result of an action that has no collective in it. If it fails on any rank, all raise."""
    world, result, fault = mpu.get_world_group(), None, None
    try:
        result = action()
    except FAULTS as error:
        fault = (next(kind for kind in FAULTS if isinstance(error, kind)), message_of(error))
    outcomes = world.gather_objects((result, fault))
    for rank, (_, fault) in enumerate(outcomes):
        if fault:
            kind, message = fault
            raise kind(what + message + (f" (rank {rank})" if world.size > 1 else ""))
    return [result for result, _ in outcomes]  # type: ignore[misc]
