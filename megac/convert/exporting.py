"""From a checkpoint of ours to a Hugging Face model."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import Checkpoint
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import huggingface, imported, tokenizer_files
from megac.convert.family import Family
from megac.convert.tokenizer_files import FORCED_CLASSES, Files
from megac.convert.weights import LazyTensor, Weights, check_destination, check_names, parameters_of, publishing
from megac.core.dtypes import float32
from megac.core.files import write_file
from megac.errors import InputError
from megac.model import ModelConfig
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

_SHORTEST_DEFAULT = 2048  # Llama's max_position_embeddings


def _read(checkpoint: Checkpoint) -> Weights:
    config, stored = checkpoint.built_in_config(), checkpoint.tensors()
    parameters = parameters_of(config, len(stored), checkpoint.folder)
    check_names(stored, parameters, checkpoint.folder)
    tensors = {}
    for name, parameter in parameters.items():
        tensor = stored[name]
        if tensor.shape != parameter.whole_shape:
            raise InputError(f"{tensor.path}: {name} is {list(tensor.shape)}, expected {list(parameter.whole_shape)}")
        tensors[name] = LazyTensor(TensorSpec(tensor.shape, tensor.dtype), partial(tensor.__getitem__, ...))
    return Weights(config, tensors, checkpoint.tokenizer())


def _pairs_in_halves(config: ModelConfig, array: Array) -> Array:
    """Reorders the channels of each query and key head, or of a head's norm, from interleaved pairs to halves."""
    size, queries = config.head_size, config.num_attention_heads // config.query_groups
    order = np.r_[0:size:2, 1:size:2]
    if len(array) == size:
        return array[order]
    heads = array.reshape(config.query_groups, queries + 2, size, -1)
    return np.concatenate([heads[:, :-1, order], heads[:, -1:]], 1).reshape(array.shape)


def _in_plain_form(weights: Weights) -> Weights:
    """The same function, without the settings that only say how the weights are stored."""
    config, tensors = weights.config, dict(weights.tensors)

    def change(pattern: str, function: Callable[[Array], Array], to_float32: bool = False) -> None:
        for name in filter(re.compile(pattern).search, weights.tensors):
            form, read = tensors[name]
            form = form._replace(dtype=float32) if to_float32 else form
            tensors[name] = LazyTensor(form, partial(lambda read: function(read()), read))

    if config.apply_layernorm_1p:  # 16 bits would round the sum
        change(r"(layernorm|[0-9]\.norm)\.weight$", lambda gain: gain.astype(float32) + 1, to_float32=True)
    if config.rotary_interleaved and config.position_embedding_type == "rope":
        change(r"\.(linear_qkv|[qk]_layernorm)\.", partial(_pairs_in_halves, config))
    if config.gate == "second":
        change(r"\.linear_fc1\.", lambda halves: np.roll(halves, len(halves) // 2, 0))
        config = replace(config, gate="first", ffn_hidden_size=config.intermediate_size)
    return Weights(replace(config, apply_layernorm_1p=False, rotary_interleaved=False), tensors, weights.tokenizer)


def _with_length(weights: Weights, checkpoint: Checkpoint) -> Weights:
    """A model without a limit of its own states the length of its training, where a family's default may be shorter."""
    length = checkpoint.state.get("seq_length")
    if weights.config.max_position_embeddings or not isinstance(length, int) or length <= _SHORTEST_DEFAULT:
        return weights
    return replace(weights, config=replace(weights.config, max_position_embeddings=length))


def _choose(config: ModelConfig, tokenizer: Tokenizer | None, model_type: Any) -> tuple[Family, ModelConfig, Files]:
    """A family under which the model and its tokenizer both stay the same: the one it came from, if that will do."""
    families = sorted(huggingface.families_for(config), key=lambda pair: pair[0].model_type != model_type)
    for family, stated in families:
        if tokenizer is None:
            return family, stated, {}
        if found := tokenizer_files.files_for(tokenizer, FORCED_CLASSES.get(family.model_type)):
            return family, stated, found
    raise InputError(
        f"only {family.model_type} computes this model, and for it AutoTokenizer always takes "
        f"{FORCED_CLASSES[family.model_type]}, which gives other ids. --no-tokenizer exports only the weights"
    )


def export_model(checkpoint: Checkpoint, destination: Path, with_tokenizer: bool = True) -> Family:
    check_destination(destination)
    weights = _with_length(_in_plain_form(_read(checkpoint)), checkpoint)
    tokenizer, rows, source = (
        weights.tokenizer,
        weights.config.softmax_vocab_size,
        checkpoint.imported.get(huggingface.CONFIG, {}),
    )
    if with_tokenizer and tokenizer and tokenizer.vocab_size > rows:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size} ids, but the embedding only {rows} rows. "
            "--no-tokenizer exports only the weights"
        )
    family, stated, texts = _choose(weights.config, tokenizer if with_tokenizer else None, source.get("model_type"))
    ids, generation = imported.for_export(checkpoint.imported, tokenizer)
    with publishing(destination, huggingface.CONFIG) as staging:
        huggingface.write(weights, family, stated, staging, source, ids)
        if generation:
            huggingface.write_json(staging / GENERATION_CONFIG_FILE, generation)
        for name, content in texts.items():
            (staging / name).parent.mkdir(exist_ok=True)
            write_file(staging / name, [content])
    return family
