"""Reading and writing a Hugging Face model's folder."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import metadata, tensor_files
from megac.checkpoint.tensor_files import Array, StoredTensor, TensorSpec
from megac.convert import gpt2, llama, mamba
from megac.convert.family import Family, Rule, Settings
from megac.convert.weights import EMBEDDING, HEAD, LazyTensor, Weights, check_names, parameters_of, write_shards
from megac.core.dtypes import FLOATS, float32
from megac.core.files import write_file
from megac.core.textfiles import read_json_object
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.model import ModelConfig

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
FAMILIES = {family.model_type: family for family in (*gpt2.FAMILIES, *llama.FAMILIES, *mamba.FAMILIES)}


# Keys of any family that change what it computes, or which files hold it.
_MUST_BE_EMPTY = ("per_layer_config", "kv_sharing_modes", "is_encoder_decoder", "configuration_files")
# An export has neither the code that these name, nor the extra prediction heads.
_NOT_KEPT = ("auto_map", "torch_dtype", "_name_or_path", "num_nextn_predict_layers", "transformers_weights")


def config_in(settings: Settings) -> tuple[Family, ModelConfig]:
    settings.get("model_type", str)
    family = FAMILIES[settings.expect("model_type", *FAMILIES)]
    if settings.record.get("quantization_config"):
        settings.refuse("it has a quantization_config, and only fp32, bf16 and fp16 weights are supported")
    for key in _MUST_BE_EMPTY:
        if settings.record.get(key):
            settings.refuse(f"{key} is not supported")
    settings.expect("is_causal", True)
    settings.expect("transformers_weights", SINGLE, INDEX)
    try:
        return family, family.read_config(settings)
    except InputError as error:
        settings.refuse(str(error).removeprefix(f"{settings.where}: "))


def settings_in(path: Path) -> Settings:
    return Settings(read_json_object(path), path)


def _list_files(folder: Path) -> dict[str, StoredTensor]:
    if (folder / SINGLE).exists():
        return tensor_files.list_tensors(folder / SINGLE)
    if (index := folder / INDEX).exists():
        return tensor_files.list_indexed_tensors(
            folder, get_field(read_json_object(index), "weight_map", dict[str, str], index), index
        )
    pickled = "; pytorch_model.bin is not supported" * any(folder.glob("pytorch_model*.bin"))
    raise InputError(f"{folder} has neither {SINGLE} nor {INDEX}{pickled}")


def _join(rule: Rule, parts: list[StoredTensor]) -> Array:
    return rule.join([part[...] for part in parts])


def read(folder: Path) -> Weights:
    """Checks every name, shape and type, and reads no tensor yet."""
    family, config = config_in(settings := settings_in(folder / CONFIG))
    if (folder / ADAPTER).exists():
        raise InputError(f"{folder / ADAPTER} is not supported: merge the adapter into the weights first")
    found: dict[str, StoredTensor] = {}
    for name, tensor in _list_files(folder).items():
        if (renamed := family.rename(name)) and found.setdefault(renamed, tensor) is not tensor:
            raise InputError(f"{folder} has {renamed} under two names")
    parameters = parameters_of(config, len(found), folder)
    rules = {rule.ours: rule for rule in family.rules(config)}
    if HEAD not in parameters and (head := found.pop(rules[HEAD].theirs[0], None)):
        table = found.setdefault(rules[EMBEDDING].theirs[0], head)
        if head.dtype != table.dtype or not np.array_equal(head[...], table[...]):
            raise InputError(f"{folder}: tie_word_embeddings is true, but {head.name} differs from {table.name}")
    for name in family.zeros(config):
        if name not in found or found.pop(name)[...].any():
            settings.refuse(f"attention_bias without mlp_bias is supported only if {name} is there, and zero")
    check_names(found, (name for ours in parameters for name in rules[ours].theirs), folder)
    tensors = {}
    for ours, parameter in parameters.items():
        rule = rules[ours]
        parts = [found[name] for name in rule.theirs]
        for part, shape in zip(parts, rule.their_shapes(parameter.whole_shape), strict=True):
            if part.shape != shape or part.dtype.name not in FLOATS:
                held = f"{part.dtype} {list(part.shape)}"
                raise InputError(f"{part.path}: {part.name} is {held}, but {CONFIG} implies floats {list(shape)}")
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else float32
        tensors[ours] = LazyTensor(TensorSpec(parameter.whole_shape, dtype), partial(_join, rule, parts))
    stated = FLOATS.get(str(settings.record.get("dtype") or settings.record.get("torch_dtype")))
    return Weights(replace(config, params_dtype=tensors[EMBEDDING].form.dtype if stated is None else stated), tensors)


def families_for(config: ModelConfig) -> list[tuple[Family, ModelConfig]]:
    """The families that can state these settings, each with the settings as it states them. The plainest is first."""
    found, nearest = [], []
    for family in FAMILIES.values():
        try:
            stated = family.read_config(Settings(family.write_config(config), family.model_type))
        except InputError:
            continue
        odd = metadata.config_differences(config, stated)
        if stated.untie_embeddings_and_output_weights:  # a copy of the embedding will do
            odd.pop("untie_embeddings_and_output_weights", None)
        if not odd:
            found.append((family, stated))
        elif bool(stated.hybrid_layer_pattern) == bool(config.hybrid_layer_pattern):
            wrong = ", ".join(f"{name} {theirs} (not {ours})" for name, (ours, theirs) in odd.items())
            nearest.append((len(odd), f": the nearest, {family.model_type}, has {wrong}"))
    if not found:
        reason = min(nearest, key=lambda pair: pair[0], default=(0, ""))[1]
        raise InputError(f"no Hugging Face architecture that megac knows computes this model{reason}")
    return sorted(found, key=lambda pair: len(pair[0].zeros(pair[1])))


def _part(tensor: LazyTensor, rule: Rule, number: int) -> Array:
    return rule.split(tensor.read())[number]


def _their_tensors(family: Family, weights: Weights) -> Iterator[tuple[str, LazyTensor]]:
    rules = {rule.ours: rule for rule in family.rules(weights.config)}
    for ours, tensor in weights.tensors.items():
        rule = rules[ours]
        for number, shape in enumerate(rule.their_shapes(tensor.form.shape)):
            yield (
                rule.theirs[number],
                LazyTensor(TensorSpec(shape, tensor.form.dtype), partial(_part, tensor, rule, number)),
            )


def without_infinity(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [without_infinity(each) for each in value]
    return {"__float__": "Infinity"} if value == math.inf else value


def write_json(path: Path, record: dict[str, Any]) -> None:
    write_file(path, [(json.dumps(record, indent=2, sort_keys=True) + "\n").encode()])


def _shard_name(number: int, count: int) -> str:
    return SINGLE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"


def _record(family: Family, stated: ModelConfig, config: ModelConfig, source: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json that the model was imported with, for as long as it describes the model."""
    if source.get("model_type") == family.model_type:
        was = family.read_config(Settings(source, CONFIG))
        if family.write_config(was) == family.write_config(stated):
            return {key: value for key, value in source.items() if key not in _NOT_KEPT}
    return family.write_config(config)


def write(
    weights: Weights, family: Family, stated: ModelConfig, folder: Path, source: Mapping[str, Any], ids: dict[str, Any]
) -> None:
    """`source` is the config.json of an import, and `ids` are the special tokens' keys for the new one."""
    head = {HEAD: weights.tensors[EMBEDDING]} if stated.untie_embeddings_and_output_weights else {}
    tensors = dict(_their_tensors(family, Weights(stated, head | weights.tensors)))
    dtype = weights.tensors[EMBEDDING].form.dtype
    for name, shape in family.zeros(stated).items():
        tensors[name] = LazyTensor(TensorSpec(shape, dtype), partial(np.zeros, shape, dtype))
    index = write_shards(folder, tensors, _shard_name)
    if SINGLE not in index.values():
        size = sum(tensor.form.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": index})
    record = {key: without_infinity(value) for key, value in _record(family, stated, weights.config, source).items()}
    kind = {"model_type": family.model_type, "architectures": [family.architecture]}
    write_json(folder / CONFIG, record | kind | ids | {"dtype": weights.config.params_dtype.name})
