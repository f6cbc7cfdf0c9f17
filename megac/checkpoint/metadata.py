"""What a checkpoint's manifest records: the model's config and parameter names, and the optimizer's settings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias

import msgspec
import numpy as np

from megac import _C, mpu
from megac.checkpoint.directories import FORMAT
from megac.core.dtypes import FLOATS
from megac.core.textfiles import read_json_object
from megac.core.typed_json import Count, convert, get_field
from megac.errors import InputError
from megac.model import ModelConfig, layer_spec
from megac.model.config import YARN_SETTINGS
from megac.model.lora_targets import LORA_SETTINGS, resolved_lora_settings
from megac.model.placement import PLACEMENT_SETTINGS
from megac.nn import Module, Parameter
from megac.nn.fp8 import FP8_SETTINGS
from megac.optim import Optimizer

Chunks: TypeAlias = Module | Iterable[Module]

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"

# These settings say how a job runs the model, and are not saved.
_NOT_SAVED = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "distribute_saved_activations"),
    *("sequence_parallel", *PLACEMENT_SETTINGS),
    *("moe_router_force_load_balancing", "moe_router_force_biased", "moe_token_dispatcher_type"),
    *FP8_SETTINGS,
)
# These do not change what the weights compute. Loading compares the vocabulary separately, by the embedding's rows.
_NOT_COMPARED = (
    *("mtp_loss_scaling_factor", "mtp_detach_heads", "lora_dropout"),
    *("hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std", "deepnorm_beta"),
    *("shrink_embedding_gradient_alpha", "shrink_embedding_gradient_steps", "shrink_logit_embedding_gradient"),
    *("params_dtype", "vocab_size", "make_vocab_size_divisible_by", "padded_vocab_size", "padded_vocab_in_softmax"),
    *("moe_router_bias_update_rate", "moe_router_load_balancing_type", "moe_aux_loss_coeff", "moe_z_loss_coeff"),
    *("moe_expert_capacity_factor", "moe_token_drop_policy", "moe_input_jitter_eps"),
)
# Fine-tuning may change these, to lengthen the context.
POSITION_SETTINGS = (
    *("rotary_base", "rotary_seq_len_interpolation_factor", "rope_scaling_factor", "rope_original_length"),
    *("rope_low_frequency_factor", "rope_high_frequency_factor", "window_size", *YARN_SETTINGS),
    *("window_attn_skip_freq", "longrope_factors", "longrope_attention_factor"),
)
# How these are stored, where that is not their type in ModelConfig.
_JSON_TYPES: dict[str, Any] = {
    "params_dtype": str,
    "shrink_embedding_gradient_steps": tuple[int | float, int | float] | None,
}
_STORED_STATE_NAMES = {"momentum_buffer": "exp_avg"}  # as format 1 has always named it


class Manifest(msgspec.Struct):
    """checkpoint.json, which docs/checkpoints.md describes. Unknown keys are ignored.

    Each nested object is checked by the code that uses it.
    """

    iteration: Count
    data: str
    state: dict[str, Any]
    tensors: dict[str, str | list[str]]  # each one's file, or the files of its parts along the first axis
    config: dict[str, Any] | None = None
    optimizer: dict[str, Any] | None = None
    tokenizer: dict[str, Any] | None = None
    imported: dict[str, dict[str, Any]] | None = None
    changed_layers: list[str] | None = None
    legacy_attention_dropout: bool | None = None

    @property
    def has_legacy_dropout_mask(self) -> bool:
        """A run without that key used the legacy mask. Imported weights lack it too, but have no run to resume."""
        if self.legacy_attention_dropout is None:
            return bool(self.iteration or self.state or self.optimizer)
        return self.legacy_attention_dropout


def read_manifest(path: Path) -> Manifest:
    record = read_json_object(path)
    if (version := get_field(record, "format", int, path)) != FORMAT:
        raise InputError(f"{path} is in format {version}, and this megac reads format {FORMAT}")
    return convert(record, Manifest, path)


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    record = {field.name: getattr(config, field.name) for field in fields(config) if field.name not in _NOT_SAVED}
    return record | {
        "params_dtype": config.params_dtype.name,
        "padded_vocab_size": config.padded_vocab_size if config.padded_vocab_in_softmax else None,
        "hybrid_layer_pattern": config.hybrid_layer_pattern and layer_spec.without_stages(config.hybrid_layer_pattern),
    }


def config_from_json(record: Mapping[str, Any], where: object) -> ModelConfig:
    """An absent setting takes its default, so that old checkpoints still load after a setting is added."""
    if unknown := sorted(record.keys() - {field.name for field in fields(ModelConfig)}):
        raise InputError(f"{where} has the setting {unknown[0]}, which this megac does not know; try a newer one")
    settings = {
        field.name: get_field(record, field.name, _JSON_TYPES.get(field.name, field.type), where)
        for field in fields(ModelConfig)
        if field.name in record or field.default is MISSING
    }
    if (dtype := settings.pop("params_dtype", "float32")) not in FLOATS:
        raise InputError(f"{where}: params_dtype is {dtype!r:.80}, expected one of {', '.join(FLOATS)}")
    try:
        return ModelConfig(**settings, params_dtype=FLOATS[dtype])
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _effective_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns the settings that change what the weights compute, with their defaults resolved."""
    pattern, positions = config.layer_symbols, config.position_embedding_type
    settings, depths = config_to_json(config), len(layer_spec.mtp_symbols(config))
    settings |= {"mtp_num_layers": depths, "mtp_use_repeated_layer": config.mtp_use_repeated_layer and depths > 1}
    settings |= resolved_lora_settings(config)
    settings["embedding_scale"] = config.embedding_scale and float(np.float32(config.embedding_scale))
    for spec in layer_spec.specs_in(pattern):
        settings |= spec.resolved_settings(config)
    if positions == "rope" and not layer_spec.uses_rope(pattern):
        positions = settings["position_embedding_type"] = "none"
    ignored = {*_NOT_COMPARED, *layer_spec.unused_settings(pattern)} - {"num_experts"}  # which decides a GPT's kinds
    if not (config.has_rope and layer_spec.uses_rope(pattern)):
        ignored |= {name for name in settings if name.startswith(("rotary_", "rope_"))}
    if positions != "learned_absolute":
        ignored.add("max_position_embeddings")
    return {name: value for name, value in settings.items() if name not in ignored}


def config_differences(saved: ModelConfig, wanted: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """Returns the settings that make two models compute differently, each with both values. New adapters do not."""
    first, second = _effective_settings(saved), _effective_settings(wanted)
    if not saved.lora_rank:
        first = {name: value for name, value in first.items() if name not in LORA_SETTINGS}
    return {name: (value, second[name]) for name, value in first.items() if second.get(name, value) != value}


def chunk_list(chunks: Chunks) -> list[Module]:
    return [chunks] if isinstance(chunks, Module) else list(chunks)


def get_model_config(chunks: list[Module]) -> ModelConfig | None:
    """Returns None for a custom model that contains no module with a ModelConfig."""
    found = (getattr(module, "config", None) for chunk in chunks for module in chunk.modules())
    return next((config for config in found if isinstance(config, ModelConfig)), None)


def named_parameters(chunks: list[Module]) -> list[tuple[str, Parameter]]:
    """Returns the parameters under their global names. Tied ones share a name, and an unnamed one gets its path."""
    found = []
    for chunk in chunks:
        paths = dict(chunk.named_parameters())
        names = [path if parameter.name.startswith("#") else parameter.name for path, parameter in paths.items()]
        for name, parameter in zip(names if len(set(names)) == len(names) else paths, paths.values(), strict=True):
            parameter.name = name
            found.append((name, parameter))
    return found


def _attention_layers(chunks: list[Module]) -> list[_C.Attention]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, _C.Attention)]


def uses_legacy_dropout_mask(chunks: list[Module]) -> bool:
    """Every rank must call this, since a pipeline stage may have no attention layer."""
    is_legacy = any(layer.legacy_mask for layer in _attention_layers(chunks))
    return any(mpu.get_pipeline_model_parallel_group().all_gather_object(is_legacy))


def set_legacy_dropout_mask(chunks: list[Module], legacy: bool) -> None:
    """The legacy attention dropout mask hashes every score, which is slower (see kernels/random.h).

    A resumed run keeps the mask that it was trained with, so that its losses stay the same.
    """
    for layer in _attention_layers(chunks):
        layer.legacy_mask = legacy


class _ParamGroup(msgspec.Struct):
    options: dict[str, bool | int | float | str | tuple[float, ...] | None]
    params: list[str]


def stored_name(state: str) -> str:
    """Returns an optimizer state's name in the manifest and in the tensors' keys."""
    return _STORED_STATE_NAMES.get(state, state)


def _as_json(option: Any) -> Any:
    """Returns MISSING for an option that a checkpoint cannot hold, such as a function. The script gives that again."""
    if isinstance(option, tuple | list) and all(isinstance(item, SupportsFloat) for item in option):
        return tuple(map(float, option))
    if option is None or isinstance(option, int | str):
        return option
    return float(option) if isinstance(option, SupportsFloat) else MISSING


def _options_and_names(optimizer: Optimizer) -> Iterator[tuple[tuple[tuple[str, Any], ...], list[str]]]:
    for group in optimizer.param_groups:
        options = ((key, _as_json(group[key])) for key in optimizer.defaults)
        yield (
            tuple((key, value) for key, value in options if value is not MISSING),
            [parameter.name for parameter in group["params"]],
        )


def optimizer_to_json(optimizer: Optimizer) -> dict[str, Any]:
    """Groups are recorded by their parameters' names, so that they load under any layout. Every rank must call this."""
    record: dict[str, Any] = {"states": list(map(stored_name, optimizer.state_names)), "steps": optimizer.steps}
    own = list(_options_and_names(optimizer)) if optimizer.has_explicit_groups else []
    merged: dict[tuple[tuple[str, Any], ...], set[str]] = {}
    for groups in mpu.get_world_group().all_gather_object(own):
        for options, names in groups:
            merged.setdefault(options, set()).update(names)
    if merged:
        record["param_groups"] = [{"options": dict(key), "params": sorted(names)} for key, names in merged.items()]
    return record


def saved_options(optimizer: Optimizer, record: Mapping[str, Any], where: Path) -> list[dict[str, Any]]:
    """Returns, for each of the optimizer's parameter groups, the options that its parameters were saved with."""
    saved = get_field(record, "param_groups", list[_ParamGroup], where, [])
    options_of = {name: group.options for group in saved for name in group.params}
    result = []
    for group in optimizer.param_groups:
        names = [p.name for p in group["params"] if p.requires_grad and p.name in options_of]
        options = options_of[names[0]] if names else {}
        if other := next((name for name in names if options_of[name] != options), None):
            raise InputError(
                f"{where} has different options for {names[0]} than for {other}, but the optimizer has both in one "
                "parameter group: make the groups that were saved, or do not load the optimizer"
            )
        result.append({key: value for key, value in options.items() if key in optimizer.defaults})
    return result
