"""Which parameters share flat buffers, and where each lies in them. It all follows from their descriptions.

Moving a model's parameters into buckets: flat buffers that know which ranks sum and keep each part.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from megac import _C, mpu
from megac.distributed.backends import subgroup
from megac.distributed.comm import ProcessGroup
from megac.nn import Module, ModuleList, Parameter

ALIGNMENT = 128  # in elements: cuBLASLt assumes 256 bytes


class Member(NamedTuple):
    parameter: Parameter
    partial: bool  # every tensor rank holds it, and finds a part of its gradient


class Span(NamedTuple):
    first: int
    end: int


@dataclass
class BucketPlan:
    """The parameters of one dtype that belong to one layer, or to none."""

    members: list[Member]
    layer: int  # the buckets of one module have the same
    chunk: int
    callers: list[Module] = field(default_factory=list)  # the modules whose calls need these weights
    is_tied: bool = False  # the other end of the pipeline holds a copy

    def stage(self, zero_stage: int) -> int:
        """What lies outside every layer may be read anywhere, so its weights and gradients stay whole."""
        return zero_stage if self.callers else min(zero_stage, 1)

    def slots(self) -> Iterator[tuple[Member, Span]]:
        """Those that decay come first, and the partial ones meet in the middle, so that one sum serves them all."""
        at = 0
        for member in sorted(self.members, key=lambda m: (not m.parameter.decays, m.partial == m.parameter.decays)):
            yield member, Span(at, at + _round_up(member.parameter.local_size, ALIGNMENT))
            at += _round_up(member.parameter.local_size, ALIGNMENT)

    def size(self, data_ranks: int) -> int:
        return _round_up(max(span.end for _, span in self.slots()), ALIGNMENT * data_ranks)

    def decayed(self) -> int:
        return max((span.end for member, span in self.slots() if member.parameter.decays), default=0)

    def partial_spans(self) -> list[Span]:
        return _merged(span for member, span in self.slots() if member.partial)

    def counted_spans(self, tensor_rank: int) -> list[Span]:
        """What this rank adds to a norm, so that each entry counts once in the tensor group."""
        spans = []
        for (parameter, _), span in self.slots():
            owned = parameter.unique_size(tensor_rank)
            spans.append(span if owned == parameter.local_size else Span(span.first, span.first + owned))
        return _merged(spans)


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, end in spans:
        if end > first:
            merged.append(Span(merged.pop().first if merged and merged[-1].end == first else first, end))
    return merged


def _walk(
    module: Module, layer: Module | None, is_sequence_parallel_region: bool
) -> Iterator[tuple[Member, Module | None]]:
    """Each use of a parameter, with the outermost layer around it. What a ModuleList holds counts as layers."""
    layer = module if layer is None and module.has_own_buckets else layer
    is_sequence_parallel_region |= module.is_sequence_parallel_region
    for parameter in module.parameters(recurse=False):
        partial = is_sequence_parallel_region if parameter.partial is None else parameter.partial
        yield Member(parameter, partial and parameter.split is None), layer
    for child in module.children():
        is_layer = isinstance(module, ModuleList) and not isinstance(child, ModuleList)
        yield from _walk(child, child if layer is None and is_layer else layer, is_sequence_parallel_region)


def plan_buckets(parts: Sequence[Module | Parameter], tied: Collection[str] = ()) -> list[BucketPlan]:
    """In the order of the forward pass. A parameter that several layers use, or that is `tied`, has its own bucket."""
    uses: dict[int, tuple[int, Member, list[Module | None]]] = {}
    for chunk, part in enumerate(parts):
        found = _walk(part, None, False) if isinstance(part, Module) else [(Member(part, bool(part.partial)), None)]
        for member, layer in found:
            if member.parameter.trainable:
                layers = uses.setdefault(id(member.parameter), (chunk, member, []))[2]
                if not any(layer is known for known in layers):
                    layers.append(layer)
    numbers: dict[object, int] = {}
    plans: dict[object, BucketPlan] = {}
    for chunk, member, layers in uses.values():
        name, callers = (
            member.parameter.name,
            [] if None in layers else [layer for layer in layers if layer is not None],
        )
        key = (tuple(map(id, callers)), name in tied and name)
        plan = BucketPlan([], numbers.setdefault(key, len(numbers)), chunk, callers, name in tied)
        plans.setdefault((key, member.parameter.stored_dtype), plan).members.append(member)
    return sorted(plans.values(), key=lambda plan: plan.layer)


def _tied_names(parts: Sequence[Module | Parameter]) -> set[str]:
    """A parameter is tied if both ends of the pipeline have one of its name."""
    ends = mpu.get_embedding_group()
    names = {member.parameter.name for plan in plan_buckets(parts) for member in plan.members}
    shared = set.intersection(*ends.all_gather_object(names)) if ends.size > 1 else set()
    return {name for name in shared if not name.startswith("#")}


def _sums(plan: BucketPlan, size: int) -> Iterator[tuple[int, int, ProcessGroup]]:
    tensor = mpu.get_tensor_model_parallel_group()
    if tensor.size > 1:
        yield from ((*span, tensor) for span in plan.partial_spans())
    for (parameter, _), (first, _) in plan.slots():
        if (split := parameter.split) and split.shared:
            sharers = subgroup(tensor, [ranges[-1][0] for ranges in split.ranges])
            end = first + parameter.local_size
            yield end - parameter.local_size // split.width * split.shared, end, sharers
    if plan.is_tied:
        yield 0, size, mpu.get_embedding_group()


def _make_bucket(plan: BucketPlan, zero_stage: int, two_moments: bool) -> _C.Bucket:
    data = mpu.get_data_parallel_group()
    size, stage = plan.size(data.size), plan.stage(zero_stage if data.size > 1 else 0)
    slots = tuple((member.parameter, span.first) for member, span in plan.slots())
    is_copy = plan.is_tied and mpu.get_embedding_group().rank > 0
    counted = [] if is_copy else plan.counted_spans(mpu.get_tensor_model_parallel_rank())
    with gathered_weights([parameter for parameter, _ in slots]):
        bucket = _C.Bucket(
            slots,
            size,
            plan.decayed(),
            tuple((*span, None) for span in counted),
            tuple(_sums(plan, size)),
            data,
            stage,
            plan.layer,
            stage < 2 and len(plan.callers) != 1,
            two_moments,
        )
    for slot, (parameter, _) in enumerate(slots):
        parameter.home = (bucket, slot) if stage >= 2 else None
    return bucket


@contextmanager
def _acquired(buckets: Sequence[_C.Bucket], ahead: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for bucket in buckets:
            bucket.acquire(ahead)
            stack.callback(bucket.release)
        yield


def gathered_weights(parameters: Sequence[Parameter]) -> Any:
    """A context in which ZeRO-3's parameters can be read and written. The whole data group must enter it."""
    return _acquired([parameter.home[0] for parameter in parameters if parameter.home], ahead=False)


def _call_with(buckets: list[_C.Bucket], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _acquired(buckets, ahead=True):
        return forward(*args, **kwargs)


def make_buckets(
    parts: Sequence[Module | Parameter], zero_stage: int, two_moments: bool
) -> dict[int, tuple[_C.Bucket, int]]:
    """Gives each trained parameter's bucket and slot, by the parameter's id. Every rank must call.

    Units are made one at a time, so that under ZeRO-3 no more than one layer is ever whole.
    """
    plans = plan_buckets(parts, _tied_names(parts))
    pairs = [(plan, _make_bucket(plan, zero_stage, two_moments)) for plan in plans]
    gathered = [(plan, bucket) for plan, bucket in pairs if bucket.stage == 3]
    for (earlier, before), (later, bucket) in itertools.pairwise(
        pair for pair in gathered if len(pair[0].callers) == 1
    ):
        if earlier.chunk == later.chunk:
            bucket.follow(before)
    needed: dict[int, list[_C.Bucket]] = {}
    for plan, bucket in pairs:
        for caller in plan.callers:
            needed.setdefault(id(caller), []).append(bucket)
            caller.forward_wrapper = partial(_call_with, needed[id(caller)]) if bucket.stage == 3 else None
    return {id(member.parameter): (bucket, i) for plan, bucket in pairs for i, (member, _) in enumerate(plan.slots())}
