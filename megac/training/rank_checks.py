"""Checks that the ranks run one job."""

import hashlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megac import _C, mpu
from megac.distributed.comm import ProcessGroup
from megac.errors import InputError
from megac.flags.types import flag_name
from megac.training.trainer import Trainer

_OF_ONE_RANK = "rank", "local_rank", "node_rank", "given", "recipe", "ignored_flags", "data_cache_path", "profile_dir"
_DATA = "data_path", "train_data_path", "valid_data_path", "test_data_path", "per_split_data_args_path"
_ON_OR_OFF = (
    *("tensorboard_dir", "metrics_file"),  # the last rank's path is the one that is used
    *(*_DATA, "multitask_data_path", "vocab_file", "merge_file", "tokenizer_model"),  # compared by what they hold
)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def compare(group: ProcessGroup, facts: Mapping[str, Any]) -> None:
    """Raises on every rank, naming what differs first. A rank may leave out a fact that it does not know."""
    texts = {name: repr(value) for name, value in facts.items()}
    if len(set(group.all_gather_object(hashlib.sha256(repr(texts).encode()).digest()))) == 1:
        return
    first: dict[str, tuple[int, str]] = {}
    for rank, theirs in enumerate(group.all_gather_object(texts)):
        known = {name: first.setdefault(name, (rank, text)) for name, text in theirs.items()}
        if faults := [
            f"{name} is {text:.200} on rank {other} and {theirs[name]:.200} on rank {rank}"
            for name, (other, text) in known.items()
            if text != theirs[name]
        ]:
            raise InputError(f"the ranks must run the same job, but {'; '.join(faults[:3])}")


def compare_flags(group: ProcessGroup, args: Namespace) -> None:
    plain = {name: value for name, value in vars(args).items() if name not in _OF_ONE_RANK and _is_plain(value)}
    facts = {flag_name(name): bool(value) if name in _ON_OR_OFF else value for name, value in plain.items()}
    facts |= {"the device": _C.get_device(), "the model": args.model_config}
    facts["the curriculum"] = getattr(args, "curriculum_schedule", None)
    if group.size > 1:
        compare(group, facts | {"the tokenizer": args.tokenizer and args.tokenizer.fingerprint})


def compare_data(args: Namespace, datasets: Sequence[Any]) -> None:
    """Nodes may keep the same data under other paths. Only for a dataset with no `fingerprint` must they be equal."""
    paths = {flag_name(name): getattr(args, name) for name in (*_DATA, "multitask_data_path")}
    facts: dict[str, Any] = {}
    for name, dataset in zip(("training", "validation", "test"), datasets, strict=True):
        if hasattr(dataset, "fingerprint"):
            facts[f"the fingerprint of the {name} set"] = dataset.fingerprint
        elif dataset is not None:
            facts |= paths
    compare(mpu.get_world_group(), facts)


def compare_weights(job: Trainer) -> None:
    """Among the data ranks, whose copies must be equal to the last bit."""
    hashed, data = hashlib.sha256(), mpu.get_data_parallel_group()
    if data.size == 1:
        return
    for chunk in job.chunks:
        for parameter in chunk.parameters():
            hashed.update(parameter._read_shard().detach().numpy().reshape(-1).view(np.uint8).data)
    hashes = data.all_gather_object(hashed.digest())
    odd = next(((data.ranks[0], rank) for rank, own in zip(data.ranks, hashes, strict=True) if own != hashes[0]), None)
    if pair := next(filter(None, mpu.get_world_group().all_gather_object(odd)), None):
        raise InputError(
            f"the weights of ranks {pair[0]} and {pair[1]} differ after iteration {job.iteration}: "
            "the hardware is at fault, or the script changes them on one rank"
        )
