"""Joining the launcher's ranks, and dividing them into groups. Both happen once: groups last as long as the process."""

from importlib.util import find_spec

from megac import _C
from megac._C import DeviceError
from megac.parallel import world
from megac.parallel.group import Group

_worlds: dict[str, Group] = {}
_parts: dict[tuple[Group, tuple[int, ...], str], Group] = {}


def _connect(timeout: float) -> Group:
    if find_spec("mpi4py") is None:
        raise DeviceError(f"{world.size()} CPU ranks need MPI: pip install 'megac[mpi]'")
    from megac.parallel import mpi

    return Group.over(mpi.connect(), timeout)


def everyone(timeout: float) -> Group:
    """All ranks, on the default device's engine. `timeout`, in seconds, now holds for every group."""
    if world.size() == 1:
        return Group.alone(0)
    device = _C.get_device()
    if device not in _worlds:
        _worlds[device] = _connect(timeout)
        _worlds[device].ranks = list(range(world.size()))
    for group in (*_worlds.values(), *_parts.values()):
        group.timeout = timeout
    return _worlds[device]


def part_of(group: Group, colors: list[int], purpose: str = "") -> Group:
    """The members that have this one's color. Every member passes the same list, which has a color for each.

    Groups of the same members but for different purposes do not wait for each other.
    """
    if len(set(colors)) == len(colors):
        return Group.alone(group.ranks[group.rank])
    key = group, tuple(colors), purpose
    if key not in _parts:
        mine = colors[group.rank]
        _parts[key] = group.divide(colors, purpose)
        _parts[key].ranks = [rank for rank, color in zip(group.ranks, colors, strict=True) if color == mine]
    return _parts[key]
