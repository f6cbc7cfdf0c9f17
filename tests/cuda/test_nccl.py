"""How GPU ranks find each other, what they exchange, and how they end when one of them fails."""

import os
import time
from importlib import import_module

import pytest
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_gpu_ranks, needs_simulator

import megac
from megac import launch_env
from megac.distributed import backends
from megac.distributed.comm import Collective

pytestmark = pytest.mark.cuda

TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


def init_world(timeout=120):
    megac.set_device("cuda")
    return backends.init_world(timeout)


def collectives_under(launcher):
    """Keeps only the variables that this launcher would set, and adds some with which NCCL would not start."""
    rank, port = launch_env.rank(), os.environ["MASTER_PORT"]
    os.environ["NCCL_COMM_BLOCKING"] = "0"
    if launcher == "mpiexec":
        import_module("mpi4py.MPI")
    if launcher == "NCCL_COMM_ID":
        os.environ |= {"NCCL_COMM_ID": f"localhost:{port}", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": ""}
    elif launcher != "torchrun":
        for name in TORCHRUN:
            del os.environ[name]
    if launcher == "srun":
        os.environ |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_ID": port}
        os.environ |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_STEP_NUM_NODES": "1"}
    group, found = init_world(), []
    for dtype in (megac.float32, megac.bfloat16, megac.float16, megac.int64):
        x = megac.tensor([rank + 1, 4]).to(dtype).to("cuda")
        results = group.all_reduce(x), group.all_reduce(x, "max"), group.all_gather(x), group.broadcast(x, 1)
        found.append([result.tolist() for result in results])
    return group.rank, found, group.all_gather_object("é" * rank)


@needs_gpu_ranks
@pytest.mark.parametrize("launcher", ["torchrun", "srun", "NCCL_COMM_ID", pytest.param("mpiexec", marks=needs_mpi)])
def test_ranks_connect_under_each_launchers_variables(launcher):
    expected = [[[3, 8], [2, 4], [1, 4, 2, 4], [2, 4]]] * 4
    assert on_ranks(2, collectives_under, launcher) == [(rank, expected, ["", "é"]) for rank in range(2)]


def with_rank_1_asleep(fault):
    """Only rank 0's own exit can end this job before the sleep does."""
    group = None if fault == "startup" else init_world()
    if launch_env.rank() == 1:
        time.sleep(1000)
    if group is None:
        init_world(timeout=1)
    x = megac.ones(4)
    if fault == "raise":
        group.start(Collective.ALL_REDUCE_SUM, x, x)
        raise ZeroDivisionError("with a transfer in flight")
    if fault == "remote error":
        os.environ["CUDASIM_NCCL_FAULT"] = "0"
    with group.with_timeout(1 if fault == "timeout" else 1000):
        group.all_reduce(x).numpy()


@needs_gpu_ranks
@pytest.mark.parametrize(
    "fault, message",
    [
        ("startup", "(?s)no answer from ranks \\[1\\] within 1 s, in startup.*rank 1 is stuck at"),
        (
            "timeout",
            "(?s)rank 0 failed: no answer within 1 s in all-reduce among ranks 0, 1.*rank 0 timed out.*rank 1 is stuck",
        ),
        ("raise", "ZeroDivisionError: with a transfer in flight"),
        pytest.param(
            "remote error", "rank 0 failed: remote error in all-reduce among ranks 0, 1", marks=needs_simulator
        ),
    ],
    ids=["startup", "timeout", "raise", "remote error"],
)
def test_a_failing_rank_exits_without_calling_nccl(fault, message):
    """The stand-in has no ncclCommAbort, and its ncclCommDestroy waits for the other ranks."""
    with pytest.raises(AssertionError, match=message):
        on_ranks(2, with_rank_1_asleep, fault)
