"""Making tensors, and Tensor's methods as functions, under PyTorch's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from megac import _C
from megac._C import Tensor, cat, where

Size = int | Sequence[int]

abs, exp, log, sqrt, tanh = Tensor.abs, Tensor.exp, Tensor.log, Tensor.sqrt, Tensor.tanh
sigmoid, erf, sin, cos, pow = Tensor.sigmoid, Tensor.erf, Tensor.sin, Tensor.cos, Tensor.pow
sum, mean, any, all, argmax = Tensor.sum, Tensor.mean, Tensor.any, Tensor.all, Tensor.argmax
max, min, amax, amin = Tensor.max, Tensor.min, Tensor.amax, Tensor.amin
maximum, minimum, clamp, matmul = Tensor.maximum, Tensor.minimum, Tensor.clamp, Tensor.matmul
reshape, transpose, flatten, numel = Tensor.reshape, Tensor.transpose, Tensor.flatten, Tensor.numel
squeeze, unsqueeze = Tensor.squeeze, Tensor.unsqueeze


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of an array. float64 becomes float32; integers and bools stay on the host unless a device is named."""
    return Tensor(data, dtype, device, requires_grad)


def as_tensor(data: Any) -> Tensor:
    return data if isinstance(data, Tensor) else Tensor(data)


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


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([part.unsqueeze(dim) for part in tensors], dim)


def square(x: Tensor) -> Tensor:
    return x * x


def rsqrt(x: Tensor) -> Tensor:
    return 1 / x.sqrt()


def relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def isnan(x: Tensor) -> Tensor:
    return x != x


def isinf(x: Tensor) -> Tensor:
    return x.abs() == float("inf")


def isfinite(x: Tensor) -> Tensor:
    return x.abs() < float("inf")


def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    wide = x.float()
    top = wide.detach().amax(dim, keepdim=True)
    top = where(isfinite(top), top, 0)
    total = ((wide - top).exp().sum(dim, keepdim=True).log() + top).to(x.dtype)
    return total if keepdim else total.squeeze(dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    wide = x.float()
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return log_softmax(x.float(), dim).exp().to(x.dtype)


def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def allclose(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(((a == b) | ((a.float() - b.float()).abs() <= atol + rtol * b.float().abs())).all())
