"""What the launcher told this process: how many ranks there are, and which one it is."""

import os

# Each launcher's variables for the size, the rank and the rank within the node. The first launcher found counts, so
# that torchrun or mpiexec inside a Slurm job wins over srun.
_LAUNCHERS = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "hydra": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}


def launcher() -> str | None:
    return next((name for name, (size, rank, _) in _LAUNCHERS.items() if {size, rank} <= os.environ.keys()), None)


def _read(index: int, alone: int) -> int:
    name = launcher()
    return (
        int(os.environ.get(_LAUNCHERS[name][index], os.environ.get(_LAUNCHERS["srun"][index], alone)))
        if name
        else alone
    )


def size() -> int:
    return _read(0, 1)


def rank() -> int:
    return _read(1, 0)


def local_rank() -> int:
    return _read(2, 0)
