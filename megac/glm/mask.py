"""GLM's attention mask, from each slot's separator."""

from typing import Any

import numpy as np

from megac import _C
from megac.core.masks import AttentionMask


def build_mask_matrix(separator: Any, batch_size: int, seq_length: int, lengths: Any = None) -> AttentionMask:
    """Within a slot, column i sees column j if j < separator or j <= i. Slots do not see each other.

    `separator` is [b] for one slot a sample, [b, slots] for slots of equal width, or [b, 2, slots] with the widths
    below the separators. With `lengths`, one for each separator, the rest of a slot is padding, which is dropped.
    """
    table = np.asarray(separator)
    if not (table.ndim in (1, 2) or table.shape[1:-1] == (2,)) or len(table) != batch_size or not table.size:
        raise ValueError(
            f"build_mask_matrix: the separators have shape {list(table.shape)}, "
            f"expected [{batch_size}], [{batch_size}, slots] or [{batch_size}, 2, slots]"
        )
    if table.ndim == 3:
        separators, widths = table[:, 0], table[:, 1]
    else:
        separators = table.reshape(batch_size, -1)
        if seq_length % separators.shape[1]:
            raise ValueError(f"build_mask_matrix: {seq_length} columns do not divide into {separators.shape[1]} slots")
        widths = np.full(separators.shape, seq_length // separators.shape[1])
    kept = widths if lengths is None else np.asarray(lengths)
    if kept.shape not in (widths.shape, table.shape[:1] if widths.size == batch_size else None):
        raise ValueError(f"build_mask_matrix: the lengths have shape {list(kept.shape)}, expected {list(widths.shape)}")
    lo, hi, keep = _C.glm_mask(np.stack([separators, widths, kept.reshape(widths.shape)], axis=1), seq_length)
    return AttentionMask(batch_size, seq_length, lo, hi, None if lengths is None else keep)
