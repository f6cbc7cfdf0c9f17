"""Self-attention, and the transformer layer that is made of it and an MLP or a mixture of experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from megac import _C, mpu
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.errors import InputError
from megac.model import attention_settings, layer_spec, mla
from megac.model.config import YARN_SETTINGS, ModelConfig
from megac.model.experts import MoELayer
from megac.model.layer_spec import LayerSpec, register_layer_spec
from megac.model.layers import (
    ATTENTION_SITE,
    MLP_SITE,
    PROBABILITIES_SITE,
    SITES_PER_LAYER,
    CachedLayer,
    CacheSpec,
    ResidualLayer,
    build_norm,
    call_linear,
    can_fuse_linears,
    drop_padding_rows,
    mark_gradients_partial,
    norm_with_residual,
    output_init_std,
)
from megac.model.mlp import MLP
from megac.model.qk_norm import AcrossHeadsRMSNorm
from megac.nn import LayerNorm, Module, Split, init
from megac.nn.batch import Batch
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear


def _deepnorm_qkv_init(config: ModelConfig, beta: float) -> init.Initializer:
    """DeepNorm scales the value projection by beta, but not the queries and keys."""

    def fill(weight: Tensor) -> None:
        weight.normal_(0, config.hidden_size**-0.5)
        heads = weight.view(config.query_groups, -1, config.head_size, weight.size(1))
        heads[:, -1] = heads[:, -1] * beta

    return fill


class SelfAttention(_C.Attention, CachedLayer):
    """Multi-head attention or GQA. Each query group's rows of linear_qkv are its queries, its key and its value.

    With an output gate, the queries' gates follow the queries, and a head's output is multiplied by its gate's sigmoid.
    """

    def __init__(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        groups, size = config.query_groups, config.head_size
        tp, beta = mpu.get_tensor_model_parallel_group(), config.deepnorm_beta
        self.has_output_gate, self.norms_across_heads = config.attention_output_gate, config.qk_layernorm_across_heads
        self.linear_qkv = ColumnParallelLinear(
            hidden,
            ((1 + self.has_output_gate) * heads + 2 * groups) * size,
            config.add_bias_linear or config.add_qkv_bias,
            config=config,
            init_method=_deepnorm_qkv_init(config, beta) if beta else None,
            split=Split.by_heads(heads, groups, size, tp.size, self.has_output_gate),
        )
        output_init = init.normal(beta / math.sqrt(hidden) if beta else output_init_std(config))
        self.linear_proj = RowParallelLinear(
            heads * size, hidden, config.add_bias_linear, config=config, init_method=output_init
        )
        if self.norms_across_heads:
            self.q_layernorm, self.k_layernorm = AcrossHeadsRMSNorm(config, heads), AcrossHeadsRMSNorm(config, groups)
        elif config.qk_layernorm:
            self.q_layernorm, self.k_layernorm = build_norm(config, size), build_norm(config, size)
        mark_gradients_partial(self.q_layernorm, self.k_layernorm)
        self.groups = max(groups // tp.size, 1)
        self.heads_per_group = heads // tp.size // self.groups
        self.head_size, self.first_head = size, tp.rank * heads // tp.size
        self.rotary = rotary if attention_settings.has_rope_in(config, number) else None
        self.softmax_scale, self.softcap = config.softmax_scale or 0.0, config.attn_logit_softcapping or 0.0
        self.dropout, self.site = config.attention_dropout, number * SITES_PER_LAYER + PROBABILITIES_SITE

    def forward(self, x: Tensor, batch: _C.Batch, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        qkv = drop_padding_rows(call_linear(self.linear_qkv, x, batch), batch.tokens)
        qkv, gate = self._split_off_gate(qkv) if self.has_output_gate else (qkv, None)
        if self.q_layernorm is not None or self.k_layernorm is not None:
            qkv = self._apply_qk_norm(qkv)
        context = self._attend(qkv, batch)
        return call_linear(self.linear_proj, context if gate is None else context * gate.sigmoid(), batch)

    def _split_off_gate(self, fused: Tensor) -> tuple[Tensor, Tensor]:
        tokens, width = len(fused), self.heads_per_group * self.head_size
        groups = fused.view(tokens, self.groups, 2 * (width + self.head_size))
        qkv, gate = _C.cat([groups[:, :, :width], groups[:, :, 2 * width :]], 2), groups[:, :, width : 2 * width]
        return qkv.view(tokens, self.groups * qkv.size(2)), gate.view(tokens, self.groups * width)

    def _can_fuse(self) -> bool:
        if self.has_output_gate or self.norms_across_heads:
            return False
        return can_fuse_linears(self.linear_qkv, self.linear_proj) and self._can_fuse_qk_norm()

    def _can_fuse_qk_norm(self) -> bool:
        """One kernel runs both norms, so they must have the same settings."""
        q, k = self.q_layernorm, self.k_layernorm
        if q is None or k is None:
            return q is k
        if not (uses_forward_of(q, LayerNorm) and uses_forward_of(k, LayerNorm)):
            return False
        return (q.rms, q.eps, q.gain_offset, q.bias is None) == (k.rms, k.eps, k.gain_offset, k.bias is None)

    def _apply_qk_norm(self, qkv: Tensor) -> Tensor:
        """Calls each norm on [tokens, heads, head_size], or one across heads on [tokens, heads * head_size]."""
        tokens, groups, size = len(qkv), self.groups, self.head_size
        heads = qkv.view(tokens, groups, self.heads_per_group + 2, size)
        parts = [heads[:, :, :-2], heads[:, :, -2:-1], heads[:, :, -1:]]
        norms: tuple[Any, Any] = self.q_layernorm, self.k_layernorm
        for i, norm in enumerate(norms):
            if norm is not None:
                count = groups * parts[i].size(2)
                shape = (tokens, count * size) if self.norms_across_heads else (tokens, count, size)
                parts[i] = norm(parts[i].view(shape)).view(parts[i].shape)
        return _C.cat(parts, 2).view(qkv.shape)

    def cache_specs(self, dtype: DType) -> dict[str, CacheSpec]:
        return {"cache": CacheSpec((self.groups, 2, self.head_size), dtype, per_token=True)}

    def _replace_token_mixing(self, stand_in: Callable[..., Tensor]) -> dict[str, Any]:
        width = self.groups * self.heads_per_group * self.head_size
        return {"_can_fuse": lambda: False, "_attend": partial(stand_in, width)}

    def _prepare_for_optimizer(self) -> None:
        mark_gradients_partial(self.q_layernorm, self.k_layernorm)


def _followed_by(branch: Any, norm: LayerNorm | None) -> Any:
    return branch if norm is None else lambda x, batch: norm(branch(x, batch))


class TransformerLayer(ResidualLayer):
    """Attention and then an MLP. In a hybrid, a layer has only one of the two.

    The MLP is a mixture of experts where a GPT's config says so, or with `experts`.
    """

    mlp: Any
    input_layernorm: Any
    pre_mlp_layernorm: Any
    post_self_attn_layernorm: LayerNorm | None = None
    post_mlp_layernorm: LayerNorm | None = None

    def __init__(
        self,
        config: ModelConfig,
        number: int,
        rotary: _C.Rotary | None,
        attention: bool = True,
        mlp: bool = True,
        experts: bool = False,
    ) -> None:
        super().__init__(config, number)
        self.self_attention = self.mlp = None
        self.is_parallel = config.parallel_residual
        self.window = attention_settings.window_in(config, number) if config.shared_window < 0 else None
        if attention:
            kind = mla.MultiLatentAttention if config.multi_latent_attention else SelfAttention
            self.input_layernorm = None if config.reordered_norm else build_norm(config)
            self.self_attention = kind(config, number, rotary)
        if mlp:
            self.pre_mlp_layernorm = None if config.reordered_norm else build_norm(config)
            self.mlp = MoELayer(config, number) if experts or config.has_experts(number) else MLP(config)
        if attention and (config.sandwich_norm or config.reordered_norm):
            self.post_self_attn_layernorm = build_norm(config)
        if mlp and (config.sandwich_norm or config.reordered_norm):
            self.post_mlp_layernorm = build_norm(config)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mlp_input = None
        if self.is_parallel and self.mlp is not None:
            mlp_input, hidden = norm_with_residual(self.pre_mlp_layernorm, hidden)
        if self.self_attention is not None:
            branch = _followed_by(self.self_attention, self.post_self_attn_layernorm)
            masked = batch if self.window is None else batch.with_window(self.window)
            hidden = self.add_branch(self.input_layernorm, branch, ATTENTION_SITE, hidden, masked)
        if self.mlp is None:
            return hidden
        branch = _followed_by(self.mlp, self.post_mlp_layernorm)
        if mlp_input is not None:
            return self._add_to_residual(hidden, branch, MLP_SITE, mlp_input, batch)
        return self.add_branch(self.pre_mlp_layernorm, branch, MLP_SITE, hidden, batch)


@register_layer_spec
class AttentionSpec(LayerSpec):
    symbol, name = layer_spec.ATTENTION, "attention"
    settings = (
        *("num_attention_heads", "kv_channels", "num_query_groups", "window_size", "qk_layernorm", "add_bias_linear"),
        *("add_qkv_bias", "attention_dropout", "rotary_percent", "rotary_base", "rotary_interleaved"),
        *("rotary_seq_len_interpolation_factor", "rope_scaling_factor", "sandwich_norm", "reordered_norm"),
        *("longrope_factors", "longrope_attention_factor", *attention_settings.SETTINGS),
        *("multi_latent_attention", *mla.SETTINGS, *YARN_SETTINGS),
    )
    flags = ("group_query_attention", "use_rope_scaling")

    def build(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> Module:
        return TransformerLayer(config, number, rotary, mlp=False)

    def multiply_adds(self, config: ModelConfig, seq_length: int) -> float:
        """The causal mask halves the two GEMMs of attention itself."""
        if config.multi_latent_attention:
            return mla.multiply_adds(config, seq_length)
        queries, keys = config.num_attention_heads * config.head_size, config.query_groups * config.head_size
        gates = queries if config.attention_output_gate else 0
        return config.hidden_size * (2 * (queries + keys) + gates) + seq_length * queries

    def check_config(self, config: ModelConfig) -> None:
        """The attention op refuses these sizes too, but only in the first step."""
        attention_settings.check_config(config)
        if config.multi_latent_attention:
            mla.check_config(config)
        heads, groups = config.num_attention_heads, config.query_groups
        if max(groups, heads // groups, config.head_size) > _C.MAX_HEAD_SIZE:
            raise InputError(
                f"num_attention_heads {heads} gives {groups} query groups of {heads // groups} heads of size "
                f"{config.head_size}, and the limit of each is {_C.MAX_HEAD_SIZE}"
            )

    def resolved_settings(self, config: ModelConfig) -> dict[str, Any]:
        unused: tuple[str, ...] = () if config.multi_latent_attention else mla.SETTINGS
        unused += () if config.multi_latent_attention or config.has_yarn else YARN_SETTINGS
        return {
            **{name: getattr(ModelConfig, name) for name in unused},
            **attention_settings.resolved_patterns(config),
            "softmax_scale": float(np.float32(config.softmax_scale or config.head_size**-0.5)),
            "rope_type": "yarn" if config.has_yarn else "rope",
            "kv_channels": config.head_size,
            "num_query_groups": config.query_groups,
            "add_qkv_bias": config.add_qkv_bias or config.add_bias_linear,
        }

    def tensor_parallel_sizes(self, config: ModelConfig, ranks: int) -> dict[str, int]:
        """Several ranks may also share one query group."""
        groups = {"--num-query-groups": config.query_groups} if ranks % config.query_groups else {}
        return {"--num-attention-heads": config.num_attention_heads} | groups

    def slow_kernel_warning(self, config: ModelConfig) -> str | None:
        v_size = config.v_head_dim if config.multi_latent_attention else config.head_size
        return _C.why_slow_attention(config.params_dtype, config.head_size, v_size)


@register_layer_spec
class MLPSpec(LayerSpec):
    symbol, name = layer_spec.MLP, "MLP"
    settings = ("ffn_hidden_size", "activation", "gate", "add_bias_linear", "sandwich_norm", "reordered_norm")
    flags = ("swiglu", "squared_relu", "glu_activation", "openai_gelu")

    def build(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> Module:
        return TransformerLayer(config, number, rotary, attention=False)

    def multiply_adds(self, config: ModelConfig, seq_length: int) -> float:
        return (3 if config.gate else 2) * config.hidden_size * config.intermediate_size

    def resolved_settings(self, config: ModelConfig) -> dict[str, Any]:
        return {"ffn_hidden_size": config.intermediate_size}

    def tensor_parallel_sizes(self, config: ModelConfig, ranks: int) -> dict[str, int]:
        return {"--ffn-hidden-size": config.intermediate_size}
