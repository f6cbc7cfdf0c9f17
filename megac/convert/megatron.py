"""Finds a Megatron checkpoint's format, and reads `torch`, which has one file for each model-parallel rank.

The model's config comes from the saved args, and each tensor is merged from the ranks' shards.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from megac import _C
from megac.checkpoint import directories
from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.checkpoint.tensor_files import Array, TensorSpec
from megac.convert import megatron_dist, torch_dist, torch_file
from megac.convert.architecture import ConfigReader, Shape
from megac.convert.megatron_args import checked_content, config_from_args
from megac.convert.megatron_names import fused_parts, hybrid_pattern, is_ignored, model_tensors, renamed
from megac.convert.torch_file import TorchTensor
from megac.convert.weights import LazyTensor, Weights, check_names, describe_parameters, is_stack
from megac.errors import InputError
from megac.nn import Parameter

_Shards: TypeAlias = dict[str, list[TorchTensor]]

FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(decoder|mtp)\.layers\.([0-9]{1,6})\.(.*)")
_EXPERT = re.compile(r"\.local_experts\.([0-9]{1,6})\.")


def _named_tensors(state: object, path: Path, prefix: str = "") -> Iterator[tuple[str, TorchTensor]]:
    """Flattens a nested state dict, and renames its tensors."""
    if not isinstance(state, dict) or prefix.count(".") > 8:
        raise InputError(f"{path}: {prefix.rstrip('.') or 'the model'} is not a tensor of fp32, bf16 or fp16")
    for key, value in state.items():
        name = f"{prefix}{key}"
        if value is None or is_ignored(name):
            continue
        if isinstance(value, TorchTensor):
            yield renamed(name), value
        else:
            yield from _named_tensors(value, path, f"{name}.")


def _load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    return checked_content(torch_file.load(path), path)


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


def _merged(found: _Shards, name: str, parameter: Parameter, shape: Shape) -> LazyTensor:
    axis, parts = parameter.split.axis - is_stack(name) if parameter.split else 0, fused_parts(parameter)
    if name.endswith("_down_proj.weight") and found[name][0].shape != shape:  # the local spec shards these by rows
        parts = [shape[0]]
    return _unsharded(name, shape, axis, parts, found[name])


def _first_file(folder: Path) -> Path:
    if path := min(folder.glob("mp_rank_00*/"), default=None):
        return path / FILE
    if any(folder.glob("mp_rank_*_model_states.pt")):
        raise InputError(f"{folder} is in DeepSpeed's format, and only Megatron's torch and torch_dist are read")
    if (folder / directories.MANIFEST).exists():
        raise InputError(f"{folder} is in megac's format already, and needs no import")
    if not folder.is_dir():
        raise InputError(f"{folder} is missing, though {directories.TRACKER} names it")
    raise InputError(f"{folder} has neither a Hugging Face config.json nor the files of a Megatron checkpoint")


def read(directory: Path, rope_scaling_factor: float | None = None, weights_only: bool = False) -> Weights:
    """Opens the iteration that the tracker file names, or whose folder this is. Tensors are read later, on demand."""
    is_tracked = (directory / directories.TRACKER).exists()
    folder = directories.iteration_folder(directory, directories.read_tracker(directory)) if is_tracked else directory
    if torch_dist.is_distributed(folder):
        return megatron_dist.read(folder, rope_scaling_factor, weights_only)
    content = _load_file(path := _first_file(folder))
    args = ConfigReader(vars(content["args"]), path)
    found, model = _list_shards(folder, _Layout.of(args)), content.get("model0", content.get("model", {}))
    config = config_from_args(args, "language_model" in model, hybrid_pattern(list(found), args), rope_scaling_factor)
    if OUTPUT_LAYER not in (parameters := describe_parameters(config, len(found), folder)):
        found.pop(OUTPUT_LAYER, None)  # the last stage's copy of a tied embedding
    tensors = model_tensors(parameters, found, partial(_merged, found), folder)
    left_behind = ["the optimizer state, the step and the position in the data, which only torch_dist brings along"]
    config = replace(config, params_dtype=tensors[EMBEDDING].spec.dtype)
    return Weights(config, tensors, left_behind=[] if weights_only else left_behind)
