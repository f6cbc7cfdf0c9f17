"""Hugging Face's Llama, Qwen2 and Qwen3, and the keys and tensor names that other architectures share with them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from megac.convert.architecture import (
    Architecture,
    ConfigReader,
    Shape,
    WeightMapping,
    activation_name,
    module_mappings,
    mtp_mappings,
    qkv_mappings,
)
from megac.convert.rope import read_rope, write_rope
from megac.convert.windows import read_windows, write_windows
from megac.model import ModelConfig


def read_length(settings: ConfigReader, default: int) -> int:
    return int(settings.get("max_position_embeddings", int, default))


def read_decoder(
    settings: ConfigReader,
    length: int,
    groups: int | None,
    head_size: int | None,
    epsilon: float = 1e-6,
    base: float = 10000.0,
    percent: float | None = None,
    tied: bool = False,
    **specific: Any,
) -> ModelConfig:
    """The named arguments are the architecture's defaults for keys that are absent; `base` and `percent` are
    RoPE's. `specific` has the settings in which it differs from Llama."""
    length, is_latent = read_length(settings, length), "multi_latent_attention" in specific
    common = {
        "num_layers": settings.layer_count(),
        "hidden_size": settings.get("hidden_size", int),
        "num_attention_heads": settings.get("num_attention_heads", int),
        "vocab_size": settings.get("vocab_size", int),
        "ffn_hidden_size": settings.get("intermediate_size", int),
        "kv_channels": None if is_latent else settings.get("head_dim", int, head_size),
        "num_query_groups": settings.get_or_null("num_key_value_heads", int, groups),
        "normalization": "RMSNorm",
        "norm_epsilon": settings.get("rms_norm_eps", float, epsilon),
        "activation": settings.activation("hidden_act", "silu"),
        "gate": "first",
        "untie_embeddings_and_output_weights": not settings.get("tie_word_embeddings", bool, tied),
        "position_embedding_type": "rope",
        "max_position_embeddings": length,
        "hidden_dropout": 0.0,
        "attention_dropout": settings.get("attention_dropout", float, 0.0),
        "add_bias_linear": False,
    }
    config = ModelConfig(**common | read_rope(settings, length, base, percent, is_latent) | specific)
    if (rotated := int(config.rotary_size * config.rotary_percent)) % 2:
        settings.refuse(f"RoPE rotates {rotated} channels of a head, and only an even number is supported")
    return config


def read_biases(settings: ConfigReader) -> dict[str, Any]:
    attention, mlp = (settings.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    if mlp and not attention:
        settings.refuse("mlp_bias without attention_bias is not supported")
    return {"add_bias_linear": mlp, "add_qkv_bias": attention and not mlp}


def expect_even_heads(settings: ConfigReader, config: ModelConfig) -> None:
    """transformers requires this of some architectures, even with a head_dim."""
    if config.hidden_size % config.num_attention_heads:
        settings.refuse(f"hidden_size {config.hidden_size} is not a multiple of {config.num_attention_heads} heads")


def _read_llama(settings: ConfigReader) -> ModelConfig:
    config = read_decoder(settings, 2048, None, None, **read_biases(settings))
    settings.expect_attention(config.max_position_embeddings or 0)
    expect_even_heads(settings, config)
    return config


def _read_qwen_windows(settings: ConfigReader) -> dict[str, Any]:
    slides = settings.get("use_sliding_window", bool, False)
    if not slides or (size := settings.get_or_null("sliding_window", int, 4096)) is None:
        return {}
    first = settings.get("max_window_layers", int, 28)
    return read_windows(settings, size, [number >= first for number in range(settings.layer_count())])


def _read_qwen2(settings: ConfigReader) -> ModelConfig:
    return read_decoder(settings, 32768, 32, None, add_qkv_bias=True, **_read_qwen_windows(settings))


def _read_qwen3(settings: ConfigReader) -> ModelConfig:
    settings.expect("attention_bias", False)
    return read_decoder(settings, 32768, 32, 128, qk_layernorm=True, **_read_qwen_windows(settings))


def write_sizes(config: ModelConfig) -> dict[str, Any]:
    length = config.max_position_embeddings
    return ({"max_position_embeddings": length} if length else {}) | {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "vocab_size": config.softmax_vocab_size,
        "intermediate_size": config.intermediate_size,
    }


def write_decoder(config: ModelConfig) -> dict[str, Any]:
    return write_sizes(config) | {
        "head_dim": config.head_size,
        "num_key_value_heads": config.query_groups,
        "rms_norm_eps": float(config.norm_epsilon),
        "hidden_act": activation_name(config),
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "attention_dropout": float(config.attention_dropout),
        **write_rope(config),
    }


def write_llama(config: ModelConfig) -> dict[str, Any]:
    all_biases = config.add_bias_linear
    return write_decoder(config) | {"attention_bias": all_biases or config.add_qkv_bias, "mlp_bias": all_biases}


def zero_biases(config: ModelConfig) -> dict[str, Shape]:
    """Llama's attention_bias adds a bias to the output projection too, which --add-qkv-bias does not."""
    layers = range(config.num_layers if config.add_qkv_bias and not config.add_bias_linear else 0)
    return {f"model.layers.{number}.self_attn.o_proj.bias": (config.hidden_size,) for number in layers}


def _write_qwen(config: ModelConfig) -> dict[str, Any]:
    if config.window_size is None:
        return write_decoder(config) | {"use_sliding_window": False}
    return write_decoder(config) | write_windows(config) | {"use_sliding_window": True, "max_window_layers": 0}


def _layer_mappings(config: ModelConfig, layer: str, hf_layer: str) -> Iterator[WeightMapping]:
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


def mappings(
    config: ModelConfig, more: Callable[[str, str], Iterable[WeightMapping]] = lambda *_: ()
) -> Iterator[WeightMapping]:
    """`more` takes a layer's two names, and gives the mappings in which an architecture differs from Llama."""
    yield from module_mappings("embedding.word_embeddings", "model.embed_tokens")
    for number in range(config.num_layers + (config.mtp_num_layers or 0)):
        layer, hf_layer = f"decoder.layers.{number}", f"model.layers.{number}"
        if number >= config.num_layers:
            depth = f"mtp.layers.{number - config.num_layers}"
            layer = f"{depth}.mtp_model_layer"
            yield from mtp_mappings(depth, hf_layer, f"{hf_layer}.shared_head.norm")
        yield from _layer_mappings(config, layer, hf_layer)
        yield from more(layer, hf_layer)
    yield from module_mappings("decoder.final_layernorm", "model.norm")
    yield from module_mappings("output_layer", "lm_head")


def rename(name: str) -> str | None:
    if name.endswith(".rotary_emb.inv_freq"):  # in older files
        return None
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


ARCHITECTURES = (
    Architecture("qwen2", "Qwen2ForCausalLM", _read_qwen2, _write_qwen, mappings, rename),
    Architecture("qwen3", "Qwen3ForCausalLM", _read_qwen3, _write_qwen, mappings, rename),
    Architecture("llama", "LlamaForCausalLM", _read_llama, write_llama, mappings, rename, zero_biases),
)
