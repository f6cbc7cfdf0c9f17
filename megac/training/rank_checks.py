"""Checks that all ranks have the same flags, checkpoint and datasets, and that replicas have the same weights."""

import hashlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megac import _C, mpu
from megac.checkpoint import Checkpoint
from megac.distributed.comm import GroupName, ProcessGroup
from megac.errors import InputError
from megac.flags.types import flag_name
from megac.nn import Parameter
from megac.training.optimizers import qk_norm_parameters
from megac.training.trainer import Trainer

_PER_RANK = "rank", "local_rank", "node_rank", "given", "recipe", "ignored_flags", "data_cache_path", "profile_dir"
_DATA_PATHS = (
    *("data_path", "train_data_path", "valid_data_path", "test_data_path", "per_split_data_args_path"),
    "multitask_data_path",
)
# The ranks must agree on whether these are set, but the paths may differ.
_PATHS_MAY_DIFFER = (
    *("tensorboard_dir", "metrics_file", "wandb_save_dir", "wandb_exp_name"),  # Only the last rank writes them.
    *(*_DATA_PATHS, "vocab_file", "merge_file", "tokenizer_model"),  # Their contents are compared by fingerprint.
)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, str | int | float | None)


def _require_equal(group: ProcessGroup, values: Mapping[str, Any]) -> None:
    """Raises on every rank, naming the first values that differ. A rank may omit a value that it does not know."""
    local = {name: repr(value) for name, value in values.items()}
    if len(set(group.all_gather_object(hashlib.sha256(repr(local).encode()).digest()))) == 1:
        return
    first_seen: dict[str, tuple[int, str]] = {}
    for rank, texts in enumerate(group.all_gather_object(local)):
        expected = {name: first_seen.setdefault(name, (rank, text)) for name, text in texts.items()}
        if differences := [
            f"{name} is {text:.200} on rank {first_rank} and {texts[name]:.200} on rank {rank}"
            for name, (first_rank, text) in expected.items()
            if text != texts[name]
        ]:
            raise InputError(f"the ranks must run the same job, but {'; '.join(differences[:3])}")


def compare_flags(group: ProcessGroup, args: Namespace) -> None:
    if group.size == 1:
        return
    plain = {name: value for name, value in vars(args).items() if name not in _PER_RANK and _is_plain_data(value)}
    values = {flag_name(name): bool(value) if name in _PATHS_MAY_DIFFER else value for name, value in plain.items()}
    values["the device"] = _C.get_device()
    values["the model"] = args.model_config
    values["the curriculum"] = getattr(args, "curriculum_schedule", None)
    values["the tokenizer"] = args.tokenizer and args.tokenizer.fingerprint
    _require_equal(group, values)


def compare_checkpoints(saved: Checkpoint | None) -> None:
    identity = saved and (saved.folder.name, saved.state.get("consumed_train_samples"))
    _require_equal(mpu.get_world_group(), {"the checkpoint to load, with its samples,": identity})


def compare_datasets(args: Namespace, datasets: Sequence[Any]) -> None:
    """Nodes may mount the same data at different paths, so paths are compared only if there is no `fingerprint`."""
    values: dict[str, Any] = {}
    for name, dataset in zip(("training", "validation", "test"), datasets, strict=True):
        if hasattr(dataset, "fingerprint"):
            values[f"the fingerprint of the {name} set"] = dataset.fingerprint
        elif dataset is not None:
            values |= {flag_name(path): getattr(args, path) for path in _DATA_PATHS}
    _require_equal(mpu.get_world_group(), values)


def _compare_copies(parameters: Sequence[tuple[GroupName, Parameter]], iteration: int) -> None:
    """Checks that the ranks of each group hold bitwise identical copies of its parameters."""
    mismatches = []
    for name in sorted({name for name, _ in parameters}):
        local_hash, group = hashlib.sha256(), mpu.get_group(name)
        for own_name, parameter in parameters:
            if own_name == name and group.size > 1:
                local_hash.update(parameter._read_shard().detach().numpy().reshape(-1).view(np.uint8).data)
        hashes = group.all_gather_object(local_hash.digest())
        mismatches += [(group.ranks[0], rank) for rank, h in zip(group.ranks, hashes, strict=True) if h != hashes[0]]
    if found := next(filter(None, mpu.get_world_group().all_gather_object(mismatches)), None):
        raise InputError(
            f"the weights of ranks {found[0][0]} and {found[0][1]} differ after iteration {iteration}: "
            "the hardware is at fault, or the script changes them on one rank"
        )


def compare_weights(trainer: Trainer) -> None:
    _compare_copies([(p.replica_group, p) for chunk in trainer.chunks for p in chunk.parameters()], trainer.iteration)


def compare_qk_norms(trainer: Trainer) -> None:
    """Each tensor-parallel rank has its own copy of these too, which other heads train."""
    norms = qk_norm_parameters(trainer.chunks)
    groups = [(p.replica_group, p) for p in norms] + [(p.shard_group, p) for p in norms if p.split is None]
    _compare_copies(groups, trainer.iteration)
