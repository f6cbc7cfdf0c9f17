"""Ops for users' own layers and losses, under the names of torch.nn.functional."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from megac import _C
from megac._C import Batch, Tensor, linear
from megac.core.functional import as_tensor, stack
from megac.core.index_ops import index_select, one_hot
from megac.core.tensor_ops import cast_back, log_softmax, relu, softmax

__all__ = [
    "attention",
    "conv1d",
    "cross_entropy",
    "dropout",
    "gelu",
    "kl_div",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "one_hot",
    "pad",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "softplus",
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


def _log1p(x: Tensor) -> Tensor:
    """log(1 + x) in fp32, plus what rounding 1 + x has lost."""
    total = 1 + x
    return total.log() + ((x - (total - 1)) / total).detach()


def _softplus(x: Tensor) -> Tensor:
    is_positive = x > 0
    return _C.where(is_positive, x, 0) + _log1p(_C.where(is_positive, -x, x).exp())


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x where beta * x exceeds the threshold."""
    scaled = x.float() * beta
    return cast_back(_C.where(scaled > threshold, x, _softplus(scaled) / beta), x)


def logsigmoid(x: Tensor) -> Tensor:
    return cast_back(-_softplus(-x.float()), x)


def rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Normalizes over the last axes, in fp32. `eps` defaults to fp32's machine epsilon."""
    if not normalized_shape or x.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise ValueError(f"rms_norm: shape {list(x.shape)} does not end in {list(normalized_shape)}")
    wide, eps = x.float(), 2.0**-23 if eps is None else eps
    wide = wide * (wide.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True) + eps).rsqrt()
    return cast_back(wide if weight is None else wide * weight, x)


_NUMPY_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has a pair (before, after) for each of the last axes, the very last first. A negative amount removes."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad: {list(pad)} is not a pair of amounts for each of the last axes of {list(x.shape)}")
    if mode != "constant" and mode not in _NUMPY_PAD_MODES:
        raise ValueError(f"pad: the mode is {mode!r}, expected one of constant, {', '.join(_NUMPY_PAD_MODES)}")
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        x = x.narrow(axis, max(-before, 0), x.size(axis) + min(before, 0) + min(after, 0))
        amounts = max(before, 0), max(after, 0)
        if mode != "constant":
            x = index_select(x, axis, np.pad(np.arange(x.size(axis)), amounts, _NUMPY_PAD_MODES[mode]))
        elif any(amounts):
            shapes = ((*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts)
            first, last = (_C.full(shape, value or 0, x.dtype, x.device) for shape in shapes)
            x = _C.cat([first, x, last], axis)
    return x


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """x is [batch, in, length], and the weight [out, in / groups, width]. One GEMM on `width` shifted copies of x."""
    if x.ndim == 2:
        return conv1d(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if min(stride, dilation, groups) < 1:
        raise ValueError(f"conv1d: stride {stride}, dilation {dilation} and groups {groups} must be positive")
    if x.ndim != 3 or weight.ndim != 3 or x.size(1) != weight.size(1) * groups or weight.size(0) % groups:
        raise ValueError(f"conv1d: shape {list(x.shape)} does not fit a weight {list(weight.shape)} in {groups} groups")
    outputs, inputs, width = weight.shape
    span = dilation * (width - 1)
    if padding == "same" and stride == 1:
        x = pad(x, (span // 2, span - span // 2))
    elif isinstance(padding, int) and padding >= 0:
        x = pad(x, (padding, padding))
    elif padding != "valid":
        raise ValueError(f"conv1d: the padding is {padding!r}, expected a count, 'valid', or with stride 1 'same'")
    if (starts := x.size(2) - span) < 1:
        raise ValueError(f"conv1d: the filter spans {span + 1} elements, but the padded input has {x.size(2)}")
    taps = stack([x[..., first : first + starts : stride] for first in range(0, span + 1, dilation)], 2)
    length = taps.size(3)
    y = weight.view(groups, outputs // groups, inputs * width) @ taps.view(len(x), groups, inputs * width, length)
    y = y.view(len(x), outputs, length)
    return y if bias is None else y + bias.view(outputs, 1)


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


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over [..., heads, length, size]. A bool mask is True where a query may attend; a float one is added.

    Self-attention without a mask or dropout runs as flash attention. Anything else stores all its scores.
    """
    if is_causal and attn_mask is not None:
        raise ValueError("scaled_dot_product_attention takes an attn_mask or is_causal, but not both")
    heads_fit = enable_gqa or query.shape[-3:-2] == key.shape[-3:-2]
    is_plain = attn_mask is None and not dropout_p and query.ndim == key.ndim == 4 and key.shape[:3] == value.shape[:3]
    if is_plain and heads_fit and query.shape[::2] == key.shape[::2] and query.device == _C.get_device():
        return _flash_attention(query, key, value, is_causal, scale)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query.float() @ key.float().transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = np.tri(query.size(-2), key.size(-2), dtype=bool)
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        scores = _C.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    sees_nothing = scores.detach().amax(-1, keepdim=True) == -math.inf  # such a query gets zeros
    weights = softmax(scores.masked_fill(sees_nothing, 0)).masked_fill(sees_nothing, 0)
    return dropout(weights, dropout_p, dropout_p > 0).to(value.dtype) @ value


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    (samples, heads, length, _), random_state = query.shape, _C.get_random_state()
    batch = Batch(samples, length, hi=None if is_causal else np.full((1, length), length))
    _C.set_random_state(*random_state)  # these are not new samples, whose number would change later dropout masks
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return attention(q, k, v, batch, scale=scale).view(samples, length, heads, value.size(3)).transpose(1, 2)


def _reduced(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"the reduction is {reduction!r}, expected 'none', 'sum' or 'mean'")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def cross_entropy(
    logits: Tensor, target: Any, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """The classes are the last axis. The mean is over the targets that are not ignored, and 0 if there are none."""
    is_target = as_tensor(target) != ignore_index
    losses = _C.cross_entropy(logits, _C.where(is_target, target, 0))
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, expected a number from 0 to 1")
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_softmax(logits.float()).mean(-1)
    return _reduced(_C.where(is_target, losses, 0), reduction, is_target.sum().clamp(min=1))


def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target * (log(target) - x), where x has log-probabilities. "batchmean" divides the sum by x's first size.

    An element whose target probability is 0 adds nothing, even if x is -inf there.
    """
    is_zero = target == (-math.inf if log_target else 0)
    positive = target.float().masked_fill(is_zero, 1)
    p, log_p = (positive.exp(), positive) if log_target else (positive, positive.log())
    losses = (p * (log_p - x.float().masked_fill(is_zero, 0))).masked_fill(is_zero, 0)
    if reduction == "batchmean":
        return cast_back(losses.sum() / (x.size(0) if x.ndim else 1), x)
    return cast_back(_reduced(losses, reduction, losses.numel()), x)


def mse_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    errors = (x - target).pow(2)
    return _reduced(errors, reduction, errors.numel())
