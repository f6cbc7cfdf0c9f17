"""Everyday ops under PyTorch's names, composed of the C core's. Importing this makes them methods of Tensor.

For indexing, NumPy works out where the elements lie and the device moves them. 16-bit values are summed in fp32.
"""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor, cat, is_grad_enabled, where
from megac.core.dtypes import FLOATS


def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Splits into parts of the given sizes, or of one size, where the last part may be smaller."""
    length = x.size(dim)
    if not isinstance(sizes, Sequence) and sizes > 0:
        sizes = [builtins.min(sizes, length - first) for first in range(0, length, sizes)] or [0]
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


def _offsets(x: Tensor, key: tuple[Any, ...]) -> NDArray[Any]:
    """Where the elements of x[key] lie in the flattened x. The work is proportional to their number."""
    offsets: Any = np.int64(0)
    for grid, size in zip(np.indices(x.shape, sparse=True), x.shape, strict=True):
        offsets = offsets * size + np.broadcast_to(grid, x.shape)[key]
    return offsets


def _index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """x[key] by NumPy's advanced indexing."""
    return x.flatten()[Tensor(_offsets(x, _host_key(key)))]


def _index_put(x: Tensor, key: Any, value: Any) -> None:
    """x[key] = value, for a key that is or holds an array. If an element is indexed twice, the last value wins."""
    value = (value if isinstance(value, Tensor) else Tensor(value)).to(x.dtype).to(x.device)
    if isinstance(key, Tensor) and key.dtype == bool and key.shape == x.shape and not value.ndim:
        x.copy_(where(key, value, x))
        return
    sources = np.full(x.shape, -1)
    sources[_host_key(key)] = np.arange(value.numel()).reshape(value.shape)
    if value.numel():
        x.copy_(where(sources < 0, x, value.flatten()[Tensor(sources.clip(0))]))


def axis_of(x: Tensor, dim: int) -> int:
    x.size(dim)  # raises if there is no such axis
    return dim % x.ndim


def integer_array(op: str, index: Any, end: float) -> NDArray[Any]:
    """Returns the index on the host, after checking that each entry is in [0, end)."""
    index = np.asarray(index)
    if index.dtype.kind != "i":
        raise TypeError(f"{op}: the index is {index.dtype}, expected int64 or int32")
    if (wrong := index[(index < 0) | (index >= end)]).size:
        raise IndexError(f"{op}: index {wrong[0]} is outside [0, {end})")
    return index


def element_offsets(op: str, x: Tensor, dim: int, index: Any) -> NDArray[Any]:
    """Where the elements that `gather` selects lie in the flattened x."""
    axis, index = axis_of(x, dim), integer_array(op, index, x.size(dim))
    if index.ndim != x.ndim or any(index.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise ValueError(f"{op}: an index of shape {list(index.shape)} does not fit shape {list(x.shape)}")
    grids = np.indices(index.shape, sparse=True)
    return _offsets(x, (*grids[:axis], index, *grids[axis + 1 :]))


def gather(x: Tensor, dim: int, index: Any) -> Tensor:
    """For dim 1 of a matrix, result[i, j] = x[i, index[i, j]]."""
    return x.flatten()[Tensor(element_offsets("gather", x, dim, index))]


Axes: TypeAlias = int | Sequence[int] | None


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def cast_back(wide: Tensor, like: Tensor) -> Tensor:
    return wide.to(like.dtype) if like.dtype in FLOATS.values() else wide


def square(x: Tensor) -> Tensor:
    return x * x


def rsqrt(x: Tensor) -> Tensor:
    return 1 / x.sqrt()


def relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def isnan(x: Tensor) -> Tensor:
    return x != x


def isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf


def isfinite(x: Tensor) -> Tensor:
    return x.abs() < math.inf


def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    wide = x.float()
    top = wide.detach().amax(dim, keepdim=True)
    top = where(isfinite(top), top, 0)
    total = cast_back((wide - top).exp().sum(dim, keepdim=True).log() + top, x)
    return total if keepdim else total.squeeze(dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    wide = x.float()
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    return cast_back(shifted - shifted.exp().sum(dim, keepdim=True).log(), x)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return cast_back(log_softmax(x.float(), dim).exp(), x)


def var(x: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Tensor:
    wide, correction = x.float(), unbiased if correction is None else correction
    total = square(wide - wide.mean(dim, keepdim=True)).sum(dim, keepdim)
    return cast_back(total / (x.numel() // (total.numel() or 1) - correction), x)


def _extreme(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    values = gather(x, dim, indices)
    return ValuesAndIndices(values, indices) if keepdim else ValuesAndIndices(values.squeeze(dim), indices.squeeze(dim))


def max(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; along an axis, (values, indices); with a second tensor, the larger of each pair."""
    if dim is None or isinstance(dim, Tensor):
        return x.amax() if dim is None else x.maximum(dim)
    return _extreme(x, x.argmax(dim, keepdim=True), dim, keepdim)


def min(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if dim is None or isinstance(dim, Tensor):
        return x.amin() if dim is None else x.minimum(dim)
    return _extreme(x, (-1 * x).argmax(dim, keepdim=True), dim, keepdim)


def _augmented(op: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """`w -= step` under no_grad changes a trained tensor or a parameter itself. Elsewhere it makes a new one."""

    def assign(x: Tensor, other: Any) -> Tensor:
        is_update = not is_grad_enabled() and x.is_leaf and (x.requires_grad or type(x) is not Tensor)
        return x.copy_(op(x, other)) if is_update else op(x, other)

    return assign


_HOST, _CUDA = (1, 0), 2


def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of another library's array, outside the graph. One that is read-only, or not
    contiguous, is copied."""
    if isinstance(source, Tensor):
        return source.detach()
    if not hasattr(source, "__dlpack__"):
        return _C.from_capsule(source)
    if source.__dlpack_device__()[0] == _CUDA:
        _C.describe_device("cuda")  # opens it
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way to find a library that is older than its version 1
        capsule = source.__dlpack__()
    return _C.from_capsule(capsule)


def _export(
    x: Tensor,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """The values are ready on return, whatever the stream."""
    if dl_device is not None and tuple(dl_device) != x.__dlpack_device__():
        if tuple(dl_device) != _HOST or copy is False:
            raise BufferError(f"a tensor on {x.device} cannot be shared on DLPack's device {tuple(dl_device)}")
        x, copy = x.detach().cpu(), True
    return x._to_capsule(max_version is not None and max_version[0] >= 1, None if copy is None else bool(copy))


def _edge_items(x: Tensor, edge: int) -> Tensor:
    """Keeps only the elements that an abridged repr shows, plus one for each `...`, so that little is downloaded."""
    for axis, length in enumerate(x.shape):
        if length > 2 * edge:
            x = cat([x.narrow(axis, 0, edge + 1), x.narrow(axis, length - edge, edge)], axis)
    return x


def _repr(x: Tensor) -> str:
    """Follows NumPy's print options, with four digits."""
    options = np.get_printoptions()
    is_long = x.numel() > options["threshold"]
    shown = _edge_items(x.detach(), options["edgeitems"]) if is_long else x
    array = shown.numpy().astype(np.float32) if x.dtype in FLOATS.values() else shown.numpy()
    text = np.array2string(array, precision=4, separator=", ", prefix="tensor(", threshold=0 if is_long else None)
    notes = {
        f"shape={list(x.shape)}": is_long or (x.ndim > 1 and not x.numel()),
        f"dtype={x.dtype}": True,
        f"device={x.device!r}": x.device != "cpu",
        "requires_grad=True": x.requires_grad,
    }
    return f"tensor({', '.join([text, *(note for note, applies in notes.items() if applies)])})"


def _reduce(x: Tensor) -> tuple[Any, ...]:
    """A copy has the values, but no gradient and no place in a graph."""
    return Tensor, (x.numpy(), None, x.device, x.requires_grad and x.is_leaf)


def add_methods(*functions: Callable[..., Any]) -> None:
    for function in functions:
        setattr(Tensor, function.__name__, function)


add_methods(chunk, tril, triu)  # split and gather mean other things on a Parameter
add_methods(square, rsqrt, relu, isnan, isinf, isfinite, logsumexp, log_softmax, softmax, var, max, min)
_METHODS: dict[str, Any] = {
    **{f"__i{op.__name__}__": _augmented(op) for op in (operator.add, operator.sub, operator.mul, operator.truediv)},
    "T": property(lambda x: x.permute(*reversed(range(x.ndim)))),
    "view_as": lambda x, other: x.view(other.shape),
    "expand_as": lambda x, other: x.expand(other.shape),
    "type_as": lambda x, other: x.to(other.dtype),
    "_index": _index,  # csrc/python/indexing.c calls these two for advanced indexing
    "_index_put": _index_put,
    "__dlpack__": _export,
    "__repr__": _repr,
    "__reduce__": _reduce,
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
