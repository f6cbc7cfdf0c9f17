"""Removing padding (unpad) and restoring it (repad), for layers of your own. The models do both by themselves."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.core.masks import AttentionMask

__all__ = ["AttnMaskType", "Repad", "SeqLenInfo", "Unpad"]


class Unpad:
    @staticmethod
    def apply(tensor: Any, indices: Any) -> Tensor:
        """[b, s, ...] to [tokens, ...]. `indices` are distinct indices into the flattened [b * s]. Differentiable."""
        return _C.unpad(tensor, indices)


class Repad:
    @staticmethod
    def apply(tensor: Any, indices: Any, batch_size: int, seq_len: int) -> Tensor:
        """[tokens, ...] to the flat [b * s, ...], with zeros in the other rows. Differentiable."""
        return _C.repad(tensor, indices, batch_size, seq_len)


def _tokens_in(attn_mask: Any) -> NDArray[np.bool_]:
    if len(shape := np.shape(attn_mask)) != 2:
        raise ValueError(f"attn_mask has shape {list(shape)}, expected [b, s] with non-zero for tokens")
    return np.asarray(attn_mask) != 0


@dataclass(frozen=True, eq=False)
class SeqLenInfo:
    """The lengths and indices of a padded batch's tokens, as FlashAttention's varlen functions take them."""

    seqlens: list[int]
    indices: Tensor  # int64 [tokens]: their indices in the flattened [b * s]
    max_seqlen: int
    cu_seqlens: Tensor  # int32 [b + 1]: each sample's first token, and then the number of tokens

    @staticmethod
    def materialize(
        attn_mask: Any = None, size: Sequence[int] | None = None, device: str | None = None
    ) -> "SeqLenInfo":
        """Builds it from a mask [b, s] that is non-zero for tokens, or from the `size` (b, s) of an unpadded batch.

        The tensors stay on the host, where ops on any device can check them, unless a device is named.
        """
        if attn_mask is None:
            if size is None or len(size) < 2 or min(size[:2]) < 0:
                raise ValueError(f"SeqLenInfo needs attn_mask, or a size (b, s); the size is {size}")
            attn_mask = np.ones(size[:2], bool)
        keep = _tokens_in(attn_mask)
        lengths = keep.sum(axis=1)
        starts = Tensor(np.concatenate([[0], lengths.cumsum()]), np.int32, device)
        return SeqLenInfo(
            lengths.tolist(), Tensor(np.flatnonzero(keep), np.int64, device), int(lengths.max(initial=0)), starts
        )


class AttnMaskType(enum.Enum):
    padding = 1  # bidirectional: every token attends to its whole sample
    causal = 2
    paddedcausal = 3
    prefix = 4  # GLM's, which takes separators: megac.glm.build_mask_matrix

    def mask(self, attn_mask: Any) -> AttentionMask:
        """Returns a model's attention mask of this type, given a [b, s] mask that is non-zero for tokens."""
        if self is AttnMaskType.prefix:
            raise ValueError("a prefix mask needs each sample's separator: use megac.glm.build_mask_matrix")
        keep = _tokens_in(attn_mask)
        samples, columns = keep.shape
        ends = Tensor(np.full(keep.shape, columns, np.int32)) if self is AttnMaskType.padding else None
        return AttentionMask(samples, columns, hi=ends, keep=None if self is AttnMaskType.causal else Tensor(keep))
