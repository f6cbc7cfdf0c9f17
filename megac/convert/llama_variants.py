"""Hugging Face's Gemma 2, Phi-3, OLMo 2 and SmolLM3: dense Llamas with other norms, scales or positions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from megac.convert import llama, mistral
from megac.convert.architecture import (
    Architecture,
    ConfigReader,
    WeightMapping,
    activation_name,
    module_mappings,
    qkv_mappings,
)
from megac.convert.rope import scaling_key
from megac.convert.windows import read_windows, write_windows
from megac.model import ModelConfig
from megac.model.attention_settings import has_rope_in


def _read_gemma2(settings: ConfigReader) -> ModelConfig:
    settings.expect("attention_bias", False)
    settings.expect("use_bidirectional_attention", False)
    if (scalar := settings.get("query_pre_attn_scalar", float, 256)) <= 0:
        settings.refuse(f"query_pre_attn_scalar is {scalar}, expected a positive number")
    alternating = [number % 2 == 0 for number in range(settings.layer_count())]
    config = llama.read_decoder(
        settings.with_values(hidden_act=None),
        8192,
        4,
        256,
        tied=True,
        activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
        apply_layernorm_1p=True,
        sandwich_norm=True,
        embedding_scale=abs(settings.get("hidden_size", int)) ** 0.5,
        softmax_scale=scalar**-0.5,
        attn_logit_softcapping=settings.get_or_null("attn_logit_softcapping", float, 50.0),
        final_logit_softcapping=settings.get_or_null("final_logit_softcapping", float, 30.0),
        **read_windows(settings, settings.get_or_null("sliding_window", int, 4096), alternating),
    )
    llama.expect_even_heads(settings, config)
    return config


def _write_gemma2(config: ModelConfig) -> dict[str, Any]:
    """transformers wants a sliding_window even if no layer has it."""
    activation = "gelu_pytorch_tanh" if config.activation == "gelu_tanh" else activation_name(config)
    record = llama.write_decoder(config) | write_windows(config)
    return record | {
        "hidden_act": activation,
        "hidden_activation": activation,
        "sliding_window": record["sliding_window"] or 4096,
        "query_pre_attn_scalar": round(config.softmax_scale**-2) if config.softmax_scale else config.head_size,
        "attn_logit_softcapping": config.attn_logit_softcapping and float(config.attn_logit_softcapping),
        "final_logit_softcapping": config.final_logit_softcapping and float(config.final_logit_softcapping),
    }


def _norms_after_branches(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    yield from module_mappings(f"{layer}.post_self_attn_layernorm", f"{hf_layer}.post_attention_layernorm")
    yield from module_mappings(f"{layer}.pre_mlp_layernorm", f"{hf_layer}.pre_feedforward_layernorm")
    yield from module_mappings(f"{layer}.post_mlp_layernorm", f"{hf_layer}.post_feedforward_layernorm")


def _read_phi3(settings: ConfigReader) -> ModelConfig:
    """Its own original_max_position_embeddings always counts, and older files call LongRoPE su or yarn."""
    original = settings.get("original_max_position_embeddings", int, 4096)
    key = scaling_key(settings)
    rope = ConfigReader(settings.get(key, dict, {}), f"{settings.where}: {key}")
    kind = rope.expect("rope_type" if "rope_type" in rope.record else "type", "default", "longrope", "su", "yarn")
    scaling = {**rope.record, "rope_type": "default" if kind == "default" else "longrope"}
    return llama.read_decoder(
        settings.with_values(original_max_position_embeddings=original, **{key: scaling}),
        4096,
        None,
        None,
        epsilon=1e-5,
        percent=1.0,
        hidden_dropout=settings.get("resid_pdrop", float, 0.0),
        window_size=mistral.read_window(settings, None, 4096),
    )


def _write_phi3(config: ModelConfig) -> dict[str, Any]:
    """transformers counts LongRoPE's factors by hidden_size over the heads, whatever head_dim is."""
    record = llama.write_decoder(config) | mistral.write_window(config)
    if config.longrope_factors:
        record["head_dim"] = config.hidden_size // config.num_attention_heads
    return record | {"partial_rotary_factor": float(config.rotary_percent), "resid_pdrop": float(config.hidden_dropout)}


def _phi3_mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    def fused(layer: str, hf_layer: str) -> Iterator[WeightMapping]:
        yield from qkv_mappings(config, f"{layer}.self_attention.linear_qkv", f"{hf_layer}.self_attn.qkv_proj")
        yield from module_mappings(f"{layer}.mlp.linear_fc1", f"{hf_layer}.mlp.gate_up_proj")

    return llama.mappings(config, fused)


def _read_olmo2(settings: ConfigReader) -> ModelConfig:
    settings.expect("attention_bias", False)
    settings.expect_attention(llama.read_length(settings, 2048))
    return llama.read_decoder(
        settings, 2048, None, None, epsilon=1e-5, reordered_norm=True, qk_layernorm=True, qk_layernorm_across_heads=True
    )


def _read_rope_layers(settings: ConfigReader) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer with RoPE."""
    layers = settings.layer_count()
    if (listed := settings.get("no_rope_layers", list[int], None)) is not None:
        if len(listed) < layers:
            settings.refuse(f"no_rope_layers has {len(listed)} entries, but num_hidden_layers is {layers}")
        return list(map(bool, listed[:layers]))
    if (interval := settings.get("no_rope_layer_interval", int, 4)) < 1:
        settings.refuse(f"no_rope_layer_interval is {interval}, expected a positive number")
    return [(number + 1) % interval != 0 for number in range(layers)]


def _read_smollm3(settings: ConfigReader) -> ModelConfig:
    rotates = _read_rope_layers(settings)
    size = settings.get("sliding_window", int, None) if settings.get("use_sliding_window", bool, False) else None
    return llama.read_decoder(
        settings,
        32768,
        4,
        None,
        base=2e6,
        tied=True,
        no_rope_freq=None if all(rotates) else tuple(int(not each) for each in rotates),
        **llama.read_biases(settings),
        **read_windows(settings, size, [size is not None and not each for each in rotates]),
    )


def _write_smollm3(config: ModelConfig) -> dict[str, Any]:
    rotates = [int(has_rope_in(config, number)) for number in range(config.num_layers)]
    own = {"no_rope_layers": rotates, "use_sliding_window": config.window_size is not None}
    return llama.write_llama(config) | write_windows(config) | own


_POST_NORMED = partial(llama.mappings, more=_norms_after_branches)
ARCHITECTURES = (
    Architecture("gemma2", "Gemma2ForCausalLM", _read_gemma2, _write_gemma2, _POST_NORMED, llama.rename),
    Architecture("phi3", "Phi3ForCausalLM", _read_phi3, _write_phi3, _phi3_mappings, llama.rename),
    Architecture("olmo2", "Olmo2ForCausalLM", _read_olmo2, llama.write_decoder, _POST_NORMED, llama.rename),
    Architecture(
        "smollm3", "SmolLM3ForCausalLM", _read_smollm3, _write_smollm3, llama.mappings, llama.rename, llama.zero_biases
    ),
)
