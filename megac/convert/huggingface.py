"""Reads and writes a Hugging Face model's folder, except for its tokenizer.

An import keeps config.json and generation_config.json in the checkpoint, for generation and for a later export.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from megac.checkpoint import metadata, tensor_files
from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.checkpoint.tensor_files import Array, StoredTensor, TensorSpec
from megac.convert import gpt2, llama, mamba
from megac.convert.architecture import Architecture, ConfigReader, WeightMapping
from megac.convert.weights import LazyTensor, Weights, check_names, describe_parameters, write_shards
from megac.core.dtypes import FLOATS, float32
from megac.core.files import write_file
from megac.core.textfiles import read_json_object
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.generation.generation_config import KEYS, token_ids
from megac.model import ModelConfig
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

JSONFiles: TypeAlias = Mapping[str, Mapping[str, Any]]  # by file name

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
ARCHITECTURES = {each.model_type: each for each in (*gpt2.ARCHITECTURES, *llama.ARCHITECTURES, *mamba.ARCHITECTURES)}

# In any architecture, these keys would change what the model computes or which files hold it.
_MUST_BE_EMPTY = ("per_layer_config", "kv_sharing_modes", "is_encoder_decoder", "configuration_files")
# An export drops these keys of an imported config.json: they name code, paths or heads that it does not have.
_NOT_KEPT = ("auto_map", "torch_dtype", "_name_or_path", "num_nextn_predict_layers", "transformers_weights")
_TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_config(settings: ConfigReader) -> tuple[Architecture, ModelConfig]:
    settings.get("model_type", str)
    architecture = ARCHITECTURES[settings.expect("model_type", *ARCHITECTURES)]
    if settings.record.get("quantization_config"):
        settings.refuse("it has a quantization_config, and only fp32, bf16 and fp16 weights are supported")
    for key in _MUST_BE_EMPTY:
        if settings.record.get(key):
            settings.refuse(f"{key} is not supported")
    settings.expect("is_causal", True)
    settings.expect("transformers_weights", SINGLE, INDEX)
    try:
        return architecture, architecture.read_config(settings)
    except InputError as error:  # those of ModelConfig do not name the file
        settings.refuse(str(error).removeprefix(f"{settings.where}: "))


def open_config(path: Path) -> ConfigReader:
    return ConfigReader(read_json_object(path), path)


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    if (folder / SINGLE).exists():
        return tensor_files.list_tensors(folder / SINGLE)
    if (index := folder / INDEX).exists():
        weight_map = get_field(read_json_object(index), "weight_map", dict[str, str], index)
        return tensor_files.list_indexed_tensors(folder, weight_map, index)
    pickled = "; pytorch_model.bin is not supported" * any(folder.glob("pytorch_model*.bin"))
    raise InputError(f"{folder} has neither {SINGLE} nor {INDEX}{pickled}")


def _read_mapped(mapping: WeightMapping, parts: list[StoredTensor]) -> Array:
    return mapping.from_hf([part[...] for part in parts])


def read(folder: Path) -> Weights:
    """Checks every tensor's name, shape and dtype. The values are read later, on demand."""
    architecture, config = read_config(settings := open_config(folder / CONFIG))
    if (folder / ADAPTER).exists():
        raise InputError(f"{folder / ADAPTER} is not supported: merge the adapter into the weights first")
    found: dict[str, StoredTensor] = {}
    for name, tensor in _list_tensors(folder).items():
        if (renamed := architecture.rename(name)) and found.setdefault(renamed, tensor) is not tensor:
            raise InputError(f"{folder} has {renamed} under two names")
    parameters = describe_parameters(config, len(found), folder)
    mappings = {mapping.name: mapping for mapping in architecture.mappings(config)}
    if OUTPUT_LAYER not in parameters and (head := found.pop(mappings[OUTPUT_LAYER].hf_names[0], None)):
        table = found.setdefault(mappings[EMBEDDING].hf_names[0], head)
        if head.dtype != table.dtype or not np.array_equal(head[...], table[...]):
            raise InputError(f"{folder}: tie_word_embeddings is true, but {head.name} differs from {table.name}")
    for name in architecture.zero_tensors(config):
        if name not in found or found.pop(name)[...].any():
            settings.refuse(f"attention_bias without mlp_bias is supported only if {name} is present and zero")
    check_names(found, (hf_name for name in parameters for hf_name in mappings[name].hf_names), folder)
    tensors = {}
    for name, parameter in parameters.items():
        mapping = mappings[name]
        parts = [found[hf_name] for hf_name in mapping.hf_names]
        for part, shape in zip(parts, mapping.hf_shapes(parameter.whole_shape), strict=True):
            if part.shape != shape or part.dtype.name not in FLOATS:
                actual = f"{part.dtype} {list(part.shape)}"
                raise InputError(f"{part.path}: {part.name} is {actual}, but {CONFIG} implies floats {list(shape)}")
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else float32
        tensors[name] = LazyTensor(TensorSpec(parameter.whole_shape, dtype), partial(_read_mapped, mapping, parts))
    dtype_name = str(settings.record.get("dtype") or settings.record.get("torch_dtype"))
    return Weights(replace(config, params_dtype=FLOATS.get(dtype_name, tensors[EMBEDDING].spec.dtype)), tensors)


def architectures_for(config: ModelConfig) -> list[tuple[Architecture, ModelConfig]]:
    """Returns the architectures that compute the same function, those that need no zero tensors first.

    Each comes with the config that importing its export would give.
    """
    found, nearest = [], []
    for architecture in ARCHITECTURES.values():
        try:
            record = architecture.write_config(config)
            exported = architecture.read_config(ConfigReader(record, architecture.model_type))
        except InputError:
            continue
        differences = metadata.config_differences(config, exported)
        if exported.untie_embeddings_and_output_weights:  # a copy of the embedding will do
            differences.pop("untie_embeddings_and_output_weights", None)
        if not differences:
            found.append((architecture, exported))
        elif bool(exported.hybrid_layer_pattern) == bool(config.hybrid_layer_pattern):
            wrong = ", ".join(f"{name} {got} (not {wanted})" for name, (wanted, got) in differences.items())
            nearest.append((len(differences), f": the nearest, {architecture.model_type}, has {wrong}"))
    if not found:
        reason = min(nearest, key=lambda pair: pair[0], default=(0, ""))[1]
        raise InputError(f"no Hugging Face architecture that megac knows computes this model{reason}")
    return sorted(found, key=lambda pair: len(pair[0].zero_tensors(pair[1])))


def _read_part(tensor: LazyTensor, mapping: WeightMapping, number: int) -> Array:
    return mapping.to_hf(tensor.read())[number]


def _hf_tensors(architecture: Architecture, weights: Weights) -> Iterator[tuple[str, LazyTensor]]:
    mappings = {mapping.name: mapping for mapping in architecture.mappings(weights.config)}
    for name, tensor in weights.tensors.items():
        mapping = mappings[name]
        for number, shape in enumerate(mapping.hf_shapes(tensor.spec.shape)):
            spec = TensorSpec(shape, tensor.spec.dtype)
            yield mapping.hf_names[number], LazyTensor(spec, partial(_read_part, tensor, mapping, number))


def _encode_infinity(value: Any) -> Any:
    """Spells infinity as transformers does, since standard JSON has no such number."""
    if isinstance(value, list | tuple):
        return [_encode_infinity(each) for each in value]
    return {"__float__": "Infinity"} if value == math.inf else value


def write_json(path: Path, record: dict[str, Any]) -> None:
    write_file(path, [(json.dumps(record, indent=2, sort_keys=True) + "\n").encode()])


def _shard_name(number: int, count: int) -> str:
    return SINGLE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"


def _config_json(
    architecture: Architecture, exported: ModelConfig, config: ModelConfig, source: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `source`, the config.json that the model was imported with, if it still describes the model."""
    if source.get("model_type") == architecture.model_type:
        imported = architecture.read_config(ConfigReader(source, CONFIG))
        if architecture.write_config(imported) == architecture.write_config(exported):
            return {key: value for key, value in source.items() if key not in _NOT_KEPT}
    return architecture.write_config(config)


def write(
    weights: Weights,
    architecture: Architecture,
    exported: ModelConfig,
    folder: Path,
    source: Mapping[str, Any],
    ids: dict[str, Any],
) -> None:
    """`source` is the config.json that the model was imported with, and `ids` are the special token ids to write."""
    head = {OUTPUT_LAYER: weights.tensors[EMBEDDING]} if exported.untie_embeddings_and_output_weights else {}
    tensors = dict(_hf_tensors(architecture, Weights(exported, head | weights.tensors)))
    dtype = weights.tensors[EMBEDDING].spec.dtype
    for name, shape in architecture.zero_tensors(exported).items():
        tensors[name] = LazyTensor(TensorSpec(shape, dtype), partial(np.zeros, shape, dtype))
    index = write_shards(folder, tensors, _shard_name)
    if SINGLE not in index.values():
        size = sum(tensor.spec.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": index})
    record = _config_json(architecture, exported, weights.config, source)
    record = {key: _encode_infinity(value) for key, value in record.items()}
    identity = {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    write_json(folder / CONFIG, record | identity | ids | {"dtype": weights.config.params_dtype.name})


def read_json_files(folder: Path) -> JSONFiles:
    """Returns the files that a checkpoint keeps. Older models have their generation settings in config.json."""
    config = {key: _encode_infinity(value) for key, value in read_json_object(folder / CONFIG).items()}
    if (folder / GENERATION_CONFIG_FILE).exists():
        return {CONFIG: config, GENERATION_CONFIG_FILE: read_json_object(folder / GENERATION_CONFIG_FILE)}
    return {CONFIG: config, GENERATION_CONFIG_FILE: {key: config[key] for key in KEYS if config.get(key) is not None}}


def check_eos_ids(imported: JSONFiles, vocab_size: int, rows: int, folder: Path) -> None:
    """Refuses an EOS id in the padding rows, which megac never generates. One beyond those rows never had an effect."""
    settings = ConfigReader(imported[GENERATION_CONFIG_FILE], folder)
    for token in token_ids(settings.record, "eos_token_id", folder):
        if vocab_size <= token < rows:
            reason = f"the tokenizer has only {vocab_size} ids, so generation would never stop"
            settings.refuse(f"eos_token_id names {token}, but {reason}")


def generation_settings(imported: JSONFiles, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an export's special token ids for config.json, and the contents of its generation_config.json."""
    ids = {key: imported.get(CONFIG, {}).get(key) for key in _TOKEN_ID_KEYS}
    generation = dict(imported.get(GENERATION_CONFIG_FILE, {}))
    if tokenizer is None:
        return ids, generation
    own = {"bos_token_id": next(iter(tokenizer.prefix_and_suffix[0]), None), "eos_token_id": tokenizer.eod}
    ids |= {key: token for key, token in own.items() if ids[key] is None}
    if GENERATION_CONFIG_FILE not in imported:
        generation = {key: token for key, token in ids.items() if token is not None}
    if tokenizer.eod not in (eos_ids := token_ids(generation, "eos_token_id", GENERATION_CONFIG_FILE)):
        generation["eos_token_id"] = [*eos_ids, tokenizer.eod] if eos_ids else tokenizer.eod
    return ids, generation
