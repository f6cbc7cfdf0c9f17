"""Elementwise functions, reductions and updates in place. Sums of 16-bit numbers are formed in fp32."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from megac._C import Tensor, is_grad_enabled, where
from megac.dtypes import FLOATS
from megac.ops.rearranging import gather

Axes: TypeAlias = int | Sequence[int] | None


class Picked(NamedTuple):
    values: Tensor
    indices: Tensor


def _narrowed(wide: Tensor, like: Tensor) -> Tensor:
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
    total = _narrowed((wide - top).exp().sum(dim, keepdim=True).log() + top, x)
    return total if keepdim else total.squeeze(dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    wide = x.float()
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    return _narrowed(shifted - shifted.exp().sum(dim, keepdim=True).log(), x)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return _narrowed(log_softmax(x.float(), dim).exp(), x)


def var(x: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    wide = x.float()
    total = square(wide - wide.mean(dim, keepdim=True)).sum(dim, keepdim)
    return _narrowed(total / (x.numel() // (total.numel() or 1) - unbiased), x)


def _extreme(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> Picked:
    values = gather(x, dim, indices)
    return Picked(values, indices) if keepdim else Picked(values.squeeze(dim), indices.squeeze(dim))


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


METHODS: dict[str, Any] = {
    **{f.__name__: f for f in (square, rsqrt, relu, isnan, isinf, isfinite, logsumexp, log_softmax, softmax)},
    **{f.__name__: f for f in (var, max, min)},
    **{f"__i{op.__name__}__": _augmented(op) for op in (operator.add, operator.sub, operator.mul, operator.truediv)},
}
