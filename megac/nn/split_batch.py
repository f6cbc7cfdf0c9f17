"""Context parallelism's share of a Batch: which rank takes each token, and the collectives that move tokens' rows.

A step averages the losses of the context-parallel ranks, as it does those of the data-parallel ranks. So the backward
pass of every collective here is its exact transpose, and code that repeats a computation on all ranks stays right.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.distributed.comm import ProcessGroup, TensorMapping
from megac.nn.batch import Batch


def zigzag_owners(starts: NDArray[Any], ranks: int) -> NDArray[np.int64]:
    """Returns each token's rank, given the first token of its sequence.

    A sequence is cut into 2 x `ranks` chunks, and rank r takes the r-th from each end, which balances causal attention.
    Where the chunks cannot be equal, the ranks take turns at the longer ones.
    """
    _, number, lengths = np.unique(starts, return_inverse=True, return_counts=True)
    chunk = (np.arange(len(starts)) - starts) * (2 * ranks) // lengths[number]
    is_uneven = lengths % (2 * ranks) != 0
    turn = (is_uneven.cumsum() - 1) * is_uneven
    return (np.minimum(chunk, 2 * ranks - 1 - chunk) + turn[number]) % ranks


class SplitBatch(Batch):
    """One context-parallel rank's tokens of the batch `whole`. `pack` and `unpack` still take and give whole rows."""

    group: ProcessGroup
    owners: NDArray[np.int64]  # of the whole batch's tokens
    _whole: Batch
    _parts: int
    _own: Tensor  # this rank's tokens in the whole batch
    _most: int  # tokens on any rank
    _slots: Tensor  # each token's row, once the ranks' rows are padded to `_most` and joined

    @classmethod
    def of(cls, whole: Batch, group: ProcessGroup, parts: int = 1) -> Self:
        """With 2 `parts`, attention takes the queries in halves, and so overlaps transfers even with one key head."""
        owners = zigzag_owners(whole.starts.numpy(), group.size)
        batch = cls._share_of(whole, group, owners, parts)
        counts = np.bincount(owners, minlength=group.size)
        slots = np.empty_like(owners)
        slots[owners.argsort(kind="stable")] = np.flatnonzero(np.arange(counts.max()) < counts[:, None])
        batch.group, batch.owners, batch._whole, batch._parts = group, owners, whole, parts
        batch._own, batch._most = Tensor(np.flatnonzero(owners == group.rank)), int(counts.max())
        batch._slots = Tensor(slots)
        return batch

    @property
    def whole(self) -> Batch:
        return self._whole

    @property
    def loss_weight(self) -> float:
        return self.group.size * self.tokens / max(self.whole.tokens, 1)

    def with_other_dropout(self, number: int) -> Self:
        other = super().with_other_dropout(number)
        other._whole = self.whole.with_other_dropout(number)
        return other

    def _with_window(self, window: int, /) -> Self:
        other = self._share_of(whole := self.whole.with_window(window), self.group, self.owners, self._parts)
        other._whole = whole
        if self._sequence_parallel_group:
            other.split_for_sequence_parallel(self._sequence_parallel_group)
        return other

    def own_tokens(self, x: Tensor) -> Tensor:
        return _C.unpad(x.unsqueeze(0), self._own)

    def gather_tokens(self, x: Tensor) -> Tensor:
        rows = self.group.apply_mapping(self._padded(x), TensorMapping.ALL_GATHER, TensorMapping.REDUCE_SCATTER)
        return _C.unpad(rows.unsqueeze(0), self._slots)

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.group.apply_mapping(x, TensorMapping.ALL_REDUCE, TensorMapping.ALL_REDUCE)

    def unpack(self, x: Tensor, /) -> Tensor:
        return self.whole.unpack(self.gather_tokens(x))

    def tokens_to_heads(self, x: Tensor) -> Tensor:
        """From [tokens, ranks, width] to [whole.tokens, width]: each rank gets its columns of every token."""
        rows = self._padded(x).transpose(0, 1).reshape(self.group.size * self._most, x.size(2))
        return _C.unpad(self._all_to_all(rows).unsqueeze(0), self._slots)

    def heads_to_tokens(self, x: Tensor) -> Tensor:
        """The inverse, as [tokens, ranks * width]."""
        ranks, width = self.group.size, x.size(1)
        rows = self._all_to_all(_C.repad(x, self._slots, ranks, self._most)).view(ranks, self._most, width)
        return rows[:, : self.tokens].transpose(0, 1).reshape(self.tokens, ranks * width)

    def _padded(self, x: Tensor) -> Tensor:
        if len(x) != self.tokens:
            raise ValueError(f"shape {list(x.shape)} does not start with this rank's {self.tokens} tokens")
        return x if self.tokens == self._most else _C.repad(x, np.arange(self.tokens), 1, self._most)

    def _all_to_all(self, x: Tensor) -> Tensor:
        return self.group.apply_mapping(x, TensorMapping.ALL_TO_ALL, TensorMapping.ALL_TO_ALL)
