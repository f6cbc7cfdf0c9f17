"""Checks that a model fits in memory before any of it is allocated."""

from collections.abc import Iterable

from megac import _C
from megac.nn import Parameter


def unmaterialized_bytes(parameters: Iterable[Parameter]) -> int:
    """The size of the weights that have no storage yet."""
    distinct = {id(parameter): parameter for parameter in parameters}.values()
    return sum(p.local_size * p.stored_dtype.itemsize for p in distinct if not p._is_materialized)


def require(size: int, what: str, advice: str) -> None:
    """Raises MemoryError unless the device can allocate `size` bytes. The test touches none of them."""
    if size and (size >= 2**62 or not _C.can_allocate(size)):
        raise MemoryError(
            f"out of memory on {_C.get_device()}: {what} need {size / 2**30:,.2f} GiB, more than is free; {advice}"
        )
