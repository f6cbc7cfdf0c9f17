"""The launcher's side: runs the keepers, passes signals on, and explains the first failure.

Starts a node's ranks, each under a keeper, with torchrun's variables.
"""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

from megac.distributed import supervisor
from megac.distributed.mpi_startup import find_mpiexec, start_mpiexec

STACK_SECONDS = 0.5  # for the ranks to write down where they are
SECONDS_TO_END = 10
_WAITING_IN = ("mpi", "backends", "comm", "pipeline")  # modules of megac.distributed


@dataclass
class Rank:
    rank: int
    supervisor: "subprocess.Popen[bytes]"
    stack_file: IO[bytes]
    unread: bytes = b""
    # What the keeper and the rank have told:
    pid: int | None = None
    wants_mpi: bool = False
    has_mpi: bool = False
    has_finished: bool = False  # its program has, though the process may wait for the others as it exits
    error: str | None = None
    status: int | None = None  # negative for a signal

    def ask_whereabouts(self) -> None:
        if self.pid and self.status is None and not self.has_finished:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR2)

    def ending(self) -> str:
        if self.error:
            return "failed: " + self.error.removeprefix("megac: error: ").removeprefix(f"rank {self.rank}: ")
        if self.status is not None and self.status < 0:
            hint = ", as the system does when memory runs out" if self.status == -signal.SIGKILL else ""
            return f"was killed by {signal.Signals(-self.status).name}{hint}"
        return f"exited with status {self.status}"

    def whereabouts(self) -> str | None:
        """After SIGUSR2. None if it is only waiting for other ranks."""
        if self.has_finished:
            return f"rank {self.rank} had already reached the end of its program"
        if self.status is not None:
            return None
        self.stack_file.seek(0)
        frames = [line.strip() for line in self.stack_file.read().decode(errors="replace").splitlines()[1:]]
        if not frames:
            return f"rank {self.rank} is frozen: it does not answer signals"
        if any(f"distributed/{name}.py" in frame for name in _WAITING_IN for frame in frames):
            return None
        return f"rank {self.rank} is stuck at {frames[0]}"


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("megac"), "w+b")


def _end(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.wait(SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Monitor(ExitStack):
    """Leaving it hangs up on the keepers, which then kill whatever is left of their ranks. It makes no file."""

    def __init__(self, offers_mpi: bool) -> None:
        super().__init__()
        self._ranks: list[Rank] = []
        self._job = uuid.uuid4().hex if offers_mpi else ""
        self._mpiexec: subprocess.Popen[bytes] | None = None
        self._mpiexec_log = self.enter_context(_memory_file())
        self._signals: list[int] = []
        self._failed: list[Rank] = []
        for number in supervisor.FORWARDED:
            self.callback(signal.signal, number, signal.signal(number, lambda got, _: self._signals.append(got)))
        self._processes = self.enter_context(ExitStack())  # awaited after all have been hung up on
        self._selector = self.enter_context(selectors.DefaultSelector())

    def start(self, number: int, program: Sequence[str], environment: dict[str, str]) -> None:
        ours, theirs = map(self.enter_context, socket.socketpair())
        stack_file = self.enter_context(_memory_file())
        descriptors = theirs.fileno(), stack_file.fileno()
        command = [sys.executable, "-P", supervisor.__file__, *map(str, descriptors), self._job, *program]
        process = subprocess.Popen(command, env=environment, pass_fds=descriptors, start_new_session=True)
        theirs.close()
        self._processes.callback(_end, process)
        self._ranks.append(Rank(number, process, stack_file))
        self._selector.register(ours, selectors.EVENT_READ, (ours, self._ranks[-1]))

    def _read(self, connection: socket.socket, rank: Rank) -> None:
        data = b""
        with suppress(ConnectionError):
            data = connection.recv(1 << 16)
        *lines, rank.unread = (rank.unread + data).split(b"\n")
        for line in lines:
            vars(rank).update(json.loads(line))
        if not data:
            self._selector.unregister(connection)
            rank.status = -signal.SIGKILL if rank.status is None else rank.status
        if (rank.status or rank.error) and rank not in self._failed:
            self._failed.append(rank)

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._read(*key.data)
        while self._signals and all(rank.pid for rank in self._ranks):
            number = self._signals.pop(0)
            for rank in self._ranks:
                rank.supervisor.send_signal(number)

    def _provide_mpi(self) -> str | None:
        """Starts mpiexec once all ranks wait for it. Returns what went wrong, if anything did."""
        if not self._mpiexec and all(rank.wants_mpi for rank in self._ranks):
            if not (mpiexec := find_mpiexec()):
                return "CPU ranks need MPI, and there is no mpiexec: pip install 'megac[mpi]'"
            self._mpiexec = start_mpiexec(mpiexec, self._job, len(self._ranks), self._mpiexec_log)
            self._processes.callback(_end, self._mpiexec)
        if self._mpiexec and self._mpiexec.poll() and not all(rank.has_mpi for rank in self._ranks):
            self._mpiexec_log.seek(0)
            return f"mpiexec failed:\n{self._mpiexec_log.read().decode(errors='replace').rstrip()}"
        return None

    def _explain(self) -> tuple[int, str]:
        deadline = time.monotonic() + STACK_SECONDS
        first = self._failed[0]
        has_timed_out = "no answer from" in (first.error or "") or (first.status == 1 and not first.error)
        asked = [rank for rank in self._ranks if has_timed_out and not rank.status]
        for rank in asked:
            rank.ask_whereabouts()
        while (has_timed_out or first.status is None) and time.monotonic() < deadline:
            self._listen(0.05)
        # A rank that is killed says nothing, and the others' complaints about it may arrive first.
        # But one that was on its way out may die of the first failure, or of our own signal.
        killed = [rank for rank in self._failed if (rank.status or 0) < 0 and not rank.has_finished]
        first = next((rank for rank in killed if rank not in asked or rank.status != -signal.SIGUSR2), first)
        stuck = [rank.whereabouts() for rank in asked if rank is not first and not rank.error]
        lines = [f"rank {first.rank} {first.ending()}", *filter(None, stuck)]
        status = first.status or 1
        return status if status > 0 else 128 - status, "\n".join(f"megac launch: {line}" for line in lines)

    def wait(self) -> tuple[int, str | None]:
        """The job's status, and unless that is 0, what went wrong."""
        while not self._failed:
            if all(rank.status == 0 for rank in self._ranks):
                return 0, None
            if trouble := self._provide_mpi():
                return 1, f"megac launch: {trouble}"
            self._listen(0.1)
        return self._explain()


@dataclass(frozen=True)
class Nodes:
    ranks_each: int
    count: int = 1
    number: int = 0  # of this one
    master_address: str = "127.0.0.1"
    master_port: int | None = None
    job_id: str | None = None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _environment(nodes: Nodes) -> dict[str, str]:
    """torchrun's variables, but for each rank's own numbers."""
    is_alone = nodes.count == 1
    settings = {
        "WORLD_SIZE": nodes.count * nodes.ranks_each,
        "LOCAL_WORLD_SIZE": nodes.ranks_each,
        "GROUP_RANK": nodes.number,
        "MASTER_ADDR": nodes.master_address,
        "MASTER_PORT": nodes.master_port or (_free_port() if is_alone else 29500),
        "TORCHELASTIC_RUN_ID": nodes.job_id or (uuid.uuid4() if is_alone else os.environ.get("SLURM_JOB_ID", "none")),
    }
    return dict(os.environ) | {name: str(value) for name, value in settings.items()}


def launch(nodes: Nodes, program: Sequence[str]) -> int:
    """Runs `python PROGRAM...` on this node's ranks. Returns the job's status, after naming the first failure."""
    shared = _environment(nodes)
    with Monitor(offers_mpi=nodes.count == 1 and nodes.ranks_each > 1) as watch:
        for local in range(nodes.ranks_each):
            rank = nodes.number * nodes.ranks_each + local
            watch.start(rank, program, shared | {"RANK": str(rank), "LOCAL_RANK": str(local)})
        status, explanation = watch.wait()
    if explanation:
        print(explanation, file=sys.stderr)
    return status
