"""Runs one rank as a child, and tells the launcher how it ended: keeper.py SOCKET STACK_FILE JOB PROGRAM..., where the
first two are file descriptors.

It is run as a file and imports nothing of megac's, so that it forks while it is still small. Each message to the
launcher is one line of JSON. When the launcher hangs up or dies, the keeper kills the rank and cleans up after it.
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
FORWARDED = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1


def tell(launcher: socket.socket, **message: object) -> None:
    with suppress(OSError):
        launcher.sendall(json.dumps(message).encode() + b"\n")


def fail(launcher: socket.socket, status: int, error: str | None) -> NoReturn:
    """Skips the usual exit, in which MPI or NCCL would wait for the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    tell(launcher, error=error)
    os._exit(status)


def mpich_files(pid: int) -> set[Path]:
    """The files of shared memory that MPICH has made for a live process. It removes them only after a clean exit."""
    with suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        return set(map(Path, re.findall(r" (/dev/shm/mpich_\w+)$", maps, re.MULTILINE)))
    return set()


class MpiOnImport:
    """An import hook that finds nothing. Before MPI is first loaded, it has the launcher start mpiexec."""

    def __init__(self, launcher: socket.socket, job: str) -> None:
        self.launcher, self.job, self.rank = launcher, job, os.environ["RANK"]

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI" and self.job:
            from megac.distributed.mpi_startup import take_over_from_proxy

            job, self.job = self.job, ""
            take_over_from_proxy(job, self.rank, lambda: tell(self.launcher, wants_mpi=True))
            tell(self.launcher, has_mpi=True)


def run(launcher: socket.socket, words: list[str]) -> None:
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int) and end.code:
            fail(launcher, end.code, None)
        if end.code:
            fail(launcher, 1, str(end.code))
    except KeyboardInterrupt:
        fail(launcher, 130, "interrupted")
    except BaseException:
        fail(launcher, 1, traceback.format_exc().rstrip())
    tell(launcher, has_finished=True)


def keep(launcher: socket.socket, child: int, gate: int) -> NoReturn:
    def report_the_end() -> None:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # not reaped, so its group's number stays its own
        assert ended is not None
        tell(launcher, status=ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def send_signal(number: int, _: object = None) -> None:
        files.update(mpich_files(child))
        os.kill(child, number)

    files: set[Path] = set()
    for number in FORWARDED:
        signal.signal(number, send_signal)
    tell(launcher, pid=child)
    os.close(gate)
    reporter = threading.Thread(target=report_the_end, daemon=True)
    reporter.start()
    with suppress(OSError):
        launcher.recv(1)
    os.kill(child, signal.SIGSTOP)  # so that it makes no more files
    files.update(mpich_files(child))
    os.killpg(child, signal.SIGKILL)
    reporter.join()  # or its wait could find the child reaped
    for path in files:
        path.unlink(missing_ok=True)
    os.waitpid(child, 0)
    os._exit(0)


def main(launcher: socket.socket, stack_file: int, job: str, program: list[str]) -> None:
    for descriptor in (launcher.fileno(), stack_file):
        os.set_inheritable(descriptor, False)
    held_back, gate = os.pipe()  # the rank starts once the launcher knows of it
    if child := os.fork():
        os.setpgid(child, child)
        keep(launcher, child, gate)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.close(gate)
    os.read(held_back, 1)
    os.close(held_back)
    faulthandler.register(signal.SIGUSR2, stack_file, all_threads=False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.meta_path.insert(0, MpiOnImport(launcher, job))
    run(launcher, program)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
