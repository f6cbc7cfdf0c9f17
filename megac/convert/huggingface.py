"""Reads and writes a Hugging Face model's folder, except for its tokenizer.

An import keeps config.json and generation_config.json in the checkpoint, for generation and for a later export.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from megac.checkpoint import metadata, tensor_files
from megac.checkpoint.metadata import EMBEDDING
from megac.checkpoint.tensor_files import StoredTensor
from megac.convert import deepseek, gpt2, gpt_neox, huggingface_tensors, llama, llama_variants, mamba, mistral
from megac.convert.architecture import MTP_DEPTHS, Architecture, ConfigReader
from megac.convert.huggingface_tensors import Layout
from megac.convert.rope import with_long_factors
from megac.convert.weights import Weights, write_shards
from megac.core.dtypes import FLOATS
from megac.core.files import write_file
from megac.core.textfiles import read_json_object
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.generation.generation_config import KEYS, token_ids
from megac.model import ModelConfig
from megac.model.layer_spec import mtp_symbols
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

JSONFiles: TypeAlias = Mapping[str, Mapping[str, Any]]  # by file name

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
LAYOUT = "layout"  # a checkpoint keeps the tensors' Layout under this name, beside the JSON files
# An export prefers the earlier ones.
_MODULES = gpt2, llama, mistral, deepseek, mamba, llama_variants, gpt_neox
ARCHITECTURES = {each.model_type: each for module in _MODULES for each in module.ARCHITECTURES}

# In any architecture, these keys would change what the model computes or which files hold it.
_MUST_BE_EMPTY = ("per_layer_config", "kv_sharing_modes", "is_encoder_decoder", "configuration_files")
# An export drops these keys of an imported config.json: they name code, paths or heads that it does not have.
_NOT_KEPT = ("auto_map", "torch_dtype", "_name_or_path", MTP_DEPTHS, "transformers_weights")
_TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_config(settings: ConfigReader) -> tuple[Architecture, ModelConfig]:
    settings.get("model_type", str)
    architecture = ARCHITECTURES[settings.expect("model_type", *ARCHITECTURES)]
    if settings.record.get("quantization_config"):
        settings.refuse(
            "it has a quantization_config, and only fp32, bf16 and fp16 weights are supported: dequantize it first"
        )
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


def _with_mtp_depths(record: Mapping[str, Any], depths: int) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != "num_mtp_layers"} | {MTP_DEPTHS: depths}


def read(folder: Path, long_context: bool = False) -> tuple[Weights, JSONFiles]:
    """Returns the model, whose values are read later, and the JSON files that a checkpoint keeps."""
    settings = open_config(folder / CONFIG)
    architecture, promised = read_config(settings := with_long_factors(settings) if long_context else settings)
    if (folder / ADAPTER).exists():
        raise InputError(f"{folder / ADAPTER} is not supported: merge the adapter into the weights first")
    found: dict[str, StoredTensor] = {}
    for name, tensor in _list_tensors(folder).items():
        if (renamed := architecture.rename(name)) and found.setdefault(renamed, tensor) is not tensor:
            raise InputError(f"{folder} has {renamed} under two names")
    depths = architecture.count_mtp_depths(settings, found)
    if not depths and (heads := [found.pop(name) for name in list(found) if name.startswith("mtp.")]):
        print(f"the {len(heads)} tensors named mtp.* are dropped: they are prediction heads of an unknown form")
    _, config = read_config(ConfigReader(_with_mtp_depths(settings.record, depths), settings.where))
    tensors, layout = huggingface_tensors.from_files(architecture, config, found, folder)
    if depths < (count := len(mtp_symbols(promised))):
        print(f"{MTP_DEPTHS} is {count}, but the weights have {depths} depths of multi-token prediction")
    if config.longrope_factors and (length := config.max_position_embeddings or 0) < llama.read_length(settings, 0):
        print(f"the model has LongRoPE's short factors, for up to {length} tokens; --long-context takes the long ones")
    dtype_name = str(settings.record.get("dtype") or settings.record.get("torch_dtype"))
    config = replace(config, params_dtype=FLOATS.get(dtype_name, tensors[EMBEDDING].spec.dtype))
    kept = {} if layout == Layout() else {LAYOUT: msgspec.structs.asdict(layout)}
    return Weights(config, tensors), {**_json_files(settings, folder), **kept}


def _kind_of(config: ModelConfig) -> tuple[bool, bool]:
    return bool(config.num_experts), config.multi_latent_attention


def architectures_for(config: ModelConfig) -> list[tuple[Architecture, ModelConfig]]:
    """Returns the architectures that compute the same function, each with the config that importing it would give."""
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
            distance = _kind_of(exported) != _kind_of(config), len(differences)
            nearest.append((distance, f": the nearest, {architecture.model_type}, has {wrong}"))
    if not found:
        reason = min(nearest, key=lambda pair: pair[0])[1] if nearest else ""
        raise InputError(f"no Hugging Face architecture that megac knows computes this model{reason}")
    return found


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
        record = architecture.write_config(exported)
        kept = {key: value for key, value in source.items() if key not in _NOT_KEPT}
        kept = _with_mtp_depths(kept, record[MTP_DEPTHS]) if MTP_DEPTHS in record else kept
        if architecture.write_config(architecture.read_config(ConfigReader(kept, CONFIG))) == record:
            return kept
    return architecture.write_config(config)


def write(
    weights: Weights,
    architecture: Architecture,
    exported: ModelConfig,
    folder: Path,
    source: Mapping[str, Any],
    ids: dict[str, Any],
    layout: Layout,
) -> None:
    """`source` is the config.json that the model was imported with, and `ids` are the special token ids to write."""
    tensors = huggingface_tensors.to_files(architecture, Weights(exported, weights.tensors), layout)
    index = write_shards(folder, tensors, _shard_name)
    if SINGLE not in index.values():
        size = sum(tensor.spec.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": index})
    record = _config_json(architecture, exported, weights.config, source)
    record = {key: _encode_infinity(value) for key, value in record.items()}
    identity = {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    write_json(folder / CONFIG, record | identity | ids | {"dtype": weights.config.params_dtype.name})


def _json_files(settings: ConfigReader, folder: Path) -> JSONFiles:
    """Returns the files that a checkpoint keeps. Older models have their generation settings in config.json."""
    config = {key: _encode_infinity(value) for key, value in settings.record.items()}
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
