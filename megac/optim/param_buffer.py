"""Assigns parameters to buckets and lays each bucket out, all from the parameters' descriptions.

A bucket is the flat buffers of one layer: Megatron's gradient bucket and FSDP's unit in one. csrc/optim manages it.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megac import _C, mpu
from megac.distributed.comm import GroupName, ProcessGroup, get_group
from megac.nn import Module, ModuleList, Parameter
from megac.optim.precision import Storage

ALIGNMENT = _C.STATE_BLOCK  # in elements. It also gives the 256 bytes that cuBLASLt assumes


class Range(NamedTuple):
    start: int
    end: int


class Entry(NamedTuple):
    parameter: Parameter
    partial: bool  # each rank of the shard group holds a copy, whose gradient is a partial sum
    param_group: int | None  # None if it is frozen
    storage: Storage | None  # likewise


class Use(NamedTuple):
    """One place in a model that holds a parameter."""

    parameter: Parameter
    partial: bool
    layer: Module | None  # the outermost layer around that place
    sequence_parallel: bool  # the place is in a sequence-parallel region


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def _merged(ranges: Iterable[Range]) -> list[Range]:
    """Joins adjacent ranges, and drops empty ones."""
    merged: list[Range] = []
    for start, end in ranges:
        if end > start:
            merged.append(Range(merged.pop().start if merged and merged[-1].end == start else start, end))
    return merged


def _shard_coords(parameter: Parameter, storage: Storage | None) -> tuple[Any, int, int]:
    """What stochastic rounding needs to find an element's index in the full parameter: see mg_shard_coords."""
    formats = {storage.master, *(stored for _, stored in storage.states)} if storage else set()
    split, entries = parameter.split, parameter.own_entries
    if not (split or entries) or formats <= {_C.StateFormat.FP32, _C.StateFormat.REMAINDER}:
        return None, 0, 0
    if not split:
        return np.array(entries), parameter.whole_shape[0], math.prod(parameter.whole_shape[1:])
    positions = np.concatenate([np.arange(*span) for span in split.ranges[parameter._shard_rank]])
    whole_width, *inner = parameter.whole_shape[split.axis :]
    if entries:  # the entries before this rank's count as positions too
        positions += entries.start * math.prod(parameter.whole_shape[1 : split.axis + 1])
    return np.pad(positions, (0, split.width - len(positions))), whole_width, math.prod(inner)


@dataclass
class BucketPlan:
    """Parameters that the same layers use, and that have one dtype, replica group and Storage."""

    layer_index: int  # shared by the buckets of one layer
    chunk: int  # which of this rank's model chunks
    layers: list[Module]  # whose calls need these weights. Empty if they are used outside every layer
    is_tied: bool  # the other end of the pipeline holds a copy
    storage: Storage | None  # None if the parameters are frozen
    replica_group: GroupName
    entries: list[Entry] = field(default_factory=list)

    @property
    def trainable(self) -> bool:
        return self.storage is not None

    def zero_stage(self, requested: int) -> int:
        """Parameters outside every layer may be read anywhere, so their weights and gradients are never sharded."""
        stage = 0 if get_group(self.replica_group).size == 1 else requested if self.layers else min(requested, 1)
        return stage if self.trainable or stage == 3 else 0

    def slots(self) -> Iterator[tuple[Entry, Range]]:
        """Sorted by parameter group and then by decay, so that each combination takes one kernel launch.

        A group's partial gradients lie on both sides of the boundary between the two, so they take one all-reduce.
        """

        def order(entry: Entry) -> tuple[int, bool, bool]:
            return entry.param_group or 0, not entry.parameter.decays, entry.partial == entry.parameter.decays

        end = 0
        for entry in sorted(self.entries, key=order):
            start, end = end, end + _round_up(entry.parameter.local_size, ALIGNMENT)
            yield entry, Range(start, end)

    def size(self) -> int:
        return _round_up(max(slot.end for _, slot in self.slots()), ALIGNMENT * get_group(self.replica_group).size)

    def segments(self) -> Iterator[tuple[Range, int, bool]]:
        """The range of each combination of parameter group and decay."""
        runs = itertools.groupby(self.slots(), lambda slot: (slot[0].param_group or 0, slot[0].parameter.decays))
        for (param_group, decays), slots in runs:
            yield from ((segment, param_group, decays) for segment in _merged(slot for _, slot in slots))

    def norm_ranges(self) -> list[Range]:
        """What this rank's replica group adds to a norm, so that the shard group counts each element once."""
        if self.is_tied and mpu.get_embedding_group().rank > 0:
            return []
        ranges = []
        for (parameter, *_), slot in self.slots():
            unique = parameter.unique_size
            ranges.append(slot if unique == parameter.local_size else Range(slot.start, slot.start + unique))
        return _merged(ranges)

    def extra_reductions(self) -> Iterator[tuple[Range, ProcessGroup]]:
        """The all-reduces that follow the replica group's: of partial gradients, shared KV heads and tied weights."""
        for name in sorted({entry.parameter.shard_group for entry in self.entries}):
            if (group := get_group(name)).size > 1:
                slots = (slot for entry, slot in self.slots() if entry.partial and entry.parameter.shard_group == name)
                yield from ((slot, group) for slot in _merged(slots))
        for (parameter, *_), slot in self.slots():
            if (split := parameter.split) and split.shared:
                holders = get_group(parameter.shard_group).split([ranges[-1][0] for ranges in split.ranges])
                end = slot.start + parameter.local_size
                yield Range(end - parameter.local_size // split.width * split.shared, end), holders
        if self.is_tied:
            yield Range(0, self.size()), mpu.get_embedding_group()

    def build(self, zero_stage: int) -> _C.Bucket:
        """Moves the parameters into a new bucket."""
        parameters, stage = [entry.parameter for entry, _ in self.slots()], self.zero_stage(zero_stage)
        with gathered_weights(parameters):  # an earlier optimizer may have sharded them
            bucket = _C.Bucket(
                slots=tuple((p, slot.start, _shard_coords(p, self.storage)) for (p, *_), slot in self.slots()),
                size=self.size(),
                replica_group=get_group(self.replica_group),
                zero_stage=stage,
                layer=self.layer_index,
                spans_layers=stage < 2 and len(self.layers) != 1,
                trainable=self.trainable,
                **(self.storage._asdict() if self.storage else {}),
                segments=tuple(self.segments() if self.trainable else ()),
                norm_ranges=tuple(self.norm_ranges() if self.trainable else ()),
                extra_reductions=tuple(self.extra_reductions() if self.trainable else ()),
            )
        for parameter in parameters:
            parameter.zero_bucket = (
                bucket if stage >= 2 or (stage and self.storage and self.storage.gathers_fp8) else None
            )
        return bucket


def _uses(part: Module | Parameter, layer: Module | None = None, sequence_parallel: bool = False) -> Iterator[Use]:
    """In the order of the forward pass. Each module in a ModuleList counts as a layer."""
    if isinstance(part, Parameter):
        partial = sequence_parallel if part.partial is None else part.partial
        yield Use(part, partial and part.split is None, layer, sequence_parallel)
        return
    layer = part if layer is None and part.has_own_buckets else layer
    sequence_parallel |= part.is_sequence_parallel_region
    for parameter in part.parameters(recurse=False):
        yield from _uses(parameter, layer, sequence_parallel)
    for child in part.children():
        is_layer = isinstance(part, ModuleList) and not isinstance(child, ModuleList)
        yield from _uses(child, child if layer is None and is_layer else layer, sequence_parallel)


def _check_replicas_run_other_tokens(parameter: Parameter) -> None:
    """Outside a sequence-parallel region, all tensor-parallel ranks have the same tokens."""
    if parameter.replica_group == Parameter.replica_group:
        return
    if len(set(get_group(parameter.replica_group).ranks) & set(mpu.get_tensor_model_parallel_group().ranks)) > 1:
        raise ValueError(
            f"the replica group {parameter.replica_group.name} of {parameter.name} has several ranks of one "
            "tensor-parallel group, which run the same tokens, so its gradient would count them more than once; "
            "use sequence parallelism"
        )


def _tied_names(entries: Iterable[Entry]) -> set[str]:
    """A parameter is tied if all of the embedding group, usually both ends of the pipeline, train one of its name."""
    ends = mpu.get_embedding_group()
    names = {entry.parameter.name for entry in entries if entry.param_group is not None}
    shared = set.intersection(*ends.all_gather_object(names)) if ends.size > 1 else set()
    return {name for name in shared if not name.startswith("#")}


def _plan_buckets(parts: Sequence[Module | Parameter], entries: Mapping[int, Entry]) -> list[BucketPlan]:
    """The trainable buckets and then the frozen ones, each in the order of the forward pass.

    Parameters that several layers share get buckets of their own, and so does each tied one.
    """
    tied = _tied_names(entries.values())
    places: dict[int, tuple[int, dict[int, Module | None]]] = {}  # by parameter: its first chunk, and all its layers
    for chunk, part in enumerate(parts):
        for parameter, _, layer, _ in _uses(part):
            if id(parameter) in entries:
                places.setdefault(id(parameter), (chunk, {}))[1][id(layer)] = layer
    layer_indices: dict[object, int] = {}
    plans: dict[object, BucketPlan] = {}
    for key, (chunk, found) in sorted(places.items(), key=lambda item: entries[item[0]].param_group is None):
        entry, name = entries[key], entries[key].parameter.name
        layers = [] if id(None) in found else [layer for layer in found.values() if layer is not None]
        index = layer_indices.setdefault((*map(id, layers), name in tied and name), len(layer_indices))
        storage, replica_group = entry.storage, entry.parameter.replica_group
        plan = BucketPlan(index, chunk, layers, name in tied, storage, replica_group)
        plans.setdefault((index, entry.parameter.stored_dtype, storage, replica_group), plan).entries.append(entry)
    trained = sorted((plan for plan in plans.values() if plan.trainable), key=lambda plan: plan.layer_index)
    return [*trained, *(plan for plan in plans.values() if not plan.trainable)]


@contextmanager
def _acquired(buckets: Iterable[_C.Bucket], prefetch: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for bucket in buckets:
            bucket.acquire(prefetch)
            stack.callback(bucket.release)
        yield


def _zero3_buckets(parameters: Iterable[Parameter]) -> list[_C.Bucket]:
    return list(dict.fromkeys(p.zero_bucket for p in parameters if p.zero_bucket and p.zero_bucket.zero_stage == 3))


def gathered_weights(parameters: Collection[Parameter]) -> AbstractContextManager[None]:
    """A context in which parameters can be read and written, though ZeRO-3 shards them or they are all-gathered in FP8.
    Their replica groups must all enter."""
    for bucket in dict.fromkeys(p.zero_bucket for p in parameters if p.zero_bucket):
        bucket.gather_in_16_bits()
    return _acquired(_zero3_buckets(parameters), prefetch=False)


@dataclass
class _GatherAroundForward:
    """A layer's `forward_wrapper` under ZeRO-3."""

    buckets: list[_C.Bucket]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _acquired(self.buckets, prefetch=True):
            return forward(*args, **kwargs)


def _set_forward_wrappers(layers: Iterable[Module]) -> None:
    """A layer's buckets may belong to several optimizers."""
    for layer in layers:
        if buckets := _zero3_buckets(layer.parameters()):
            layer.forward_wrapper = _GatherAroundForward(buckets)
        elif isinstance(layer.forward_wrapper, _GatherAroundForward):
            layer.forward_wrapper = None


def _link_for_prefetching(built: Iterable[tuple[BucketPlan, _C.Bucket]]) -> None:
    """Each Storage and replica group gets a chain of its own, so that all of the next layer is prefetched."""
    last: dict[object, _C.Bucket] = {}
    for plan, bucket in built:
        if bucket.zero_stage == 3 and len(plan.layers) == 1:
            chain = plan.chunk, plan.storage, plan.replica_group
            if chain in last:
                bucket.set_previous(last[chain])
            last[chain] = bucket


def make_buckets(
    parts: Sequence[Module | Parameter],
    models: Collection[Module],
    trained: Mapping[int, tuple[int, Storage]],
    zero_stage: int,
) -> dict[int, _C.Bucket]:
    """Moves the parameters of `parts` into buckets, and returns each one's bucket by its id. Every rank must call.

    `trained` has the group and the Storage of each parameter to train, by its id. `models` contain the parts, and say
    which lie in a sequence-parallel region. Buckets are built one at a time, so ZeRO-3 holds only one layer in full.
    """
    uses = [use for part in (*models, *parts) for use in _uses(part)]
    entries: dict[int, Entry] = {}
    for parameter, partial, _, sequence_parallel in uses:
        if id(parameter) in trained and id(parameter) not in entries and not sequence_parallel:
            _check_replicas_run_other_tokens(parameter)
        if id(parameter) in trained or (not parameter.requires_grad and parameter.stored_dtype.kind not in "ib"):
            entries.setdefault(id(parameter), Entry(parameter, partial, *trained.get(id(parameter), (None, None))))
    # Frozen weights need a bucket only to be sharded, or to leave the one in which an earlier optimizer has them.
    plans = [
        plan
        for plan in _plan_buckets(parts, entries)
        if plan.trainable or plan.zero_stage(zero_stage) or any(entry.parameter.zero_bucket for entry in plan.entries)
    ]
    built = [(plan, plan.build(zero_stage)) for plan in plans]
    _link_for_prefetching(built)
    _set_forward_wrappers({id(use.layer): use.layer for use in uses if use.layer is not None}.values())
    return {id(entry.parameter): bucket for plan, bucket in built for entry in plan.entries}
