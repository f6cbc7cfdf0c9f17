"""The engine for GPU ranks: how they find each other. The collectives themselves are in kernels/cuda/nccl."""

import math
import os
import re

from megac._C import DeviceError
from megac.devices import load_nvidia_wheel
from megac.parallel import world
from megac.parallel.group import Group

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


def first_host(nodes: str) -> str:
    """Of a list as Slurm writes it, such as gpu[07-12,15],big1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]


def meeting_place() -> str | None:
    """The host:port where rank 0 listens, or None if the environment does not say."""
    env = os.environ
    if env.get("NCCL_COMM_ID"):
        return env["NCCL_COMM_ID"]
    host, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT", "29500")
    if env.get("SLURM_STEP_NUM_TASKS") == str(world.size()):  # srun started these ranks, with or without MPI
        host = host or first_host(env.get("SLURM_STEP_NODELIST", ""))
        step = int(env.get("SLURM_JOB_ID", "0")) * 16 + int(env.get("SLURM_STEP_ID", "0"))
        port = env.get("MASTER_PORT", str(15000 + step % 14000))  # jobs that share a node get different ports
    if not host:
        return None
    if not port.isdecimal() or not 0 < int(port) < 65535:
        raise DeviceError(f"MASTER_PORT is {port!r}, expected a number from 1 to 65534")
    return f"[{host}]:{int(port) + 1}" if ":" in host else f"{host}:{int(port) + 1}"  # torchrun holds the port itself


def _world_id(over_mpi: Group | None) -> bytes:
    if over_mpi:
        return over_mpi.broadcast_object(Group.new_world_id() if world.rank() == 0 else b"")
    os.environ["NCCL_COMM_ID"] = str(meeting_place())  # from which every rank derives the same id
    return Group.new_world_id()


def _pose_as_hosts() -> None:
    """NCCL refuses two ranks on one card unless it takes them for different hosts, which then talk over loopback."""
    os.environ["NCCL_HOSTID"] = f"megac-rank-{world.rank()}"
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


def connect(timeout: float, over_mpi: Group | None = None) -> Group:
    """Joins the other ranks at the meeting place, or by an id that MPI passes round."""
    # NCCL sleeps 0.1 s longer before each new try at reaching rank 0, and by default gives up after a minute.
    os.environ.setdefault("NCCL_SOCKET_RETRY_CNT", str(math.ceil(math.sqrt(20 * min(timeout, 3600))) + 1))
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # sums inside a switch need not have a fixed order
    if os.environ.get("MEGAC_CUDA_SHARED") == "1":
        _pose_as_hosts()
    load_nvidia_wheel("libnccl.so.2")
    group = Group.join_gpus(_world_id(over_mpi), world.rank(), world.size(), timeout)
    # An id that comes from an address has no random part, so two jobs that were given one address would mix.
    if len(set(group.gather_objects(tuple(map(os.environ.get, _JOB_VARIABLES))))) > 1:
        raise DeviceError(f"ranks of different jobs met at {meeting_place()}: give each job its own MASTER_PORT")
    return group
