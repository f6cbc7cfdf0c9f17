"""Process groups and their collectives, and the current ParallelState, which holds this rank's groups."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Collective, CommFlag, DeviceError, GroupName, ParallelState, Tensor, TensorMapping
from megac.errors import InputError, error_message

__all__ = [
    "PROPAGATED_ERRORS",
    "SINGLE_PROCESS",
    "Collective",
    "GroupName",
    "ProcessGroup",
    "TensorMapping",
    "get_group",
    "get_parallel_state",
    "run_on_all_ranks",
    "run_on_rank_0",
    "set_parallel_state",
    "timeout_error",
]

T = TypeVar("T")


def _pickled(value: object) -> Tensor:
    data = pickle.dumps(value)
    return Tensor(np.frombuffer(data + bytes(-len(data) % 8), np.int64))


def _host_zeros(*shape: int) -> Tensor:
    return _C.full(shape, 0, np.int64, "cpu")


class ProcessGroup(_C.ProcessGroup):
    """Ranks that communicate. Every member must call the same collectives in the same order.

    Results are new tensors, outside the autograd graph. `rank` is this process's rank in the group, by which peers and
    roots are given too, and `ranks` lists the members' ranks in the world.
    """

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    @contextmanager
    def with_timeout(self, seconds: float) -> Iterator[None]:
        """Changes, inside the block, how long this rank waits for the other members."""
        previous = self.timeout
        self.set_timeout(seconds)
        try:
            yield
        finally:
            self.set_timeout(previous)

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={self.ranks}, rank={self.rank})"

    # ---- Tensors ----

    def _run(self, kind: Collective, out: Tensor, source: Tensor | None, peer: int = 0) -> Tensor:
        self.wait(self.start(kind, out, source, peer))
        return out

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        if op not in ("sum", "max"):
            raise ValueError(f"all_reduce: op is {op!r}, expected 'sum' or 'max'")
        out = x.detach().clone()
        return self._run(Collective.ALL_REDUCE_SUM if op == "sum" else Collective.ALL_REDUCE_MAX, out, out)

    def all_gather(self, x: Tensor) -> Tensor:
        """The members' tensors, concatenated along the first axis."""
        shape = (self.size * x.shape[0], *x.shape[1:]) if x.ndim else (self.size,)
        return self._run(Collective.ALL_GATHER, _C.full(shape, 0, x.dtype, x.device), x)

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends the i-th of `size` equal chunks of the first axis to rank i. Chunk i of the result is from rank i."""
        if not x.ndim or x.shape[0] % self.size:
            raise ValueError(f"all_to_all: got shape {x.shape}, expected a first axis that {self.size} ranks divide")
        return self._run(Collective.ALL_TO_ALL, _C.full(x.shape, 0, x.dtype, x.device), x)

    def all_gather_counts(self, counts: Tensor, worst_case: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Every member's counts, stacked on the host. This waits for the device.

        A dry run computes no counts, and takes `worst_case()` instead.
        """
        return self.all_gather(counts.unsqueeze(0)).numpy()

    def broadcast(self, x: Tensor, root: int = 0) -> Tensor:
        """The root's tensor. The other members pass one of the same shape."""
        out = x.detach().clone()
        return self._run(Collective.BROADCAST, out, out, root)

    def barrier(self) -> None:
        self.all_reduce(_host_zeros())

    def isend(self, x: Tensor, peer: int) -> object:
        """Starts a send, and returns a request that must be passed to `wait`."""
        return self.start(Collective.SEND, None, x, peer)

    def recv(self, into: Tensor, peer: int) -> Tensor:
        return self._run(Collective.RECV, into, None, peer)

    # ---- Picklable objects ----

    def all_gather_object(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        if self.size == 1:
            return [value]
        group, data = self.host_group(), _pickled(value)
        padded = _host_zeros(1, int(group.all_reduce(Tensor(len(data)), "max")))
        padded[0, : len(data)] = data
        return [pickle.loads(row.tobytes()) for row in group.all_gather(padded).numpy()]

    def broadcast_object(self, value: T, root: int = 0) -> T:
        if self.size == 1:
            return value
        group, data = self.host_group(), _pickled(value if self.rank == root else None)
        length = int(group.broadcast(Tensor(len(data)), root))
        data = group.broadcast(data if self.rank == root else _host_zeros(length), root)
        return value if self.rank == root else pickle.loads(data.numpy().tobytes())

    def isend_object(self, value: object, peer: int) -> list[object]:
        data = _pickled(value)
        return [self.isend(Tensor(len(data)), peer), self.isend(data, peer)]

    def recv_object(self, peer: int) -> Any:
        length = int(self.recv(_host_zeros(), peer))
        return pickle.loads(self.recv(_host_zeros(length), peer).numpy().tobytes())


def timeout_error(message: str) -> DeviceError:
    """The error for ranks that did not answer in time. It sets the flag on which the launcher looks for those ranks."""
    _C.set_comm_flag(CommFlag.TIMED_OUT, True)
    return DeviceError(message)


# ---- The current parallel state ----

SINGLE_PROCESS = ParallelState(ProcessGroup())  # the state before mpu.initialize_model_parallel
_state = SINGLE_PROCESS


def get_parallel_state() -> "ParallelState[ProcessGroup]":
    return _state


def set_parallel_state(state: "ParallelState[Any]") -> None:
    global _state
    _state = state


def get_group(name: GroupName) -> ProcessGroup:
    return _state.group(name)


PROPAGATED_ERRORS = (OSError, InputError, MemoryError)


def run_on_all_ranks(action: Callable[[], T], prefix: str = "") -> list[T]:
    """Runs an action that contains no collective, and returns every rank's result.

    If it raises one of PROPAGATED_ERRORS on any rank, all ranks raise that error, with `prefix` before its message.
    """
    world, result, failure = get_group(GroupName.WORLD), None, None
    try:
        result = action()
    except PROPAGATED_ERRORS as error:
        failure = (next(kind for kind in PROPAGATED_ERRORS if isinstance(error, kind)), error_message(error))
    outcomes = world.all_gather_object((result, failure))
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            kind, message = failure
            raise kind(prefix + message + (f" (rank {rank})" if world.size > 1 else ""))
    return [result for result, _ in outcomes]  # type: ignore[misc]


def run_on_rank_0(action: Callable[[], Any], prefix: str = "") -> Any:
    """Runs `action` on rank 0, and gives every rank its result or its error. Every rank must call."""
    return run_on_all_ranks(action if get_group(GroupName.WORLD).rank == 0 else lambda: None, prefix)[0]
