"""Hugging Face's GPT-2, whose matrices are stored transposed, as [in, out]."""

import re
from collections.abc import Iterator
from typing import Any

from megac.convert.architecture import (
    Architecture,
    ConfigReader,
    WeightMapping,
    activation_name,
    module_mappings,
    qkv_mappings,
)
from megac.model import ModelConfig

_ALIASES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
_ALIASES |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}


def _read_config(settings: ConfigReader) -> ModelConfig:
    settings = settings.with_aliases(_ALIASES)
    settings.expect_attention(settings.get("n_positions", int, 1024))
    settings.expect("scale_attn_weights", True)
    settings.expect("scale_attn_by_inverse_layer_idx", False)
    settings.expect("add_cross_attention", False)
    return ModelConfig(
        num_layers=settings.get("n_layer", int, 12),
        hidden_size=settings.get("n_embd", int, 768),
        num_attention_heads=settings.get("n_head", int, 12),
        vocab_size=settings.get("vocab_size", int, 50257),
        ffn_hidden_size=settings.get("n_inner", int, None),
        max_position_embeddings=settings.get("n_positions", int, 1024),
        norm_epsilon=settings.get("layer_norm_epsilon", float, 1e-5),
        activation=settings.activation("activation_function", "gelu_new"),
        untie_embeddings_and_output_weights=not settings.get("tie_word_embeddings", bool, True),
        hidden_dropout=settings.get("resid_pdrop", float, 0.1),
        attention_dropout=settings.get("attn_pdrop", float, 0.1),
    )


def _write_config(config: ModelConfig) -> dict[str, Any]:
    return {
        "n_layer": config.num_layers,
        "n_embd": config.hidden_size,
        "n_head": config.num_attention_heads,
        "vocab_size": config.softmax_vocab_size,
        "n_inner": config.intermediate_size,
        "n_positions": config.max_position_embeddings,
        "layer_norm_epsilon": float(config.norm_epsilon),
        "activation_function": activation_name(config),
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "embd_pdrop": float(config.hidden_dropout),
        "resid_pdrop": float(config.hidden_dropout),
        "attn_pdrop": float(config.attention_dropout),
    }


def _mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    yield from module_mappings("embedding.word_embeddings", "transformer.wte")
    yield from module_mappings("embedding.position_embeddings", "transformer.wpe")
    for number in range(config.num_layers):
        layer, hf_layer = f"decoder.layers.{number}", f"transformer.h.{number}"
        yield from module_mappings(f"{layer}.input_layernorm", f"{hf_layer}.ln_1")
        yield from qkv_mappings(
            config, f"{layer}.self_attention.linear_qkv", f"{hf_layer}.attn.c_attn", transposed=True
        )
        yield from module_mappings(f"{layer}.self_attention.linear_proj", f"{hf_layer}.attn.c_proj", transposed=True)
        yield from module_mappings(f"{layer}.pre_mlp_layernorm", f"{hf_layer}.ln_2")
        yield from module_mappings(f"{layer}.mlp.linear_fc1", f"{hf_layer}.mlp.c_fc", transposed=True)
        yield from module_mappings(f"{layer}.mlp.linear_fc2", f"{hf_layer}.mlp.c_proj", transposed=True)
    yield from module_mappings("decoder.final_layernorm", "transformer.ln_f")
    yield from module_mappings("output_layer", "lm_head")


def _rename(name: str) -> str | None:
    if re.search(r"\.attn\.(masked_)?bias$", name):  # the causal mask, in older files
        return None
    return name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}"


ARCHITECTURES = (Architecture("gpt2", "GPT2LMHeadModel", _read_config, _write_config, _mappings, _rename),)
