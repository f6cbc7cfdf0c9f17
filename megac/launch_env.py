"""The world size and this process's rank, from the environment variables of whichever launcher started it."""

import math
import os
from collections.abc import Callable

# Each launcher's variables for the world size, the rank and the local rank. The first launcher found is used, so
# that torchrun or mpiexec inside a Slurm job wins over srun.
_LAUNCHERS = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "hydra": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

# `megac launch` sets this to the path of the file in which a rank keeps its CommFlags.
COMM_FLAGS_VARIABLE = "MEGAC_COMM_FLAGS_FILE"

failure_hooks: list[Callable[[], None]] = []  # what a backend must do before this rank exits with an error


def _is_interactive_srun() -> bool:
    """After `srun -n 8 --pty bash`, task 0 alone runs what is typed. Its shell gives each command a process group."""
    task = os.environ.get("SLURM_TASK_PID")
    return "SLURM_PTY_PORT" in os.environ and str(os.getsid(0)) == task != str(os.getpgrp())


def launcher() -> str | None:
    found = next((name for name, (size, rank, _) in _LAUNCHERS.items() if {size, rank} <= os.environ.keys()), None)
    return None if found == "srun" and _is_interactive_srun() else found


def _read(index: int, default: int) -> int:
    """Falls back on Slurm's variables, because under srun with MPI only Slurm gives the local rank."""
    names = [_LAUNCHERS[source][index] for source in (launcher(), "srun") if source and launcher()]
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def size() -> int:
    return _read(0, 1)


def rank() -> int:
    return _read(1, 0)


def local_rank() -> int:
    return _read(2, 0)


def local_size() -> int:
    """The number of ranks on this node. Under srun, it is the mean over the nodes, rounded up."""
    given = next(filter(None, map(os.environ.get, _LOCAL_SIZES)), None)
    if given or "SLURM_STEP_NUM_NODES" not in os.environ:
        return int(given or 1)
    return math.ceil(size() / int(os.environ["SLURM_STEP_NUM_NODES"]))


def is_one_node() -> bool | None:
    """None if the launcher does not say."""
    is_known = any(map(os.environ.get, (*_LOCAL_SIZES, "SLURM_STEP_NUM_NODES")))
    return local_size() == size() if is_known else None


def set_default_num_threads() -> None:
    """By default, a node's ranks divide the launcher's cores. A pinned rank gets no more threads than it has cores."""
    if local_size() > 1 and "OMP_NUM_THREADS" not in os.environ:
        own, shared = (len(os.sched_getaffinity(process)) for process in (0, os.getppid()))
        os.environ.setdefault("MEGAC_NUM_THREADS", str(max(min(shared // local_size(), own), 1)))
