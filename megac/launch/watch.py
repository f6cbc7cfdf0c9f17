"""The launcher's side: listens to the keepers, passes signals on, and explains the first failure."""

import json
import os
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

STACK_SECONDS = 0.5  # for the ranks to write down where they are


@dataclass
class Rank:
    stack_file: IO[bytes]
    unread: bytes = b""
    rank: int | None = None
    pid: int | None = None
    error: str | None = None
    status: int | None = None  # negative for a signal

    def send_signal(self, number: int) -> None:
        if self.pid and self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def ending(self) -> str:
        if self.error:
            return "failed: " + self.error.removeprefix("megac: error: ").removeprefix(f"rank {self.rank}: ")
        if self.status is not None and self.status < 0:
            hint = ", as the system does when memory runs out" if self.status == -signal.SIGKILL else ""
            return f"was killed by {signal.Signals(-self.status).name}{hint}"
        return f"exited with status {self.status}"

    def whereabouts(self) -> str | None:
        """After SIGUSR2. None if it is only waiting for other ranks."""
        self.stack_file.seek(0)
        frames = [line.strip() for line in self.stack_file.read().decode(errors="replace").splitlines()[1:]]
        if not frames:
            return f"rank {self.rank} is frozen: it does not answer signals"
        if any(f"parallel/{name}.py" in frame for name in ("mpi", "engines", "group") for frame in frames):
            return None
        return f"rank {self.rank} is stuck at {frames[0]}"


class Watch(ExitStack):
    """Leaving it hangs up on the keepers, which then kill whatever is left of their ranks."""

    def __init__(self, address: str, count: int) -> None:
        super().__init__()
        self.count, self.ranks = count, list[Rank]()
        self._listener = self.enter_context(socket.create_server(address, family=socket.AF_UNIX, backlog=count))
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._signals: list[int] = []
        self._failed: list[Rank] = []
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            self.callback(signal.signal, number, signal.signal(number, lambda got, _: self._signals.append(got)))

    def _accept(self) -> None:
        keeper = self.enter_context(self._listener.accept()[0])
        self.ranks.append(rank := Rank(self.enter_context(tempfile.TemporaryFile())))  # noqa: SIM115
        socket.send_fds(keeper, [b"."], [0, 1, 2, rank.stack_file.fileno()])
        self._selector.register(keeper, selectors.EVENT_READ, (keeper, rank))

    def _read(self, keeper: socket.socket, rank: Rank) -> None:
        data = b""
        with suppress(ConnectionError):
            data = keeper.recv(1 << 16)
        *lines, rank.unread = (rank.unread + data).split(b"\n")
        for line in lines:
            vars(rank).update(json.loads(line))
        if not data:
            self._selector.unregister(keeper)
            rank.status = -signal.SIGKILL if rank.status is None else rank.status
        if (rank.status or rank.error) and rank not in self._failed:
            self._failed.append(rank)

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._read(*key.data) if key.data else self._accept()
        while self._signals and sum(rank.pid is not None for rank in self.ranks) == self.count:
            number = self._signals.pop(0)
            for rank in self.ranks:
                rank.send_signal(number)

    def _explain(self) -> tuple[int, str]:
        deadline, asked = time.monotonic() + STACK_SECONDS, [rank for rank in self.ranks if rank.status is None]
        first = self._failed[0]
        has_timed_out = "no answer from" in (first.error or "") or (first.status == 1 and not first.error)
        for rank in asked if has_timed_out else ():
            rank.send_signal(signal.SIGUSR2)
        while (has_timed_out or first.status is None) and time.monotonic() < deadline:
            self._listen(0.05)
        # A rank that is killed says nothing, and the others' complaints about it may arrive first.
        first = next((rank for rank in self._failed if (rank.status or 0) < 0), first)
        stuck = [rank.whereabouts() for rank in asked if has_timed_out and rank.status is None and not rank.error]
        lines = [f"rank {first.rank} {first.ending()}", *filter(None, stuck)]
        status = first.status or 1
        return status if status > 0 else 128 - status, "\n".join(f"megac launch: {line}" for line in lines)

    def wait(self, starters: Sequence["subprocess.Popen[bytes]"]) -> tuple[int, str | None]:
        """The job's status, and unless that is 0, what went wrong."""
        while not self._failed:
            if sum(rank.status == 0 for rank in self.ranks) == self.count:
                return 0, None
            if len(self.ranks) < self.count and any(starter.poll() is not None for starter in starters):
                return 1, f"megac launch: only {len(self.ranks)} of {self.count} ranks started"
            self._listen(0.1)
        return self._explain()
