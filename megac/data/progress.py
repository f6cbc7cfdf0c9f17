"""Logs the progress of slow work before the first step, such as building sample indices."""

from collections.abc import Iterator, Sequence
from time import monotonic
from typing import TypeVar

from megac import launch_env

T = TypeVar("T")
_FIRST_SECONDS, _LATER_SECONDS = 2, 10


class Progress:
    """Prints a percentage after 2 seconds and then every 10, so quick work prints nothing."""

    def __init__(self, task: str, total: int) -> None:
        self.task, self.total, self._due = task, total, monotonic() + _FIRST_SECONDS

    def report(self, done: int) -> None:
        if monotonic() >= self._due and launch_env.rank() == 0:
            print(f"> {self.task}: {done / self.total:.0%}", flush=True)
            self._due = monotonic() + _LATER_SECONDS


def with_progress(items: Sequence[T], task: str) -> Iterator[T]:
    progress = Progress(task, len(items))
    for done, item in enumerate(items):
        progress.report(done)
        yield item
