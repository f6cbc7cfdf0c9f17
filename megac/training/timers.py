"""Megatron's named timers. Starting or stopping a timer synchronizes the device."""

import time
from collections.abc import Iterable

from megac import _C, mpu
from megac.global_vars import print_rank_last


class Timer:
    """One timer, which is also a context manager. It does nothing if its log level is above --timing-log-level."""

    def __init__(self, name: str, enabled: bool) -> None:
        self.name, self.enabled, self._seconds = name, enabled, 0.0
        self._started_at: float | None = None

    def _now(self, barrier: bool = False) -> float:
        if barrier:
            mpu.get_world_group().barrier()
        _C.synchronize()
        return time.perf_counter()

    def start(self, barrier: bool = False) -> None:
        if self._started_at is not None:
            raise RuntimeError(f"the timer {self.name} is already running")
        if self.enabled:
            self._started_at = self._now(barrier)

    def stop(self, barrier: bool = False) -> None:
        if self._started_at is not None:
            self._seconds, self._started_at = self._seconds + self._now(barrier) - self._started_at, None
        elif self.enabled:
            raise RuntimeError(f"the timer {self.name} is not running")

    def reset(self) -> None:
        self._seconds, self._started_at = 0.0, None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Returns the accumulated seconds. A running timer keeps running."""
        if self._started_at is not None:
            self.stop(barrier)
            self.start()
        seconds = self._seconds
        if reset:
            self._seconds = 0.0
        return seconds

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Timers:
    def __init__(self, level: int = 0, option: str = "minmax") -> None:
        self.level, self._option = level, option
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        if name not in self._timers:
            self._timers[name] = Timer(name, (2 if log_level is None else log_level) <= self.level)
        return self._timers[name]

    def gather(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> dict[str, dict[int, float]]:
        """Returns the seconds of each timer on each rank that ran it. Every rank must call this."""
        local = {name: self._timers[name].elapsed(reset) if name in self._timers else 0 for name in names}
        ranks = list(enumerate(mpu.get_world_group().all_gather_object(local)))
        times = {name: {rank: row[name] / normalizer for rank, row in ranks if row.get(name)} for name in local}
        return {name: seconds for name, seconds in times.items() if seconds}

    def format(self, times: dict[str, dict[int, float]]) -> str:
        heading = {"max": "max time", "minmax": "(min, max) time", "all": "times"}[self._option]
        lines = [f"{heading} across ranks (ms):"]
        for name, seconds in times.items():
            shortest, longest = 1000 * min(seconds.values()), 1000 * max(seconds.values())
            if self._option == "all":
                lines += [f"  {name}:", *(f"     rank {rank:2d}: {1000 * t:.2f}" for rank, t in seconds.items())]
            else:
                shown = f"{longest:.2f}" if self._option == "max" else f"({shortest:.2f}, {longest:.2f})"
                lines.append(f"    {name + ' ':.<48}: {shown}")
        return "\n".join(lines)

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True, barrier: bool = False) -> None:
        if times := self.gather(names, normalizer, reset):
            print_rank_last(self.format(times))
