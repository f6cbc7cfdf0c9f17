"""Megatron's description of sequences that are packed into one row, and the attention mask that it stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megac._C import Tensor
from megac.core.masks import AttentionMask


@dataclass
class PackedSeqParams:
    """`cu_seqlens_q` is 0 and then the running sum of the sequences' lengths. If padding follows each sequence,
    `cu_seqlens_q_padded` is the running sum with it."""

    qkv_format: str | None = None
    cu_seqlens_q: Any = None
    cu_seqlens_kv: Any = None
    cu_seqlens_q_padded: Any = None
    cu_seqlens_kv_padded: Any = None
    # These size Megatron's kernels and buffers. None changes a result.
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    local_cp_size: int | None = None
    cp_group: Any = None
    total_tokens: int | None = None
    tokens_per_sample: int | None = None

    def attention_mask(self, tokens: Tensor) -> AttentionMask:
        """Returns the causal mask of each sequence. Columns after the last sequence are padding."""
        if self.qkv_format != "thd" or tokens.ndim != 2 or tokens.size(0) != 1:
            raise ValueError(
                f"packed_seq_params has the format {self.qkv_format!r} and the tokens the shape {list(tokens.shape)}, "
                "expected 'thd' and [1, tokens]"
            )
        if self.cu_seqlens_kv is not None and not np.array_equal(self.cu_seqlens_kv, self.cu_seqlens_q):
            raise ValueError("packed_seq_params has other sequences for the keys than for the queries")
        ends = np.asarray(self.cu_seqlens_q)
        edges = ends if self.cu_seqlens_q_padded is None else np.asarray(self.cu_seqlens_q_padded)
        is_list = edges.ndim == 1 and len(edges) > 1 and edges.shape == ends.shape
        if not (is_list and edges[0] == 0 and (np.diff(ends).clip(0, np.diff(edges)) == np.diff(ends)).all()):
            raise ValueError(f"cu_seqlens_q is {ends!s:.80}, expected 0 and then the running sum of the lengths")
        if np.diff(edges).min() < 0:
            raise ValueError(f"the running sum of the lengths falls: {edges!s:.80}")
        # Under context parallelism the tokens may be only this rank's part of the row.
        columns = np.arange(max(int(edges[-1]), tokens.size(1)))
        sequence = np.searchsorted(edges, columns, "right") - 1
        starts = edges[sequence].astype(np.int64)
        keep = columns - starts < np.append(np.diff(ends), 0)[sequence]
        return AttentionMask(1, len(columns), Tensor(starts[None]), keep=None if keep.all() else Tensor(keep[None]))
