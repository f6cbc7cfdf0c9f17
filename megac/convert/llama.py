"""Hugging Face's Llama, Qwen2 and Qwen3. They share their tensor names, and differ in biases, QK norms and defaults."""

from collections.abc import Iterator
from typing import Any

from megac.convert.architecture import (
    Architecture,
    ConfigReader,
    Shape,
    WeightMapping,
    activation_name,
    module_mappings,
    qkv_mappings,
)
from megac.model import ModelConfig


def _read_rope(settings: ConfigReader, length: int) -> dict[str, Any]:
    key = "rope_scaling" if settings.record.get("rope_scaling") else "rope_parameters"
    rope = ConfigReader(settings.get(key, dict, {}), f"{settings.where}: {key}")
    if nested := [name for name, value in rope.record.items() if isinstance(value, dict)]:
        rope.refuse(f"{nested[0]!r:.80} has settings of its own, and only one set for all layers is supported")
    for each in (settings, rope):
        each.expect("partial_rotary_factor", 1.0)
    found = {"rotary_base": rope.get("rope_theta", float, settings.get("rope_theta", float, 10000.0))}
    if rope.expect("rope_type" if "rope_type" in rope.record else "type", "default", "llama3") == "default":
        return found
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if not low < high:
        rope.refuse(f"high_freq_factor is {high}, expected more than low_freq_factor {low}")
    original = rope.get("original_max_position_embeddings", int, length)
    return found | {
        "rope_scaling_factor": rope.get("factor", float),
        "rope_original_length": settings.get("original_max_position_embeddings", int, original),
        "rope_low_frequency_factor": low,
        "rope_high_frequency_factor": high,
    }


def _read_shared(
    settings: ConfigReader, length: int, groups: int | None, head_size: int | None, **specific: Any
) -> ModelConfig:
    """`length`, `groups` and `head_size` are the architecture's defaults for keys that are absent."""
    length = settings.get("max_position_embeddings", int, length)
    groups = None if "num_key_value_heads" in settings.record else groups  # null means one for each query head
    return ModelConfig(
        num_layers=settings.get("num_hidden_layers", int),
        hidden_size=settings.get("hidden_size", int),
        num_attention_heads=settings.get("num_attention_heads", int),
        vocab_size=settings.get("vocab_size", int),
        ffn_hidden_size=settings.get("intermediate_size", int),
        kv_channels=settings.get("head_dim", int, head_size),
        num_query_groups=settings.get("num_key_value_heads", int, groups),
        normalization="RMSNorm",
        norm_epsilon=settings.get("rms_norm_eps", float, 1e-6),
        activation=settings.activation("hidden_act", "silu"),
        gate="first",
        untie_embeddings_and_output_weights=not settings.get("tie_word_embeddings", bool, False),
        position_embedding_type="rope",
        max_position_embeddings=length,
        hidden_dropout=0.0,
        attention_dropout=settings.get("attention_dropout", float, 0.0),
        **_read_rope(settings, length),
        **specific,
    )


def _read_llama(settings: ConfigReader) -> ModelConfig:
    attention, mlp = (settings.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    if mlp and not attention:
        settings.refuse("mlp_bias without attention_bias is not supported")
    config = _read_shared(settings, 2048, None, None, add_bias_linear=mlp, add_qkv_bias=attention and not mlp)
    settings.expect_full_attention(config.max_position_embeddings or 0)
    if config.hidden_size % config.num_attention_heads:
        settings.refuse(f"hidden_size {config.hidden_size} is not a multiple of {config.num_attention_heads} heads")
    return config


def _read_window(settings: ConfigReader) -> int | None:
    layers, slides = settings.get("num_hidden_layers", int), settings.get("use_sliding_window", bool, False)
    if not slides or settings.record.get("sliding_window", 4096) is None:
        return None
    first = settings.get("max_window_layers", int, 28)
    by_count = ["full_attention"] * (first > 0) + ["sliding_attention"] * (first < layers)
    kinds = set(settings.get("layer_types", list[str], by_count))
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        settings.refuse("use_sliding_window applies to some layers only, and only all or none is supported")
    return settings.get("sliding_window", int, 4096) - 1 if "sliding_attention" in kinds else None


def _read_qwen2(settings: ConfigReader) -> ModelConfig:
    return _read_shared(
        settings, 32768, 32, None, add_bias_linear=False, add_qkv_bias=True, window_size=_read_window(settings)
    )


def _read_qwen3(settings: ConfigReader) -> ModelConfig:
    settings.expect("attention_bias", False)
    return _read_shared(
        settings, 32768, 32, 128, add_bias_linear=False, qk_layernorm=True, window_size=_read_window(settings)
    )


def _write_shared(config: ModelConfig) -> dict[str, Any]:
    """Uses the older RoPE keys, which every release of transformers reads."""
    scaling = config.rope_scaling_factor and {
        "rope_type": "llama3",
        "factor": float(config.rope_scaling_factor),
        "low_freq_factor": float(config.rope_low_frequency_factor),
        "high_freq_factor": float(config.rope_high_frequency_factor),
        "original_max_position_embeddings": config.rope_original_length,
    }
    length = config.max_position_embeddings
    return ({"max_position_embeddings": length} if length else {}) | {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "vocab_size": config.softmax_vocab_size,
        "intermediate_size": config.intermediate_size,
        "head_dim": config.head_size,
        "num_key_value_heads": config.query_groups,
        "rms_norm_eps": float(config.norm_epsilon),
        "hidden_act": activation_name(config),
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "attention_dropout": float(config.attention_dropout),
        "rope_theta": float(config.rotary_base),
        "rope_scaling": scaling,
    }


def _write_llama(config: ModelConfig) -> dict[str, Any]:
    all_biases = config.add_bias_linear
    return _write_shared(config) | {"attention_bias": all_biases or config.add_qkv_bias, "mlp_bias": all_biases}


def _llama_zero_tensors(config: ModelConfig) -> dict[str, Shape]:
    """Llama's attention_bias adds a bias to the output projection too, which --add-qkv-bias does not."""
    layers = range(config.num_layers if config.add_qkv_bias and not config.add_bias_linear else 0)
    return {f"model.layers.{number}.self_attn.o_proj.bias": (config.hidden_size,) for number in layers}


def _write_qwen(config: ModelConfig) -> dict[str, Any]:
    if config.window_size is None:
        return _write_shared(config) | {"use_sliding_window": False}
    window = {"use_sliding_window": True, "sliding_window": config.window_size + 1, "max_window_layers": 0}
    return _write_shared(config) | window


def _mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    yield from module_mappings("embedding.word_embeddings", "model.embed_tokens")
    for number in range(config.num_layers):
        layer, hf_layer = f"decoder.layers.{number}", f"model.layers.{number}"
        yield from module_mappings(f"{layer}.input_layernorm", f"{hf_layer}.input_layernorm")
        yield from qkv_mappings(
            config, f"{layer}.self_attention.linear_qkv", *(f"{hf_layer}.self_attn.{x}_proj" for x in "qkv")
        )
        yield from module_mappings(f"{layer}.self_attention.q_layernorm", f"{hf_layer}.self_attn.q_norm")
        yield from module_mappings(f"{layer}.self_attention.k_layernorm", f"{hf_layer}.self_attn.k_norm")
        yield from module_mappings(f"{layer}.self_attention.linear_proj", f"{hf_layer}.self_attn.o_proj")
        yield from module_mappings(f"{layer}.pre_mlp_layernorm", f"{hf_layer}.post_attention_layernorm")
        yield from module_mappings(
            f"{layer}.mlp.linear_fc1", f"{hf_layer}.mlp.gate_proj", f"{hf_layer}.mlp.up_proj", parts=(1, 1)
        )
        yield from module_mappings(f"{layer}.mlp.linear_fc2", f"{hf_layer}.mlp.down_proj")
    yield from module_mappings("decoder.final_layernorm", "model.norm")
    yield from module_mappings("output_layer", "lm_head")


def _rename(name: str) -> str | None:
    if name.endswith(".rotary_emb.inv_freq"):  # in older files
        return None
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


ARCHITECTURES = (
    Architecture("llama", "LlamaForCausalLM", _read_llama, _write_llama, _mappings, _rename, _llama_zero_tensors),
    Architecture("qwen2", "Qwen2ForCausalLM", _read_qwen2, _write_qwen, _mappings, _rename),
    Architecture("qwen3", "Qwen3ForCausalLM", _read_qwen3, _write_qwen, _mappings, _rename),
)
