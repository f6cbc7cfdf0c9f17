"""Sorting, scattering, counting and sampling, under PyTorch's names. Importing this makes them methods of Tensor.

As for all indexing, the indices are read on the host, and the device moves the values.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac import _C
from megac._C import Tensor, cat, where
from megac.core.dtypes import FLOATS
from megac.core.functional import as_tensor, rand, zeros
from megac.core.tensor_ops import ValuesAndIndices, add_methods, axis_of, element_offsets, gather, integer_array


def argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The sort is always stable. NaN counts as the largest value."""
    return _C.argsort(x.detach().transpose(dim, -1), descending).transpose(dim, -1)


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> ValuesAndIndices:
    indices = argsort(x, dim, descending)
    return ValuesAndIndices(gather(x, dim, indices), indices)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """The result is always sorted. Of equal values, the first is chosen."""
    if not 0 <= k <= x.size(dim):
        raise ValueError(f"topk: k is {k}, but axis {dim} of shape {list(x.shape)} has {x.size(dim)} elements")
    indices = argsort(x, dim, largest).narrow(dim, 0, k)
    return ValuesAndIndices(gather(x, dim, indices), indices)


def _add_rows(table: Tensor, index: NDArray[Any], rows: Tensor) -> Tensor:
    if table.dtype != rows.dtype:
        raise TypeError(f"the source is {rows.dtype}, expected the input's {table.dtype}")
    if table.dtype in FLOATS.values():
        return _C.add_rows(table, index, rows)
    sums = table.numpy()
    np.add.at(sums, index, rows.numpy())
    return Tensor(sums, device=table.device)


def _row_index(op: str, index: Any, length: int) -> NDArray[Any]:
    if (array := integer_array(op, index, length)).ndim > 1:
        raise ValueError(f"{op}: the index has shape {list(array.shape)}, expected one axis")
    return array.ravel()


def index_select(x: Tensor, dim: int, index: Any) -> Tensor:
    return x.transpose(dim, 0)[Tensor(_row_index("index_select", index, x.size(dim)))].transpose(dim, 0)


def index_add(x: Tensor, dim: int, index: Any, source: Tensor, *, alpha: float = 1) -> Tensor:
    """For dim 0, adds alpha * source[i] to row index[i] of a copy of x. The sums have a fixed order."""
    axis, index = axis_of(x, dim), _row_index("index_add", index, x.size(dim))
    if source.shape != (expected := (*x.shape[:axis], len(index), *x.shape[axis + 1 :])):
        raise ValueError(f"index_add: the source has shape {list(source.shape)}, expected {list(expected)}")
    source = source if alpha == 1 else source * alpha
    return _add_rows(x.transpose(dim, 0), index, source.transpose(dim, 0)).transpose(dim, 0)


def _leading_part(op: str, source: Tensor, shape: tuple[int, ...]) -> Tensor:
    if source.ndim != len(shape) or np.less(source.shape, shape).any():
        raise ValueError(f"{op}: a source of shape {list(source.shape)} is smaller than the index, {list(shape)}")
    return source[tuple(map(slice, shape))]


def scatter_add(x: Tensor, dim: int, index: Any, src: Tensor) -> Tensor:
    """For dim 1 of a matrix, adds src[i, j] to element [i, index[i, j]] of a copy of x, in a fixed order."""
    offsets = element_offsets("scatter_add", x, dim, index)
    return _add_rows(x.flatten(), offsets.ravel(), _leading_part("scatter_add", src, offsets.shape).flatten()).view_as(
        x
    )


def scatter(x: Tensor, dim: int, index: Any, src: Tensor | float) -> Tensor:
    """Like `scatter_add`, but replaces. If an element is indexed twice, the last value wins."""
    offsets = element_offsets("scatter", x, dim, index)
    if not offsets.size:
        return x.clone()
    if isinstance(src, Tensor):
        values = _leading_part("scatter", src, offsets.shape).flatten().to(x.dtype)
    else:
        values = _C.full((offsets.size,), src, x.dtype, x.device)
    sources = np.arange(x.numel())
    sources[offsets.ravel()] = x.numel() + np.arange(offsets.size)
    return cat([x.flatten(), values.to(x.device)])[Tensor(sources.reshape(x.shape))]


def repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    """`repeats` is a number, or has one for each index of the axis. Without `dim`, x is flattened."""
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    counts = integer_array("repeat_interleave", repeats, math.inf)
    if counts.shape not in ((), (1,), (x.size(dim),)):
        raise ValueError(
            f"repeat_interleave: repeats of shape {list(counts.shape)} do not fit an axis of {x.size(dim)}"
        )
    return index_select(x, dim, np.arange(x.size(dim)).repeat(counts))


def roll(x: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    if dims is None:
        return roll(x.flatten(), shifts, 0).view_as(x)
    if np.size(shifts) != np.size(dims):
        raise ValueError(f"roll: the shifts {shifts} do not match the axes {dims}")
    for shift, dim in zip(np.ravel(shifts).tolist(), np.ravel(dims).tolist(), strict=True):
        moved, kept = shift % (x.size(dim) or 1), x.size(dim) - shift % (x.size(dim) or 1)
        x = cat([x.narrow(dim, kept, moved), x.narrow(dim, 0, kept)], dim)
    return x


def nonzero(x: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the non-zero elements, as [count, x.ndim] or as a tensor for each axis."""
    indices = np.argwhere((x != 0).numpy())
    return tuple(map(Tensor, indices.T)) if as_tuple else Tensor(indices)


def bincount(x: Any, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if (values := integer_array("bincount", x, math.inf)).ndim != 1:
        raise ValueError(f"bincount: the input has shape {list(values.shape)}, expected one axis")
    counts = np.bincount(values, minlength=minlength)
    if weights is None:
        return Tensor(counts)
    weights = as_tensor(weights).float()
    return index_add(zeros(len(counts), device=weights.device), 0, values, weights)


def one_hot(x: Any, num_classes: int = -1) -> Tensor:
    """Without `num_classes`, the largest value gives it."""
    classes = integer_array("one_hot", x, math.inf if num_classes < 0 else num_classes)
    count = int(classes.max(initial=-1)) + 1 if num_classes < 0 else num_classes
    return where(as_tensor(x).unsqueeze(-1) == np.arange(count), 1, 0)


def _host_generator() -> np.random.Generator:
    """Seeded by one draw of megac's RNG, so that `manual_seed`, resuming and recomputation repeat its numbers."""
    return np.random.default_rng(rand(4, device="cpu").numpy().view(np.uint32))


def randint(
    low: int, high: Any = None, size: Any = None, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """randint(high, size) or randint(low, high, size): uniform integers in [low, high)."""
    if high is None or size is None:
        low, high, size = 0, low, high if size is None else size
    if not isinstance(size, Sequence):
        raise TypeError(f"randint: the size is {size!r}, expected a tuple")
    if low >= high:
        raise ValueError(f"randint: the range [{low}, {high}) is empty")
    return Tensor(_host_generator().integers(low, high, size), dtype, device)


def multinomial(x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draws indices from each row of x, with probabilities proportional to its values. It runs on the host."""
    if x.ndim not in (1, 2):
        raise ValueError(f"multinomial: the weights have shape {list(x.shape)}, expected one or two axes")
    rows = np.atleast_2d(x.detach().float().numpy()).astype(np.float64)
    if not (np.isfinite(rows) & (rows >= 0)).all():
        raise ValueError("multinomial: the weights must be finite and not negative")
    if (np.count_nonzero(rows, 1) < (needed := 1 if replacement else num_samples)).any():
        raise ValueError(f"multinomial: a row has fewer than {needed} positive weights")
    generator = _host_generator()
    draws = [generator.choice(len(row), num_samples, replacement, row / row.sum()) for row in rows]
    return Tensor(np.array(draws, np.int64).reshape(*x.shape[:-1], num_samples))


add_methods(argsort, sort, topk, index_select, index_add, scatter_add, scatter, repeat_interleave, roll)
add_methods(nonzero, bincount, multinomial)
