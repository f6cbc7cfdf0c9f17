"""Exports a megac checkpoint as a Hugging Face model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import Checkpoint
from megac.checkpoint.metadata import config_differences
from megac.checkpoint.mtp_depths import with_first_depths
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import huggingface, tokenizer_files
from megac.convert.adapters import merge_adapters, write_adapter
from megac.convert.architecture import Architecture, ConfigReader
from megac.convert.folding import fold_settings
from megac.convert.huggingface_tensors import Layout
from megac.convert.tokenizer_files import FORCED_CLASSES, Files
from megac.convert.weights import (
    Lazy,
    LazyStack,
    LazyTensor,
    Weights,
    check_destination,
    check_names,
    checkpoint_key,
    describe_parameters,
    is_stack,
    lazy_stack,
    output_folder,
)
from megac.core.dtypes import DType
from megac.core.files import write_files
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import mtp_symbols
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

_SHORTEST_DEFAULT_LENGTH = 2048  # Llama's default for max_position_embeddings


def _read_weights(checkpoint: Checkpoint) -> Weights:
    config, stored = checkpoint.built_in_config(), checkpoint.tensors()
    parameters = describe_parameters(config, len(stored), checkpoint.folder)
    stored |= checkpoint.tensors(checkpoint_key(name) for name in parameters if checkpoint_key(name) != name)
    check_names(stored, map(checkpoint_key, parameters), checkpoint.folder)
    tensors: dict[str, Lazy] = {}
    for name, parameter in parameters.items():
        tensor = stored[checkpoint_key(name)]
        if tensor.shape != parameter.whole_shape:
            raise InputError(f"{tensor.path}: {name} is {list(tensor.shape)}, expected {list(parameter.whole_shape)}")
        whole = LazyTensor(TensorSpec(tensor.shape, tensor.dtype), partial(tensor.__getitem__, ...))
        tensors[name] = lazy_stack(tensor) if is_stack(name) else whole
    return Weights(config, tensors, checkpoint.tokenizer())


def _cast(name: str, tensor: Any, dtype: DType) -> Any:
    def read() -> Array:
        with np.errstate(over="ignore"):
            cast: Array = (array := tensor.read()).astype(dtype, copy=False)
        if (np.isinf(cast) != np.isinf(array)).any():
            raise InputError(f"{name} has values that are too large for {dtype.name}")
        return cast

    if isinstance(tensor, LazyStack):
        return LazyStack([_cast(name, entry, dtype) for entry in tensor.entries])
    return tensor if tensor.spec.dtype == dtype else LazyTensor(tensor.spec._replace(dtype=dtype), read)


def _with_dtype(weights: Weights, dtype: DType | None) -> Weights:
    """What a model of that dtype keeps in fp32, such as Mamba's A_log, stays in fp32."""
    if dtype is None:
        return weights
    config = replace(weights.config, params_dtype=dtype)
    wanted = describe_parameters(config, len(weights.tensors), "the checkpoint")
    tensors = {name: _cast(name, tensor, wanted[name].stored_dtype) for name, tensor in weights.tensors.items()}
    return Weights(config, tensors, weights.tokenizer)


def _with_exportable_mtp(weights: Weights) -> Weights:
    """Leaves out the depths of multi-token prediction unless an architecture holds them too."""
    with suppress(InputError):
        huggingface.architectures_for(weights.config)
        return weights
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("mtp.")}
    return Weights(with_first_depths(weights.config, 0), tensors, weights.tokenizer)


def _with_context_length(weights: Weights, checkpoint: Checkpoint) -> Weights:
    """Gives a model without max_position_embeddings its training length, which may exceed transformers' default."""
    length = checkpoint.state.get("seq_length")
    if weights.config.max_position_embeddings or not isinstance(length, int) or length <= _SHORTEST_DEFAULT_LENGTH:
        return weights
    return replace(weights, config=replace(weights.config, max_position_embeddings=length))


def _choose_architecture(
    config: ModelConfig, tokenizer: Tokenizer | None, model_type: Any
) -> tuple[Architecture, ModelConfig, Files]:
    """Returns an architecture that changes neither the model nor its tokenizer, by preference `model_type`."""
    candidates = sorted(huggingface.architectures_for(config), key=lambda pair: pair[0].model_type != model_type)
    for architecture, exported in candidates:
        if tokenizer is None:
            return architecture, exported, {}
        if found := tokenizer_files.export_files(tokenizer, FORCED_CLASSES.get(architecture.model_type)):
            return architecture, exported, found
    raise InputError(
        f"only {architecture.model_type} computes this model, and for it AutoTokenizer always takes "
        f"{FORCED_CLASSES[architecture.model_type]}, which gives different ids. --no-tokenizer exports only the weights"
    )


def export_model(
    checkpoint: Checkpoint,
    destination: Path,
    with_tokenizer: bool = True,
    stacked_experts: bool | None = None,
    dtype: DType | None = None,
) -> Architecture:
    """Adapters are merged. By default the experts are stacked only if they were imported that way."""
    check_destination(destination)
    weights = _with_dtype(merge_adapters(_read_weights(checkpoint), dtype), dtype)
    weights = _with_context_length(_with_exportable_mtp(fold_settings(weights)), checkpoint)
    layout = convert(checkpoint.imported.get(huggingface.LAYOUT, {}), Layout, checkpoint.folder)
    if stacked_experts is not None:
        layout.stacked_experts = stacked_experts
    tokenizer, rows = weights.tokenizer, weights.config.softmax_vocab_size
    source = checkpoint.imported.get(huggingface.CONFIG, {})
    if with_tokenizer and tokenizer and tokenizer.vocab_size > rows:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size} ids, but the embedding only {rows} rows. "
            "--no-tokenizer exports only the weights"
        )
    architecture, exported, tokenizer_contents = _choose_architecture(
        weights.config, tokenizer if with_tokenizer else None, source.get("model_type")
    )
    ids, generation = huggingface.generation_settings(checkpoint.imported, tokenizer)
    with output_folder(destination, huggingface.CONFIG) as staging:
        huggingface.write(weights, architecture, exported, staging, source, ids, layout)
        if generation:
            huggingface.write_json(staging / GENERATION_CONFIG_FILE, generation)
        write_files(staging, tokenizer_contents)
    if mtp_symbols(checkpoint.model_config()) and not mtp_symbols(exported):
        print(f"WARNING: {architecture.model_type} has no place for this model's MTP layers, so they are left out")
    return architecture


def export_adapter(checkpoint: Checkpoint, destination: Path, base_model: str | None = None) -> Architecture:
    """`base_model` is the name or path from which PEFT's AutoPeftModel loads the frozen weights."""
    check_destination(destination)
    weights, source = _read_weights(checkpoint), checkpoint.imported.get(huggingface.CONFIG, {})
    if not weights.config.lora_rank:
        raise InputError(f"{checkpoint.folder} has no adapters: it was not trained with --lora-rank")
    base = _with_exportable_mtp(fold_settings(merge_adapters(weights))).config
    architecture, exported, _ = _choose_architecture(base, None, source.get("model_type"))
    with output_folder(destination, huggingface.ADAPTER) as staging:
        write_adapter(weights, architecture, staging, base_model)
    if source.get("model_type") == architecture.model_type:
        imported = architecture.read_config(ConfigReader(source, huggingface.CONFIG))
        for name, (old, new) in config_differences(
            with_first_depths(imported, 0), with_first_depths(exported, 0)
        ).items():
            print(f"WARNING: the adapter needs a base model with {name} {new}, but the imported one had {old}")
    return architecture
