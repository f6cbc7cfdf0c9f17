"""What a checkpoint's manifest records about the optimizer: its states, its step count and its parameter groups."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from megac import mpu
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.optim import Optimizer

_FORMAT_1_NAMES = {"momentum_buffer": "exp_avg"}


class _ParamGroup(msgspec.Struct):
    options: dict[str, float | tuple[float, float]]
    params: list[str]


def stored_name(state: str) -> str:
    """The name under which the manifest and the tensors' keys have an optimizer state."""
    return _FORMAT_1_NAMES.get(state, state)


def _options_and_names(optimizer: Optimizer) -> Iterator[tuple[tuple[tuple[str, Any], ...], list[str]]]:
    for group in optimizer.param_groups:
        options = {
            key: tuple(map(float, group[key])) if key == "betas" else float(group[key]) for key in optimizer.defaults
        }
        yield tuple(options.items()), [parameter.name for parameter in group["params"]]


def optimizer_to_json(optimizer: Optimizer) -> dict[str, Any]:
    """Groups are recorded by their parameters' names, so that they load under any layout. Every rank must call this."""
    record: dict[str, Any] = {"states": list(map(stored_name, optimizer.state_names)), "steps": optimizer.steps}
    own = list(_options_and_names(optimizer)) if optimizer.has_explicit_groups else []
    merged: dict[tuple[tuple[str, Any], ...], set[str]] = {}
    for groups in mpu.get_world_group().all_gather_object(own):
        for options, names in groups:
            merged.setdefault(options, set()).update(names)
    if merged:
        record["param_groups"] = [{"options": dict(key), "params": sorted(names)} for key, names in merged.items()]
    return record


def saved_options(optimizer: Optimizer, record: Mapping[str, Any], where: Path) -> list[dict[str, Any]]:
    """Returns, for each of the optimizer's parameter groups, the options that its parameters were saved with."""
    saved = get_field(record, "param_groups", list[_ParamGroup], where, [])
    options_of = {name: group.options for group in saved for name in group.params}
    result = []
    for group in optimizer.param_groups:
        names = [p.name for p in group["params"] if p.requires_grad and p.name in options_of]
        options = options_of[names[0]] if names else {}
        if other := next((name for name in names if options_of[name] != options), None):
            raise InputError(
                f"{where} has other options for {names[0]} than for {other}, but the optimizer has both in one "
                "parameter group: make the groups that were saved, or do not load the optimizer"
            )
        result.append({key: value for key, value in options.items() if key in optimizer.defaults})
    return result
