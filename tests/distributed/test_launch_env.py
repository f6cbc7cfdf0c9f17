"""The rank, the world size and the number of threads, from each launcher's environment variables."""

import os

import pytest
from support.ranks import needs_mpi, on_ranks

import megac
from megac import launch_env


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, (1, 0, 0)),
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}, (1, 0, 0)),
        ({"SLURM_STEP_NUM_TASKS": 16, "SLURM_PROCID": 9, "SLURM_LOCALID": 1}, (16, 9, 1)),
        ({"PMI_SIZE": 16, "PMI_RANK": 9, "SLURM_LOCALID": 1}, (16, 9, 1)),
        ({"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "WORLD_SIZE": 8, "RANK": 6, "LOCAL_RANK": 2}, (8, 6, 2)),
        ({"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 1}, (4, 3, 1)),
    ],
)
def test_each_launchers_variables_are_read(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    assert (launch_env.size(), launch_env.rank(), launch_env.local_rank()) == expected


@pytest.mark.parametrize(
    "variables, own_cores, threads",
    [
        ({}, 32, None),
        ({"WORLD_SIZE": 8, "RANK": 0, "LOCAL_WORLD_SIZE": 4}, 32, "8"),
        ({"WORLD_SIZE": 64, "RANK": 0, "LOCAL_WORLD_SIZE": 64}, 32, "1"),
        ({"WORLD_SIZE": 4, "RANK": 0, "LOCAL_WORLD_SIZE": 4, "MEGAC_NUM_THREADS": 3}, 32, "3"),
        ({"WORLD_SIZE": 4, "RANK": 0, "LOCAL_WORLD_SIZE": 4, "OMP_NUM_THREADS": 3}, 32, None),
        ({"PMI_SIZE": 4, "PMI_RANK": 0, "MPI_LOCALNRANKS": 4}, 8, "8"),
        ({"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}, 4, "4"),
        ({"SLURM_STEP_NUM_TASKS": 7, "SLURM_PROCID": 0, "SLURM_STEP_NUM_NODES": 2}, 32, "8"),
    ],
)
def test_the_ranks_of_a_node_share_its_32_cores(monkeypatch, variables, own_cores, threads):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(32 if process else own_cores))
    launch_env.set_default_num_threads()
    assert os.environ.get("MEGAC_NUM_THREADS") == threads


@needs_mpi
def test_two_launched_ranks_take_half_the_cores_each(monkeypatch):
    for name in ("MEGAC_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    half = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert all(f" {half} thread" in description for description in on_ranks(2, describe_cpu))


def describe_cpu():
    return megac.describe_device("cpu")
