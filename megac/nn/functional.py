"""Ops for users' own layers and losses, under the names of torch.nn.functional."""

import math
from typing import Any

from megac import _C
from megac._C import Batch, Tensor, linear
from megac.core.functional import as_tensor
from megac.core.tensor_ops import log_softmax, relu, softmax

__all__ = [
    "attention",
    "cross_entropy",
    "dropout",
    "gelu",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "silu",
    "softmax",
]

_FIRST_USER_SITE = 1 << 32  # above the dropout sites of the built-in layers


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, batch: Batch | None = None, site: int = 0) -> Tensor:
    """Given the `batch` whose tokens are x's rows, the mask is the same under every parallel layout. It then depends
    on `site`, which should differ for each dropout of the model."""
    if not training:
        return x
    return _C.residual_add(None, x, p, batch, _FIRST_USER_SITE + site).contiguous()  # computed before x can change


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    site: int = 0,
    first_head: int = 0,
) -> Tensor:
    """Flash attention under the batch's mask: dropout(softmax(scale * q k^T)) v.

    q is [tokens, heads, qk_size], k [tokens, kv_heads, qk_size], v [tokens, kv_heads, v_size], and the result
    [tokens, heads, v_size]. With fewer kv_heads (GQA), consecutive query heads share one. The scale defaults to
    1 / sqrt(qk_size). The dropout mask depends on `site`, as in `dropout`, and on each head's global number: where
    ranks shard the heads, `first_head` is the number of this rank's first.
    """
    out = _C.attention(q, k, v, batch, scale, dropout_p, _FIRST_USER_SITE + site, first_head)
    return out.view(q.size(0), q.size(1), v.size(2))


def _reduced(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"the reduction is {reduction!r}, expected 'none', 'sum' or 'mean'")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def cross_entropy(logits: Tensor, target: Any, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """The classes are the last axis. The mean is over the targets that are not ignored, and 0 if there are none."""
    is_target = as_tensor(target) != ignore_index
    losses = _C.where(is_target, _C.cross_entropy(logits, _C.where(is_target, target, 0)), 0)
    return _reduced(losses, reduction, is_target.sum().clamp(min=1))


def mse_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    errors = (x - target).pow(2)
    return _reduced(errors, reduction, errors.numel())
