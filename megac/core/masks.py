"""Attention masks in compact form: for each token, the range of key positions that it attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac._C import Tensor
from megac.core.functional import as_tensor


@dataclass(frozen=True, eq=False)
class AttentionMask:
    """Column i of sample b sees the columns lo[b, i] <= j < hi[b, i] that are kept. Without `lo` a range starts at 0;
    without `hi` it ends after i; without `keep` nothing is padding. Each is an integer or bool [samples, columns].

    It stands in for a bool tensor [samples, 1, columns, columns] in which True means hidden.
    """

    samples: int
    columns: int
    lo: Tensor | None = None
    hi: Tensor | None = None
    keep: Tensor | None = None

    @staticmethod
    def of(mask: Any) -> "AttentionMask":
        """Accepts an AttentionMask, a [b, s] padding mask (non-zero for tokens), or [b, 1, s, s] (True is hidden)."""
        if isinstance(mask, AttentionMask):
            return mask
        mask = as_tensor(mask)
        if mask.ndim == 2:
            return AttentionMask(*mask.shape, keep=mask != 0)  # type: ignore[misc]
        if mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] != mask.shape[3]:
            raise ValueError(f"the attention mask has shape {list(mask.shape)}, expected [b, s] or [b, 1, s, s]")
        return _compact(mask.numpy()[:, 0] == 0)

    @staticmethod
    def stack(masks: Sequence["AttentionMask"]) -> "AttentionMask":
        """The samples of several masks of one width, in order."""
        arrays = zip(*(mask._arrays() for mask in masks), strict=True)
        lo, hi, keep = (Tensor(np.concatenate(parts)) for parts in arrays)
        return AttentionMask(sum(mask.samples for mask in masks), masks[0].columns, lo, hi, keep)

    def truncate(self, columns: int) -> "AttentionMask":
        """Returns the mask of only the first `columns` columns."""
        lo, hi, keep = (None if part is None else part[:, :columns] for part in (self.lo, self.hi, self.keep))
        columns = min(columns, self.columns)
        return AttentionMask(self.samples, columns, lo, None if hi is None else hi.clamp(max=columns), keep)

    def _arrays(self) -> list[NDArray[Any]]:
        defaults = ((self.lo, 0), (self.hi, np.arange(1, self.columns + 1)), (self.keep, True))
        shape = (self.samples, self.columns)
        return [np.broadcast_to(default if part is None else part.numpy(), shape) for part, default in defaults]

    def numpy(self) -> NDArray[np.bool_]:
        """The dense mask. Padding sees nothing and is seen by nothing."""
        lo, hi, keep = (part[:, None, :, None] for part in self._arrays())
        key, keep = np.arange(self.columns), keep != 0
        return ~((lo <= key) & (key < hi) & keep & keep.swapaxes(2, 3))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.bool_]:
        return self.numpy()

    def __getitem__(self, index: Any) -> Any:
        """`mask[:, :, :n, :n]` stays compact; any other index reads the dense mask."""
        if isinstance(index, tuple) and all(isinstance(part, slice) for part in index):
            stop = index[-1].stop
            if isinstance(stop, int) and stop > 0 and index == (slice(None), slice(None), slice(stop), slice(stop)):
                return self.truncate(stop)
        return Tensor(self.numpy())[index]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.samples, 1, self.columns, self.columns

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "AttentionMask":
        """The mask itself: it has no dtype or device to change."""
        return self

    bool = cuda = cpu = contiguous = to

    def __repr__(self) -> str:
        corner = self.truncate(16)
        rows = ("".join("." if hidden else "#" for hidden in row) for row in corner.numpy()[0, 0])
        return f"AttentionMask({list(self.shape)}); the first sample begins (# = seen):\n" + "\n".join(rows)


def _compact(visible: NDArray[np.bool_]) -> AttentionMask:
    """Converts a dense mask to ranges. A token that does not attend to itself is taken for padding."""
    samples, columns = visible.shape[:2]
    keep = np.diagonal(visible, axis1=1, axis2=2)
    lo, hi = visible.argmax(axis=2), columns - visible[:, :, ::-1].argmax(axis=2)
    mask = AttentionMask(samples, columns, Tensor(lo), Tensor(hi), Tensor(keep))
    wrong = np.argwhere((mask.numpy()[:, 0] == visible).any(axis=2) & keep)
    if len(wrong):
        raise ValueError(
            f"attention mask: column {wrong[0, 1]} of sample {wrong[0, 0]} does not see one contiguous range of tokens "
            "(in a dense mask, True means hidden)"
        )
    if not keep.any() and visible.any():
        raise ValueError("attention mask: no token sees itself (in a dense mask, True means hidden)")
    return mask
