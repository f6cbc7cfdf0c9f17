"""What a checkpoint says about its model: the configuration, and the names of the parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeAlias

from megac.core.dtypes import FLOATS
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.model import GPTModel, LanguageModel, MambaModel, ModelConfig
from megac.nn import Module, Parameter

Chunks: TypeAlias = Module | Iterable[Module]

# These belong to a job, and are not stored.
_OF_THE_JOB = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "distribute_saved_activations"),
    *("sequence_parallel", "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
)
# These do not bear on what the weights mean. The vocabulary is compared by its rows.
_OF_TRAINING = (
    *("hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std", "deepnorm_beta"),
    *("shrink_embedding_gradient_alpha", "shrink_embedding_gradient_steps", "shrink_logit_embedding_gradient"),
    *("params_dtype", "vocab_size", "make_vocab_size_divisible_by", "padded_vocab_size", "padded_vocab_in_softmax"),
)
# Fine-tuning changes these on purpose, to lengthen the context.
POSITION_SETTINGS = (
    *("rotary_base", "rotary_seq_len_interpolation_factor", "rope_scaling_factor", "rope_original_length"),
    *("rope_low_frequency_factor", "rope_high_frequency_factor", "window_size"),
)


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    record = {field.name: getattr(config, field.name) for field in fields(config) if field.name not in _OF_THE_JOB}
    return record | {
        "params_dtype": config.params_dtype.name,
        "padded_vocab_size": config.padded_vocab_size if config.padded_vocab_in_softmax else None,
        "hybrid_layer_pattern": config.hybrid_layer_pattern and config.hybrid_layer_pattern.replace("|", ""),
    }


def config_from_json(record: Mapping[str, Any], where: object) -> ModelConfig:
    """A setting that is absent has its default, so that older checkpoints outlive new settings."""
    known, settings = {field.name: field for field in fields(ModelConfig)}, {}
    if unknown := sorted(record.keys() - known.keys()):
        raise InputError(f"{where} has the setting {unknown[0]}, which this megac does not know; try a newer one")
    for name, field in known.items():
        if name not in record and field.default is not MISSING:
            continue
        if name == "params_dtype":
            settings[name] = FLOATS.get(get_field(record, name, str, where))
            if settings[name] is None:
                raise InputError(f"{where}: {name} is {record[name]!r}, expected one of {', '.join(FLOATS)}")
        elif "tuple" in str(field.type) and isinstance(pair := record[name], list):
            if len(pair) != 2 or not all(type(value) in (int, float) for value in pair):
                raise InputError(f"{where}: {name} is {pair}, expected two numbers")
            settings[name] = tuple(pair)  # type: ignore[assignment]
        else:
            settings[name] = get_field(record, name, field.type, where)
    try:
        return ModelConfig(**settings)  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _meaning(config: ModelConfig) -> dict[str, Any]:
    """The settings that bear on what the weights compute, with defaults spelled out."""
    settings = {name: value for name, value in config_to_json(config).items() if name not in _OF_TRAINING}
    settings |= {
        "ffn_hidden_size": config.intermediate_size,
        "kv_channels": config.head_size,
        "num_query_groups": config.query_groups,
        "add_qkv_bias": config.add_qkv_bias or config.add_bias_linear,
        "mamba_num_heads": config.mamba_heads,
        "mamba_expand": None,
        "mamba_norm_groups": config.gated_norm_groups,
    }
    layers, positions = config.hybrid_layer_pattern or "*-", config.position_embedding_type
    if positions == "rope" and "*" not in layers:
        positions = settings["position_embedding_type"] = "none"
    used = {
        ("mamba_",): "M" in layers,
        ("num_attention_heads", "kv_channels", "num_query_groups", "window_size", "add_qkv_bias"): "*" in layers,
        ("qk_layernorm",): "*" in layers,
        ("add_bias_linear",): "*" in layers or "-" in layers,
        ("ffn_hidden_size", "activation", "gate"): "-" in layers,
        ("rotary_", "rope_"): positions == "rope",
        ("max_position_embeddings",): positions == "learned_absolute",
    }
    idle = tuple(prefix for prefixes, is_used in used.items() if not is_used for prefix in prefixes)
    return {name: value for name, value in settings.items() if not name.startswith(idle)}


def config_differences(saved: ModelConfig, wanted: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """The settings in which two models differ, with both values."""
    first, second = _meaning(saved), _meaning(wanted)
    return {name: (value, second[name]) for name, value in first.items() if second.get(name, value) != value}


def chunk_list(chunks: Chunks) -> list[Module]:
    return [chunks] if isinstance(chunks, Module) else list(chunks)


def get_model_config(chunks: list[Module]) -> ModelConfig | None:
    """None for a model that is wholly the user's own."""
    found = (getattr(module, "config", None) for chunk in chunks for module in chunk.modules())
    return next((config for config in found if isinstance(config, ModelConfig)), None)


def named_parameters(chunks: list[Module]) -> list[tuple[str, Parameter]]:
    """Under their global names, which two chunks share if they are tied. One that has no name takes its path."""
    found = []
    for chunk in chunks:
        paths = dict(chunk.named_parameters())
        names = [path if parameter.name.startswith("#") else parameter.name for path, parameter in paths.items()]
        for name, parameter in zip(names if len(set(names)) == len(names) else paths, paths.values(), strict=True):
            parameter.name = name
            found.append((name, parameter))
    return found


def build_model(
    config: ModelConfig, pre_process: bool = True, post_process: bool = True, **changes: Any
) -> LanguageModel:
    """Its parameters are described, but have no storage yet."""
    kind = MambaModel if config.hybrid_layer_pattern else GPTModel
    return kind(config=replace(config, **changes), pre_process=pre_process, post_process=post_process)
