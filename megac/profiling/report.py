"""Profiled steps as a table by op, and as a trace in Chrome's JSON format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megac.profiling.ceilings import Ceilings
from megac.profiling.spans import Span

HEADER = "op", "calls", "ms", "of step", "GFLOP/s", "GB/s", "of ceiling", "bound by"


class ProfiledStep(NamedTuple):
    iteration: int
    began: float  # by the host's clock
    spans: list[Span]  # its own, and then each call's


def _rate(amount: float, seconds: float) -> str:
    return f"{amount / seconds / 1e9:,.1f}" if amount else ""


def rows(steps: Sequence[ProfiledStep], ceilings: Ceilings) -> Iterator[tuple[str, ...]]:
    """The mean step's ops, longest first."""
    calls: dict[str, list[Span]] = defaultdict(list)
    for span in (span for step in steps for span in step.spans[1:]):
        calls[span.name].append(span)
    whole = sum(step.spans[0].seconds for step in steps)
    times = {name: max(sum(span.seconds for span in spans), 1e-9) for name, spans in calls.items()}

    def timing(seconds: float) -> tuple[str, str]:
        return f"{1e3 * seconds / len(steps):,.2f}", f"{seconds / whole:.1%}"

    for name, seconds in sorted(times.items(), key=lambda item: -item[1]):
        flops, traffic = sum(span.flops for span in calls[name]), sum(span.bytes for span in calls[name])
        least = sum(max(ceilings.seconds(span)) for span in calls[name])
        bound = "FLOPs" if flops / ceilings.flops > traffic / ceilings.bytes else "bytes"
        rates = _rate(flops, seconds), _rate(traffic, seconds)
        yield name, f"{len(calls[name]) / len(steps):g}", *timing(seconds), *rates, f"{least / seconds:.0%}", bound
    yield "between kernels", "", *timing(whole - sum(times.values())), "", "", "", ""
    flops = sum(span.flops for spans in calls.values() for span in spans)
    yield "step", "", *timing(whole), _rate(flops, whole), "", f"{flops / ceilings.flops / whole:.0%}", "FLOPs"


def describe(ceilings: Ceilings) -> str:
    return f"the ceilings are {ceilings.flops / 1e9:,.0f} GFLOP/s and {ceilings.bytes / 1e9:,.1f} GB/s"


def table(steps: Sequence[ProfiledStep], ceilings: Ceilings) -> str:
    cells = [HEADER, *rows(steps, ceilings)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, others)]).rstrip() for name, *rest in cells)


def trace(steps: Sequence[ProfiledStep], rank: int, device: str) -> dict[str, Any]:
    """Steps have a track of their own, above the kernels'. Times are microseconds from the first step's start."""
    names = [("process_name", 0, f"rank {rank}: {device}"), ("thread_name", 1, "steps"), ("thread_name", 2, "kernels")]
    events = [{"ph": "M", "name": kind, "pid": rank, "tid": tid, "args": {"name": name}} for kind, tid, name in names]
    for iteration, began, (whole, *calls) in steps:
        for span in whole, *calls:
            start, end = (round(1e9 * (began - steps[0].began + time)) for time in (span.start, span.end))
            work = {"flops": span.flops, "bytes": span.bytes, "shape": " x ".join(map(str, filter(None, span.shape)))}
            place = {"name": f"iteration {iteration}", "tid": 1} if span is whole else {"name": span.name, "args": work}
            events.append({"ph": "X", "pid": rank, "tid": 2, "ts": start / 1e3, "dur": (end - start) / 1e3} | place)
    return {"traceEvents": events, "displayTimeUnit": "ms"}
