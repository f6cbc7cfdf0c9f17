"""The launches, FLOPs and bytes of a step of each GPU workload, counted by a simulator that runs no kernel."""

import ctypes
import gc
import os
from pathlib import Path
from typing import NamedTuple

import report
from megac_side import build_model, step_of
from workload import FP8_WORKLOADS, GPU_WORKLOADS, Workload, workload_named

import megac
from megac.training.profiler import Span, record_spans

SIMULATOR = Path(megac.__file__).resolve().parents[1] / "build" / "sim" / "cuda.so"


class Counted(NamedTuple):
    workload: Workload
    calls: list[Span]  # with their FLOPs and bytes
    counts: dict[str, int]  # the simulator's, of kernels by name and of calls to the driver and to cuBLASLt
    peak_bytes: int
    parameters: int

    @property
    def own_launches(self) -> int:
        return own_launches(self.counts)


def own_launches(counts: dict[str, int]) -> int:
    return sum(count for name, count in counts.items() if not name.startswith(("cu", "bytes", "waits")))


def use_idle_simulator() -> None:
    if not SIMULATOR.exists():
        report.unmeasured("the simulator is not built")
    os.environ |= {"MEGAC_CUDA_LIBRARY": str(SIMULATOR), "MEGAC_CUDA_UNCACHED": "0", "CUDASIM_IDLE": "1"}


def take_counts() -> dict[str, int]:
    take = ctypes.CDLL(SIMULATOR).cudasim_take_counts
    take.restype = ctypes.c_char_p
    return {name: int(count) for count, name in (line.split(" ", 1) for line in take().decode().splitlines())}


def count(workload: Workload) -> Counted:
    gc.collect()  # an earlier workload's model
    model = build_model(workload)
    step = step_of(workload, model)
    for number in range(workload.warm_up_steps):
        step(number)
    megac._C.reset_peak_memory()
    take_counts()
    with record_spans() as spans:
        step(workload.warm_up_steps)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Counted(workload, spans[1:], take_counts(), megac.memory_stats()["max_allocated"], parameters)


def figures_of(step: Counted) -> dict[str, str]:
    calls, counts = step.calls, step.counts
    return {
        "Parameters, millions": f"{step.parameters / 1e6:,.0f}",
        "Tokens": f"{step.workload.global_batch_size * step.workload.seq_length:,}",
        "GEMMs through cuBLASLt": f"{counts['cublasLtMatmul']:,}",
        "Launches of our kernels": f"{step.own_launches:,}",
        "Waits for the GPU": f"{counts['waits for kernels']}",
        "Allocations by the driver": f"{counts.get('cudaMalloc', 0)}",
        "Uploaded, MB": f"{counts['bytes uploaded'] / 1e6:.1f}",
        "Downloaded, bytes": f"{counts['bytes downloaded']}",
        "Arithmetic, TFLOP": f"{sum(call.flops for call in calls) / 1e12:.0f}",
        "Least traffic, GB": f"{sum(call.bytes for call in calls) / 1e9:,.0f}",
        "Of that, in memory-bound kernels": f"{sum(call.bytes for call in calls if not call.flops) / 1e9:,.0f}",
        "Peak of live bytes, GiB": f"{step.peak_bytes / 2**30:.1f}",
    }


def main() -> None:
    use_idle_simulator()
    names = [*GPU_WORKLOADS, FP8_WORKLOADS[0]]
    print(report.columns("In one step", {f"`{name}`": figures_of(count(workload_named(name))) for name in names}))


if __name__ == "__main__":
    main()
