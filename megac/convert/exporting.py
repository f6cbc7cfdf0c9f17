"""Exports a megac checkpoint as a Hugging Face model."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import Checkpoint
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import huggingface, tokenizer_files
from megac.convert.architecture import Architecture
from megac.convert.tokenizer_files import FORCED_CLASSES, Files
from megac.convert.weights import (
    LazyTensor,
    Weights,
    check_destination,
    check_names,
    describe_parameters,
    output_folder,
)
from megac.core.dtypes import float32
from megac.core.files import write_files
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import layer_kinds
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

_SHORTEST_DEFAULT_LENGTH = 2048  # Llama's default for max_position_embeddings


def _read_weights(checkpoint: Checkpoint) -> Weights:
    """Leaves out the layers of multi-token prediction, which transformers' models do not have."""
    config, stored = checkpoint.built_in_config(), checkpoint.tensors()
    parameters = describe_parameters(config, len(stored), checkpoint.folder)
    check_names(stored, parameters, checkpoint.folder)
    tensors = {}
    for name, parameter in parameters.items():
        if name.startswith("mtp."):
            continue
        tensor = stored[name]
        if tensor.shape != parameter.whole_shape:
            raise InputError(f"{tensor.path}: {name} is {list(tensor.shape)}, expected {list(parameter.whole_shape)}")
        tensors[name] = LazyTensor(TensorSpec(tensor.shape, tensor.dtype), partial(tensor.__getitem__, ...))
    pattern = config.hybrid_layer_pattern and layer_kinds(config.hybrid_layer_pattern)
    return Weights(replace(config, hybrid_layer_pattern=pattern, mtp_num_layers=None), tensors, checkpoint.tokenizer())


def _deinterleave_rope(config: ModelConfig, array: Array) -> Array:
    """Reorders the channels of each query and key head, or of a QK norm, from interleaved pairs to two halves."""
    size, queries = config.head_size, config.num_attention_heads // config.query_groups
    order = np.r_[0:size:2, 1:size:2]
    if len(array) == size:
        return array[order]
    heads = array.reshape(config.query_groups, queries + 2, size, -1)
    return np.concatenate([heads[:, :-1, order], heads[:, -1:]], 1).reshape(array.shape)


def _fold_settings(weights: Weights) -> Weights:
    """Folds zero-centered gamma, interleaved RoPE and the gate's order into the weights, without changing the model."""
    config, tensors = weights.config, dict(weights.tensors)

    def change(pattern: str, function: Callable[[Array], Array], to_float32: bool = False) -> None:
        for name in filter(re.compile(pattern).search, weights.tensors):
            spec, read = tensors[name]
            spec = spec._replace(dtype=float32) if to_float32 else spec
            tensors[name] = LazyTensor(spec, partial(lambda read: function(read()), read))

    if config.apply_layernorm_1p:  # 16 bits would round the sum
        change(r"(layernorm|[0-9]\.norm)\.weight$", lambda gain: gain.astype(float32) + 1, to_float32=True)
    if config.rotary_interleaved and config.position_embedding_type == "rope":
        change(r"\.(linear_qkv|[qk]_layernorm)\.", partial(_deinterleave_rope, config))
    if config.gate == "second":
        change(r"\.linear_fc1\.", lambda halves: np.roll(halves, len(halves) // 2, 0))
        config = replace(config, gate="first", ffn_hidden_size=config.intermediate_size)
    return Weights(replace(config, apply_layernorm_1p=False, rotary_interleaved=False), tensors, weights.tokenizer)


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


def export_model(checkpoint: Checkpoint, destination: Path, with_tokenizer: bool = True) -> Architecture:
    check_destination(destination)
    weights = _with_context_length(_fold_settings(_read_weights(checkpoint)), checkpoint)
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
        huggingface.write(weights, architecture, exported, staging, source, ids)
        if generation:
            huggingface.write_json(staging / GENERATION_CONFIG_FILE, generation)
        write_files(staging, tokenizer_contents)
    return architecture
