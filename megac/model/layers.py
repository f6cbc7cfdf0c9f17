"""What all kinds of layer share: the residual connection, the decoding cache, and calls to sublayers.

A fused op reads the weights of a layer's sublayers and never calls them. So a layer uses its fused op only while its
sublayers are untouched, and otherwise calls them one by one.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.model.config import ModelConfig
from megac.nn import LayerNorm, Module, RMSNorm
from megac.nn.batch import Batch
from megac.nn.module import built_in_base, uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

# A dropout mask is keyed by its site: one of these, plus SITES_PER_LAYER times the layer's number.
EMBEDDING_SITE, PROBABILITIES_SITE, ATTENTION_SITE, MLP_SITE, MIXER_SITE, JITTER_SITE, RANDOM_LOGITS_SITE = range(7)
SITES_PER_LAYER = 8


class ResidualLayer(Module):
    """The base of the built-in layers. `number` counts through the whole model."""

    has_own_buckets = True

    def __init__(self, config: ModelConfig, number: int) -> None:
        self.number, self.dropout, self.alpha = number, config.hidden_dropout, config.deepnorm_alpha or 1.0
        self.is_post_norm = bool(config.deepnorm_alpha) or config.apply_residual_connection_post_layernorm

    def add_branch(self, norm: LayerNorm | None, branch: Any, site: int, hidden: Tensor, batch: Batch) -> Tensor:
        """Returns hidden + dropout(branch(norm(hidden))). The addition is lazy: the next norm's kernel does it."""
        normed, hidden = (hidden, hidden) if norm is None else norm_with_residual(norm, hidden)
        return self._add_to_residual(normed if self.is_post_norm else hidden, branch, site, normed, batch)

    def _add_to_residual(self, residual: Tensor, branch: Any, site: int, normed: Tensor, batch: Batch) -> Tensor:
        p = self.dropout if self.training else 0.0
        if self.training and not p and _runs_only_fused_op(branch):
            return branch.forward_add_residual(residual, self.alpha, normed, batch)
        site += self.number * SITES_PER_LAYER
        return _C.residual_add(residual, branch(normed, batch), p, batch, site, self.alpha)


def _runs_only_fused_op(branch: Any) -> bool:
    return hasattr(branch, "_can_fuse") and uses_forward_of(branch, built_in_base(branch)) and branch._can_fuse()


def build_norm(config: ModelConfig, size: int | None = None) -> LayerNorm:
    kind = RMSNorm if config.normalization == "RMSNorm" else LayerNorm
    size = size or config.hidden_size
    norm = kind(size, config.norm_epsilon, dtype=config.params_dtype, zero_centered=config.apply_layernorm_1p)
    norm.finds_amax = bool(config.fp8) and config.fp8_recipe == "tensorwise" and not config.sequence_parallel
    return norm


def norm_with_residual(norm: LayerNorm, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (norm(hidden), hidden). If `hidden` is a lazy residual sum, a built-in norm's kernel computes it too."""
    return norm.with_residual(hidden) if uses_forward_of(norm, LayerNorm) else (norm(hidden), hidden)


def output_init_std(config: ModelConfig) -> float:
    """Returns the standard deviation of Megatron's scaled init, for the projections into the residual stream."""
    branches = config.num_layers * (1 if config.hybrid_layer_pattern else 2)
    return config.init_method_std / math.sqrt(branches)


class CacheSpec(NamedTuple):
    """One tensor of a layer's decoding cache, which has a row for each token, or else one for each sequence."""

    row_shape: tuple[int, ...]
    dtype: DType
    per_token: bool = False


class CachedLayer(Module):
    """A module that mixes tokens, and during generation keeps what it needs of the earlier ones.

    For the length of a prefill or decode pass, the KV cache sets each tensor of `cache_specs` as an attribute. If one
    has a row for each sequence, it also sets `slots`: sequence i of the batch has row slots[i], which starts as zeros.
    """

    slots: Any = None

    def cache_specs(self, dtype: DType) -> dict[str, CacheSpec]:
        """Returns the cache's tensors by attribute name. `dtype` is that of the model's activations."""
        raise NotImplementedError(f"{type(self).__name__} has no cache_specs method")

    def _replace_token_mixing(self, stand_in: Callable[..., Tensor]) -> dict[str, Any]:
        """Returns the attributes with which `stand_in(width, x, batch)` runs in place of the code that is cached."""
        return {"forward": partial(stand_in, None)}


def can_fuse_linears(first: Any, last: Any) -> bool:
    """Says whether a fused op computes what calling a branch's first and last linear layers would."""
    return (
        uses_forward_of(first, ColumnParallelLinear)
        and uses_forward_of(last, RowParallelLinear)
        and last.input_is_parallel
        and not (first.gather_output or first.skip_bias_add or last.skip_bias_add)
    )


def accepts_argument(sublayer: Any, name: str) -> bool:
    forward = getattr(sublayer, "forward", sublayer)
    return not inspect.isbuiltin(forward) and name in inspect.signature(forward, follow_wrapped=False).parameters


def call_linear(linear: Any, x: Tensor, batch: _C.Batch | None = None) -> Tensor:
    """Calls a linear layer, which returns its output, or Megatron's pair of the output and a bias still to be added."""
    result = linear(x, batch) if accepts_argument(linear, "batch") else linear(x)
    y, bias = result if isinstance(result, tuple) else (result, None)
    return y if bias is None else y + bias


def drop_padding_rows(y: Tensor, tokens: int) -> Tensor:
    """Under sequence parallelism, the all-gather pads the rows to a multiple of the tensor-parallel size."""
    return y[:tokens] if len(y) > tokens else y


def mark_gradients_partial(*sublayers: object) -> None:
    """Has the gradients of sublayers that see only one shard of the activations all-reduced over the shards."""
    for sublayer in sublayers:
        for parameter in sublayer.parameters() if isinstance(sublayer, Module) else ():
            if parameter.partial is None:
                parameter.partial = True
