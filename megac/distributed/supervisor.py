"""Runs one rank as a child process, and reports to the launcher how it ended.

    supervisor.py SOCKET_FD STACK_FILE_FD MPI_JOB_ID PROGRAM...

It is run as a file and imports nothing of megac, so that it forks while it is still small. Each message to the launcher
is one line of JSON, which sets fields of launcher.Rank. When the launcher closes the socket or dies, the supervisor
kills the rank and removes its shared memory files.
"""

import ctypes
import faulthandler
import json
import os
import re
import runpy
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG = 1
FORWARDED_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1


def report(launcher: socket.socket, **message: object) -> None:
    with suppress(OSError):
        launcher.sendall(json.dumps(message).encode() + b"\n")


def fail(launcher: socket.socket, exit_code: int, error: str | None) -> NoReturn:
    """Reports the error and exits at once. In a normal exit, MPI or NCCL would wait for the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    report(launcher, error=error)
    os._exit(exit_code)


def mpich_files(pid: int) -> set[Path]:
    """The shared memory files that MPICH has created for a live process. It removes them only after a clean exit."""
    with suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        return set(map(Path, re.findall(r" (/dev/shm/mpich_\w+)$", maps, re.MULTILINE)))
    return set()


class MpiImportHook:
    """Asks the launcher to start mpiexec when MPI is first imported. The import itself is left to the other finders."""

    def __init__(self, launcher: socket.socket, job_id: str) -> None:
        self.launcher, self.job_id, self.rank = launcher, job_id, os.environ["RANK"]

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI" and self.job_id:
            from megac.distributed.mpi_startup import attach_to_mpiexec

            job_id, self.job_id = self.job_id, ""
            attach_to_mpiexec(job_id, self.rank, lambda: report(self.launcher, wants_mpi=True))
            report(self.launcher, has_mpi=True)


def run_program(launcher: socket.socket, program: list[str]) -> None:
    is_module = program[0] == "-m"
    sys.argv = program[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0])))
    try:
        if is_module:
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as exit_:
        if isinstance(exit_.code, int) and exit_.code:
            fail(launcher, exit_.code, None)
        if exit_.code:
            fail(launcher, 1, str(exit_.code))
    except KeyboardInterrupt:
        fail(launcher, 130, "interrupted")
    except BaseException:
        fail(launcher, 1, traceback.format_exc().rstrip())
    report(launcher, has_finished=True)


def supervise(launcher: socket.socket, child: int, gate_writer: int) -> NoReturn:
    def report_exit() -> None:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # not reaped, so that its pid is not reused
        assert ended is not None
        report(launcher, exit_code=ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def send_signal(number: int, _: object = None) -> None:
        files.update(mpich_files(child))
        os.kill(child, number)

    files: set[Path] = set()
    for number in FORWARDED_SIGNALS:
        signal.signal(number, send_signal)
    report(launcher, pid=child)
    os.close(gate_writer)
    reporter = threading.Thread(target=report_exit, daemon=True)
    reporter.start()
    with suppress(OSError):
        launcher.recv(1)
    os.kill(child, signal.SIGSTOP)  # so that it creates no more files
    files.update(mpich_files(child))
    os.killpg(child, signal.SIGKILL)
    reporter.join()  # the child must not be reaped before that thread has seen it exit
    for path in files:
        path.unlink(missing_ok=True)
    os.waitpid(child, 0)
    os._exit(0)


def main(launcher: socket.socket, stack_file: int, job_id: str, program: list[str]) -> None:
    for descriptor in (launcher.fileno(), stack_file):
        os.set_inheritable(descriptor, False)
    gate_reader, gate_writer = os.pipe()  # holds the rank back until the launcher knows its pid
    if child := os.fork():
        os.setpgid(child, child)
        supervise(launcher, child, gate_writer)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.close(gate_writer)
    os.read(gate_reader, 1)
    os.close(gate_reader)
    faulthandler.register(signal.SIGUSR2, stack_file, all_threads=False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.meta_path.insert(0, MpiImportHook(launcher, job_id))
    run_program(launcher, program)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
