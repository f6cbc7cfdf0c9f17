"""Multi-latent attention (MLA), as in DeepSeek-V2 and V3.

    [q_nope | q_rope] = q_up(norm(q_down(x))), or q_proj(x)    for each head
    [latent | k_rope] = kv_down(x)                             one k_rope for all heads
    [k_nope | v]      = kv_up(norm(latent))                    for each head

RoPE rotates q_rope and k_rope. Tensor parallelism shards the heads, and every rank has the two down projections.
"""

import math
from collections.abc import Callable
from typing import Any

from megac import _C, mpu
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.distributed.comm import TensorMapping
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.layers import (
    PROBABILITIES_SITE,
    SITES_PER_LAYER,
    CachedLayer,
    CacheSpec,
    build_norm,
    call_linear,
    drop_padding_rows,
    output_init_std,
)
from megac.model.rope import yarn_magnitude
from megac.nn import LayerNorm, init
from megac.nn.lora import effective_weight
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

SETTINGS = (
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("mla_norm_epsilon", "mla_bias", "mla_rotary_interleaved"),
)


def _init(config: ModelConfig, inputs: int) -> init.Initializer:
    return init.normal(inputs**-0.5 if config.deepnorm_beta else config.init_method_std)


def _deepnorm_kv_init(config: ModelConfig, beta: float) -> init.Initializer:
    """DeepNorm scales the value projection by beta, but not the keys."""

    def fill(weight: Tensor) -> None:
        _init(config, config.kv_lora_rank)(weight)
        heads = weight.view(config.num_attention_heads, -1, weight.size(1))
        heads[:, config.qk_head_dim :] = heads[:, config.qk_head_dim :] * beta

    return fill


def _down_projection(config: ModelConfig, outputs: int) -> ColumnParallelLinear:
    size, fill = config.hidden_size, _init(config, config.hidden_size)
    return ColumnParallelLinear(size, outputs, config.mla_bias, config=config, init_method=fill, replicated=True)


def _up_projection(config: ModelConfig, inputs: int, head_size: int, fill: Any = None) -> ColumnParallelLinear:
    outputs = config.num_attention_heads * head_size
    return ColumnParallelLinear(inputs, outputs, False, config=config, init_method=fill or _init(config, inputs))


def _latent_norm(config: ModelConfig, size: int) -> LayerNorm | None:
    if not config.qk_layernorm:
        return None
    norm = build_norm(config, size)
    norm.eps = config.mla_norm_epsilon or config.norm_epsilon
    return norm


def _normed(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


class MultiLatentAttention(CachedLayer):
    """It has linear_q_proj, or with a q_lora_rank, linear_q_down_proj, q_layernorm and linear_q_up_proj."""

    cache: Tensor | None = None

    def __init__(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> None:
        hidden, heads, beta = config.hidden_size, config.num_attention_heads, config.deepnorm_beta
        self.kv_lora_rank, self.v_head_dim = config.kv_lora_rank, config.v_head_dim
        self.qk_head_dim, self.qk_pos_emb_head_dim = config.qk_head_dim, config.qk_pos_emb_head_dim
        self.linear_q_proj = self.linear_q_down_proj = self.q_layernorm = self.linear_q_up_proj = None
        if rank := config.q_lora_rank:
            self.linear_q_down_proj, self.q_layernorm = _down_projection(config, rank), _latent_norm(config, rank)
            self.linear_q_up_proj = _up_projection(config, rank, config.head_size)
        else:
            self.linear_q_proj = _up_projection(config, hidden, config.head_size)
        self.linear_kv_down_proj = _down_projection(config, self.kv_lora_rank + self.qk_pos_emb_head_dim)
        self.kv_layernorm = _latent_norm(config, self.kv_lora_rank)
        kv_init = _deepnorm_kv_init(config, beta) if beta else None
        self.linear_kv_up_proj = _up_projection(config, self.kv_lora_rank, self.qk_head_dim + self.v_head_dim, kv_init)
        output_init = init.normal(beta / math.sqrt(hidden) if beta else output_init_std(config))
        has_bias = config.add_bias_linear or config.mla_bias
        self.linear_proj = RowParallelLinear(
            heads * self.v_head_dim, hidden, has_bias, config=config, init_method=output_init
        )
        self.group, self.sequence_parallel = mpu.get_tensor_model_parallel_group(), config.sequence_parallel
        self.heads, self.first_head = heads // self.group.size, self.group.rank * heads // self.group.size
        self.rotary = rotary
        self.softmax_scale = yarn_magnitude(config, config.mscale_all_dim) ** 2 / math.sqrt(config.head_size)
        self.dropout, self.site = config.attention_dropout, number * SITES_PER_LAYER + PROBABILITIES_SITE

    def forward(self, x: Tensor, batch: _C.Batch, /) -> Tensor:
        q_input, q_linear = x, self.linear_q_proj
        if q_linear is None:
            q_input = _normed(self.q_layernorm, call_linear(self.linear_q_down_proj, x, batch))
            q_linear = self.linear_q_up_proj
        q = drop_padding_rows(call_linear(q_linear, q_input, batch), batch.tokens)
        down = call_linear(self.linear_kv_down_proj, x, batch)
        latent = _normed(self.kv_layernorm, down[:, : self.kv_lora_rank])
        shared_key = self._enter_tp_region(down[:, self.kv_lora_rank :], batch)
        overwrites_q = uses_forward_of(q_linear, ColumnParallelLinear)  # the user's code may have kept its output
        return call_linear(self.linear_proj, self._attend(q, latent, shared_key, batch, overwrites_q), batch)

    def _enter_tp_region(self, x: Tensor, batch: _C.Batch) -> Tensor:
        """Gives every rank all the tokens of x. Each rank's heads contribute to its gradient, so that is summed."""
        if self.sequence_parallel:
            return self.group.apply_mapping(x, TensorMapping.ALL_GATHER, TensorMapping.REDUCE_SCATTER, batch.tokens)
        return self.group.apply_mapping(x, TensorMapping.IDENTITY, TensorMapping.ALL_REDUCE)

    def _keys_and_values(self, latent: Tensor, batch: _C.Batch) -> Tensor:
        return drop_padding_rows(call_linear(self.linear_kv_up_proj, latent, batch), batch.tokens)

    def _attend(self, q: Tensor, latent: Tensor, shared_key: Tensor, batch: _C.Batch, overwrites_q: bool) -> Tensor:
        inputs = q, shared_key, self.rotary, self.heads, self.first_head, self.softmax_scale, overwrites_q
        if self.cache is not None and self._can_absorb():
            latent = self._enter_tp_region(latent, batch)
            return _C.absorbed_attention(inputs, latent, effective_weight(self.linear_kv_up_proj), batch, self.cache)
        p = self.dropout if self.training else 0.0
        return _C.latent_attention(inputs, self._keys_and_values(latent, batch), batch, p, self.site, self.cache)

    def _can_absorb(self) -> bool:
        """Says whether the keys and values are the latent times the up projection's weight, and nothing more."""
        linear = self.linear_kv_up_proj
        return uses_forward_of(linear, ColumnParallelLinear) and linear.bias is None and not linear.gather_output

    def cache_specs(self, dtype: DType) -> dict[str, CacheSpec]:
        """A token's latent and rotated shared key. If the user has changed the up projection, its keys and values."""
        compressed = (self.kv_lora_rank + self.qk_pos_emb_head_dim,)
        expanded = (self.heads, self.qk_head_dim + self.qk_pos_emb_head_dim + self.v_head_dim)
        return {"cache": CacheSpec(compressed if self._can_absorb() else expanded, dtype, per_token=True)}

    def _replace_token_mixing(self, stand_in: Callable[..., Tensor]) -> dict[str, Any]:
        def attend(q: Tensor, latent: Tensor, shared_key: Tensor, batch: _C.Batch, overwrites_q: bool) -> Tensor:
            inputs = _C.cat([q, self._keys_and_values(latent, batch), shared_key], 1)
            return stand_in(self.heads * self.v_head_dim, inputs)

        return {"_attend": attend}


def multiply_adds(config: ModelConfig, seq_length: int) -> float:
    """Megatron's count for one token, in which a latent's norm costs one for each channel."""
    hidden, heads, qk, v = config.hidden_size, config.num_attention_heads, config.head_size, config.v_head_dim
    queries = config.q_lora_rank * (hidden + heads * qk + 1) if config.q_lora_rank else hidden * heads * qk
    keys = config.kv_lora_rank * (hidden + heads * (config.qk_head_dim + v) + 1) + hidden * config.qk_pos_emb_head_dim
    return queries + keys + heads * v * hidden + seq_length * heads * (qk + v) / 2


def check_config(config: ModelConfig) -> None:
    if config.query_groups != config.num_attention_heads:
        raise InputError(
            f"multi_latent_attention has no grouped queries, but num_query_groups is {config.query_groups}"
        )
    if config.rotary_interleaved:
        raise InputError("multi_latent_attention rotates adjacent channels by default, and takes no rotary_interleaved")
    if config.add_qkv_bias:
        raise InputError("multi_latent_attention has no QKV projection, so use mla_bias in place of add_qkv_bias")
    sizes = {
        "num_attention_heads": config.num_attention_heads,
        "qk_head_dim plus qk_pos_emb_head_dim": config.head_size,
        "kv_lora_rank plus qk_pos_emb_head_dim": config.kv_lora_rank + config.qk_pos_emb_head_dim,
        "v_head_dim": config.v_head_dim,
    }
    for name, size in sizes.items():
        if size > _C.MAX_HEAD_SIZE:
            raise InputError(f"{name} is {size}, and the limit of latent attention is {_C.MAX_HEAD_SIZE}")
