"""Rewrites a model into the form that transformers has, without changing what it computes."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert.rope import with_transformers_yarn
from megac.convert.weights import Lazy, LazyStack, LazyTensor, Weights
from megac.core.dtypes import float32
from megac.model import ModelConfig
from megac.model.layer_spec import mtp_symbols


def _changed(tensor: Lazy, function: Callable[[Array], Array], to_float32: bool) -> Lazy:
    def change(one: LazyTensor) -> LazyTensor:
        return LazyTensor(one.spec._replace(dtype=float32) if to_float32 else one.spec, lambda: function(one.read()))

    return LazyStack(list(map(change, tensor.entries))) if isinstance(tensor, LazyStack) else change(tensor)


def _switch_rope_pairs(config: ModelConfig, is_norm: bool, array: Array) -> Array:
    """Reorders the rotated channels of each query and key head, or of a QK norm: from interleaved pairs to two halves,
    or the other way."""
    size, rotated, queries = (
        config.head_size,
        2 * config.rotary_pairs,
        config.num_attention_heads // config.query_groups,
    )
    order = np.r_[0:rotated:2, 1:rotated:2, rotated:size]
    order = order if config.rotary_interleaved else np.argsort(order)
    if is_norm:
        return array.reshape(-1, size)[:, order].reshape(array.shape)
    heads = array.reshape(config.query_groups, queries + 2, size, -1)
    return np.concatenate([heads[:, :-1, order], heads[:, -1:]], 1).reshape(array.shape)


def fold_settings(weights: Weights) -> Weights:
    config, tensors = with_transformers_yarn(weights.config), dict(weights.tensors)

    def change(pattern: str, function: Callable[[Array], Array], to_float32: bool = False) -> None:
        for name in filter(re.compile(pattern).search, weights.tensors):
            tensors[name] = _changed(tensors[name], function, to_float32)

    # Two architectures have sandwich norms. Only gemma2 has zero-centered gains, and only glm4 interleaved RoPE.
    is_gemma = config.sandwich_norm and bool(config.embedding_scale)
    is_glm = config.sandwich_norm and not is_gemma
    if offset := config.apply_layernorm_1p - is_gemma:  # 16 bits would round the sum
        change(r"(layernorm|[0-9]\.[eh]?norm)\.weight$", lambda gain: gain.astype(float32) + offset, to_float32=True)
        config = replace(config, apply_layernorm_1p=is_gemma)
    if config.gate == "second":
        change(r"\.linear_fc1\.", lambda halves: np.roll(halves, len(halves) // 2, 0))
        config = replace(config, gate="first", ffn_hidden_size=config.intermediate_size)
    if config.multi_latent_attention:
        positions = "rope" if config.position_embedding_type == "none" else config.position_embedding_type
        epsilon = config.mla_norm_epsilon or config.norm_epsilon
        config = replace(config, position_embedding_type=positions, mla_norm_epsilon=epsilon)
    elif config.has_rope and config.rotary_interleaved != is_glm:
        change(r"\.linear_qkv\.", partial(_switch_rope_pairs, config, False))
        change(r"\.[qk]_layernorm\.", partial(_switch_rope_pairs, config, True))
        config = replace(config, rotary_interleaved=is_glm)
    if config.moe_router_score_function == "sigmoid" and not config.moe_router_enable_expert_bias:
        shape = (config.num_experts or 0,)
        zeros = LazyTensor(TensorSpec(shape, float32), partial(np.zeros, shape, float32))
        routers = [name.removesuffix("weight") for name in tensors if name.endswith(".router.weight")]
        tensors |= {f"{router}expert_bias": zeros for router in routers}
        config = replace(config, moe_router_enable_expert_bias=True)
    if config.mtp_use_repeated_layer:
        first = {name.removeprefix("mtp.layers.0."): each for name, each in tensors.items() if name.startswith("mtp.")}
        for depth in range(1, len(mtp_symbols(config))):
            tensors |= {f"mtp.layers.{depth}.{name}": tensor for name, tensor in first.items()}
        config = replace(config, mtp_use_repeated_layer=False)
    return Weights(config, tensors, weights.tokenizer)
