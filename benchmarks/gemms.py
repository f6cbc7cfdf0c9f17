"""Each GEMM of the GPU workloads: the algorithm that megac gets from cuBLASLt, and the heuristic's other candidates.

For a weight's gradient beside a bias, it also times the BGRADB epilogue against the plain GEMM plus a column sum.
"""

import argparse
import gc
import json
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import programs
import report
from megac_side import build_model, step_of
from workload import GPU_WORKLOADS, Workload, workload_named

import megac
from megac.training.profiler import Span, record_spans

KINDS = {"a b^T": "forward", "a b": "dgrad", "a^T b": "wgrad"}
HEADER = "GEMM", "m x n x k", "Calls", "Algorithm", "TFLOP/s", "Other candidates", "BGRADB, us", "GEMM + sum, us"


class Gemm(NamedTuple):
    kind: str
    shape: tuple[int, int, int]
    accumulates: bool
    has_bias: bool

    def request(self) -> str:
        """A line for gemms.cu."""
        forward, wgrad = self.kind == "forward", self.kind == "wgrad"
        flags = wgrad, forward, wgrad, self.accumulates, forward and self.has_bias, wgrad and self.has_bias
        return " ".join(str(int(value)) for value in (*self.shape, *flags)) + "\n"


def gemm_of(span: Span, workload: Workload) -> Gemm:
    """A weight's gradient goes into fp32, and accumulates in all micro-batches but the first."""
    kind, (m, n, k) = KINDS[span.name.split(" ", 1)[1]], span.shape
    accumulates = kind == "wgrad" or span.bytes > 2 * ((m + n) * k + m * n)
    is_head = workload.config["vocab_size"] == (m if kind == "wgrad" else n)
    return Gemm(kind, span.shape, accumulates, workload.config.get("add_bias_linear", True) and not is_head)


def gemms_of(workload: Workload) -> Counter[Gemm]:
    step = step_of(workload, build_model(workload))
    with record_spans() as spans:
        step(0)
    return Counter(gemm_of(span, workload) for span in spans if span.name.removeprefix("GEMM ") in KINDS)


def compare(program: Path, gemms: Counter[Gemm]) -> str:
    requests = "".join(gemm.request() for gemm in gemms)
    answers = subprocess.check_output([program], input=requests, env=programs.ENVIRONMENT, text=True)
    rows, chosen, best = [], 0, 0
    for (gemm, calls), answer in zip(gemms.items(), map(json.loads, answers.splitlines()), strict=True):
        candidates = [(name, took) for kind, name, took in answer if kind == "gemm"]
        algorithm, first = candidates[0]
        chosen, best = chosen + calls * first, best + calls * min(took for _, took in candidates)
        m, n, k = gemm.shape
        rate, *rates = (f"{2e-12 * m * n * k / took:.3g}" for _, took in candidates)
        summed = [f"{1e6 * (first + took):.0f}" for kind, _, took in answer if kind == "column sum"]
        fused = [f"{1e6 * took:.0f} ({name})" for kind, name, took in answer if kind == "epilogue"]
        ways = [fused[0] if fused else "none offered", summed[0]] if summed else ["", ""]
        rows.append([gemm.kind, f"{m} x {n} x {k}", calls, algorithm, rate, " ".join(rates), *ways])
    total = f"A step's GEMMs take {1e3 * chosen:.1f} ms, and would take {1e3 * best:.1f} with the fastest candidates."
    return f"{report.table(HEADER, rows)}\n\n{total}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    distinct = [name for name in GPU_WORKLOADS if not workload_named(name).has_dropout]
    parser.add_argument("workloads", nargs="*", default=distinct)
    names = parser.parse_args().workloads
    report.need_gpu()
    program = programs.build("gemms")
    print("An algorithm is named by cuBLASLt's id, tile, stages and split-K.")
    for name in names:
        gemms = gemms_of(workload_named(name))
        gc.collect()
        megac._C.empty_cache()
        print(f"\n`{name}`:\n\n{compare(program, gemms)}", flush=True)


if __name__ == "__main__":
    main()
