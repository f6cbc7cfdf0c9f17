"""The helpers of a `get_batch` in Megatron's form of 2026, which passes a dict from one to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megac import _C, mpu, utils
from megac._C import Tensor
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.errors import InputError
from megac.global_vars import current_args, current_trainer, get_args
from megac.model import ModelConfig
from megac.model.layer_spec import mtp_symbols
from megac.model.placement import current_placement

_ROWS = "tokens", "labels", "loss_mask", "position_ids"
_PACKING = "cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size", "hybrid_cp_group"


def get_batch_on_this_tp_rank(
    batch: Any, *_: Any, has_cu_seqlens: bool = False, broadcast_group: object = None, **sizes: Any
) -> dict[str, Any]:
    """Broadcasts the arrays of tensor-parallel rank 0's batch. Before 2026, the first argument was the data iterator.

    The sizes tell Megatron's ranks what to expect. megac sends the keys and the shapes with the batch. Its datasets
    mark documents by `document_starts` and not by `cu_seqlens`, and this makes the attention mask of those.
    """
    if not isinstance(batch, dict):
        return utils.get_batch_on_this_tp_rank(batch)
    group = mpu.get_tensor_model_parallel_group()
    if broadcast_group not in (None, group):
        raise ValueError("broadcast_group must be the tensor-parallel group")
    given: dict[str, Any] = {key: x for key, x in batch.items() if isinstance(x, Tensor | np.ndarray | AttentionMask)}
    if group.size > 1:
        given = group.broadcast_object({key: np.asarray(x) for key, x in given.items() if key != "text"})
    given = {key: as_tensor(x) if isinstance(x, np.ndarray) else x for key, x in given.items() if key != "text"}
    resets_mask = getattr(current_args(), "reset_attention_mask", False)
    if (starts := given.pop("document_starts", None)) is not None:
        given["attention_mask"] = utils.mask_of_documents(given["tokens"], given.get("attention_mask"), starts)
    elif "cu_seqlens" not in given and (has_cu_seqlens or (resets_mask and "attention_mask" not in given)):
        raise InputError(
            "the job masks attention between documents, but the batch does not say where they start: "
            "get_batch must keep the dataset's key document_starts, or give cu_seqlens"
        )
    return dict.fromkeys((*_ROWS, "attention_mask", *_PACKING)) | given


def get_batch_on_this_cp_rank(
    batch: dict[str, Any],
    is_hybrid_cp: bool = False,
    cp_group: object = None,
    hybrid_cp_group_func: object = None,
    use_per_sequence_balancing: bool = False,
) -> dict[str, Any]:
    """Cuts the rows to this context-parallel rank's part. The model balances packed sequences by itself."""
    if is_hybrid_cp:
        get_hybrid_data_context_parallel_groups()
    if cp_group not in (None, mpu.get_context_parallel_group()):
        raise ValueError("cp_group must be the context-parallel group")
    return batch | utils.get_batch_on_this_cp_rank({key: x for key, x in batch.items() if key not in _PACKING})


def get_hybrid_data_context_parallel_groups(*_: Any, **sizes: Any) -> None:
    raise NotImplementedError(
        "megac has no hybrid context parallelism: use one --context-parallel-size for all samples"
    )


def flatten_batch_for_packed_sequences(batch: dict[str, Any]) -> dict[str, Any]:
    """If the batch has `cu_seqlens`, joins its rows into one. A row of those may end by repeating its last entry."""
    if batch.get("cu_seqlens") is None:
        return batch
    padded = batch.get("cu_seqlens_padded")
    edges = np.asarray(batch["cu_seqlens"] if padded is None else padded)
    rows = {key: batch[key] for key in _ROWS if batch.get(key) is not None}
    columns = next((x.shape[1] for x in rows.values()), edges.max())
    spans = np.diff(edges, append=columns)  # what a row has after its last sequence is one more
    lengths = spans if padded is None else np.diff(ends := np.asarray(batch["cu_seqlens"]), append=ends[:, -1:])
    flat = {key: x.reshape(1, -1) for key, x in rows.items()}
    for key, sizes in ("cu_seqlens", lengths), ("cu_seqlens_padded", spans):
        if batch.get(key) is not None:
            flat[key] = Tensor(np.append(0, sizes[spans != 0].cumsum()).astype(np.int32)[None])
    return batch | flat | {"max_seqlen": Tensor(spans.max().reshape(1))}


def update_seqlen_stats_from_cu_seqlens(cu_seqlens: Any) -> None:
    """Makes the logged TFLOP/s count attention over these sequences, and not over whole rows."""
    if _C.is_grad_enabled() and (trainer := current_trainer()):
        trainer.packed_lengths += np.diff(np.asarray(cu_seqlens).ravel()).tolist()


def is_first_or_last_pipeline_stage(vp_stage: int | None = None) -> bool:
    """With None, says whether any of this rank's stages is."""
    last = (
        mpu.get_pipeline_model_parallel_world_size() * (mpu.get_virtual_pipeline_model_parallel_world_size() or 1) - 1
    )
    return _runs_stage(0, vp_stage) or _runs_stage(last, vp_stage)


def mtp_on_this_rank(
    layout: object = None, mtp_num_layers: int | None = None, ignore_virtual: bool = True, vp_stage: int | None = None
) -> bool:
    """Says whether this rank, or that virtual stage of it, has the running job's multi-token prediction."""
    config = get_args().model_config
    stage = current_placement(config)[0].mtp_stage
    return bool(mtp_symbols(config)) and _runs_stage(stage, None if ignore_virtual else vp_stage)


def get_mtp_ranks(pp_ranks: Sequence[int], config: ModelConfig) -> list[int]:
    return [pp_ranks[current_placement(config)[0].mtp_stage % len(pp_ranks)]] if mtp_symbols(config) else []


def _runs_stage(stage: int, vp_stage: int | None) -> bool:
    chunk, rank = divmod(stage, mpu.get_pipeline_model_parallel_world_size())
    return rank == mpu.get_pipeline_model_parallel_rank() and vp_stage in (None, chunk)
