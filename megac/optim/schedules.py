"""Schedules of the learning rate, the weight decay, the global batch size and (DeepSpeed's curriculum) the length.

The arithmetic is done in Megatron's order, so that the values are bitwise identical to Megatron's.
"""

import math
import re
from argparse import Namespace
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from megac.errors import InputError


def _half_cosine(progress: float) -> float:
    return 0.5 * (math.cos(math.pi * progress) + 1.0)


# Each curve falls from 1 to 0 as the progress goes from 0 to 1.
DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "exponential": lambda progress: 2.0 * 0.5**progress - 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": _half_cosine,
    "minus_sqrt": lambda progress: 1.0 - math.sqrt(progress),
}
LR_DECAY_STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
MAX_RAMPUP_STEPS = 100_000
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


@dataclass(frozen=True)
class LRSchedule:
    """The learning rate and the weight decay as functions of the samples. The fields are stored in checkpoints."""

    lr: float
    min_lr: float
    lr_warmup_init: float
    lr_warmup_samples: float
    lr_decay_samples: int
    lr_decay_style: str
    lr_wsd_decay_samples: int
    lr_wsd_decay_style: str
    start_weight_decay: float
    end_weight_decay: float
    weight_decay_incr_style: str
    weight_decay_samples: int  # 0 if it is constant
    decoupled_lr: float | None = None  # with the next, replaces lr and min_lr for the word embedding and the head
    decoupled_min_lr: float | None = None

    @staticmethod
    def from_args(args: Namespace) -> "LRSchedule":
        def samples(name: str) -> int:
            return getattr(args, f"{name}_samples") or (getattr(args, f"{name}_iters") or 0) * args.global_batch_size

        decay = samples("lr_decay") or samples("train")
        warmup = samples("lr_warmup") if args.lr_warmup_fraction is None else args.lr_warmup_fraction * decay
        return LRSchedule(
            lr=args.lr or 0.0,
            min_lr=args.min_lr,
            lr_warmup_init=args.lr_warmup_init,
            lr_warmup_samples=warmup,
            lr_decay_samples=decay,
            lr_decay_style=args.lr_decay_style,
            lr_wsd_decay_samples=samples("lr_wsd_decay"),
            lr_wsd_decay_style=args.lr_wsd_decay_style,
            start_weight_decay=args.start_weight_decay,
            end_weight_decay=args.end_weight_decay,
            weight_decay_incr_style=args.weight_decay_incr_style,
            weight_decay_samples=0 if args.weight_decay_incr_style == "constant" else samples("train"),
            decoupled_lr=args.decoupled_lr,
            decoupled_min_lr=None if args.decoupled_lr is None else args.decoupled_min_lr,
        )

    def check(self) -> None:
        for name, value in (("--min-lr", self.min_lr), ("--lr-warmup-init", self.lr_warmup_init)):
            if value > self.lr:
                raise InputError(f"{name} {value} is above --lr {self.lr}")
        lowest = max(self.decoupled().min_lr, self.lr_warmup_init)
        if lowest > self.decoupled().lr:
            raise InputError(
                f"--decoupled-lr {self.decoupled_lr} is below {lowest}, where its warmup starts (--lr-warmup-init) or "
                "its decay ends (--decoupled-min-lr, by default --min-lr)"
            )
        if self.lr_warmup_samples >= self.lr_decay_samples:
            raise InputError(
                f"the warmup ({self.lr_warmup_samples} samples, by --lr-warmup-iters or --lr-warmup-samples) must be "
                f"shorter than the decay ({self.lr_decay_samples} samples), which is the whole run by default"
            )
        if self.lr_decay_style == "WSD" and not self.lr_wsd_decay_samples:
            raise InputError("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples")

    def decoupled(self) -> "LRSchedule":
        """The schedule of the word embedding and the head."""
        if self.decoupled_lr is None:
            return self
        min_lr = self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr
        return replace(self, lr=self.decoupled_lr, min_lr=min_lr)

    def get_lr(self, samples: int) -> float:
        warmup, decay, style = self.lr_warmup_samples, self.lr_decay_samples, self.lr_decay_style
        if warmup and samples <= warmup:
            return self.lr_warmup_init + (self.lr - self.lr_warmup_init) * samples / warmup
        if style == "constant":
            return self.lr
        if samples > decay:
            return self.min_lr
        if style == "inverse-square-root":
            return max(self.min_lr, self.lr * max(warmup, 1) ** 0.5 / max(samples, 1) ** 0.5)
        if style == "WSD":
            decayed = max(samples - (decay - self.lr_wsd_decay_samples), 0)
            coefficient = DECAY_CURVES[self.lr_wsd_decay_style](decayed / self.lr_wsd_decay_samples)
        else:
            coefficient = DECAY_CURVES[style]((samples - warmup) / (decay - warmup))
        return self.min_lr + coefficient * (self.lr - self.min_lr)

    def get_weight_decay(self, samples: int) -> float:
        if not self.weight_decay_samples or samples > self.weight_decay_samples:
            return self.end_weight_decay
        progress = samples / self.weight_decay_samples
        coefficient = progress if self.weight_decay_incr_style == "linear" else _half_cosine(1 - progress)
        return self.start_weight_decay + coefficient * (self.end_weight_decay - self.start_weight_decay)


@dataclass(frozen=True)
class BatchSchedule:
    """The global batch size is sizes[i] once starts[i] samples have been consumed."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    may_overshoot: bool = False  # whether the last step may go past the run's samples

    @staticmethod
    def from_args(args: Namespace) -> "BatchSchedule":
        if args.step_batch_size_schedule:
            return _parse_step_schedule(args.step_batch_size_schedule, args.seq_length)
        if args.rampup_batch_size:
            return _rampup_schedule(args.global_batch_size, *args.rampup_batch_size)
        return BatchSchedule((0,), (args.global_batch_size,))

    @property
    def final_size(self) -> int:
        return self.sizes[-1]

    def size(self, consumed: int) -> int:
        return self.sizes[bisect_right(self.starts, consumed) - 1]

    def first_size_not_divisible_by(self, divisor: int) -> int | None:
        return next((size for size in self.sizes if size % divisor), None)

    def samples_after(self, steps: int, consumed: int = 0) -> int:
        """The consumed samples after `steps` more steps."""
        for size, end in zip(self.sizes, self.starts[1:], strict=False):
            taken = min(steps, max(-((consumed - end) // size), 0))
            steps, consumed = steps - taken, consumed + taken * size
        return consumed + steps * self.final_size

    def steps_to_reach(self, samples: int, consumed: int = 0) -> int:
        """The fewest further steps after which at least `samples` are consumed."""
        return bisect_left(range(samples), samples, key=lambda steps: self.samples_after(steps, consumed))

    def steps_within(self, samples: int) -> int:
        """The number of iterations that Megatron derives from --train-samples."""
        if self.may_overshoot:
            return self.steps_to_reach(samples)
        return bisect_right(range(1, samples + 1), samples, key=self.samples_after)


def _rampup_schedule(final: int, first: int, step: int, samples: int) -> BatchSchedule:
    if not 0 < first <= final or not step or (final - first) % step:
        raise InputError(f"--rampup-batch-size cannot go from {first} to --global-batch-size {final} by {step}s")
    if (increments := (final - first) // step) > MAX_RAMPUP_STEPS:
        raise InputError(f"--rampup-batch-size has {increments} steps, and the limit is {MAX_RAMPUP_STEPS}")
    if not increments or not samples:
        return BatchSchedule((0,), (final,))
    samples_per_increment = samples / increments
    starts = [
        bisect_left(range(samples + 1), increment, key=lambda seen: int(seen / samples_per_increment))
        for increment in range(increments + 1)
    ]
    return BatchSchedule(tuple(starts), tuple(range(first, final + 1, step)))


def _parse_step_schedule(text: str, seq_length: int) -> BatchSchedule:
    entries = []
    for entry in text.replace(",", " ").split():
        if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d*)?)([KMBT]?):([1-9]\d{0,8})", entry.upper())):
            raise InputError(f"--step-batch-size-schedule has {entry!r}, expected TOKENS:BATCH, such as 250B:1536")
        entries.append((int(float(match[1]) * _SUFFIXES[match[2]]) // seq_length, int(match[3])))
    if not entries or min(entries)[0]:
        raise InputError(f"--step-batch-size-schedule is {text!r}, expected it to start at 0 tokens")
    starts, sizes = zip(*sorted(entries, key=lambda entry: entry[0]), strict=True)
    return BatchSchedule(starts, sizes, may_overshoot=True)


@dataclass(frozen=True)
class ContinuousCurriculum:
    """The sequence length grows from `shortest` to `longest` over `steps`, rounded down to a `multiple`."""

    shortest: int
    longest: int
    steps: int
    multiple: int
    root: float = 1

    def __call__(self, step: int) -> int:
        progress = (step / self.steps) ** (1 / self.root)
        length = math.floor(progress * (self.longest - self.shortest) + self.shortest)
        return min(length - length % self.multiple, self.longest)


@dataclass(frozen=True)
class DiscreteCurriculum:
    """The sequence length is lengths[i] up to and including step last_steps[i], and then the last of `lengths`."""

    lengths: tuple[int, ...]
    last_steps: tuple[int, ...]

    def __call__(self, step: int) -> int:
        return self.lengths[bisect_left(self.last_steps, step)]
