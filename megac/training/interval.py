"""The steps since the last line of the log. A checkpoint keeps their losses, but not their times."""

import math
from dataclasses import dataclass, field
from typing import Any

from megac.checkpoint import Checkpoint
from megac.checkpoint.files import count_in, entry
from megac.errors import InputError
from megac.training.job import Step


@dataclass
class Interval:
    losses: dict[str, list[float]] = field(default_factory=dict)  # of the steps that were not skipped
    skipped: int = 0
    nans: int = 0
    timed_steps: int = 0
    seconds: float = 0.0
    flops: float = 0.0

    def add(self, step: Step, flops: float) -> None:
        for key, loss in step.losses.items():
            self.losses.setdefault(key, []).extend([] if step.is_skipped else [loss])
        self.skipped += step.is_skipped
        self.nans += step.is_skipped and not step.has_finite_loss
        self.timed_steps += 1
        self.seconds += step.seconds
        self.flops += flops

    def mean_losses(self) -> dict[str, float | None]:
        return {key: sum(each) / len(each) if each else None for key, each in self.losses.items()}

    def state(self) -> dict[str, Any]:
        """JSON has no number that is not finite, so those are text."""
        losses = {key: [x if math.isfinite(x) else str(x) for x in each] for key, each in self.losses.items()}
        return {"losses": losses, "skipped": self.skipped, "nans": self.nans}

    @staticmethod
    def saved_in(saved: Checkpoint) -> "Interval":
        if (state := entry(saved.state, "log", dict | None, saved.folder)) is None:
            return Interval()
        counts = count_in(state, "skipped", saved.folder), count_in(state, "nans", saved.folder)
        try:
            return Interval({key: list(map(float, each)) for key, each in state["losses"].items()}, *counts)
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            raise InputError(f"{saved.folder}: the losses of the log's interval are damaged") from None
