"""Reads a Megatron checkpoint in the `torch` format, which has one file for each model-parallel rank.

The model's config comes from the saved args, and each tensor is merged from the ranks' shards.
"""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from megac import _C
from megac.checkpoint import directories
from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import torch_file
from megac.convert.architecture import ConfigReader, Shape
from megac.convert.megatron_args import config_from_args
from megac.convert.torch_file import TorchTensor
from megac.convert.weights import Lazy, LazyStack, LazyTensor, Weights, check_names, describe_parameters, is_stack
from megac.errors import InputError
from megac.model.layer_spec import ATTENTION, DEPTH_SEPARATOR, EXPERTS, MAMBA, MAX_LAYERS, MLP
from megac.nn import Parameter

_Shards: TypeAlias = dict[str, list[TorchTensor]]

FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(decoder|mtp)\.layers\.([0-9]{1,6})\.(.*)")
_EXPERT = re.compile(r"\.local_experts\.([0-9]{1,6})\.")
# These turn the names of the legacy model and of Transformer Engine's fused layers into megac's, in this order.
_RENAMES = (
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
    (r"\.linear_(q|kv)_up_proj\.layer_norm_", r".\1_layernorm."),
    (r"\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$", r".experts.local_experts.\2.\1"),
    (r"\.transformer_layer\.", ".mtp_model_layer."),
)


def _named_tensors(state: object, path: Path, prefix: str = "") -> Iterator[tuple[str, TorchTensor]]:
    """Flattens a nested state dict, and renames its tensors."""
    if not isinstance(state, dict) or prefix.count(".") > 8:
        raise InputError(f"{path}: {prefix.rstrip('.') or 'the model'} is not a tensor of fp32, bf16 or fp16")
    for key, value in state.items():
        name = f"{prefix}{key}"
        if value is None or name.endswith(("_extra_state", "rotary_pos_emb.inv_freq")):
            continue
        if isinstance(value, TorchTensor):
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            yield name, value
        else:
            yield from _named_tensors(value, path, f"{name}.")


def _load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    content = torch_file.load(path)
    if not isinstance(content, dict) or not isinstance(content.get("args"), Namespace):
        raise InputError(f"{path} is not a Megatron checkpoint: it holds no args")
    ConfigReader({"checkpoint_version": 0} | content, path).expect("checkpoint_version", 3.0, 2.0)
    return content


def _load_chunks(path: Path) -> list[dict[str, TorchTensor]]:
    """Returns the tensors of each of one rank's virtual pipeline stages."""
    content = _load_file(path)
    count = sum(f"model{number}" in content for number in range(len(content)))
    return [dict(_named_tensors(content.get(key), path)) for key in [f"model{n}" for n in range(count)] or ["model"]]


class _Layout(NamedTuple):
    """The parallel sizes. A folder is named after a rank's tensor, pipeline and expert coordinates."""

    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int
    local_experts: int

    @classmethod
    def of(cls, args: ConfigReader) -> "_Layout":
        tensor, pipeline = (args.get(f"{axis}_model_parallel_size", int) for axis in ("tensor", "pipeline"))
        experts = args.get("num_experts", int, 0)
        expert = args.get("expert_model_parallel_size", int, 1)
        expert_tensor = args.get("expert_tensor_parallel_size", int, tensor) if experts else tensor
        if min(sizes := [tensor, pipeline, expert, expert_tensor]) < 1:
            args.refuse(f"the parallel sizes are {sizes}, expected positive numbers")
        if not 0 <= experts <= _C.MAX_ROUTER_EXPERTS or experts % expert:
            args.refuse(
                f"num_experts is {experts}, expected a multiple of {expert} ranks, up to {_C.MAX_ROUTER_EXPERTS}"
            )
        if tensor % expert_tensor:
            args.refuse(
                f"expert_tensor_parallel_size {expert_tensor} does not divide tensor_model_parallel_size {tensor}, so "
                "Megatron wrote different shards of an expert to one file, and some are lost"
            )
        return cls(tensor, pipeline, expert, expert_tensor, experts // expert)

    def file(self, rank: int, stage: int) -> str:
        """`rank` counts within the stage. The dense and the experts' process grids both cover those ranks."""
        suffix = f"_{stage:03d}" * (self.pipeline > 1) + f"_{rank // self.expert_tensor % self.expert:03d}" * (
            self.expert > 1
        )
        return f"mp_rank_{rank % self.tensor:02d}{suffix}/{FILE}"


def _split_old_grouped(name: str, tensor: TorchTensor, experts: int) -> Iterator[tuple[str, TorchTensor]]:
    """weight1 and weight2 are matrices whose memory holds [experts, in, out]."""
    is_first = name.endswith("1")
    if len(tensor.shape) != 2 or tensor.strides != (tensor.shape[1], 1) or tensor.shape[is_first] % experts:
        raise InputError(
            f"{tensor.storage.path}: {name}, of shape {list(tensor.shape)}, does not hold {experts} experts"
        )
    rows, columns = tensor.shape
    inputs, outputs = (rows, columns // experts) if is_first else (rows // experts, columns)
    for number in range(experts):
        one = TorchTensor(tensor.storage, tensor.offset + number * inputs * outputs, (outputs, inputs), (1, outputs))
        yield name[: -len("weight1")] + f"local_experts.{number}.linear_fc{name[-1]}.weight", one


def _experts_in(state: dict[str, TorchTensor], first: int, count: int) -> dict[str, TorchTensor]:
    """Returns a rank's experts one by one. In the files, every rank numbers its experts from 0."""
    found = {}
    for key in filter(is_stack, state):
        is_old = count and key.endswith((".experts.weight1", ".experts.weight2"))
        for name, tensor in _split_old_grouped(key, state[key], count) if is_old else [(key, state[key])]:
            found[_EXPERT.sub(lambda match: f".local_experts.{first + int(match[1])}.", name)] = tensor
    return found


def _stage_shards(states: list[dict[str, TorchTensor]], paths: list[Path], layout: _Layout) -> _Shards:
    """Returns each tensor's shards, given the tensors of a stage's first ranks."""
    for state, path in zip(states, paths, strict=True):
        check_names(state, states[0], path)
    found = {name: [state[name] for state in states[: layout.tensor]] for name in states[0] if not is_stack(name)}
    for rank, state in enumerate(states[: layout.expert * layout.expert_tensor]):
        first = rank // layout.expert_tensor * layout.local_experts
        for name, tensor in _experts_in(state, first, layout.local_experts).items():
            found.setdefault(name, []).append(tensor)
    return found


def _list_shards(folder: Path, layout: _Layout) -> _Shards:
    """Returns each tensor's shards under its global name. In the files, every stage numbers its layers from 0."""
    ranks = range(max(layout.tensor, layout.expert * layout.expert_tensor))
    grid = [[_load_chunks(folder / layout.file(rank, stage)) for rank in ranks] for stage in range(layout.pipeline)]
    if len({len(chunks) for stage in grid for chunks in stage}) > 1:
        raise InputError(f"the ranks of {folder} hold different numbers of virtual stages")
    found: _Shards = {}
    first: Counter[str] = Counter()
    for chunk, stage in np.ndindex(len(grid[0][0]), layout.pipeline):
        paths, counts = [folder / layout.file(rank, stage) for rank in ranks], Counter[str]()
        for name, shards in _stage_shards([chunks[chunk] for chunks in grid[stage]], paths, layout).items():
            if match := _LAYER.fullmatch(name):
                block, number = match[1], int(match[2])
                name, counts[block] = (
                    f"{block}.layers.{first[block] + number}.{match[3]}",
                    max(counts[block], number + 1),
                )
            found[name] = shards
        first += counts
    return found


def _kinds_of_layers(names: Iterable[str], prefix: str) -> str | None:
    """Returns None unless each layer under the prefix is of one kind."""
    symbols = {"mixer.": MAMBA, "self_attention.": ATTENTION, "mlp.linear_": MLP, "mlp.router.": EXPERTS}
    layers: dict[int, set[str]] = {}
    for match in filter(None, map(re.compile(re.escape(prefix) + r"\.layers\.([0-9]{1,6})\.(.*)").fullmatch, names)):
        kinds = {symbol for start, symbol in symbols.items() if match[2].startswith(start)}
        layers.setdefault(int(match[1]), set()).update(kinds)
    is_hybrid = all(len(kinds) == 1 for kinds in layers.values())
    return "".join(min(kinds) for _, kinds in sorted(layers.items())) or None if is_hybrid else None


def _hybrid_pattern(names: list[str], args: ConfigReader) -> str | None:
    """Derives a hybrid's layer pattern from its tensor names, since the args may give only ratios."""
    decoder, depth = _kinds_of_layers(names, "decoder"), _kinds_of_layers(names, "mtp.layers.0.mtp_model_layer")
    if not (decoder and depth):
        return decoder
    return decoder + (DEPTH_SEPARATOR + depth) * min(args.get("mtp_num_layers", int, 1), MAX_LAYERS + 1)


def _merge_shards(shards: list[TorchTensor], axis: int, parts: list[int]) -> Array:
    """`parts` are the sizes of what the tensor fuses, such as gate and up. Each shard holds a slice of every part."""
    boundaries = np.cumsum(parts)[:-1] // len(shards)
    slices = [np.split(shard.read(), boundaries, axis) for shard in shards]
    return np.concatenate([each for part in zip(*slices, strict=True) for each in part], axis)


def _unsharded(name: str, whole: Shape, axis: int, parts: list[int], shards: list[TorchTensor]) -> LazyTensor:
    """A tensor without `parts` is replicated."""
    shape, ranks = list(whole), len(shards)
    if any(size % ranks for size in parts):
        raise InputError(f"{name}, of shape {shape}, does not divide among {ranks} tensor-parallel ranks")
    if parts:
        shape[axis] //= ranks
    for shard in shards:
        if (list(shard.shape), shard.dtype) != (shape, shards[0].dtype):
            actual, expected = f"{shard.dtype} {list(shard.shape)}", f"{shards[0].dtype} {shape}"
            raise InputError(f"{shard.storage.path}: {name} is {actual}, but the args imply {expected}")
    read = partial(_merge_shards, shards, axis, parts) if parts else shards[0].read
    return LazyTensor(TensorSpec(whole, shards[0].dtype), read)


def _saved_names(name: str, parameter: Parameter) -> list[str]:
    if not is_stack(name):
        return [name]
    return [name.replace(".experts.", f".experts.local_experts.{n}.") for n in range(parameter.whole_shape[0])]


def _merged(name: str, parameter: Parameter, found: _Shards) -> Lazy:
    split, shape = parameter.split, parameter.whole_shape
    axis, parts = (split.axis, [end - first for first, end in split.ranges[0]]) if split else (0, [])
    if is_stack(name):
        return LazyStack([_unsharded(n, shape[1:], axis - 1, parts, found[n]) for n in _saved_names(name, parameter)])
    if name.endswith("_down_proj.weight") and found[name][0].shape != shape:  # the local spec shards these by rows
        parts = [shape[0]]
    return _unsharded(name, shape, axis, parts, found[name])


def _merged_tensors(parameters: dict[str, Parameter], found: _Shards, folder: Path) -> dict[str, Lazy]:
    if OUTPUT_LAYER not in parameters:
        found.pop(OUTPUT_LAYER, None)  # the last stage's copy of a tied embedding
    biases = [name for name in parameters if name.endswith(".router.bias")]
    absent = biases if found.keys().isdisjoint(biases) else []  # routers had no bias before Megatron Core 0.15
    saved = {name: parameter for name, parameter in parameters.items() if name not in absent}
    check_names(found, (each for item in saved.items() for each in _saved_names(*item)), folder)
    tensors = {name: _merged(name, parameter, found) for name, parameter in saved.items()}
    for name in absent:
        spec = TensorSpec(parameters[name].whole_shape, tensors[EMBEDDING].spec.dtype)
        tensors[name] = LazyTensor(spec, partial(np.zeros, *spec))
    return tensors


def _first_file(folder: Path) -> Path:
    other_formats = {
        "*.distcp": "Megatron's torch_dist format",
        "metadata.json": "one of Megatron's distributed formats (torch_dist, zarr)",
        "mp_rank_*_model_states.pt": "DeepSpeed's format",
        directories.MANIFEST: "megac's format already, and needs no import",
    }
    if path := min(folder.glob("mp_rank_00*/"), default=None):
        return path / FILE
    for pattern, name in other_formats.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} is in {name}; of Megatron's formats, only --ckpt-format torch is read")
    raise InputError(f"{folder} has neither a Hugging Face config.json nor Megatron's mp_rank_00 folders")


def read(directory: Path, rope_scaling_factor: float | None = None) -> Weights:
    """Opens the iteration that the tracker file names, or whose folder this is. Tensors are read later, on demand."""
    is_tracked = (directory / directories.TRACKER).exists()
    folder = directories.iteration_folder(directory, directories.read_tracker(directory)) if is_tracked else directory
    content = _load_file(path := _first_file(folder))
    args = ConfigReader(vars(content["args"]), path)
    found, model = _list_shards(folder, _Layout.of(args)), content.get("model0", content.get("model", {}))
    config = config_from_args(args, "language_model" in model, _hybrid_pattern(list(found), args), rope_scaling_factor)
    tensors = _merged_tensors(describe_parameters(config, len(found), folder), found, folder)
    return Weights(replace(config, params_dtype=tensors[EMBEDDING].spec.dtype), tensors)
