"""Making tensors, and Tensor's methods as functions, under PyTorch's names."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac import _C
from megac._C import Tensor

Size = int | Sequence[int]

abs, exp, log, sqrt, tanh = Tensor.abs, Tensor.exp, Tensor.log, Tensor.sqrt, Tensor.tanh
sigmoid, erf, sin, cos, pow = Tensor.sigmoid, Tensor.erf, Tensor.sin, Tensor.cos, Tensor.pow
sum, mean, any, all, argmax = Tensor.sum, Tensor.mean, Tensor.any, Tensor.all, Tensor.argmax
amax, amin, permute = Tensor.amax, Tensor.amin, Tensor.permute
maximum, minimum, clamp, matmul = Tensor.maximum, Tensor.minimum, Tensor.clamp, Tensor.matmul
reshape, transpose, flatten, numel = Tensor.reshape, Tensor.transpose, Tensor.flatten, Tensor.numel
squeeze, unsqueeze = Tensor.squeeze, Tensor.unsqueeze

IGNORED_LABEL = -100  # has a loss of 0, as in PyTorch


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of an array. float64 becomes float32; integers and bools stay on the host unless a device is named."""
    return Tensor(data, dtype, device, requires_grad)


def as_tensor(data: Any) -> Tensor:
    return data if isinstance(data, Tensor) else Tensor(data)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A copy; `from_dlpack` shares the memory."""
    return Tensor(array)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    if dtype is None and isinstance(fill_value, int):
        dtype = type(fill_value)
    return _C.full(tuple(size), fill_value, dtype, device).requires_grad_(requires_grad)


def _shape(sizes: tuple[Any, ...]) -> Sequence[int]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def zeros(*size: Size, **options: Any) -> Tensor:
    return full(_shape(size), 0.0, **options)


def ones(*size: Size, **options: Any) -> Tensor:
    return full(_shape(size), 1.0, **options)


def full_like(like: Tensor, fill_value: float, **options: Any) -> Tensor:
    return full(like.shape, fill_value, **{"dtype": like.dtype, "device": like.device, **options})


def zeros_like(like: Tensor, **options: Any) -> Tensor:
    return full_like(like, 0, **options)


def ones_like(like: Tensor, **options: Any) -> Tensor:
    return full_like(like, 1, **options)


def randn(*size: Size, **options: Any) -> Tensor:
    return zeros(*size, **options).normal_()


def rand(*size: Size, **options: Any) -> Tensor:
    return zeros(*size, **options).uniform_()


def arange(*bounds: Any, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    return Tensor(np.arange(*bounds), dtype, device)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of several dtypes are promoted to the one that their sum would have."""
    by_dtype = {x.dtype: x for x in tensors if isinstance(x, Tensor)}
    if len(by_dtype) > 1:
        common = reduce(operator.add, (_C.full((1,), 0, x.dtype, x.device) for x in by_dtype.values()))
        tensors = [x.to(common.device).to(common.dtype) for x in tensors]
    return _C.cat(tensors, dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([part.unsqueeze(dim) for part in tensors], dim)


def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def allclose(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(((a == b) | ((a.float() - b.float()).abs() <= atol + rtol * b.float().abs())).all())
