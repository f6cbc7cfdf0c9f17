"""Helpers that Megatron's training scripts call."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megac import _C, mpu
from megac._C import Tensor
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.distributed.comm import TensorMapping
from megac.global_vars import print_rank_0
from megac.nn import sequence_parts

__all__ = [
    "average_losses_across_data_parallel_group",
    "get_batch_on_this_cp_rank",
    "get_batch_on_this_tp_rank",
    "get_ltor_masks_and_position_ids",
    "see_memory_usage",
    "sum_across_context_parallel_group",
]


def get_ltor_masks_and_position_ids(
    data: Any, eod_token: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[AttentionMask, Tensor, Tensor]:
    """(attention mask, loss mask, position ids) for tokens [b, s]. An EOD belongs to the document that it ends."""
    tokens = as_tensor(data)
    if tokens.ndim != 2:
        raise ValueError(f"the tokens have shape {list(tokens.shape)}, expected [b, s]")
    samples, columns = tokens.shape
    starts = _C.document_starts(tokens, eod_token)
    positions = Tensor(np.broadcast_to(np.arange(columns), tokens.shape))
    mask = AttentionMask(samples, columns, lo=starts) if reset_attention_mask else AttentionMask(1, columns)
    loss_mask = (tokens != eod_token) if eod_mask_loss else Tensor(np.ones(tokens.shape, bool))
    return mask, loss_mask.to(_C.get_device()).float(), positions - starts if reset_position_ids else positions


def get_batch_on_this_tp_rank(data_iterator: Iterator[Any] | None) -> dict[str, Any]:
    """Broadcasts the next micro-batch of a dataset from tensor-parallel rank 0, which alone needs an iterator."""
    group, arrays = mpu.get_tensor_model_parallel_group(), {}
    data = None if data_iterator is None else next(data_iterator)
    if group.rank == 0:
        if data is None:
            raise ValueError("get_batch_on_this_tp_rank: tensor-parallel rank 0 must pass an iterator")
        keys = "tokens", "labels", "loss_mask", "attention_mask", "position_ids", "document_starts"
        arrays = {key: np.asarray(data[key]) for key in keys if key in data}
    batch = {key: as_tensor(array) for key, array in group.broadcast_object(arrays).items()}
    return {
        "tokens": batch["tokens"],
        "labels": batch["labels"],
        "loss_mask": batch["loss_mask"],
        "attention_mask": mask_of_documents(batch["tokens"], batch.get("attention_mask"), batch.get("document_starts")),
        "position_ids": batch["position_ids"],
    }


def mask_of_documents(tokens: Tensor, attention_mask: Any, document_starts: Tensor | None) -> AttentionMask:
    """Joins a sample's two descriptions of what its tokens see. Either may be None."""
    mask = AttentionMask(tokens.size(0), tokens.size(1)) if attention_mask is None else AttentionMask.of(attention_mask)
    return mask if mask.lo is not None else replace(mask, lo=document_starts)


def get_batch_on_this_cp_rank(batch: dict[str, Any]) -> dict[str, Any]:
    """Cuts each [b, s, ...] or [b, 2, s] entry to this context-parallel rank's two chunks. The mask stays whole.

    The model takes whole rows too, so rows that 2c does not divide, or that a curriculum will truncate, are not cut.
    """
    ranks, record = mpu.get_context_parallel_world_size(), sequence_parts.part_record()
    rows = {key: x for key, x in batch.items() if key != "attention_mask" and len(getattr(x, "shape", ())) > 1}
    if ranks == 1 or not rows or not record.may_cut:
        return batch
    first = next((rows[key] for key in ("tokens", "labels", "text", "loss_mask") if key in rows), None)
    columns = max(x.shape[1] for x in rows.values()) if first is None else first.shape[1]
    if columns % (2 * ranks):
        return batch
    parts = {
        key: sequence_parts.cut(as_tensor(x), x.shape.index(columns, 1))
        for key, x in rows.items()
        if columns in x.shape[1:]
    }
    record.columns = columns // ranks
    if "loss_mask" in parts:
        own, total = (as_tensor(x["loss_mask"]).float().sum() for x in (parts, rows))
        is_empty = (total == 0).float()
        record.weight = (ranks * own + is_empty) / (total + is_empty)
    return batch | parts


def sum_across_context_parallel_group(x: Tensor) -> Tensor:
    """A differentiable all-reduce, for a `loss_func` that sums its loss and its token count over these ranks."""
    group = mpu.get_context_parallel_group()
    sequence_parts.part_record().is_summed = group.size > 1
    return group.apply_mapping(x, TensorMapping.ALL_REDUCE, TensorMapping.ALL_REDUCE)


def average_losses_across_data_parallel_group(losses: Sequence[Any]) -> Tensor:
    """Averages each loss over the data- and context-parallel ranks. The result is detached from the graph."""
    group, weight = mpu.get_data_parallel_group(with_context_parallel=True), sequence_parts.part_record().weight
    joined = _C.cat([as_tensor(loss).detach().float().reshape(1) for loss in losses])
    return joined if group.size == 1 else group.all_reduce(joined * weight) / group.size


def see_memory_usage(message: str, force: bool = False) -> None:
    """If `force`, logs the allocated (MA), reserved (CA) and host memory, as DeepSpeed does, and resets the peaks."""
    if not force:
        return
    stats = _C.memory_stats()
    names = {"MA": "allocated", "Max_MA": "max_allocated", "CA": "reserved", "Max_CA": "max_reserved"}
    device = "  ".join(f"{label} {stats[name] / 2**30:.2f} GiB" for label, name in names.items())
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    print_rank_0(f"{message}\n{device}  host {resident / 2**30:.2f} GiB")
    _C.reset_peak_memory()
