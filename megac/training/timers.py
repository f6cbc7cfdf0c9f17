"""Megatron's named timers. Starting and stopping one waits for the device."""

import time
from collections.abc import Iterable

from megac import _C, mpu
from megac.global_vars import print_rank_last


class Timer:
    """Also a context manager. One above the job's level does nothing."""

    def __init__(self, name: str, is_on: bool) -> None:
        self.name, self.is_on, self._seconds = name, is_on, 0.0
        self._since: float | None = None

    def _now(self, barrier: bool = False) -> float:
        if barrier:
            mpu.get_world_group().barrier()
        _C.synchronize()
        return time.perf_counter()

    def start(self, barrier: bool = False) -> None:
        if self._since is not None:
            raise RuntimeError(f"the timer {self.name} is already running")
        if self.is_on:
            self._since = self._now(barrier)

    def stop(self, barrier: bool = False) -> None:
        if self._since is not None:
            self._seconds, self._since = self._seconds + self._now(barrier) - self._since, None
        elif self.is_on:
            raise RuntimeError(f"the timer {self.name} is not running")

    def reset(self) -> None:
        self._seconds, self._since = 0.0, None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Seconds so far. A running timer runs on."""
        if self._since is not None:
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
        """The seconds of each timer on each rank that ran it. Every rank must call."""
        own = {name: self._timers[name].elapsed(reset) if name in self._timers else 0 for name in names}
        ranks = list(enumerate(mpu.get_world_group().all_gather_object(own)))
        times = {name: {rank: of[name] / normalizer for rank, of in ranks if of.get(name)} for name in own}
        return {name: seconds for name, seconds in times.items() if seconds}

    def table(self, times: dict[str, dict[int, float]]) -> str:
        heading = {"max": "max time", "minmax": "(min, max) time", "all": "times"}[self._option]
        lines = [f"{heading} across ranks (ms):"]
        for name, seconds in times.items():
            least, most = 1000 * min(seconds.values()), 1000 * max(seconds.values())
            if self._option == "all":
                lines += [f"  {name}:", *(f"     rank {rank:2d}: {1000 * t:.2f}" for rank, t in seconds.items())]
            else:
                shown = f"{most:.2f}" if self._option == "max" else f"({least:.2f}, {most:.2f})"
                lines.append(f"    {name + ' ':.<48}: {shown}")
        return "\n".join(lines)

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True, barrier: bool = False) -> None:
        if times := self.gather(names, normalizer, reset):
            print_rank_last(self.table(times))
