"""Groups whose other members do not exist. They move nothing, and count what this rank would send."""

from collections import Counter
from typing import Any, TypeVar

from megac.dtypes import DType
from megac.parallel.group import Group
from megac.parallel.kinds import Collective

T = TypeVar("T")


class _Counter:
    """An engine, with the traffic of ring algorithms."""

    def __init__(self, rank: int, size: int, axis: str, sent: Counter[str]) -> None:
        self.rank, self.size, self.axis, self.sent = rank, size, axis, sent

    def place(self) -> tuple[int, int, bool]:
        return self.rank, self.size, True

    def start(self, number: int, dtype: DType, source: Any, out: Any, peer: int) -> None:
        kind = Collective(number)
        if kind in (Collective.SEND, Collective.BROADCAST):
            self.sent[self.axis] += len(source)
        elif kind is not Collective.RECEIVE:
            rounds = 2 if kind in (Collective.ALL_SUM, Collective.ALL_MAX) else 1
            self.sent[self.axis] += rounds * max(len(source), len(out)) * (self.size - 1) // self.size

    def wait(self, request: None, timeout: float) -> None:
        pass


class ImaginedGroup(Group):
    """`sent` holds this rank's bytes by the axis of the grid along which they go."""

    sent: Counter[str]
    axis: str
    others_say: Any = None  # what the other members give to gather_objects, if not the same as this one

    @staticmethod
    def of(rank: int, size: int, axis: str = "", sent: Counter[str] | None = None) -> "ImaginedGroup":
        sent = Counter() if sent is None else sent
        group = ImaginedGroup.over(_Counter(rank, size, axis, sent), 0)
        group.ranks, group.axis, group.sent = list(range(size)), axis, sent
        return group

    def divide(self, colors: list[int], purpose: str) -> Group:
        mine = colors[self.rank]
        return self.of(colors[: self.rank].count(mine), colors.count(mine), self.axis or purpose, self.sent)

    def gather_objects(self, value: T) -> list[T]:
        others = value if self.others_say is None else self.others_say
        return [value if rank == self.rank else others for rank in range(self.size)]

    def broadcast_object(self, value: T, root: int = 0) -> T:
        return value

    def send_object(self, value: object, peer: int) -> list[object]:
        return []

    def receive_object(self, peer: int) -> None:
        return None
