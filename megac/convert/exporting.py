"""From a checkpoint of ours to a Hugging Face model."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from megac.checkpoint import Checkpoint
from megac.checkpoint.files import Array, Form
from megac.convert import huggingface, tokenizer_files
from megac.convert.family import Family
from megac.convert.weights import Lazy, Weights, check_names, parameters_of, publishing
from megac.dtypes import float32
from megac.errors import InputError
from megac.model import ModelConfig


def _read(checkpoint: Checkpoint) -> Weights:
    config, stored = checkpoint.model_config(), checkpoint.tensors()
    parameters = parameters_of(config, len(stored), checkpoint.folder)
    check_names(stored, parameters, checkpoint.folder)
    tensors = {}
    for name, parameter in parameters.items():
        tensor = stored[name]
        if tensor.shape != parameter.whole_shape:
            raise InputError(f"{tensor.path}: {name} is {list(tensor.shape)}, expected {list(parameter.whole_shape)}")
        tensors[name] = Lazy(Form(tensor.shape, tensor.dtype), partial(tensor.__getitem__, ...))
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
            tensors[name] = Lazy(form, partial(lambda read: function(read()), read))

    if config.apply_layernorm_1p:  # 16 bits would round the sum
        change(r"(layernorm|[0-9]\.norm)\.weight$", lambda gain: gain.astype(float32) + 1, to_float32=True)
    if config.rotary_interleaved and config.position_embedding_type == "rope":
        change(r"\.(linear_qkv|[qk]_layernorm)\.", partial(_pairs_in_halves, config))
    if config.gate == "second":
        change(r"\.linear_fc1\.", lambda halves: np.roll(halves, len(halves) // 2, 0))
        config = replace(config, gate="first", ffn_hidden_size=config.mlp_width)
    return Weights(replace(config, apply_layernorm_1p=False, rotary_interleaved=False), tensors, weights.tokenizer)


def export_model(checkpoint: Checkpoint, destination: Path) -> Family:
    weights = _in_plain_form(_read(checkpoint))
    end = weights.tokenizer and weights.tokenizer.eod
    with publishing(destination, huggingface.CONFIG) as staging:
        family = huggingface.write(weights, staging, {"bos_token_id": None, "eos_token_id": end, "pad_token_id": None})
        if weights.tokenizer:
            tokenizer_files.write(weights.tokenizer, staging)
    return family
