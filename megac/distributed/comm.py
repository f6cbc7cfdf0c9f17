"""The core's numbers for collectives, and for the ways in which a tensor or its gradient moves among tensor ranks.

A group of ranks, and what they can do together.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.errors import InputError, error_message

Collective = IntEnum(
    "Collective", "ALL_REDUCE_SUM ALL_REDUCE_MAX ALL_GATHER REDUCE_SCATTER BROADCAST SEND RECV", start=0
)
TensorMapping = IntEnum("TensorMapping", "IDENTITY ALL_REDUCE ALL_GATHER SCATTER REDUCE_SCATTER", start=0)


T = TypeVar("T")


def _words(value: object) -> Tensor:
    data = pickle.dumps(value)
    return Tensor(np.frombuffer(data + bytes(-len(data) % 8), np.int64))


def _zeros(*shape: int) -> Tensor:
    return _C.full(shape, 0, np.int64, "cpu")


class ProcessGroup(_C.ProcessGroup):
    """Every member must make the same calls in the same order. Results are new tensors, outside the graph.

    `rank` is this one's place among the members, and `ranks` are their numbers in the world.
    """

    ranks: list[int]
    _host_twin: "ProcessGroup | None" = None

    @staticmethod
    def alone(rank: int) -> "ProcessGroup":
        group = ProcessGroup()
        group.ranks = [rank]
        return group

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def divide(self, colors: list[int], purpose: str) -> "ProcessGroup":
        return self.split(colors[self.rank])

    def _run(self, kind: Collective, out: Tensor, source: Tensor | None, peer: int = 0) -> Tensor:
        self.wait(self.start(kind, out, source, peer))
        return out

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        if op not in ("sum", "max"):
            raise ValueError(f"all_reduce: op is {op!r}, expected 'sum' or 'max'")
        out = x.detach().clone()
        return self._run(Collective.ALL_REDUCE_SUM if op == "sum" else Collective.ALL_REDUCE_MAX, out, out)

    def all_gather(self, x: Tensor) -> Tensor:
        """The members' tensors, joined along the first axis."""
        shape = (self.size * x.shape[0], *x.shape[1:]) if x.ndim else (self.size,)
        return self._run(Collective.ALL_GATHER, _C.full(shape, 0, x.dtype, x.device), x)

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """The root's tensor. The others pass one of its shape."""
        out = x.detach().clone()
        return self._run(Collective.BROADCAST, out, out, root)

    def isend(self, x: Tensor, peer: int) -> object:
        """Returns at once, with a request that must be given to `wait`."""
        return self.start(Collective.SEND, None, x, peer)

    def recv(self, into: Tensor, peer: int) -> Tensor:
        return self._run(Collective.RECV, into, None, peer)

    def isend_object(self, value: object, peer: int) -> list[object]:
        words = _words(value)
        return [self.isend(Tensor(len(words)), peer), self.isend(words, peer)]

    def recv_object(self, peer: int) -> Any:
        return pickle.loads(self.recv(_zeros(int(self.recv(_zeros(), peer))), peer).numpy().tobytes())

    def _on_host(self) -> "ProcessGroup":
        """Objects travel apart from the GPU's tensors, so that passing a batch round does not wait for kernels."""
        self._host_twin = self._host_twin or self.split_for_host()
        self._host_twin.timeout = self.timeout
        return self._host_twin

    def all_gather_object(self, value: T) -> list[T]:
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
    def with_timeout(self, seconds: float) -> Iterator[None]:
        """Changes how long a member waits for the others, as a server must while it is idle."""
        before, self.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self.timeout = before

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={self.ranks}, rank={self.rank})"


PROPAGATED_ERRORS = (OSError, InputError, MemoryError)


def run_on_all_ranks(action: Callable[[], T], what: str = "") -> list[T]:
    """Every rank's result of an action that has no collective in it. If it fails on any rank, all raise."""
    from megac import mpu

    world, result, fault = mpu.get_world_group(), None, None
    try:
        result = action()
    except PROPAGATED_ERRORS as error:
        fault = (next(kind for kind in PROPAGATED_ERRORS if isinstance(error, kind)), error_message(error))
    outcomes = world.all_gather_object((result, fault))
    for rank, (_, fault) in enumerate(outcomes):
        if fault:
            kind, message = fault
            raise kind(what + message + (f" (rank {rank})" if world.size > 1 else ""))
    return [result for result, _ in outcomes]  # type: ignore[misc]
