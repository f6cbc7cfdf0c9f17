"""The MPI backend, for CPU ranks: each collective is one of MPI's non-blocking calls, and waits yield the CPU."""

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
from megac.distributed.comm import Collective, timeout_error
from megac.distributed.supervisor import mpich_files

# A wait polls without sleeping for this long, because large messages make progress only while both ranks poll.
BUSY_SECONDS = 0.05


@dataclass
class Request:
    name: str
    handle: MPI.Request
    copy: tuple[NDArray[Any], NDArray[Any]] | None = None  # (destination, source), made once it has completed


class Communicator:
    """Implements mg_communicator of kernels/collectives.h. Buffers arrive as memoryviews."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def info(self) -> tuple[int, int, bool]:
        """The rank, the size, and whether buffers must be on the GPU."""
        return self.comm.rank, self.comm.size, False

    def split(self, colors: list[int], name: str, timeout: float) -> "Communicator":
        self.wait(Request("creating a group", self.comm.Ibarrier()), timeout)  # Split itself has no timeout
        return Communicator(MPI.Intracomm(self.comm.Split(colors[self.comm.rank], self.comm.rank)))

    def start(self, number: int, dtype: DType, source: Any, out: Any, peer: int) -> Request:
        kind, comm, copy = Collective(number), self.comm, None
        if kind is Collective.SEND:
            handle = comm.Isend(source, peer)
        elif kind is Collective.RECV:
            handle = comm.Irecv(out, peer)
        elif kind is Collective.BROADCAST:
            handle = comm.Ibcast(out, peer)
        elif kind is Collective.ALL_TO_ALL:
            handle = comm.Ialltoall(source, out)
        else:
            element = np.uint8 if kind is Collective.ALL_GATHER else dtype
            source, out = np.frombuffer(source, element), np.frombuffer(out, element)
            in_place = np.may_share_memory(source, out)
            if kind is Collective.ALL_GATHER:
                handle = comm.Iallgather(MPI.IN_PLACE if in_place else source, out)
            elif kind is Collective.REDUCE_SCATTER:
                copy = (out, np.empty_like(out)) if in_place else None  # MPI.IN_PLACE would write to chunk 0
                handle = comm.Ireduce_scatter_block(source, copy[1] if copy else out)
            else:
                op = MPI.SUM if kind is Collective.ALL_REDUCE_SUM else MPI.MAX
                handle = comm.Iallreduce(MPI.IN_PLACE if in_place else source, out, op)
        return Request(kind.name.removesuffix("_SUM").removesuffix("_MAX").lower().replace("_", "-"), handle, copy)

    def start_uneven_all_to_all(self, source: Any, out: Any, row_bytes: int, sent: bytes, received: bytes) -> Request:
        """The counts are int64. They stay counts of rows, because many MPIs cannot count more than 2^31 bytes."""
        row = MPI.BYTE.Create_contiguous(row_bytes).Commit()
        sides = (source, sent), (out, received)
        buffers = [(data or bytearray(), np.frombuffer(counts, np.int64).tolist(), row) for data, counts in sides]
        handle = self.comm.Ialltoallv(*buffers)
        row.Free()
        return Request("all-to-all", handle)

    def wait(self, request: Request, timeout: float) -> None:
        started = time.monotonic()
        while not request.handle.Test():
            waited = time.monotonic() - started
            if waited > timeout:
                ranks = self.comm.group.Translate_ranks(None, MPI.COMM_WORLD.group)
                raise timeout_error(f"no answer from ranks {ranks} within {timeout:g} s, in {request.name}")
            if waited < BUSY_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 1000, 0.005))
        if request.copy:
            np.copyto(*request.copy)


def _abort_at_exit() -> None:
    """Makes this rank call MPI_Abort when it exits. In MPI_Finalize it would wait for ranks that wait for it."""
    set_abort_status(1)


def connect() -> Communicator:
    """The world's communicator. From now on, an uncaught exception on one rank ends the whole job."""
    if MPI.COMM_WORLD.size != launch_env.size():
        raise DeviceError(
            f"{launch_env.launcher()} started {launch_env.size()} ranks, but MPI sees {MPI.COMM_WORLD.size}; "
            "start CPU ranks with megac launch, with the mpiexec of mpi4py's MPI, or with srun --mpi=pmi2"
        )
    previous_hook = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print(f"megac: rank {launch_env.rank()} failed:", file=sys.stderr)
        previous_hook(kind, error, trace)
        _abort_at_exit()

    sys.excepthook = report_and_abort
    launch_env.failure_hooks.append(_abort_at_exit)
    world = MPI.COMM_WORLD.Dup()
    world.Barrier()
    # All ranks have mapped these files by now. Once they are unlinked, no crash can leave them behind.
    for path in mpich_files(os.getpid()):
        path.unlink(missing_ok=True)
    return Communicator(world)
