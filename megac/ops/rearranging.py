"""Ops that cut or pick elements. NumPy works out where they lie, and the device moves them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac._C import Tensor, where


def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Into parts of these sizes, or of one size, of which the last may fall short."""
    length = x.size(dim)
    if not isinstance(sizes, Sequence) and sizes > 0:
        sizes = [min(sizes, length - first) for first in range(0, length, sizes)] or [0]
    if not isinstance(sizes, Sequence) or sum(sizes) != length:
        raise ValueError(f"split: parts of {sizes} do not make up axis {dim} of shape {list(x.shape)}")
    return tuple(x.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True))


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks < 1:
        raise ValueError(f"chunk: the number of chunks is {chunks}, expected 1 or more")
    return split(x, -(-x.size(dim) // chunks) or 1, dim)


def _triangle(x: Tensor, diagonal: int) -> NDArray[np.bool_]:
    return np.tri(x.size(-2), x.size(-1), diagonal, dtype=bool)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_triangle(x, diagonal), x, False)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_triangle(x, diagonal - 1), False, x)


def _host_key(key: Any) -> tuple[Any, ...]:
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(part.numpy() if isinstance(part, Tensor) else part for part in parts)


def pick(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """x[key] for a key with arrays among its parts, by NumPy's rules. The host's work grows with the result alone."""
    key, places = _host_key(key), np.int64(0)
    for grid, size in zip(np.indices(x.shape, sparse=True), x.shape, strict=True):
        places = places * size + np.broadcast_to(grid, x.shape)[key]
    return x.flatten()[Tensor(places)]


def put(x: Tensor, key: Any, value: Any) -> None:
    """x[key] = value, for a key that is or holds an array. Of several values for one element, the last stays."""
    value = (value if isinstance(value, Tensor) else Tensor(value)).to(x.dtype).to(x.device)
    if isinstance(key, Tensor) and key.dtype == bool and key.shape == x.shape and not value.ndim:
        x.copy_(where(key, value, x))
        return
    sources = np.full(x.shape, -1)
    sources[_host_key(key)] = np.arange(value.numel()).reshape(value.shape)
    if value.numel():
        x.copy_(where(sources < 0, x, value.flatten()[Tensor(sources.clip(0))]))


def gather(x: Tensor, dim: int, index: Any) -> Tensor:
    """For dim 1 of a matrix, result[i, j] = x[i, index[i, j]]."""
    length = x.size(dim)
    axis, index = dim % x.ndim, np.asarray(index)
    if index.dtype.kind != "i":
        raise TypeError(f"gather: the index is {index.dtype}, expected int64 or int32")
    if index.ndim != x.ndim or any(index.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise ValueError(f"gather: an index of shape {list(index.shape)} does not fit shape {list(x.shape)}")
    if (wrong := index[(index < 0) | (index >= length)]).size:
        raise IndexError(f"gather: index {wrong[0]} is outside [0, {length})")
    grids = np.indices(index.shape, sparse=True)
    return pick(x, (*grids[:axis], index, *grids[axis + 1 :]))


METHODS: dict[str, Any] = {
    **{f.__name__: f for f in (chunk, tril, triu)},  # split and gather mean other things on a Parameter
    "T": property(lambda x: x.permute(*reversed(range(x.ndim)))),
    "view_as": lambda x, other: x.view(other.shape),
    "expand_as": lambda x, other: x.expand(other.shape),
    "type_as": lambda x, other: x.to(other.dtype),
    "_pick": pick,  # the core's indexing hands these two the keys that it does not read itself
    "_put": put,
}
