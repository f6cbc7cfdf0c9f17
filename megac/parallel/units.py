"""Which parameters share flat buffers, and where each lies in them. It all follows from their descriptions."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megac.nn import Module, ModuleList, Parameter

ALIGNMENT = 128  # in elements: cuBLASLt assumes 256 bytes


class Member(NamedTuple):
    parameter: Parameter
    partial: bool  # every tensor rank holds it, and finds a part of its gradient


class Span(NamedTuple):
    first: int
    end: int


@dataclass
class UnitPlan:
    """The parameters of one dtype that belong to one layer, or to none."""

    members: list[Member]
    layer: int  # the units of one module have the same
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
            owned = parameter.owned_size(tensor_rank)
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


def _walk(module: Module, layer: Module | None, splits_tokens: bool) -> Iterator[tuple[Member, Module | None]]:
    """Each use of a parameter, with the outermost layer around it. What a ModuleList holds counts as layers."""
    layer = module if layer is None and module.is_unit else layer
    splits_tokens |= module.splits_tokens
    for parameter in module.parameters(recurse=False):
        partial = splits_tokens if parameter.partial is None else parameter.partial
        yield Member(parameter, partial and parameter.split is None), layer
    for child in module.children():
        is_layer = isinstance(module, ModuleList) and not isinstance(child, ModuleList)
        yield from _walk(child, child if layer is None and is_layer else layer, splits_tokens)


def plan_units(parts: Sequence[Module | Parameter], tied: Collection[str] = ()) -> list[UnitPlan]:
    """In the order of the forward pass. A parameter that several layers use, or that is `tied`, has its own unit."""
    uses: dict[int, tuple[int, Member, list[Module | None]]] = {}
    for chunk, part in enumerate(parts):
        found = _walk(part, None, False) if isinstance(part, Module) else [(Member(part, bool(part.partial)), None)]
        for member, layer in found:
            if member.parameter.is_trained:
                layers = uses.setdefault(id(member.parameter), (chunk, member, []))[2]
                if not any(layer is known for known in layers):
                    layers.append(layer)
    numbers: dict[object, int] = {}
    plans: dict[object, UnitPlan] = {}
    for chunk, member, layers in uses.values():
        name, callers = (
            member.parameter.name,
            [] if None in layers else [layer for layer in layers if layer is not None],
        )
        key = (tuple(map(id, callers)), name in tied and name)
        plan = UnitPlan([], numbers.setdefault(key, len(numbers)), chunk, callers, name in tied)
        plans.setdefault((key, member.parameter.stored_dtype), plan).members.append(member)
    return sorted(plans.values(), key=lambda plan: plan.layer)
