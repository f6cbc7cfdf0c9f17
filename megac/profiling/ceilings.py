"""What a device can do at best: its rate on one large product, or its maker's figure, and on one large copy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megac import _C
from megac.dtypes import DType
from megac.flops import peak_tflops
from megac.functional import tensor, zeros
from megac.nn.functional import linear
from megac.profiling.spans import Span, timed

# A square's side doubles until the work takes this long, or its copy is 256 MiB, which no cache holds.
LONG_ENOUGH, SIDES, TRIES = 0.05, [2**power for power in range(6, 14)], 8


class Ceilings(NamedTuple):
    flops: float  # both a second
    bytes: float

    def seconds(self, span: Span) -> tuple[float, float]:
        """The least time for a call's arithmetic, and for its traffic."""
        return span.flops / self.flops, span.bytes / self.bytes


def _fastest_at_full_size(work_of: Callable[[int], Callable[[], object]]) -> Span:
    for side in SIDES:
        work = work_of(side)
        with timed() as spans:
            for _ in range(TRIES):
                work()
        fastest = min(spans[1:], key=lambda span: span.seconds)
        if fastest.seconds >= LONG_ENOUGH:
            break
    return fastest


def measure(dtype: DType) -> Ceilings:
    """Draws none of the job's random numbers, but does raise the allocator's peak."""

    def product(side: int) -> Callable[[], object]:
        x = tensor(np.random.default_rng(0).standard_normal((side, side), np.float32), dtype)  # zeros would run faster
        return lambda: linear(x, x)

    def copy(side: int) -> Callable[[], object]:
        source, target = zeros(side, side), zeros(side, side)
        return lambda: target.copy_(source)

    copied = _fastest_at_full_size(copy)
    if listed := peak_tflops(_C.describe_device(), dtype):
        return Ceilings(1e12 * listed, copied.bytes / copied.seconds)
    multiplied = _fastest_at_full_size(product)
    return Ceilings(multiplied.flops / multiplied.seconds, copied.bytes / copied.seconds)
