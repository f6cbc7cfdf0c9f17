"""DeepSpeed's curriculum: the sequence length as a function of the step."""

import math
from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class GrowingLength:
    """From `shortest` to `longest` over `steps`, in multiples of `unit`. Steps count from 1."""

    shortest: int
    longest: int
    steps: int
    unit: int
    root: float = 1

    def __call__(self, step: int) -> int:
        share = (step / self.steps) ** (1 / self.root)
        length = math.floor(share * (self.longest - self.shortest) + self.shortest)
        return min(length - length % self.unit, self.longest)


@dataclass(frozen=True)
class SteppedLength:
    """lengths[i] up to and including last_steps[i], and the last length from then on."""

    lengths: tuple[int, ...]
    last_steps: tuple[int, ...]

    def __call__(self, step: int) -> int:
        return self.lengths[bisect_left(self.last_steps, step)]
