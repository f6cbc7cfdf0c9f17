"""The core's numbers for collectives, and for the ways in which a tensor or its gradient moves among tensor ranks.

A group of ranks, and what they can do together.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from megac import _C
from megac._C import Tensor

Collective = IntEnum("Collective", "ALL_SUM ALL_MAX ALL_GATHER REDUCE_SCATTER BROADCAST SEND RECEIVE", start=0)
Crossing = IntEnum("Crossing", "STAY ADD_UP JOIN TAKE_SLICE ADD_UP_SLICE", start=0)


T = TypeVar("T")


def _words(value: object) -> Tensor:
    data = pickle.dumps(value)
    return Tensor(np.frombuffer(data + bytes(-len(data) % 8), np.int64))


def _zeros(*shape: int) -> Tensor:
    return _C.full(shape, 0, np.int64, "cpu")


class Group(_C.Group):
    """Every member must make the same calls in the same order. Results are new tensors, outside the graph.

    `rank` is this one's place among the members, and `ranks` are their numbers in the world.
    """

    ranks: list[int]
    _host_twin: "Group | None" = None

    @staticmethod
    def alone(rank: int) -> "Group":
        group = Group()
        group.ranks = [rank]
        return group

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def divide(self, colors: list[int], purpose: str) -> "Group":
        return self.split(colors[self.rank])

    def _run(self, kind: Collective, out: Tensor, source: Tensor | None, peer: int = 0) -> Tensor:
        self.finish(self.start(kind, out, source, peer))
        return out

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        if op not in ("sum", "max"):
            raise ValueError(f"all_reduce: op is {op!r}, expected 'sum' or 'max'")
        out = x.detach().clone()
        return self._run(Collective.ALL_SUM if op == "sum" else Collective.ALL_MAX, out, out)

    def all_gather(self, x: Tensor) -> Tensor:
        """The members' tensors, joined along the first axis."""
        shape = (self.size * x.shape[0], *x.shape[1:]) if x.ndim else (self.size,)
        return self._run(Collective.ALL_GATHER, _C.full(shape, 0, x.dtype, x.device), x)

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """The root's tensor. The others pass one of its shape."""
        out = x.detach().clone()
        return self._run(Collective.BROADCAST, out, out, root)

    def send(self, x: Tensor, peer: int) -> object:
        """Returns at once, with a request that must be given to `finish`."""
        return self.start(Collective.SEND, None, x, peer)

    def receive(self, into: Tensor, peer: int) -> Tensor:
        return self._run(Collective.RECEIVE, into, None, peer)

    def send_object(self, value: object, peer: int) -> list[object]:
        words = _words(value)
        return [self.send(Tensor(len(words)), peer), self.send(words, peer)]

    def receive_object(self, peer: int) -> Any:
        return pickle.loads(self.receive(_zeros(int(self.receive(_zeros(), peer))), peer).numpy().tobytes())

    def _on_host(self) -> "Group":
        """Objects travel apart from the GPU's tensors, so that passing a batch round does not wait for kernels."""
        self._host_twin = self._host_twin or self.split_for_host()
        self._host_twin.timeout = self.timeout
        return self._host_twin

    def gather_objects(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        if self.size == 1:
            return [value]
        group, words = self._on_host(), _words(value)
        row = _zeros(1, int(group.all_reduce(Tensor(len(words)), "max")))
        row[0, : len(words)] = words
        return [pickle.loads(share.tobytes()) for share in group.all_gather(row).numpy()]

    def broadcast_object(self, value: T, root: int = 0) -> T:
        if self.size == 1:
            return value
        group, words = self._on_host(), _words(value if self.rank == root else None)
        length = int(group.broadcast(Tensor(len(words)), root))
        words = group.broadcast(words if self.rank == root else _zeros(length), root)
        return value if self.rank == root else pickle.loads(words.numpy().tobytes())

    def barrier(self) -> None:
        self.all_reduce(_zeros())

    @contextmanager
    def waiting_up_to(self, seconds: float) -> Iterator[None]:
        """Changes how long a member waits for the others, as a server must while it is idle."""
        before, self.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self.timeout = before

    def __repr__(self) -> str:
        return f"Group(ranks={self.ranks}, rank={self.rank})"
