"""Hugging Face's GPT-NeoX, which Pythia is too. Its fused QKV projection has Megatron's order already."""

import re
from collections.abc import Iterator
from typing import Any

from megac.convert import llama
from megac.convert.architecture import Architecture, ConfigReader, WeightMapping, activation_name, module_mappings
from megac.convert.llama import write_sizes
from megac.convert.rope import write_rope
from megac.model import ModelConfig

_LAYER_NAMES = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": "attention.query_key_value",
    "self_attention.linear_proj": "attention.dense",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1": "mlp.dense_h_to_4h",
    "mlp.linear_fc2": "mlp.dense_4h_to_h",
}


def _read_config(settings: ConfigReader) -> ModelConfig:
    """It has keys of its own for RoPE and the norms, and transformers ignores Llama's."""
    settings.expect("attention_bias", True)
    settings.expect_attention(llama.read_length(settings, 2048))
    as_llama = settings.with_values(
        rope_theta=settings.get("rotary_emb_base", float, None),
        partial_rotary_factor=settings.get("rotary_pct", float, 0.25),
        rms_norm_eps=settings.get("layer_norm_eps", float, 1e-5),
        **dict.fromkeys(("head_dim", "num_key_value_heads")),
    )
    config = llama.read_decoder(
        as_llama,
        2048,
        None,
        None,
        percent=0.25,
        normalization="LayerNorm",
        activation=settings.activation("hidden_act", "gelu"),
        gate=None,
        add_bias_linear=True,
        parallel_residual=settings.get("use_parallel_residual", bool, True),
        hidden_dropout=settings.get("hidden_dropout", float, 0.0),
    )
    settings.expect("head_dim", config.head_size)
    return config


def _write_config(config: ModelConfig) -> dict[str, Any]:
    return write_sizes(config) | {
        "layer_norm_eps": float(config.norm_epsilon),
        "hidden_act": activation_name(config),
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "use_parallel_residual": config.parallel_residual,
        "attention_dropout": float(config.attention_dropout),
        "hidden_dropout": float(config.hidden_dropout),
        "rotary_emb_base": float(config.rotary_base),
        "rotary_pct": float(config.rotary_percent),
        **write_rope(config),
    }


def _mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    yield from module_mappings("embedding.word_embeddings", "gpt_neox.embed_in")
    for number in range(config.num_layers):
        for name, hf_name in _LAYER_NAMES.items():
            yield from module_mappings(f"decoder.layers.{number}.{name}", f"gpt_neox.layers.{number}.{hf_name}")
    yield from module_mappings("decoder.final_layernorm", "gpt_neox.final_layer_norm")
    yield from module_mappings("output_layer", "embed_out")


def _rename(name: str) -> str | None:
    if re.search(r"(\.attention\.(masked_)?bias|rotary_emb\.inv_freq)$", name):  # buffers, in older files
        return None
    name = re.sub(r"^lm_head\.", "embed_out.", name)
    return name if name.startswith(("gpt_neox.", "embed_out.")) else f"gpt_neox.{name}"


ARCHITECTURES = (Architecture("gpt_neox", "GPTNeoXForCausalLM", _read_config, _write_config, _mappings, _rename),)
