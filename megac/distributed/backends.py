"""Creates the world group of the launcher's ranks, on MPI for CPU ranks and on NCCL for GPU ranks.

The collectives themselves are in mpi.py and kernels/cuda/nccl.
"""

import os
from importlib.util import find_spec

from megac import _C, launch_env
from megac._C import CommFlag, DeviceError, GroupName
from megac.core.devices import load_nvidia_wheel
from megac.distributed import rendezvous
from megac.distributed.comm import SINGLE_PROCESS, ProcessGroup

_worlds: dict[str, ProcessGroup] = {}  # by device


def init_world(timeout: float) -> ProcessGroup:
    """The group of all ranks, on the default device's backend. Only the first call connects them.

    `timeout`, in seconds, applies to every group from now on.
    """
    if launch_env.size() == 1:
        return SINGLE_PROCESS.group(GroupName.WORLD)
    if path := os.environ.pop(launch_env.COMM_FLAGS_VARIABLE, None):
        _C.share_comm_flags(path)
    device = _C.get_device()
    if device not in _worlds:
        _C.set_comm_flag(CommFlag.HOST_WAITING, True)
        try:
            _worlds[device] = _connect(device, timeout)
        finally:
            _C.set_comm_flag(CommFlag.HOST_WAITING, False)
    for world in _worlds.values():
        world.set_timeout(timeout, recurse=True)
    return _worlds[device]


def _connect(device: str, timeout: float) -> ProcessGroup:
    has_mpi = find_spec("mpi4py") is not None
    if device == "cpu":
        if not has_mpi:
            raise DeviceError(f"{launch_env.size()} CPU ranks need MPI: pip install 'megac[mpi]'")
        return init_mpi(timeout)
    if endpoint := rendezvous.find_endpoint():
        return init_nccl(endpoint, timeout)
    if not has_mpi or launch_env.launcher() not in ("hydra", "openmpi"):
        raise DeviceError(
            f"{launch_env.size()} GPU ranks cannot find each other: set MASTER_ADDR and MASTER_PORT to rank 0's host "
            "and a free port, or start them with megac launch, torchrun, srun, or mpiexec with mpi4py installed"
        )
    return init_nccl(init_mpi(timeout), timeout)


def init_mpi(timeout: float) -> ProcessGroup:
    """Importing mpi4py calls MPI_Init, which has no timeout and would wait forever for a rank that never starts."""
    rank, size = launch_env.rank(), launch_env.size()
    others = f"some of the other {size - 1} ranks" if size > 2 else f"rank {1 - rank}"
    _C.set_deadline(timeout, f"megac: rank {rank} failed: no answer from {others} within {timeout:g} s, in startup")
    try:
        from megac.distributed import mpi

        return ProcessGroup.from_communicator(mpi.connect(), timeout)
    finally:
        _C.set_deadline(0)


def init_nccl(bootstrap: rendezvous.Endpoint | ProcessGroup, timeout: float) -> ProcessGroup:
    """Rank 0 creates NCCL's unique id. The others fetch it from the endpoint, or receive it through an MPI group."""
    _set_nccl_variables()
    load_nvidia_wheel("libnccl.so.2")
    unique_id = ProcessGroup.nccl_unique_id() if launch_env.rank() == 0 else b""
    if isinstance(bootstrap, ProcessGroup):
        unique_id = bootstrap.broadcast_object(unique_id)
    elif launch_env.rank() == 0:
        rendezvous.serve(unique_id, bootstrap, timeout)
    else:
        unique_id = rendezvous.fetch(_C.NCCL_UNIQUE_ID_BYTES, bootstrap, timeout)
    return ProcessGroup.init_nccl(unique_id, launch_env.rank(), launch_env.size(), timeout)


def _set_nccl_variables() -> None:
    """NCCL reads its environment variables once, so this must run before any call to it."""
    os.environ.pop("NCCL_COMM_ID", None)  # with it, NCCL works only if all nodes share a subnet
    os.environ["NCCL_COMM_BLOCKING"] = "1"
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # reductions inside an NVSwitch need not have a fixed order
    if launch_env.is_one_node():
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if os.environ.get("MEGAC_CUDA_SHARED") == "1":
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over loopback.
        os.environ["NCCL_HOSTID"] = f"megac-rank-{launch_env.rank()}"
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}
