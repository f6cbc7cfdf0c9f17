"""Hugging Face's Mamba-2 and Nemotron-H. Their mixers' tensors are arranged exactly as megac's are."""

import math
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from megac.convert.architecture import (
    MTP_DEPTHS,
    Architecture,
    ConfigReader,
    WeightMapping,
    activation_name,
    module_mappings,
    mtp_mappings,
    qkv_mappings,
)
from megac.convert.experts import UNGATED, expert_mappings, read_sigmoid_router, write_sigmoid_router
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import ATTENTION, DEPTH_SEPARATOR, EXPERTS, MAMBA, MAX_LAYERS, MLP, layer_kinds, mtp_symbols

_KINDS = {"linear_attention": MAMBA, "mamba": MAMBA, "full_attention": ATTENTION, "attention": ATTENTION}
_KINDS |= {"mlp": MLP, "moe": EXPERTS}
_DEFAULT_MTP_KINDS = ATTENTION + EXPERTS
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
    config = ModelConfig(
        **_read_shared(settings, MAMBA * settings.layer_count(64)),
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


def _read_kinds(settings: ConfigReader, key: str, pattern_key: str, default: Any = ...) -> str:
    names = settings.get(key, list[str], None)
    if names is None:
        pattern = str(settings.get(pattern_key, str, default))
        if unsupported := set(pattern) - set(_KINDS.values()):
            settings.refuse(f"{pattern_key} has {min(unsupported)!r}, which is not supported")
        return pattern
    if unknown := [name for name in names if name not in _KINDS]:
        settings.refuse(f"{key} has {unknown[0]!r:.80}, which is not supported")
    return "".join(_KINDS[name] for name in names)


def _read_mtp_kinds(settings: ConfigReader) -> str:
    """The pattern overrides the list only if that has its default, as in transformers."""
    keys = "mtp_layers_block_type", "mtp_hybrid_override_pattern"
    if (kinds := _read_kinds(settings, *keys, _DEFAULT_MTP_KINDS)) != _DEFAULT_MTP_KINDS:
        return kinds
    return _read_kinds(ConfigReader({**settings.record, keys[0]: None}, settings.where), *keys, kinds)


def _count_depths(settings: ConfigReader, names: Collection[str]) -> int:
    if "mtp.layers.0.enorm.weight" not in names:
        return 0
    layers = len(_read_mtp_kinds(settings)) or 1
    return next(depth for depth in count() if f"mtp.layers.{depth * layers}.enorm.weight" not in names)


def _read_pattern(settings: ConfigReader) -> str:
    decoder = _read_kinds(settings, "layers_block_type", "hybrid_override_pattern")
    if not 0 <= (depths := settings.get(MTP_DEPTHS, int, 0)) <= MAX_LAYERS:
        settings.refuse(f"{MTP_DEPTHS} is {depths}, expected 0 to {MAX_LAYERS}")
    return decoder + ((DEPTH_SEPARATOR + _read_mtp_kinds(settings)[:MAX_LAYERS]) * depths if depths else "")


def _read_experts(settings: ConfigReader) -> dict[str, Any]:
    shared = settings.get("moe_shared_expert_intermediate_size", int, 7688)
    return read_sigmoid_router(settings, 8, 2, 7688) | {
        "moe_shared_expert_intermediate_size": shared or settings.get("intermediate_size", int, 21504),
        "moe_latent_size": settings.get("moe_latent_size", int, None),
    }


def _read_nemotron(settings: ConfigReader) -> ModelConfig:
    settings = settings.with_aliases(_NEMOTRON_ALIASES)
    settings.expect("sliding_window", None)
    settings.expect("mamba_hidden_act", "silu", "swish")
    settings.expect("mlp_bias", False)
    pattern = _read_pattern(settings)
    return ModelConfig(
        **_read_shared(settings, pattern),
        **(_read_experts(settings) if EXPERTS in pattern else {}),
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


def _write_experts_and_mtp(config: ModelConfig) -> dict[str, Any]:
    """A model of Mamba layers alone is exported as mamba2 instead, since transformers' cache fails for it here."""
    depths = mtp_symbols(config) if set(layer_kinds(config.hybrid_layer_pattern or "")) != {MAMBA} else []
    record = write_sigmoid_router(config) | {MTP_DEPTHS: len(depths)}
    if config.num_experts:
        record["moe_shared_expert_intermediate_size"] = config.moe_shared_expert_intermediate_size or config.expert_size
        record["moe_latent_size"] = config.moe_latent_size
    return record | ({"mtp_hybrid_override_pattern": depths[0]} if depths else {})


def _write_nemotron(config: ModelConfig) -> dict[str, Any]:
    if others := set(layer_kinds(config.hybrid_layer_pattern or "")) - set(_KINDS.values()):
        raise InputError(f"the model has layers of the kind {min(others)}")
    length = config.max_position_embeddings
    return _write_shared(config) | {
        **({"max_position_embeddings": length} if length else {}),
        **_write_experts_and_mtp(config),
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


def _layer_mappings(config: ModelConfig, kind: str, layer: str, hf_layer: str) -> Iterator[WeightMapping]:
    norm, mixer = f"{hf_layer}.norm", f"{hf_layer}.mixer"
    if kind == MAMBA:
        yield from module_mappings(f"{layer}.norm", norm)
        for name in ("in_proj", "conv1d", "norm", "out_proj"):
            yield from module_mappings(f"{layer}.mixer.{name}", f"{mixer}.{name}")
        yield from (WeightMapping(f"{layer}.mixer.{name}", (f"{mixer}.{name}",)) for name in ("dt_bias", "A_log", "D"))
    elif kind == ATTENTION:
        yield from module_mappings(f"{layer}.input_layernorm", norm)
        yield from qkv_mappings(config, f"{layer}.self_attention.linear_qkv", *(f"{mixer}.{x}_proj" for x in "qkv"))
        yield from module_mappings(f"{layer}.self_attention.linear_proj", f"{mixer}.o_proj")
    else:
        yield from module_mappings(f"{layer}.pre_mlp_layernorm", norm)
        yield from module_mappings(f"{layer}.mlp.linear_fc1", f"{mixer}.up_proj")
        yield from module_mappings(f"{layer}.mlp.linear_fc2", f"{mixer}.down_proj")
        yield from expert_mappings(f"{layer}.mlp", mixer, UNGATED)


def _mappings(config: ModelConfig) -> Iterator[WeightMapping]:
    yield from module_mappings("embedding.word_embeddings", "backbone.embeddings")
    for number, kind in enumerate(layer_kinds(config.hybrid_layer_pattern or "")):
        yield from _layer_mappings(config, kind, f"decoder.layers.{number}", f"backbone.layers.{number}")
    yield from module_mappings("decoder.final_layernorm", "backbone.norm_f")
    yield from module_mappings("output_layer", "lm_head")
    for number, kinds in enumerate(mtp_symbols(config)):
        depth, hf_layers = f"mtp.layers.{number}", [f"mtp.layers.{number * len(kinds) + n}" for n in range(len(kinds))]
        yield from mtp_mappings(depth, hf_layers[0], f"{hf_layers[-1]}.final_layernorm")
        for n, kind in enumerate(kinds):
            yield from _layer_mappings(config, kind, f"{depth}.mtp_model_layer.layers.{n}", hf_layers[n])


def _rename(name: str) -> str:
    if name.startswith("model."):
        name = name.replace("model.", "backbone.", 1)
    return name.replace("backbone.embedding.", "backbone.embeddings.")


ARCHITECTURES = (
    Architecture("mamba2", "Mamba2ForCausalLM", _read_mamba2, _write_mamba2, _mappings, _rename),
    Architecture(
        "nemotron_h",
        "NemotronHForCausalLM",
        _read_nemotron,
        _write_nemotron,
        _mappings,
        _rename,
        rename_if_stacked=lambda name: name.replace("backbone.", "model."),
        count_mtp_depths=_count_depths,
    ),
)
