"""The frequencies of rotary positions.

Attention, the MLP and the layer made of the two. Each maps (hidden [tokens, h], batch) to hidden states.
"""

import math
from typing import Any

from megac import _C, mpu
from megac._C import Batch, Tensor
from megac.model.config import ACTIVATIONS, GATES, ModelConfig
from megac.model.layers import can_fuse, project, sum_gradients_of, without_padding
from megac.nn import LayerNorm, Module, RMSNorm, Split, init
from megac.nn.module import built_in_base, uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear


def _llama3_scaled(frequency: float, factor: float, config: ModelConfig) -> float:
    low, high = config.rope_low_frequency_factor, config.rope_high_frequency_factor
    turns = config.rope_original_length * frequency / (2 * math.pi)
    kept = min(max((turns - low) / (high - low), 0), 1)
    return frequency * (kept + (1 - kept) / factor)


def rotary_of(config: ModelConfig) -> _C.Rotary | None:
    if config.position_embedding_type != "rope":
        return None
    frequencies = [config.rotary_base ** (-pair / config.rotary_pairs) for pair in range(config.rotary_pairs)]
    if config.rope_scaling_factor:
        frequencies = [_llama3_scaled(frequency, config.rope_scaling_factor, config) for frequency in frequencies]
    stretch = config.rotary_seq_len_interpolation_factor or 1
    return _C.Rotary(tuple(each / stretch for each in frequencies), config.rotary_interleaved, config.position_axes)


# A dropout's mask is keyed by its site: one of these, plus SITES times the layer's global number.
EMBEDDING_SITE, PROBABILITIES_SITE, ATTENTION_SITE, MLP_SITE, MIXER_SITE = range(5)
SITES = 8


def norm_of(config: ModelConfig, size: int | None = None) -> LayerNorm:
    kind = RMSNorm if config.normalization == "RMSNorm" else LayerNorm
    size = size or config.hidden_size
    return kind(size, config.norm_epsilon, dtype=config.params_dtype, zero_centered=config.apply_layernorm_1p)


def norm_and_input(norm: LayerNorm, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """(norm(hidden), hidden). A built-in norm also computes the residual sum that `hidden` may still be."""
    return norm.with_residual(hidden) if uses_forward_of(norm, LayerNorm) else (norm(hidden), hidden)


def residual_std(config: ModelConfig) -> float:
    """For the matrices that write into the residual stream."""
    writers = config.num_layers * (1 if config.hybrid_layer_pattern else 2)
    return config.init_method_std / math.sqrt(writers)


def _deepnorm_qkv(config: ModelConfig, beta: float) -> init.Initializer:
    def fill(weight: Tensor) -> None:
        heads = weight.normal_(0, config.hidden_size**-0.5).view(
            config.query_groups, -1, config.head_size, weight.size(1)
        )
        heads[:, -1] = heads[:, -1] * beta

    return fill


class SelfAttention(_C.Attention, Module):
    def __init__(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> None:
        hidden, heads, groups, size = (
            config.hidden_size,
            config.num_attention_heads,
            config.query_groups,
            config.head_size,
        )
        ranks, beta = mpu.get_tensor_model_parallel_group(), config.deepnorm_beta
        self.linear_qkv = ColumnParallelLinear(
            hidden,
            (heads + 2 * groups) * size,
            config.add_bias_linear or config.add_qkv_bias,
            config=config,
            init_method=_deepnorm_qkv(config, beta) if beta else None,
            split=Split.by_heads(heads, groups, size, ranks.size),
        )
        fill = init.normal(beta / math.sqrt(hidden) if beta else residual_std(config))
        self.linear_proj = RowParallelLinear(
            heads * size, hidden, config.add_bias_linear, config=config, init_method=fill
        )
        if config.qk_layernorm:
            self.q_layernorm, self.k_layernorm = norm_of(config, size), norm_of(config, size)
            sum_gradients_of(self.q_layernorm, self.k_layernorm)
        self.groups = max(groups // ranks.size, 1)
        self.heads_per_group = heads // ranks.size // self.groups
        self.head_size, self.first_head, self.rotary = size, ranks.rank * heads // ranks.size, rotary
        self.dropout, self.site = config.attention_dropout, number * SITES + PROBABILITIES_SITE

    def _prepare_for_optimizer(self) -> None:
        sum_gradients_of(self.q_layernorm, self.k_layernorm)

    def _can_fuse_norms(self) -> bool:
        """One kernel serves both, so they must be alike."""
        q, k = self.q_layernorm, self.k_layernorm
        if q is None or k is None:
            return q is k
        if not (uses_forward_of(q, LayerNorm) and uses_forward_of(k, LayerNorm)):
            return False
        return (q.rms, q.eps, q.gain_offset, q.bias is None) == (k.rms, k.eps, k.gain_offset, k.bias is None)

    def _norm_heads(self, qkv: Tensor) -> Tensor:
        """Each norm gets [tokens, heads, head_size]."""
        tokens, groups, size = len(qkv), self.groups, self.head_size
        heads = qkv.view(tokens, groups, self.heads_per_group + 2, size)
        parts = [heads[:, :, :-2], heads[:, :, -2:-1], heads[:, :, -1:]]
        norms: tuple[Any, Any] = self.q_layernorm, self.k_layernorm
        for i, norm in enumerate(norms):
            if norm is not None:
                parts[i] = norm(parts[i].view(tokens, groups * parts[i].size(2), size)).view(parts[i].shape)
        return _C.cat(parts, 2).view(qkv.shape)

    def _can_fuse(self) -> bool:
        return can_fuse(self.linear_qkv, self.linear_proj) and self._can_fuse_norms()

    def forward(self, x: Tensor, batch: Batch, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        qkv = without_padding(project(self.linear_qkv, x, batch), batch.tokens)
        if self.q_layernorm is not None or self.k_layernorm is not None:
            qkv = self._norm_heads(qkv)
        return project(self.linear_proj, self._attend(qkv, batch), batch)


class MLP(_C.MLP, Module):
    def __init__(self, config: ModelConfig) -> None:
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.add_bias_linear
        stds = config.init_method_std, residual_std(config)
        if config.deepnorm_beta:
            stds = (config.deepnorm_beta * math.sqrt(2 / (hidden + width)),) * 2
        parts = (width, width) if config.gate else (width,)
        split = Split.evenly(0, parts, mpu.get_tensor_model_parallel_world_size())
        first, second = map(init.normal, stds)
        self.linear_fc1 = ColumnParallelLinear(hidden, sum(parts), bias, config=config, init_method=first, split=split)
        self.linear_fc2 = RowParallelLinear(width, hidden, bias, config=config, init_method=second)
        self.activation, self.gate = ACTIVATIONS[config.activation], GATES[config.gate]

    def _can_fuse(self) -> bool:
        return can_fuse(self.linear_fc1, self.linear_fc2)

    def forward(self, x: Tensor, batch: Batch | None = None, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        inner = project(self.linear_fc1, x, batch)
        inner = inner if batch is None else without_padding(inner, batch.tokens)
        return project(self.linear_fc2, _C.activate(inner, self.activation, self.gate), batch)


def _is_fused(branch: Any) -> bool:
    """Whether calling it would run its fused op and nothing else."""
    return hasattr(branch, "_can_fuse") and uses_forward_of(branch, built_in_base(branch)) and branch._can_fuse()


class ResidualLayer(Module):
    """The base of the layers in a stack. `number` counts through the whole model."""

    has_own_buckets = True

    def __init__(self, config: ModelConfig, number: int) -> None:
        self.number, self.dropout, self.alpha = number, config.hidden_dropout, config.deepnorm_alpha or 1.0
        self.carries_norm = bool(config.deepnorm_alpha) or config.apply_residual_connection_post_layernorm

    def add_branch(self, norm: LayerNorm, branch: Any, site: int, hidden: Tensor, batch: Batch) -> Tensor:
        """hidden + dropout(branch(norm(hidden))). The sum is left for the next norm's kernel to compute."""
        normed, hidden = norm_and_input(norm, hidden)
        residual, p = normed if self.carries_norm else hidden, self.dropout if self.training else 0.0
        if self.training and not p and _is_fused(branch):
            return branch.forward_add_residual(residual, self.alpha, normed, batch)
        return _C.residual_add(residual, branch(normed, batch), p, batch, self.number * SITES + site, self.alpha)


class TransformerLayer(ResidualLayer):
    """A hybrid stack has layers with one half alone."""

    def __init__(
        self, config: ModelConfig, number: int, rotary: _C.Rotary | None, attention: bool = True, mlp: bool = True
    ) -> None:
        super().__init__(config, number)
        self.self_attention = self.mlp = None
        if attention:
            self.input_layernorm, self.self_attention = norm_of(config), SelfAttention(config, number, rotary)
        if mlp:
            self.pre_mlp_layernorm, self.mlp = norm_of(config), MLP(config)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self.self_attention is not None:
            hidden = self.add_branch(self.input_layernorm, self.self_attention, ATTENTION_SITE, hidden, batch)
        if self.mlp is not None:
            hidden = self.add_branch(self.pre_mlp_layernorm, self.mlp, MLP_SITE, hidden, batch)
        return hidden
