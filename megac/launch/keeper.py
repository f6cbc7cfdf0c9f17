"""Runs one rank as a child, and tells the launcher how it ended: keeper.py FOLDER, where the launcher has put its
socket and the program to run.

It is run as a file and imports nothing of megac's, so that it forks while it is still small. Each message to the
launcher is one line of JSON. The keeper outlives its rank until the launcher hangs up: mpiexec would otherwise kill
the other ranks before anyone knew which had failed first.
"""

import ctypes
import faulthandler
import json
import os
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


def keep(launcher: socket.socket, rank: int, child: int, gate: int) -> NoReturn:
    def report_the_end() -> None:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # not reaped, so its group's number stays its own
        assert ended is not None
        tell(launcher, status=ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os.kill(child, received))
    tell(launcher, rank=rank, pid=child)
    os.close(gate)
    reporter = threading.Thread(target=report_the_end, daemon=True)
    reporter.start()
    with suppress(OSError):
        launcher.recv(1)
    os.killpg(child, signal.SIGKILL)
    reporter.join()  # or its wait could find the child reaped
    os.waitpid(child, 0)
    os._exit(0)


def main(folder: Path) -> None:
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(str(folder / "socket"))
    *streams, stack_file = socket.recv_fds(launcher, 1, 4)[1]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if "RANK" not in os.environ:
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    held_back, gate = os.pipe()  # the rank starts once the launcher knows of it
    if child := os.fork():
        os.setpgid(child, child)
        keep(launcher, int(os.environ["RANK"]), child, gate)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.close(gate)
    os.read(held_back, 1)
    os.close(held_back)
    faulthandler.register(signal.SIGUSR2, stack_file, all_threads=False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    run(launcher, json.loads((folder / "program").read_text()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
