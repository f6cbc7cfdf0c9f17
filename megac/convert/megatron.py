"""Reading Megatron's `torch` format: one file for each tensor and pipeline rank."""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megac.checkpoint import directories
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import torch_file
from megac.convert.family import Settings
from megac.convert.megatron_args import config_from_args
from megac.convert.torch_file import TorchTensor
from megac.convert.weights import EMBEDDING, HEAD, LazyTensor, Weights, check_names, parameters_of
from megac.errors import InputError
from megac.nn import Parameter

FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\.(.*)")
# From the legacy model's names, and from those of Transformer Engine's fused layers. Applied in order.
_RENAMINGS = (
    (r"^language_model\.(encoder|transformer)\.", "decoder."),
    (r"^language_model\.", ""),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.input_norm\.|\.self_attention\.linear_qkv\.layer_norm_", ".input_layernorm."),
    (r"\.post_attention_(layer)?norm\.|\.mlp\.linear_fc1\.layer_norm_", ".pre_mlp_layernorm."),
    (r"\.mixer\.in_proj\.layer_norm_", ".norm."),
    (r"\.mixer\.conv1d_", ".mixer.conv1d."),
    (r"\.final_norm\.", ".final_layernorm."),
)


def _flattened(state: object, path: Path, prefix: str = "") -> Iterator[tuple[str, TorchTensor]]:
    if not isinstance(state, dict) or prefix.count(".") > 8:
        raise InputError(f"{path}: {prefix.rstrip('.') or 'the model'} is not a tensor of fp32, bf16 or fp16")
    for key, value in state.items():
        name = f"{prefix}{key}"
        if value is None or name.endswith(("_extra_state", "rotary_pos_emb.inv_freq")):
            continue
        if isinstance(value, TorchTensor):
            for pattern, replacement in _RENAMINGS:
                name = re.sub(pattern, replacement, name)
            yield name, value
        else:
            yield from _flattened(value, path, f"{name}.")


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    content = torch_file.load(path)
    if not isinstance(content, dict) or not isinstance(content.get("args"), Namespace):
        raise InputError(f"{path} is not a Megatron checkpoint: it holds no args")
    Settings({"checkpoint_version": 0} | content, path).expect("checkpoint_version", 3.0, 2.0)
    return content


def _chunks(path: Path) -> list[dict[str, TorchTensor]]:
    """One rank's virtual stages."""
    content = _load(path)
    count = sum(f"model{number}" in content for number in range(len(content)))
    return [dict(_flattened(content.get(key), path)) for key in [f"model{n}" for n in range(count)] or ["model"]]


def _shards(folder: Path, tensor_ranks: int, stages: int) -> dict[str, list[TorchTensor]]:
    """Each tensor's shards, under its global name. In the files, every stage counts its layers from 0."""

    def path(rank: int, stage: int) -> Path:
        return folder / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (stages > 1)) / FILE

    grid = [[_chunks(path(rank, stage)) for rank in range(tensor_ranks)] for stage in range(stages)]
    if len({len(chunks) for ranks in grid for chunks in ranks}) > 1:
        raise InputError(f"the ranks of {folder} hold different numbers of virtual stages")
    found: dict[str, list[TorchTensor]] = {}
    first = 0
    for chunk, stage in np.ndindex(len(grid[0][0]), stages):
        states, count = [chunks[chunk] for chunks in grid[stage]], 0
        for rank, state in enumerate(states):
            check_names(state, states[0], path(rank, stage))
        for name in states[0]:
            shards = [state[name] for state in states]
            if match := _LAYER.fullmatch(name):
                name, count = f"decoder.layers.{first + int(match[1])}.{match[2]}", max(count, int(match[1]) + 1)
            found[name] = shards
        first += count
    return found


def _pattern(names: list[str]) -> str | None:
    """A hybrid's, from its tensors: the arguments may give only ratios."""
    marks = {"mixer": "M", "self_attention": "*", "mlp": "-"}
    layers: dict[int, set[str]] = {}
    for match in filter(None, map(_LAYER.fullmatch, names)):
        layers.setdefault(int(match[1]), set()).update(marks.get(match[2].partition(".")[0], ""))
    is_hybrid = all(len(kinds) == 1 for kinds in layers.values())
    return "".join(min(kinds) for _, kinds in sorted(layers.items())) or None if is_hybrid else None


def _joined(shards: list[TorchTensor], axis: int, parts: list[int]) -> Array:
    """Each shard holds its slice of every part."""
    borders = np.cumsum(parts)[:-1] // len(shards)
    pieces = [np.split(shard.read(), borders, axis) for shard in shards]
    return np.concatenate([piece for part in zip(*pieces, strict=True) for piece in part], axis)


def _whole(parameter: Parameter, shards: list[TorchTensor]) -> LazyTensor:
    split, shape, ranks = parameter.split, list(parameter.whole_shape), len(shards)
    parts = [end - first for first, end in split.ranges[0]] if split else []
    if any(size % ranks for size in parts):
        raise InputError(f"{parameter.name}, of shape {shape}, does not divide among {ranks} tensor ranks")
    if split:
        shape[split.axis] //= ranks
    for shard in shards:
        if (list(shard.shape), shard.dtype) != (shape, shards[0].dtype):
            held, expected = f"{shard.dtype} {list(shard.shape)}", f"{shards[0].dtype} {shape}"
            raise InputError(f"{shard.storage.path}: {parameter.name} is {held}, but the args imply {expected}")
    read = partial(_joined, shards, split.axis, parts) if split else shards[0].read
    return LazyTensor(TensorSpec(parameter.whole_shape, shards[0].dtype), read)


def _first_file(folder: Path) -> Path:
    other_formats = {
        "*.distcp": "Megatron's torch_dist format",
        "metadata.json": "one of Megatron's distributed formats (torch_dist, zarr)",
        "mp_rank_*_model_states.pt": "DeepSpeed's format",
        directories.MANIFEST: "megac's format already, and needs no import",
    }
    if path := min(folder.glob("mp_rank_00*/"), default=None):
        return path / FILE
    for sign, name in other_formats.items():
        if any(folder.glob(sign)):
            raise InputError(f"{folder} is in {name}; of Megatron's formats, only --ckpt-format torch is read")
    raise InputError(f"{folder} has neither a Hugging Face config.json nor Megatron's mp_rank_00 folders")


def read(directory: Path, rope_scaling_factor: float | None = None) -> Weights:
    """The iteration that the tracker names, or the one whose folder this is. Reads no tensor yet."""
    is_tracked = (directory / directories.TRACKER).exists()
    folder = directories.iteration_folder(directory, directories.read_tracker(directory)) if is_tracked else directory
    content = _load(path := _first_file(folder))
    args = Settings(vars(content["args"]), path)
    sizes = [args.get(f"{axis}_model_parallel_size", int) for axis in ("tensor", "pipeline")]
    if min(sizes) < 1:
        args.refuse(f"the tensor and pipeline sizes are {sizes}, expected positive numbers")
    found, model = _shards(folder, *sizes), content.get("model0", content.get("model", {}))
    config = config_from_args(args, "language_model" in model, _pattern(list(found)), rope_scaling_factor)
    parameters = parameters_of(config, len(found), folder)
    if HEAD not in parameters:
        found.pop(HEAD, None)  # the last stage's copy of a tied embedding
    check_names(found, parameters, folder)
    tensors = {name: _whole(parameter, found[name]) for name, parameter in parameters.items()}
    return Weights(replace(config, params_dtype=tensors[EMBEDDING].form.dtype), tensors)
