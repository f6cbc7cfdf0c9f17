"""Runs commands within a deadline, each in a process group of its own, with its output in a file."""

import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event


@dataclass(eq=False)
class Step:
    name: str
    command: list[str]
    seconds: float  # its own limit
    environment: dict[str, str] = field(default_factory=dict)
    result: str = "not run"
    output: str = ""
    took: float = 0
    ended: float | None = None  # by time.monotonic

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.environment.items()), *self.command])

    def is_named_by(self, word: str) -> bool:
        """By whole parts: "peer", "llama-1b" and "peer/llama-1b" all name "peer/llama-1b/masters"."""
        return f"/{word.strip('/')}/" in f"/{self.name}/"

    def run(self, deadline: float, stop: Event, environment: dict[str, str], folder: Path) -> int | None:
        """The exit status, or None if it was killed. Nothing that it started in its group outlives it."""
        began, log = time.monotonic(), folder / (re.sub(r"[^\w.-]", "-", self.name) + ".log")
        deadline = min(deadline, began + self.seconds)
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(
                self.command, env=environment | self.environment, start_new_session=True, **streams
            )
        while (status := process.poll()) is None and time.monotonic() < deadline and not stop.is_set():
            time.sleep(0.05)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            process.wait(3)
        self.output, self.ended = log.read_text(errors="replace"), time.monotonic()
        self.took = self.ended - began
        return status
