"""A group of ranks, and what they can do together."""

from collections.abc import Sequence
from typing import TypeVar

from megac._C import Tensor

T = TypeVar("T")


class Group:
    """Every member must make the same calls in the same order. Results are new tensors, outside the graph."""

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        if len(ranks) > 1:
            raise ValueError("a group of several ranks needs an engine")
        self.ranks, self.rank, self.size = list(ranks), list(ranks).index(rank), len(ranks)

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        return x.detach().clone()

    def all_gather(self, x: Tensor) -> Tensor:
        """The members' tensors, joined along the first axis."""
        return x.detach().clone()

    def gather_objects(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        return [value]

    def broadcast_object(self, value: T, root: int = 0) -> T:
        return value

    def barrier(self) -> None:
        self.gather_objects(None)
