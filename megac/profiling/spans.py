"""The kernels' calls, timed by their device's clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from megac import _C


class Span(NamedTuple):
    name: str
    start: float
    end: float
    flops: float
    bytes: float
    shape: tuple[int, int, int]

    @property
    def seconds(self) -> float:
        return self.end - self.start


@contextmanager
def timed() -> Iterator[list[Span]]:
    """A list that will hold the whole block's span, and then each call's."""
    spans: list[Span] = []
    _C.start_profile()
    try:
        yield spans
    finally:
        spans += map(Span._make, _C.stop_profile())
