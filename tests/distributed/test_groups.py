"""The grid of ranks, and collectives on real ones."""

import json
import os

import numpy as np
import pytest
from support.jobs import MEGATRON
from support.ranks import needs_mpi, on_ranks

import megac
from megac import _C, launch_env, mpu, tensor_parallel

AXES = {"tp": "t", "cp": "c", "dp": "d", "pp": "p", "dp-cp": "dc", "tp-pp": "tp"}


@pytest.mark.parametrize("case", json.loads((MEGATRON / "rank_groups.json").read_text()))
def test_the_groups_are_megatrons(case):
    size = case["tp"] * case["cp"] * case["dp"] * case["pp"]
    sizes = case["tp"], case["cp"], case["pp"], case["order"].endswith("dp")
    grids = [_C.ParallelState(rank, size, *sizes) for rank in range(size)]
    for name, groups in case["groups"].items():
        assert sorted({tuple(grid.ranks(AXES[name])) for grid in grids}) == sorted(map(tuple, groups))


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
    assert all(f" {half} thread" in description for description in on_ranks(2, described))


def described():
    return megac.describe_device("cpu")


def collectives():
    mpu.initialize_model_parallel(2, 2)
    everyone, found = mpu.get_world_group(), {}
    groups = mpu.get_tensor_model_parallel_group(), mpu.get_pipeline_model_parallel_group(), mpu.get_embedding_group()
    found["groups"] = [group.ranks for group in groups]
    for dtype in (megac.float32, megac.bfloat16, megac.float16, megac.int64):
        x = megac.tensor([everyone.rank, 1]).to(dtype)
        results = (
            everyone.all_reduce(x),
            everyone.all_reduce(x, "max"),
            everyone.all_gather(x),
            everyone.broadcast(x, 2),
        )
        assert all(result.dtype == dtype for result in results)
        found[np.dtype(dtype).name] = [result.tolist() for result in results]
    found["objects"] = everyone.all_gather_object("é" * everyone.rank * 5)
    data = {"text": np.full((2, 3), everyone.rank)} if groups[0].rank == 0 else None
    found["data"] = mpu.broadcast_data(["text"], data, megac.int64)["text"].tolist()
    with tensor_parallel.get_cuda_rng_tracker().fork():
        found["forked"] = megac.randn(1).item()
    found["common"] = megac.randn(1).item()
    return found


@needs_mpi
def test_collectives_on_four_ranks():
    results = on_ranks(4, collectives)
    for rank, found in enumerate(results):
        first = rank // 2 * 2
        assert found["groups"] == [[first, first + 1], *[[rank % 2, rank % 2 + 2]] * 2]
        for dtype in ("float32", "bfloat16", "float16", "int64"):
            assert found[dtype] == [[6, 4], [3, 1], [0, 1, 1, 1, 2, 1, 3, 1], [2, 1]]
        assert found["objects"] == ["é" * 5 * n for n in range(4)]
        assert found["data"] == [[first] * 3] * 2
    assert results[0]["forked"] != results[1]["forked"]
    assert results[0]["common"] == results[1]["common"]


def test_a_collective_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"cannot turn float32 \[3\] into float32 \[2\]"):
        mpu.get_world_group().start(0, megac.zeros(2), megac.zeros(3))
