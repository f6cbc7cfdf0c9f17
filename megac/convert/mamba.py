"""Hugging Face's Mamba-2 and Nemotron-H. Their mixers' tensors are arranged exactly as megac's are."""

import math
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
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import ATTENTION, MAMBA, MAX_LAYERS, MLP, layer_kinds

_KINDS = {"linear_attention": MAMBA, "mamba": MAMBA, "full_attention": ATTENTION, "attention": ATTENTION}
_KINDS |= {"mlp": MLP, "moe": "E"}
_NEMOTRON_ALIASES = {
    "layer_types": "layers_block_type",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _step_limits(settings: ConfigReader) -> dict[str, Any]:
    limits = settings.get("time_step_limit", list, [0.0, math.inf])
    limits = [math.inf if limit == {"__float__": "Infinity"} else limit for limit in limits]
    low, high = convert(limits, tuple[float, float], f"{settings.where}: time_step_limit")
    return {"mamba_step_min": low, "mamba_step_max": None if high == math.inf else high}


def _read_shared(settings: ConfigReader, pattern: str) -> dict[str, Any]:
    settings.expect("use_bias", False)
    settings.expect("use_conv_bias", True)
    epsilon = settings.get("layer_norm_epsilon", float, 1e-5)
    return _step_limits(settings) | {
        "num_layers": len(layer_kinds(pattern)),
        "hybrid_layer_pattern": pattern,
        "hidden_size": settings.get("hidden_size", int, 4096),
        "normalization": "RMSNorm",
        "norm_epsilon": epsilon,
        "mamba_norm_epsilon": epsilon,
        "mamba_num_groups": settings.get("n_groups", int, 8),
        "mamba_conv_width": settings.get("conv_kernel", int, 4),
        "position_embedding_type": "none",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": settings.get("attention_dropout", float, 0.0),
    }


def _write_shared(config: ModelConfig) -> dict[str, Any]:
    if not config.hybrid_layer_pattern:
        raise InputError("the model has no hybrid layer pattern")
    return {
        "vocab_size": config.softmax_vocab_size,
        "hidden_size": config.hidden_size,
        "layer_norm_epsilon": float(config.norm_epsilon),
        "n_groups": config.mamba_num_groups,
        "conv_kernel": config.mamba_conv_width,
        "time_step_limit": [float(config.mamba_step_min), float(config.mamba_step_max or math.inf)],
        "use_bias": False,
        "use_conv_bias": True,
    }


def _read_mamba2(settings: ConfigReader) -> ModelConfig:
    settings.expect("hidden_act", "silu", "swish")
    if not 1 <= (layers := settings.get("num_hidden_layers", int, 64)) <= MAX_LAYERS:
        settings.refuse(f"num_hidden_layers is {layers}, expected 1 to {MAX_LAYERS}")
    config = ModelConfig(
        **_read_shared(settings, MAMBA * layers),
        num_attention_heads=1,
        vocab_size=settings.get("vocab_size", int, 32768),
        untie_embeddings_and_output_weights=not settings.get("tie_word_embeddings", bool, False),
        mamba_num_heads=settings.get("num_heads", int, 128),
        mamba_head_dim=settings.get("head_dim", int, 64),
        mamba_state_dim=settings.get("state_size", int, 128),
        mamba_expand=settings.get("expand", int, 2),
    )
    if config.mamba_inner_size != config.mamba_expand * config.hidden_size:
        settings.refuse(f"num_heads x head_dim is {config.mamba_inner_size}, which is not expand x hidden_size")
    return config


def _write_mamba2(config: ModelConfig) -> dict[str, Any]:
    if set(layer_kinds(config.hybrid_layer_pattern or "")) != {MAMBA}:
        raise InputError("the model has layers other than Mamba's")
    return _write_shared(config) | {
        "num_hidden_layers": config.num_layers,
        "num_heads": config.mamba_heads,
        "head_dim": config.mamba_head_dim,
        "state_size": config.mamba_state_dim,
        "expand": config.mamba_inner_size // config.hidden_size,
        "hidden_act": "silu",
        "residual_in_fp32": False,
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
    }


def _read_pattern(settings: ConfigReader) -> str:
    names = settings.get("layers_block_type", list[str], None)
    if names is None:
        return settings.get("hybrid_override_pattern", str)
    if unsupported := [name for name in names if name not in _KINDS]:
        settings.refuse(f"layers_block_type has {unsupported[0]!r:.80}, which is not supported")
    return "".join(_KINDS[name] for name in names)


def _read_nemotron(settings: ConfigReader) -> ModelConfig:
    settings = settings.with_aliases(_NEMOTRON_ALIASES)
    settings.expect("sliding_window", None)
    settings.expect("mamba_hidden_act", "silu", "swish")
    settings.expect("mlp_bias", False)
    return ModelConfig(
        **_read_shared(settings, _read_pattern(settings)),
        vocab_size=settings.get("vocab_size", int, 131072),
        untie_embeddings_and_output_weights=True,  # transformers never ties this architecture's
        num_attention_heads=settings.get("num_attention_heads", int, 32),
        num_query_groups=settings.get("num_key_value_heads", int, 8),
        kv_channels=settings.get("head_dim", int, 128),
        ffn_hidden_size=settings.get("intermediate_size", int, 21504),
        activation=settings.activation("mlp_hidden_act", "relu2"),
        mamba_num_heads=settings.get("mamba_num_heads", int, 128),
        mamba_head_dim=settings.get("mamba_head_dim", int, 64),
        mamba_state_dim=settings.get("ssm_state_size", int, 128),
    )


def _write_nemotron(config: ModelConfig) -> dict[str, Any]:
    if others := set(layer_kinds(config.hybrid_layer_pattern or "")) - {MAMBA, ATTENTION, MLP}:
        raise InputError(f"the model has layers of the kind {min(others)}")
    length = config.max_position_embeddings
    return _write_shared(config) | {
        **({"max_position_embeddings": length} if length else {}),
        "hybrid_override_pattern": layer_kinds(config.hybrid_layer_pattern or ""),
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.query_groups,
        "head_dim": config.head_size,
        "attention_dropout": float(config.attention_dropout),
        "intermediate_size": config.intermediate_size,
        "mlp_hidden_act": activation_name(config),
        "mlp_bias": False,
        "mamba_num_heads": config.mamba_heads,
        "mamba_head_dim": config.mamba_head_dim,
        "ssm_state_size": config.mamba_state_dim,
        "mamba_hidden_act": "silu",
        "time_step_min": 0.0,  # transformers 5.17 would clamp the time step at this
        "tie_word_embeddings": False,
    }


def _mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    yield from module_mappings("embedding.word_embeddings", "backbone.embeddings")
    for number, kind in enumerate(layer_kinds(config.hybrid_layer_pattern or "")):
        layer, norm = f"decoder.layers.{number}", f"backbone.layers.{number}.norm"
        mixer = f"backbone.layers.{number}.mixer"
        if kind == MAMBA:
            yield from module_mappings(f"{layer}.norm", norm)
            for name in ("in_proj", "conv1d", "norm", "out_proj"):
                yield from module_mappings(f"{layer}.mixer.{name}", f"{mixer}.{name}")
            yield from (
                WeightMapping(f"{layer}.mixer.{name}", (f"{mixer}.{name}",)) for name in ("dt_bias", "A_log", "D")
            )
        elif kind == ATTENTION:
            yield from module_mappings(f"{layer}.input_layernorm", norm)
            yield from qkv_mappings(config, f"{layer}.self_attention.linear_qkv", *(f"{mixer}.{x}_proj" for x in "qkv"))
            yield from module_mappings(f"{layer}.self_attention.linear_proj", f"{mixer}.o_proj")
        else:
            yield from module_mappings(f"{layer}.pre_mlp_layernorm", norm)
            yield from module_mappings(f"{layer}.mlp.linear_fc1", f"{mixer}.up_proj")
            yield from module_mappings(f"{layer}.mlp.linear_fc2", f"{mixer}.down_proj")
    yield from module_mappings("decoder.final_layernorm", "backbone.norm_f")
    yield from module_mappings("output_layer", "lm_head")


def _rename(name: str) -> str | None:
    if name.startswith("mtp."):  # multi-token prediction heads
        return None
    if name.startswith("model."):
        name = name.replace("model.", "backbone.", 1)
    return name.replace("backbone.embedding.", "backbone.embeddings.")


ARCHITECTURES = (
    Architecture("mamba2", "Mamba2ForCausalLM", _read_mamba2, _write_mamba2, _mappings, _rename),
    Architecture("nemotron_h", "NemotronHForCausalLM", _read_nemotron, _write_nemotron, _mappings, _rename),
)
