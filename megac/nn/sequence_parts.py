"""Megatron's form of context parallelism, in which a script cuts each row and passes the model only its rank's part.

The model joins the parts again, divides the tokens in its own way, and cuts its result as the script did.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from megac import _C, mpu
from megac._C import Tensor
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.nn.batch import Batch
from megac.nn.split_batch import SplitBatch, zigzag_owners


@dataclass
class PartRecord:
    """What the script has done with one micro-batch, from which the step knows how to scale its loss."""

    may_cut: bool = True  # not under a curriculum, whose truncation needs whole rows
    columns: int | None = None  # of this rank's part, if the rows were cut
    weight: Tensor | float = 1.0  # the part's share of the loss mask, times the number of ranks
    is_summed: bool = False  # loss_func has summed over the ranks


_record: ContextVar[PartRecord | None] = ContextVar("part_record", default=None)


@contextmanager
def recording_parts(may_cut: bool) -> Iterator[PartRecord]:
    token = _record.set(record := PartRecord(may_cut))
    try:
        yield record
    finally:
        _record.reset(token)


def part_record() -> PartRecord:
    return _record.get() or PartRecord()


def cut(x: Tensor, axis: int) -> Tensor:
    """Of 2c equal chunks along the axis, returns chunks r and 2c - 1 - r."""
    group = mpu.get_context_parallel_group()
    size, before = x.size(axis) // (2 * group.size), (slice(None),) * axis
    firsts = group.rank * size, (2 * group.size - 1 - group.rank) * size
    return _C.cat([x[(*before, slice(first, first + size))] for first in firsts], axis)


def are_parts(inputs: Sequence[Any], attention_mask: Any) -> bool:
    """Says whether a model's inputs, each [..., columns] or None, are parts of rows. Every rank must call.

    They are if `get_batch_on_this_cp_rank` has cut them, if the mask is wider, or if they differ between the ranks.
    """
    group, given = mpu.get_context_parallel_group(), [as_tensor(x) for x in inputs if x is not None]
    if not given:
        return part_record().columns is not None
    columns = given[0].size(-1)
    mask_columns = None if attention_mask is None else AttentionMask.of(attention_mask).columns
    if mask_columns == columns * group.size:
        return True
    if columns != part_record().columns:
        checksums = group.all_gather_object([zlib.crc32(x.numpy().tobytes()) for x in given])
        if checksums.count(checksums[0]) == group.size:
            return False
    if mask_columns is not None:
        raise ValueError(
            f"the {group.size} context-parallel ranks have different tokens, {columns} columns each, but the attention "
            f"mask has {mask_columns} columns; give all ranks the same samples, and do not cut the mask"
        )
    return True


def join(parts: Sequence[Any]) -> list[Tensor | None]:
    """Undoes `cut` along the last axis of each part that is not None. Every rank must call."""
    arrays = [None if x is None else as_tensor(x).numpy() for x in parts]
    if odd := [x.shape for x in arrays if x is not None and x.shape[-1] % 2]:
        raise ValueError(f"a context-parallel rank's part has shape {list(odd[0])}, expected two equal chunks of a row")
    part_record().columns = next((x.shape[-1] for x in arrays if x is not None), part_record().columns)
    by_rank = mpu.get_context_parallel_group().all_gather_object(arrays)

    def whole(pieces: Sequence[Any]) -> Tensor:
        firsts, seconds = zip(*(np.split(piece, 2, -1) for piece in pieces), strict=True)
        return as_tensor(np.concatenate([*firsts, *reversed(seconds)], -1))

    return [None if pieces[0] is None else whole(pieces) for pieces in zip(*by_rank, strict=True)]


def unpack_part(batch: Batch, x: Tensor) -> Tensor:
    """From this rank's [tokens, ...] to its part of the rows, [samples, columns / ranks, ...]."""
    if isinstance(batch, SplitBatch):
        of_rows = zigzag_owners(np.zeros(batch.columns, np.int64), batch.group.size)
        if np.array_equal(batch.owners, np.tile(of_rows, batch.samples)):
            return x.view(batch.samples, batch.columns // batch.group.size, *x.shape[1:])
    return cut(batch.unpack(x), 1)
