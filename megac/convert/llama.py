"""Llama, Qwen2 and Qwen3. They share their names, and differ in biases, head norms and defaults."""

from collections.abc import Iterator
from typing import Any

from megac.convert.family import Family, Rule, Settings, Shape, activation_name, module, qkv
from megac.model import ModelConfig


def _rotary(settings: Settings, length: int) -> dict[str, Any]:
    key = "rope_scaling" if settings.record.get("rope_scaling") else "rope_parameters"
    rope = Settings(settings.get(key, dict, {}), f"{settings.where}: {key}")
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


def _read(settings: Settings, length: int, groups: int | None, head_size: int | None, **own: Any) -> ModelConfig:
    """`length`, `groups` and `head_size` are the family's defaults."""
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
        **_rotary(settings, length),
        **own,
    )


def _read_llama(settings: Settings) -> ModelConfig:
    attention, mlp = (settings.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    if mlp and not attention:
        settings.refuse("mlp_bias without attention_bias is not supported")
    config = _read(settings, 2048, None, None, add_bias_linear=mlp, add_qkv_bias=attention and not mlp)
    settings.expect_full_attention(config.max_position_embeddings or 0)
    if config.hidden_size % config.num_attention_heads:
        settings.refuse(f"hidden_size {config.hidden_size} is no multiple of {config.num_attention_heads} heads")
    return config


def _window(settings: Settings) -> int | None:
    layers, slides = settings.get("num_hidden_layers", int), settings.get("use_sliding_window", bool, False)
    if not slides or settings.record.get("sliding_window", 4096) is None:
        return None
    first = settings.get("max_window_layers", int, 28)
    by_count = ["full_attention"] * (first > 0) + ["sliding_attention"] * (first < layers)
    kinds = set(map(str, settings.get("layer_types", list, by_count)))
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        settings.refuse("use_sliding_window applies to some layers only, and only all or none is supported")
    return settings.get("sliding_window", int, 4096) - 1 if "sliding_attention" in kinds else None


def _read_qwen2(settings: Settings) -> ModelConfig:
    return _read(settings, 32768, 32, None, add_bias_linear=False, add_qkv_bias=True, window_size=_window(settings))


def _read_qwen3(settings: Settings) -> ModelConfig:
    settings.expect("attention_bias", False)
    return _read(settings, 32768, 32, 128, add_bias_linear=False, qk_layernorm=True, window_size=_window(settings))


def _write(config: ModelConfig) -> dict[str, Any]:
    """With the older rotary keys, which every release reads."""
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
    everywhere = config.add_bias_linear
    return _write(config) | {"attention_bias": everywhere or config.add_qkv_bias, "mlp_bias": everywhere}


def _llama_zeros(config: ModelConfig) -> dict[str, Shape]:
    """Its attention_bias covers the output projection too."""
    layers = range(config.num_layers if config.add_qkv_bias and not config.add_bias_linear else 0)
    return {f"model.layers.{number}.self_attn.o_proj.bias": (config.hidden_size,) for number in layers}


def _write_qwen(config: ModelConfig) -> dict[str, Any]:
    if config.window_size is None:
        return _write(config) | {"use_sliding_window": False}
    window = {"use_sliding_window": True, "sliding_window": config.window_size + 1, "max_window_layers": 0}
    return _write(config) | window


def _rules(config: ModelConfig) -> Iterator[Rule]:
    yield from module("embedding.word_embeddings", "model.embed_tokens")
    for number in range(config.num_layers):
        ours, theirs = f"decoder.layers.{number}", f"model.layers.{number}"
        yield from module(f"{ours}.input_layernorm", f"{theirs}.input_layernorm")
        yield from qkv(config, f"{ours}.self_attention.linear_qkv", *(f"{theirs}.self_attn.{x}_proj" for x in "qkv"))
        yield from module(f"{ours}.self_attention.q_layernorm", f"{theirs}.self_attn.q_norm")
        yield from module(f"{ours}.self_attention.k_layernorm", f"{theirs}.self_attn.k_norm")
        yield from module(f"{ours}.self_attention.linear_proj", f"{theirs}.self_attn.o_proj")
        yield from module(f"{ours}.pre_mlp_layernorm", f"{theirs}.post_attention_layernorm")
        yield from module(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj", parts=(1, 1))
        yield from module(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.down_proj")
    yield from module("decoder.final_layernorm", "model.norm")
    yield from module("output_layer", "lm_head")


def _rename(name: str) -> str | None:
    if name.endswith(".rotary_emb.inv_freq"):  # in older files
        return None
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _read_llama, _write_llama, _rules, _rename, _llama_zeros),
    Family("qwen2", "Qwen2ForCausalLM", _read_qwen2, _write_qwen, _rules, _rename),
    Family("qwen3", "Qwen3ForCausalLM", _read_qwen3, _write_qwen, _rules, _rename),
)
