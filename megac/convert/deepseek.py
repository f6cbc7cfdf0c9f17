"""Hugging Face's DeepSeek-V3, and GLM-4.5 and GLM-4.

The first two have the same expert layers after some dense ones, and store each depth of multi-token prediction (MTP)
as one more layer. The dense GLM-4 has GLM-4.5's attention.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import count
from typing import Any

from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.convert import llama
from megac.convert.architecture import MTP_DEPTHS, Architecture, ConfigReader, Shape, WeightMapping, module_mappings
from megac.convert.experts import GATED, expert_mappings, read_sigmoid_router, write_sigmoid_router
from megac.model import ModelConfig

_LATENT_ATTENTION = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
_LATENT_NORM_EPSILON = 1e-6  # whatever rms_norm_eps says


def _read_experts(settings: ConfigReader, dense: int, *router_defaults: Any) -> dict[str, Any]:
    settings.expect("moe_layer_freq", 1)  # a key of DeepSeek's own code
    layers, dense = settings.layer_count(), settings.get("first_k_dense_replace", int, dense)
    depths = {"mtp_num_layers": settings.get(MTP_DEPTHS, int, 1) or None}
    if dense >= layers:
        return depths
    router = read_sigmoid_router(settings, *router_defaults)
    shared = settings.get("n_shared_experts", int, 1) * router["moe_ffn_hidden_size"]
    freq = tuple(int(number >= dense) for number in range(layers)) if dense > 0 else 1
    return depths | router | {"moe_layer_freq": freq, "moe_shared_expert_intermediate_size": shared or None}


def _write_experts(config: ModelConfig) -> dict[str, Any]:
    """transformers gives every depth of MTP experts, so a dense model's depths have no place."""
    layers = config.num_layers
    return write_sigmoid_router(config) | {
        "first_k_dense_replace": next(filter(config.has_experts, range(layers)), layers),
        "n_shared_experts": (config.moe_shared_expert_intermediate_size or 0) // config.expert_size,
        MTP_DEPTHS: (config.num_experts and config.mtp_num_layers) or 0,
    }


def _empty_shared_experts(config: ModelConfig) -> dict[str, Shape]:
    """Without a shared expert, transformers still has its matrices."""
    layers = range(0 if config.moe_shared_expert_intermediate_size else config.num_layers + _depths(config))
    shapes = zip(GATED, ((0, config.hidden_size),) * 2 + ((config.hidden_size, 0),), strict=True)
    return {
        f"model.layers.{number}.mlp.shared_experts.{name}.weight": shape
        for name, shape in shapes
        for number in filter(config.has_experts, layers)
    }


def _depths(config: ModelConfig) -> int:
    return config.mtp_num_layers or 0


def _count_depths(settings: ConfigReader, names: Collection[str]) -> int:
    first = settings.layer_count()
    return next(depth for depth in count() if f"model.layers.{first + depth}.enorm.weight" not in names)


def _mtp_copies(config: ModelConfig) -> dict[str, str]:
    copies = {"embed_tokens": EMBEDDING, "shared_head.head": OUTPUT_LAYER}
    layers = range(config.num_layers, config.num_layers + _depths(config))
    return {f"model.layers.{number}.{name}.weight": source for number in layers for name, source in copies.items()}


def _read_deepseek(settings: ConfigReader) -> ModelConfig:
    rotated = settings.get("qk_rope_head_dim", int, 64)
    settings.expect("head_dim", rotated)
    settings.expect_attention(llama.read_length(settings, 4096))
    return llama.read_decoder(
        settings,
        4096,
        128,
        None,
        multi_latent_attention=True,
        qk_layernorm=True,
        q_lora_rank=settings.get_or_null("q_lora_rank", int, 1536),
        kv_lora_rank=settings.get("kv_lora_rank", int, 512),
        qk_head_dim=settings.get("qk_nope_head_dim", int, 128),
        qk_pos_emb_head_dim=rotated,
        v_head_dim=settings.get("v_head_dim", int, 128),
        mla_norm_epsilon=_LATENT_NORM_EPSILON,
        mla_bias=settings.get("attention_bias", bool, False),
        mla_rotary_interleaved=bool(settings.get_or_null("rope_interleave", bool, True)),
        **_read_experts(settings, 3, 256, 8, 2048, (8, 4), 2.5),
    )


def _write_deepseek(config: ModelConfig) -> dict[str, Any]:
    return {
        **llama.write_decoder(config),
        **_write_experts(config),
        "head_dim": config.qk_pos_emb_head_dim,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_nope_head_dim": config.qk_head_dim,
        "qk_rope_head_dim": config.qk_pos_emb_head_dim,
        "v_head_dim": config.v_head_dim,
        "attention_bias": config.mla_bias,
        "rope_interleave": config.mla_rotary_interleaved,
    }


def _glm4_moe_layer(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    return expert_mappings(f"{layer}.mlp", f"{hf_layer}.mlp")


def _deepseek_layer(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    yield from _glm4_moe_layer(layer, hf_layer)
    for name, hf_name in _LATENT_ATTENTION.items():
        yield from module_mappings(f"{layer}.self_attention.{name}", f"{hf_layer}.self_attn.{hf_name}")


def _read_glm(settings: ConfigReader, groups: int, head_size: int | None, bias: bool, **specific: Any) -> ModelConfig:
    settings.expect_attention(llama.read_length(settings, 131072))
    bias = settings.get("attention_bias", bool, bias)
    return llama.read_decoder(settings, 131072, groups, head_size, percent=0.5, add_qkv_bias=bias, **specific)


def _write_glm(config: ModelConfig) -> dict[str, Any]:
    specific = {"attention_bias": config.add_qkv_bias, "partial_rotary_factor": float(config.rotary_percent)}
    return llama.write_decoder(config) | specific


def _read_glm4_moe(settings: ConfigReader) -> ModelConfig:
    experts, has_norms = _read_experts(settings, 1, 128, 8, 1408), settings.get("use_qk_norm", bool, False)
    return _read_glm(settings, 8, None, False, epsilon=1e-5, qk_layernorm=has_norms, **experts)


def _write_glm4_moe(config: ModelConfig) -> dict[str, Any]:
    return _write_glm(config) | _write_experts(config) | {"use_qk_norm": config.qk_layernorm}


def _read_glm4(settings: ConfigReader) -> ModelConfig:
    return _read_glm(settings, 2, 128, True, epsilon=1.5625e-7, sandwich_norm=True, rotary_interleaved=True)


def _glm4_layer(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    yield from module_mappings(f"{layer}.mlp.linear_fc1", f"{hf_layer}.mlp.gate_up_proj")
    for norm in ("post_self_attn_layernorm", "post_mlp_layernorm"):
        yield from module_mappings(f"{layer}.{norm}", f"{hf_layer}.{norm}")


_with_experts = partial(
    Architecture,
    rename=llama.rename,
    zero_tensors=_empty_shared_experts,
    count_mtp_depths=_count_depths,
    mtp_copies=_mtp_copies,
)
_DEEPSEEK, _GLM4_MOE, _GLM4 = (partial(llama.mappings, more=f) for f in (_deepseek_layer, _glm4_moe_layer, _glm4_layer))
ARCHITECTURES = (
    Architecture("glm4", "Glm4ForCausalLM", _read_glm4, _write_glm, _GLM4, llama.rename),
    _with_experts("glm4_moe", "Glm4MoeForCausalLM", _read_glm4_moe, _write_glm4_moe, _GLM4_MOE),
    _with_experts("deepseek_v3", "DeepseekV3ForCausalLM", _read_deepseek, _write_deepseek, _DEEPSEEK),
)
