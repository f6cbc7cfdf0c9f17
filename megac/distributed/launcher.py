"""Starts a node's ranks with torchrun's variables, forwards signals to them, and explains the first failure.

Each rank runs under a supervisor process (supervisor.py). The launcher learns of a rank in three ways: from JSON
messages on a socket, from the rank's CommFlags in shared memory, and from the stack that it dumps on SIGUSR2.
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

from megac import launch_env
from megac._C import CommFlag
from megac.distributed import supervisor
from megac.distributed.mpi_startup import find_mpiexec, start_mpiexec

STACK_DUMP_SECONDS = 0.5
EXIT_GRACE_SECONDS = 10


@dataclass(frozen=True)
class LaunchConfig:
    nproc_per_node: int
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None
    run_id: str | None = None


def launch(config: LaunchConfig, program: Sequence[str]) -> int:
    """Runs `python PROGRAM...` on this node's ranks. Prints the first failure, and returns the job's exit code."""
    environment = _job_environment(config)
    with Monitor(offers_mpi=config.nnodes == 1 and config.nproc_per_node > 1) as monitor:
        for local_rank in range(config.nproc_per_node):
            rank = config.node_rank * config.nproc_per_node + local_rank
            monitor.start(rank, program, environment | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)})
        exit_code, explanation = monitor.wait()
    if explanation:
        print(explanation, file=sys.stderr)
    return exit_code


def _job_environment(config: LaunchConfig) -> dict[str, str]:
    """This process's environment, with those of torchrun's variables that are the same for all ranks of the node."""
    is_one_node = config.nnodes == 1
    default_run_id = uuid.uuid4() if is_one_node else os.environ.get("SLURM_JOB_ID", "none")
    variables = {
        "WORLD_SIZE": config.nnodes * config.nproc_per_node,
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_RANK": config.node_rank,
        "MASTER_ADDR": config.master_addr,
        "MASTER_PORT": config.master_port or (_free_port() if is_one_node else 29500),
        "TORCHELASTIC_RUN_ID": config.run_id or default_run_id,
    }
    return dict(os.environ) | {name: str(value) for name, value in variables.items()}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Rank:
    """What the launcher knows of one rank."""

    rank: int
    supervisor: "subprocess.Popen[bytes]"
    stack_file: IO[bytes]
    flags_file: IO[bytes]
    partial_message: bytes = b""
    # The messages of the supervisor and of the rank set these fields:
    pid: int | None = None
    wants_mpi: bool = False
    has_mpi: bool = False
    has_finished: bool = False  # its program has returned, though the process may wait for the others as it exits
    error: str | None = None
    exit_code: int | None = None  # negative for a signal

    def has_flag(self, flag: CommFlag) -> bool:
        return os.pread(self.flags_file.fileno(), 1, flag) != b"\0"

    def request_stack_dump(self) -> None:
        if self.pid and self.exit_code is None and not self.has_finished:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR2)

    def describe_failure(self) -> str:
        if self.error:
            return "failed: " + self.error.removeprefix("megac: error: ").removeprefix(f"rank {self.rank}: ")
        if self.exit_code is not None and self.exit_code < 0:
            hint = ", as the system does when memory runs out" if self.exit_code == -signal.SIGKILL else ""
            return f"was killed by {signal.Signals(-self.exit_code).name}{hint}"
        if self.has_flag(CommFlag.TIMED_OUT):
            return "timed out waiting for other ranks"
        return f"exited with status {self.exit_code}"

    def describe_hang(self) -> str | None:
        """Why the others wait for this rank, once it has dumped its stack. None if it is itself waiting, or gone."""
        if self.has_finished:
            return f"rank {self.rank} had already reached the end of its program"
        if self.exit_code is not None:
            return None
        self.stack_file.seek(0)
        frames = self.stack_file.read().decode(errors="replace").splitlines()[1:]
        if not frames:
            return f"rank {self.rank} is frozen: it does not answer signals"
        if any(map(self.has_flag, CommFlag)):
            return None
        return f"rank {self.rank} is stuck at {frames[0].strip()}"


class Monitor(ExitStack):
    """Watches the ranks. Its exit closes the supervisors' sockets, and they then kill whatever is left of their ranks.

    It creates no file on disk, so nothing is left behind if the launcher is killed.
    """

    def __init__(self, offers_mpi: bool) -> None:
        super().__init__()
        self._ranks: list[Rank] = []
        self._failed: list[Rank] = []  # in the order in which they were found
        self._mpi_job_id = uuid.uuid4().hex if offers_mpi else ""
        self._mpiexec: subprocess.Popen[bytes] | None = None
        self._mpiexec_log = self._memory_file()
        self._signals: list[int] = []  # received, and not yet forwarded
        for number in supervisor.FORWARDED_SIGNALS:
            self.callback(signal.signal, number, signal.signal(number, lambda got, _: self._signals.append(got)))
        self._processes = self.enter_context(ExitStack())  # waited for once all sockets are closed
        self._selector = self.enter_context(selectors.DefaultSelector())

    def _memory_file(self) -> IO[bytes]:
        return self.enter_context(open(os.memfd_create("megac"), "w+b"))

    def start(self, rank: int, program: Sequence[str], environment: dict[str, str]) -> None:
        ours, theirs = map(self.enter_context, socket.socketpair())
        stack_file, flags_file = self._memory_file(), self._memory_file()
        flags_file.truncate(len(CommFlag))
        # A path, unlike a descriptor, also reaches a training script that the rank's program runs as a child.
        flags_path = f"{os.path.realpath('/proc/self')}/fd/{flags_file.fileno()}"
        descriptors = theirs.fileno(), stack_file.fileno()
        process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, *map(str, descriptors), self._mpi_job_id, *program],
            env=environment | {launch_env.COMM_FLAGS_VARIABLE: flags_path},
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        self._processes.callback(_wait_or_kill, process)
        self._ranks.append(Rank(rank, process, stack_file, flags_file))
        self._selector.register(ours, selectors.EVENT_READ, (ours, self._ranks[-1]))

    def wait(self) -> tuple[int, str | None]:
        """The job's exit code, and unless that is 0, what went wrong."""
        while not self._failed:
            if all(rank.exit_code == 0 for rank in self._ranks):
                return 0, None
            if problem := self._provide_mpi():
                return 1, f"megac launch: {problem}"
            self._poll(0.1)
        return self._explain_failure()

    def _poll(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._read_messages(*key.data)
        while self._signals and all(rank.pid for rank in self._ranks):
            number = self._signals.pop(0)
            for rank in self._ranks:
                rank.supervisor.send_signal(number)

    def _read_messages(self, connection: socket.socket, rank: Rank) -> None:
        data = b""
        with suppress(ConnectionError):
            data = connection.recv(1 << 16)
        *lines, rank.partial_message = (rank.partial_message + data).split(b"\n")
        for line in lines:
            vars(rank).update(json.loads(line))
        if not data:
            self._selector.unregister(connection)
            rank.exit_code = -signal.SIGKILL if rank.exit_code is None else rank.exit_code
        if (rank.exit_code or rank.error) and rank not in self._failed:
            self._failed.append(rank)

    def _provide_mpi(self) -> str | None:
        """Starts mpiexec once all ranks wait for it. Returns what went wrong, if anything did."""
        if not self._mpiexec and all(rank.wants_mpi for rank in self._ranks):
            if not (mpiexec := find_mpiexec()):
                return "CPU ranks need MPI, and there is no mpiexec: pip install 'megac[mpi]'"
            self._mpiexec = start_mpiexec(mpiexec, self._mpi_job_id, len(self._ranks), self._mpiexec_log)
            self._processes.callback(_wait_or_kill, self._mpiexec)
        if self._mpiexec and self._mpiexec.poll() and not all(rank.has_mpi for rank in self._ranks):
            self._mpiexec_log.seek(0)
            return f"mpiexec failed:\n{self._mpiexec_log.read().decode(errors='replace').rstrip()}"
        return None

    def _explain_failure(self) -> tuple[int, str]:
        """Names the rank that failed first and, if it timed out, the ranks that it was waiting for."""
        deadline = time.monotonic() + STACK_DUMP_SECONDS
        first = self._failed[0]
        has_timed_out = first.has_flag(CommFlag.TIMED_OUT)
        suspects = [rank for rank in self._ranks if has_timed_out and not rank.exit_code]
        for rank in suspects:
            rank.request_stack_dump()
        while (has_timed_out or first.exit_code is None) and time.monotonic() < deadline:
            self._poll(0.05)
        # A killed rank sends no error, and the errors that its death causes in other ranks may arrive first. So it is
        # the cause, unless it was already exiting, or died of our own SIGUSR2.
        killed = [rank for rank in self._failed if (rank.exit_code or 0) < 0 and not rank.has_finished]
        first = next((rank for rank in killed if rank not in suspects or rank.exit_code != -signal.SIGUSR2), first)
        hangs = [rank.describe_hang() for rank in suspects if rank is not first and not rank.error]
        lines = [f"rank {first.rank} {first.describe_failure()}", *filter(None, hangs)]
        exit_code = first.exit_code or 1
        return exit_code if exit_code > 0 else 128 - exit_code, "\n".join(f"megac launch: {line}" for line in lines)


def _wait_or_kill(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.wait(EXIT_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
