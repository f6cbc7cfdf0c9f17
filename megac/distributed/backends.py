"""Joining the launcher's ranks, and dividing them into groups. Both happen once: groups last as long as the process."""

from importlib.util import find_spec

from megac import _C, launch_env
from megac._C import DeviceError
from megac.distributed import nccl, rendezvous
from megac.distributed.comm import ProcessGroup

_worlds: dict[str, ProcessGroup] = {}
_parts: dict[tuple[ProcessGroup, tuple[int, ...], str], ProcessGroup] = {}


def _join_mpi(timeout: float) -> ProcessGroup:
    """MPI's start-up, which importing mpi4py runs, would wait for ever for a rank that never comes."""
    others = (
        f"some of the other {launch_env.size() - 1} ranks" if launch_env.size() > 2 else f"rank {1 - launch_env.rank()}"
    )
    _C.set_deadline(
        timeout, f"megac: rank {launch_env.rank()} failed: no answer from {others} within {timeout:g} s, in start-up"
    )
    try:
        from megac.distributed import mpi

        return ProcessGroup.over(mpi.connect(), timeout)
    finally:
        _C.set_deadline(0)


def _connect(device: str, timeout: float) -> ProcessGroup:
    has_mpi = find_spec("mpi4py") is not None
    if device == "cpu":
        if not has_mpi:
            raise DeviceError(f"{launch_env.size()} CPU ranks need MPI: pip install 'megac[mpi]'")
        return _join_mpi(timeout)
    if place := rendezvous.meeting_place():
        return nccl.connect(place, timeout)
    if not has_mpi or launch_env.launcher() not in ("hydra", "openmpi"):
        raise DeviceError(
            f"{launch_env.size()} GPU ranks cannot find each other: set MASTER_ADDR and MASTER_PORT to rank 0's host "
            "and a free port, or start them with megac launch, torchrun, srun, or mpiexec with mpi4py installed"
        )
    return nccl.connect(_join_mpi(timeout), timeout)


def init_world(timeout: float) -> ProcessGroup:
    """All ranks, on the default device's engine. `timeout`, in seconds, now holds for every group."""
    if launch_env.size() == 1:
        return ProcessGroup.alone(0)
    device = _C.get_device()
    if device not in _worlds:
        _worlds[device] = _connect(device, timeout)
        _worlds[device].ranks = list(range(launch_env.size()))
    for group in (*_worlds.values(), *_parts.values()):
        group.timeout = timeout
    return _worlds[device]


def subgroup(group: ProcessGroup, colors: list[int], purpose: str = "") -> ProcessGroup:
    """The members that have this one's color. Every member passes the same list, which has a color for each.

    Groups of the same members but for different purposes do not wait for each other.
    """
    if len(set(colors)) == len(colors):
        return ProcessGroup.alone(group.ranks[group.rank])
    key = group, tuple(colors), purpose
    if key not in _parts:
        mine = colors[group.rank]
        _parts[key] = group.divide(colors, purpose)
        _parts[key].ranks = [rank for rank, color in zip(group.ranks, colors, strict=True) if color == mine]
    return _parts[key]
