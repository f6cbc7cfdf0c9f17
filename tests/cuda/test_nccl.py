"""How GPU ranks find each other, what they exchange, and how they end when one of them fails."""

import os
import time
from importlib import import_module

import pytest
from support.ranks import on_ranks
from support.simulator import ON_A_CARD, needs_gpu_ranks, needs_simulator

import megac
from megac.launch.start import find_mpiexec
from megac.parallel import engines, nccl, world
from megac.parallel.kinds import Collective

pytestmark = pytest.mark.cuda

TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
HYDRA = ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_PROCID": 9, "SLURM_JOB_ID": 100, "SLURM_STEP_NODELIST": "gpu[07-12,15],big1"}


@pytest.mark.parametrize(
    "variables, place",
    [
        ({"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": "node0", "MASTER_PORT": 6000}, "node0:6001"),
        ({"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": "::1"}, "[::1]:29501"),
        ({"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": "node0", "NCCL_COMM_ID": "node1:7"}, "node1:7"),
        (SRUN, "gpu07:16601"),
        (SRUN | {"SLURM_STEP_ID": 1, "SLURM_STEP_NODELIST": "rack[1-2]n[03-04]"}, "rack1n03:16602"),
        (SRUN | {"MASTER_ADDR": "node0", "MASTER_PORT": 6000}, "node0:6001"),
        ({"PMI_SIZE": 2, "PMI_RANK": 1}, None),
    ],
)
def test_each_launcher_gives_a_meeting_place(monkeypatch, variables, place):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    assert nccl.meeting_place() == place


@pytest.mark.parametrize("port", ["", "http", "0", "65535"])
def test_a_bad_port_is_named(monkeypatch, port):
    monkeypatch.setattr("os.environ", {"MASTER_ADDR": "node0", "MASTER_PORT": port})
    with pytest.raises(megac.DeviceError, match=f"MASTER_PORT is '{port}'"):
        nccl.meeting_place()


def everyone(timeout=120):
    megac.set_device("cuda")
    return engines.everyone(timeout)


def collectives_as_under(launcher):
    """Leaves only what that launcher would have set. NCCL's stand-in still needs MPI, so that starts first."""
    if not ON_A_CARD:
        import_module("mpi4py.MPI")
    rank, port = world.rank(), os.environ["MASTER_PORT"]
    for name in {"torchrun": HYDRA, "mpiexec": TORCHRUN, "srun": HYDRA + TORCHRUN}[launcher]:
        os.environ.pop(name, None)
    if launcher == "srun":
        os.environ |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_ID": port}
        os.environ |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
    group, found = everyone(), []
    for dtype in (megac.float32, megac.bfloat16, megac.float16, megac.int64):
        x = megac.tensor([rank + 1, 4]).to(dtype).to("cuda")
        results = group.all_reduce(x), group.all_reduce(x, "max"), group.all_gather(x), group.broadcast(x, 1)
        found.append([result.tolist() for result in results])
    return group.rank, found, group.gather_objects("é" * rank), os.environ.get("NCCL_COMM_ID", "").partition(":")[0]


@needs_gpu_ranks
@pytest.mark.parametrize("launcher, host", [("torchrun", "127.0.0.1"), ("srun", "localhost"), ("mpiexec", "")])
def test_ranks_meet_under_each_launchers_variables(launcher, host):
    if launcher == "mpiexec" and not find_mpiexec():
        pytest.skip("there is no mpiexec")
    expected = [[[3, 8], [2, 4], [1, 4, 2, 4], [2, 4]]] * 4
    assert on_ranks(2, collectives_as_under, launcher) == [(rank, expected, ["", "é"], host) for rank in range(2)]


def as_two_jobs():
    os.environ["TORCHELASTIC_RUN_ID"] = f"job {world.rank()}"
    everyone()


@needs_gpu_ranks
def test_two_jobs_on_one_port_do_not_mix():
    with pytest.raises(AssertionError, match="ranks of different jobs met at"):
        on_ranks(2, as_two_jobs)


def with_rank_1_asleep(fault):
    """Only rank 0's own exit can end this job before the sleep does."""
    group = None if fault == "start-up" else everyone()
    if world.rank() == 1:
        time.sleep(1000)
    if group is None:
        everyone(timeout=1)
    x = megac.ones(4)
    if fault == "raise":
        group.start(Collective.ALL_SUM, x, x)
        raise ZeroDivisionError("with a transfer under way")
    if fault == "remote error":
        os.environ["CUDASIM_NCCL_FAULT"] = "0"
    with group.waiting_up_to(1 if fault == "timeout" else 1000):
        group.all_reduce(x).numpy()


@needs_gpu_ranks
@pytest.mark.parametrize(
    "fault, message",
    [
        ("start-up", "rank 0 failed: no answer within 1 s in start-up among ranks 0 to 1"),
        ("timeout", "(?s)rank 0 failed: no answer within 1 s in all-sum among ranks 0, 1.*rank 1 is stuck at"),
        ("raise", "ZeroDivisionError: with a transfer under way"),
        pytest.param("remote error", "rank 0 failed: remote error in all-sum among ranks 0, 1", marks=needs_simulator),
    ],
    ids=["start-up", "timeout", "raise", "remote error"],
)
def test_a_rank_exits_without_nccls_help(fault, message):
    """Pitfall 28: the stand-in has no ncclCommAbort, and its ncclCommDestroy waits for the other ranks."""
    with pytest.raises(AssertionError, match=message):
        on_ranks(2, with_rank_1_asleep, fault)
