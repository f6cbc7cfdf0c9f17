"""--profile: times each kernel, compares it with the device's roofline, and writes a table and a Chrome trace."""

import itertools
import json
import os
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megac import _C, mpu
from megac.core.devices import FP8_SPEEDUP, peak_tflops
from megac.core.dtypes import DType
from megac.core.files import write_atomically
from megac.core.functional import tensor, zeros
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.nn.functional import linear


class Span(NamedTuple):
    """One kernel call, timed by its device's clock."""

    name: str
    start: float
    end: float
    flops: float
    bytes: float
    shape: tuple[int, int, int]

    @property
    def seconds(self) -> float:
        return self.end - self.start


@contextmanager
def record_spans() -> Iterator[list[Span]]:
    """Yields a list that is filled on exit: first the span of the whole block, then that of each kernel call."""
    spans: list[Span] = []
    _C.start_profile()
    try:
        yield spans
    finally:
        spans += map(Span._make, _C.stop_profile())


# The ceilings are measured on square matrices, whose size doubles until a call takes MIN_SECONDS. The largest matrix
# has 256 MiB, which no cache holds.
MIN_SECONDS, MATRIX_SIZES, REPEATS = 0.05, [2**power for power in range(6, 14)], 8


class Ceilings(NamedTuple):
    """The two ceilings of a roofline model."""

    flops: float  # peak FLOP/s
    bytes: float  # peak memory bandwidth, in bytes per second
    fp8_speedup: float = 1  # of the peak FLOP/s. The CPU computes FP8 GEMMs in bf16

    def seconds(self, span: Span) -> tuple[float, float]:
        """Returns a call's time if it were compute-bound, and if it were memory-bound."""
        peak = self.flops * (self.fp8_speedup if span.name.startswith("FP8") else 1)
        return span.flops / peak, span.bytes / self.bytes


def _benchmark(make_call: Callable[[int], Callable[[], object]]) -> Span:
    for size in MATRIX_SIZES:
        work = make_call(size)
        with record_spans() as spans:
            for _ in range(REPEATS):
                work()
        fastest = min(spans[1:], key=lambda span: span.seconds)
        if fastest.seconds >= MIN_SECONDS:
            break
    return fastest


def measure(dtype: DType) -> Ceilings:
    """Times a large GEMM and a large copy. It does not touch the job's RNG, but does raise the allocator's peak."""

    def gemm(size: int) -> Callable[[], object]:
        x = tensor(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)  # zeros would run faster
        return lambda: linear(x, x)

    def copy(size: int) -> Callable[[], object]:
        source, target = zeros(size, size), zeros(size, size)
        return lambda: target.copy_(source)

    copy_span = _benchmark(copy)
    if datasheet_tflops := peak_tflops(_C.describe_device(), dtype):
        return Ceilings(1e12 * datasheet_tflops, copy_span.bytes / copy_span.seconds, FP8_SPEEDUP)
    gemm_span = _benchmark(gemm)
    return Ceilings(gemm_span.flops / gemm_span.seconds, copy_span.bytes / copy_span.seconds)


HEADER = "op", "calls", "ms", "of step", "GFLOP/s", "GB/s", "of ceiling", "bound by"


class ProfiledStep(NamedTuple):
    iteration: int
    host_start: float  # by the host's clock
    spans: list[Span]  # the step's, and then each kernel call's


def _rate(amount: float, seconds: float) -> str:
    return f"{amount / seconds / 1e9:,.1f}" if amount else ""


def rows(steps: Sequence[ProfiledStep], ceilings: Ceilings) -> Iterator[tuple[str, ...]]:
    """Yields a table row for each op, averaged over the steps, slowest first."""
    calls: dict[str, list[Span]] = defaultdict(list)
    for span in (span for step in steps for span in step.spans[1:]):
        calls[span.name].append(span)
    total = sum(step.spans[0].seconds for step in steps)
    times = {name: max(sum(span.seconds for span in spans), 1e-9) for name, spans in calls.items()}

    def timing(seconds: float) -> tuple[str, str]:
        return f"{1e3 * seconds / len(steps):,.2f}", f"{seconds / total:.1%}"

    def computing(spans: Sequence[Span]) -> float:
        return sum(ceilings.seconds(span)[0] for span in spans)

    for name, seconds in sorted(times.items(), key=lambda item: -item[1]):
        flops, traffic = sum(span.flops for span in calls[name]), sum(span.bytes for span in calls[name])
        ideal = sum(max(ceilings.seconds(span)) for span in calls[name])
        bound = "FLOPs" if computing(calls[name]) > traffic / ceilings.bytes else "bytes"
        rates = _rate(flops, seconds), _rate(traffic, seconds)
        yield name, f"{len(calls[name]) / len(steps):g}", *timing(seconds), *rates, f"{ideal / seconds:.0%}", bound
    yield "between kernels", "", *timing(total - sum(times.values())), "", "", "", ""
    flops = sum(span.flops for spans in calls.values() for span in spans)
    yield (
        "step",
        "",
        *timing(total),
        _rate(flops, total),
        "",
        f"{sum(map(computing, calls.values())) / total:.0%}",
        "FLOPs",
    )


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
    for iteration, host_start, (total, *calls) in steps:
        for span in total, *calls:
            start, end = (round(1e9 * (host_start - steps[0].host_start + time)) for time in (span.start, span.end))
            work = {"flops": span.flops, "bytes": span.bytes, "shape": " x ".join(map(str, filter(None, span.shape)))}
            label = {"name": f"iteration {iteration}", "tid": 1} if span is total else {"name": span.name, "args": work}
            events.append({"ph": "X", "pid": rank, "tid": 2, "ts": start / 1e3, "dur": (end - start) / 1e3} | label)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _write_trace(path: Path, text: str) -> None:
    """An existing file of that name is kept, under a numbered name."""
    if os.path.lexists(path):
        names = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
    write_atomically(path, text.encode())


class Profiler:
    """Created before the model, so that the device's memory is free for measuring the ceilings."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._rank = args, mpu.get_world_group().rank
        self._enabled = args.profile and self._rank in (args.profile_ranks or [self._rank])
        self._steps: list[ProfiledStep] = []
        if not args.profile:
            return
        if (last := max(args.profile_ranks or [0])) >= args.world_size:
            raise InputError(f"--profile-ranks names rank {last}, but the ranks are 0 to {args.world_size - 1}")
        if args.skip_train or args.profile_step_start >= args.train_iters:
            raise InputError(
                f"--profile-step-start is {args.profile_step_start}, and the run has no more steps than that"
            )
        run_on_all_ranks(self._prepare if self._enabled else lambda: None)

    def _prepare(self) -> None:
        Path(self._args.profile_dir).mkdir(parents=True, exist_ok=True)
        self._ceilings = measure(self._args.params_dtype)
        _C.empty_cache()
        _C.reset_peak_memory()

    @contextmanager
    def step(self, iteration: int) -> Iterator[None]:
        """Wraps the training step that will be logged as `iteration`."""
        if not (self._enabled and self._args.profile_step_start < iteration <= self._args.profile_step_end):
            yield
            return
        host_start = time.perf_counter()
        with record_spans() as spans:
            yield
        self._steps.append(ProfiledStep(iteration, host_start, spans))

    def report_if_due(self, iteration: int, is_last: bool) -> str | None:
        """After the last profiled step, writes the trace and returns the table to print."""
        args, steps = self._args, self._steps
        if not self._enabled or not (is_last or iteration == args.profile_step_end):
            return None
        self._enabled = False
        if not steps:
            wanted = f"iterations {args.profile_step_start + 1} to {args.profile_step_end}"
            return f"> nothing was profiled, as this run had none of {wanted}; see --profile-step-start"
        path = Path(args.profile_dir, f"rank-{self._rank}.json")
        try:
            _write_trace(path, json.dumps(trace(steps, self._rank, _C.describe_device())))
            saved = f"trace: {path}"
        except OSError as error:
            saved = f"WARNING: the trace could not be written to {path}: {error.strerror}"
        title = f"[Rank {self._rank}] a step, over iterations {steps[0].iteration} to {steps[-1].iteration}"
        lines = f"{title}; {describe(self._ceilings)}", table(steps, self._ceilings), saved
        return "\n".join(lines)
