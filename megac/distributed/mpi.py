"""The engine for CPU ranks: the core's collectives as MPI's non-blocking calls, with waits that yield the core."""

import os
import sys
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

from megac import launch_env
from megac._C import DeviceError
from megac.core.dtypes import DType
from megac.distributed.comm import Collective
from megac.distributed.supervisor import mpich_files

# A wait polls without sleeping for this long. Large messages move only while both ends poll.
BUSY_SECONDS = 0.05


@dataclass
class Request:
    what: str
    handle: MPI.Request
    copy: tuple[NDArray[Any], NDArray[Any]] | None = None  # (to, from), once it has ended


class Communicator:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def place(self) -> tuple[int, int, bool]:
        """The rank, the size, and whether buffers lie on the GPU."""
        return self.comm.rank, self.comm.size, False

    def split(self, color: int, timeout: float) -> "Communicator":
        self.wait(Request("forming a group", self.comm.Ibarrier()), timeout)  # Split itself would wait for ever
        return Communicator(MPI.Intracomm(self.comm.Split(color, self.comm.rank)))

    def start(self, number: int, dtype: DType, source: Any, out: Any, peer: int) -> Request:
        kind, comm, copy = Collective(number), self.comm, None
        if kind is Collective.SEND:
            handle = comm.Isend(source, peer)
        elif kind is Collective.RECV:
            handle = comm.Irecv(out, peer)
        elif kind is Collective.BROADCAST:
            handle = comm.Ibcast(out, peer)
        else:
            unit = np.uint8 if kind is Collective.ALL_GATHER else dtype
            source, out = np.frombuffer(source, unit), np.frombuffer(out, unit)
            in_place = np.may_share_memory(source, out)
            if kind is Collective.ALL_GATHER:
                handle = comm.Iallgather(MPI.IN_PLACE if in_place else source, out)
            elif kind is Collective.REDUCE_SCATTER:
                copy = (out, np.empty_like(out)) if in_place else None  # MPI's own in-place form writes at the start
                handle = comm.Ireduce_scatter_block(source, copy[1] if copy else out)
            else:
                op = MPI.SUM if kind is Collective.ALL_REDUCE_SUM else MPI.MAX
                handle = comm.Iallreduce(MPI.IN_PLACE if in_place else source, out, op)
        return Request(kind.name.lower().replace("_", "-"), handle, copy)

    def wait(self, request: Request, timeout: float) -> None:
        began = time.monotonic()
        while not request.handle.Test():
            waited = time.monotonic() - began
            if waited > timeout:
                ranks = self.comm.group.Translate_ranks(None, MPI.COMM_WORLD.group)
                raise DeviceError(f"no answer from ranks {ranks} within {timeout:g} s, in {request.what}")
            if waited < BUSY_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 1000, 0.005))
        if request.copy:
            np.copyto(*request.copy)


def _abort_at_exit() -> None:
    """Has this rank end the whole job when it exits; it would otherwise wait for the others, and they for it."""
    set_abort_status(1)


def connect() -> Communicator:
    if MPI.COMM_WORLD.size != launch_env.size():
        raise DeviceError(
            f"{launch_env.launcher()} started {launch_env.size()} ranks, but MPI sees {MPI.COMM_WORLD.size}; "
            "start CPU ranks with megac launch, with the mpiexec of mpi4py's MPI, or with srun --mpi=pmi2"
        )
    report = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print(f"megac: rank {launch_env.rank()} failed:", file=sys.stderr)
        report(kind, error, trace)
        _abort_at_exit()

    sys.excepthook = report_and_abort
    launch_env.failure_hooks.append(_abort_at_exit)
    everyone = MPI.COMM_WORLD.Dup()
    everyone.Barrier()
    for path in mpich_files(os.getpid()):  # all ranks have mapped it by now, and no way of ending can leave it behind
        path.unlink(missing_ok=True)
    return Communicator(everyone)
