"""Norms, running sums and in-place updates, under PyTorch's names. Importing this makes them methods of Tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from megac import _C
from megac._C import Tensor, cat, where
from megac.core.dtypes import FLOATS
from megac.core.functional import ones_like, zeros_like
from megac.core.index_ops import index_add, scatter, scatter_add
from megac.core.tensor_ops import Axes, add_methods, cast_back, var


def sign(x: Tensor) -> Tensor:
    """The gradient is 0."""
    return where(x > 0, ones_like(x), where(x < 0, -1, zeros_like(x))) + where(False, x, 0)


def lerp(x: Tensor, end: Any, weight: Any) -> Tensor:
    """x + weight * (end - x), which is exactly `end` at a weight of 1."""
    start = x.float()
    step = end - start
    return cast_back(where(abs(weight) < 0.5, start + weight * step, end - (1 - weight) * step), x)


def cumsum(x: Tensor, dim: int) -> Tensor:
    """Takes log2(n) passes, each of which adds the partial sums from twice as far back."""
    sums, length, distance = (x.float() if x.dtype in FLOATS.values() else x.long()).clone(), x.size(dim), 1
    while distance < length:
        later = sums.narrow(dim, distance, length - distance) + sums.narrow(dim, 0, length - distance)
        sums, distance = cat([sums.narrow(dim, 0, distance), later], dim), 2 * distance
    return cast_back(sums, x)


def _root(x: Tensor, degree: float) -> Tensor:
    """The gradient at 0 is 0, where the formula would give infinity."""
    is_zero = x == 0
    positive = where(is_zero, 1, x)
    return where(is_zero, 0, positive.sqrt() if degree == 2 else positive ** (1 / degree))


def std(x: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Tensor:
    return cast_back(_root(var(x.float(), dim, unbiased, keepdim, correction=correction), 2), x)


def norm(x: Tensor, p: float | str = "fro", dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The p-norm of the elements along some axes. "fro" means 2. `megac.linalg` has the norms of matrices."""
    if isinstance(order := 2 if p == "fro" else p, str):
        raise ValueError(f"norm: p is {p!r}, expected a number or 'fro'; see megac.linalg.matrix_norm")
    wide = x.float()
    if order == 2:
        result = _root(wide.square().sum(dim, keepdim), 2)
    elif order == 0:
        result = (wide != 0).sum(dim, keepdim).float()
    elif math.isinf(order):
        result = (Tensor.amax if order > 0 else Tensor.amin)(wide.abs(), dim, keepdim)
    else:
        result = _root((wide.abs() ** order).sum(dim, keepdim), order)
    return cast_back(result, x)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    return Tensor(np.eye(n, m, dtype=np.float32), dtype, device, requires_grad)


def add(x: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    return x + other if alpha == 1 else x + alpha * other


def sub(x: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    return x - other if alpha == 1 else x - alpha * other


def mul(x: Tensor, other: Any) -> Tensor:
    return x * other


def div(x: Tensor, other: Any) -> Tensor:
    return x / other


def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return x + value * a * b


def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return x + value * (a / b)


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = f"{op.__name__}_"

    def write(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = op(x, *args, **kwargs)
        if result.requires_grad and _C.is_grad_enabled():
            raise RuntimeError(f"{name} has no gradient: use the result of {op.__name__}, or call it under no_grad")
        if result.dtype in FLOATS.values() and x.dtype not in FLOATS.values():
            raise TypeError(f"{name}: the result is {result.dtype}, which a tensor of {x.dtype} cannot hold")
        return x.copy_(result)

    write.__name__, write.__doc__ = name, f"Overwrites the tensor with the result of `{op.__name__}`."
    return write


_WITH_IN_PLACE_FORM: tuple[Callable[..., Tensor], ...] = add, sub, mul, div, addcmul, addcdiv, lerp, sign
add_methods(cumsum, std, norm, *_WITH_IN_PLACE_FORM)
_WITH_IN_PLACE_FORM += Tensor.clamp, Tensor.sqrt, index_add, scatter, scatter_add
add_methods(*map(_in_place, _WITH_IN_PLACE_FORM))
