"""Reads the optimizer's state from a `torch_dist` checkpoint.

| Saved by | The state is |
| the plain optimizer, or as `fully_reshardable` | under `optimizer.state.STATE.KEY`, in the weight's shape |
| `fully_sharded_model_space` | under the same keys, with each shard flattened |
| `dp_reshardable` | in flat buckets: see megatron_buckets.py |
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from megac.checkpoint.metadata import EMBEDDING
from megac.convert.architecture import ConfigReader, Shape
from megac.convert.chunks import Chunk, Chunked, Flat
from megac.convert.megatron_buckets import UnreadableStateError, read_buckets
from megac.convert.megatron_keys import by_name, lazy_tensors
from megac.convert.megatron_names import saved_names
from megac.convert.torch_dist import Index
from megac.convert.torch_file import TorchTensor
from megac.convert.weights import Lazy
from megac.core.dtypes import float32
from megac.core.typed_json import Count
from megac.errors import InputError
from megac.nn import Parameter

PREFIXES = ("optimizer.", "chained_")
_KEY = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.state\.(\w+)\.(.*)")
# Megatron's name for each state, and its name in a megac checkpoint.
_STATES = {
    "adam": {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"},
    "sgd": {"momentum_buffer": "exp_avg"},
    "lion": {"exp_avg": "lion_momentum"},
}
_MUON = {"momentum_buffer": "muon_momentum"}


class States(NamedTuple):
    names: list[str]
    tensors: dict[str, Lazy]


def _unflattened(state: Chunked, shape: Shape) -> Chunked:
    """`state` has an axis of shards for each axis of `shape`, and then one for a shard's elements."""
    *counts, size = state.shape
    local = tuple(whole // max(count, 1) for whole, count in zip(shape, counts, strict=True))
    if math.prod(local) != size:
        raise InputError(f"{state.name}, of shape {list(state.shape)}, does not hold the shards of {list(shape)}")
    runs = defaultdict(list)
    for chunk in state.chunks:
        runs[tuple(number * step for number, step in zip(chunk.offsets, local, strict=False))].append(chunk)
    return Chunked(
        state.name, shape, state.dtype, [Chunk(at, local, Flat(state.name, run)) for at, run in runs.items()]
    )


def _in_model_space(index: Index, weights: dict[str, Chunked]) -> dict[str, dict[str, Chunked]]:
    """Returns each state's tensors by name."""
    by_key: dict[str, dict[str, Chunked]] = defaultdict(dict)
    is_flattened = False
    for match in filter(None, map(_KEY.fullmatch, index.tensors)):
        state, weight = index.tensors[match[0]], index.tensors.get(match[2])
        if weight and len(state.shape) == len(weight.shape) + 1:
            state, is_flattened = _unflattened(state, weight.shape), True
        elif weight and state.shape != weight.shape:
            raise UnreadableStateError(f"{match[0]} is not in the shape of its weight")
        by_key["param" if match[1] == "fp32_param" else match[1]][match[2]] = state
    found = {state: by_name(tensors) for state, tensors in by_key.items()}
    if is_flattened:
        _check_experts(found.get("param", {}), weights)
    return found


def _check_experts(masters: dict[str, Chunked], weights: dict[str, Chunked]) -> None:
    """The older grouped experts are saved transposed, but their flattened states are not."""
    if name := next((name for name in masters if name.endswith(".0.linear_fc2.weight") and name in weights), None):
        master, weight = masters[name].read(float32), weights[name].read(float32)
        if master.shape == weight.shape and np.linalg.norm(master - weight) > np.linalg.norm(weight) / 4:
            raise UnreadableStateError("that of the older grouped experts is not in the order of their weights")


def _rules(args: ConfigReader) -> list[dict[str, str]]:
    """Returns the states of each update rule that the optimizer has."""
    kind = args.get("optimizer", str, "adam")
    is_muon = kind in ("muon", "dist_muon")
    if (scalar := args.get("muon_scalar_optimizer", str, "adam") if is_muon else kind) not in _STATES:
        raise UnreadableStateError(f"megac has no --optimizer {scalar:.40}")
    return [_STATES[scalar], *[_MUON] * is_muon]


def read_states(
    index: Index, args: ConfigReader, parameters: dict[str, Parameter], weights: dict[str, Chunked]
) -> States | None:
    """Returns None if the optimizer was not saved."""
    if any(key.endswith(".param_state/shard_0_1") for key in index.objects):
        raise UnreadableStateError("it was gathered into one object for each rank (dp_zero_gather_scatter)")
    if key := next((key for key in index.other_dtypes if key.startswith(PREFIXES)), None):
        raise UnreadableStateError(f"{key} is of type {index.other_dtypes[key]}")
    if not any(key.startswith(PREFIXES) for key in index.tensors):
        return None
    rules, found = _rules(args), _in_model_space(index, weights)
    trained = {name: parameter for name, parameter in parameters.items() if not name.endswith(".expert_bias")}
    parameter_of = {each: p for name, p in trained.items() for each in saved_names(name, p) if each in weights}
    others = {name: p for name, p in parameter_of.items() if not any(name in each for each in found.values())}
    for state, tensors in read_buckets(index, others, weights).items():
        found.setdefault(state, {}).update(tensors)
    if unknown := found.keys() - {"param", *(state for rule in rules for state in rule)}:
        raise UnreadableStateError(f"it holds {min(unknown)}, which megac's optimizer does not have")
    for name in parameter_of:
        if not any(all(name in found.get(state, ()) for state in rule) for rule in rules):
            raise UnreadableStateError(f"there is none for {name}")

    def lazy(state: str) -> Iterator[tuple[str, Lazy]]:
        """A router's bias that the checkpoint lacks gets zeros, with the states of the embedding."""
        tensors = found.get(state, {})
        own = {
            name: parameter
            for name, parameter in trained.items()
            if (first if (first := saved_names(name, parameter)[0]) in weights else EMBEDDING) in tensors
        }
        yield from lazy_tensors(own, tensors, f"the optimizer's {state} in {index.folder}", float32).items()

    names = {"param": "master"} | {theirs: ours for rule in rules for theirs, ours in rule.items()}
    result = {f"{ours}/{name}": tensor for theirs, ours in names.items() for name, tensor in lazy(theirs)}
    for name, parameter in trained.items():
        if weights.get(saved_names(name, parameter)[0], weights[EMBEDDING]).dtype == float32:
            result.pop(f"master/{name}", None)  # an fp32 weight is its own master
    return States(list(names.values()), result)


def _number(value: Any) -> Any:
    return value.read().item() if isinstance(value, TorchTensor) else value


def _nested_dicts(value: Any, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """Chained optimizers nest their dicts under their numbers."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list) and depth < 6:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("param_state", "fp32_from_fp16_params"):
                yield from _nested_dicts(item, depth + 1)


def read_counters(index: Index, common: ConfigReader) -> tuple[int | None, dict[str, Any] | None]:
    """Returns the number of updates, which leaves out skipped steps, and the dynamic loss scale."""
    keys = [key for key in index.objects if re.search(r"dp_group_idx_0\.(optimizer|grad_scaler)/", key)]
    records = list(_nested_dicts([common.record.get("optimizer"), *map(index.object, keys)]))
    steps = [
        int(_number(each[key])) for each in records for key in ("step", "common_step") if each.get(key) is not None
    ]
    scale = None
    if scaler := next((each for each in records if "growth_tracker" in each), None):
        saved = ConfigReader({key: _number(value) for key, value in scaler.items()}, common.where)
        scale = {
            "value": saved.get("scale", float),
            "clean_steps": saved.get("growth_tracker", int),
            "overflows_left": saved.get("hysteresis_tracker", int),
        }
    return ConfigReader({"step": max(steps, default=None)}, common.where).get("step", Count, None), scale
