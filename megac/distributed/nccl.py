"""The engine for GPU ranks: NCCL's settings and its id. The collectives themselves are in kernels/cuda/nccl."""

import os

from megac import launch_env
from megac.core.devices import load_nvidia_wheel
from megac.distributed import rendezvous
from megac.distributed.comm import ProcessGroup

ID_BYTES = 128


def configure() -> None:
    """NCCL reads its variables once, so this comes before any call to it."""
    os.environ.pop("NCCL_COMM_ID", None)  # with it, NCCL works only if all nodes share a subnet
    os.environ["NCCL_COMM_BLOCKING"] = "1"
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # sums inside a switch need not have a fixed order
    if launch_env.is_one_node():
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if os.environ.get("MEGAC_CUDA_SHARED") == "1":
        # NCCL refuses two ranks on one card unless it takes them for different hosts, which then talk over loopback.
        os.environ["NCCL_HOSTID"] = f"megac-rank-{launch_env.rank()}"
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


def connect(meeting: rendezvous.Place | ProcessGroup, timeout: float) -> ProcessGroup:
    """Rank 0 makes an id, which the others fetch from the meeting place, or get through a group of MPI's."""
    configure()
    load_nvidia_wheel("libnccl.so.2")
    world_id = ProcessGroup.new_world_id() if launch_env.rank() == 0 else b""
    if isinstance(meeting, ProcessGroup):
        world_id = meeting.broadcast_object(world_id)
    elif launch_env.rank() == 0:
        rendezvous.hand_out(world_id, meeting, timeout)
    else:
        world_id = rendezvous.fetch(ID_BYTES, meeting, timeout)
    return ProcessGroup.join_gpus(world_id, launch_env.rank(), launch_env.size(), timeout)
