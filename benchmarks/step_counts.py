"""What a warm step of each GPU workload asks of the card, counted at full size by a simulator that runs no kernel."""

import ctypes
import gc
import os
from pathlib import Path

import report
from megac_side import model_of, step_of
from workload import WARM_UP_STEPS, WORKLOADS, Workload

import megac
from megac.profiling.spans import timed

SIMULATOR = Path(__file__).resolve().parents[1] / "build" / "sim" / "cuda.so"
FLOP_RATE, BYTE_RATE = 800e12, 3.0e12  # what an H100 reaches on a large product in bf16, and on a large copy


def take_counts() -> dict[str, int]:
    take = ctypes.CDLL(SIMULATOR).cudasim_take_counts
    take.restype = ctypes.c_char_p
    return {name: int(count) for count, name in (line.split(" ", 1) for line in take().decode().splitlines())}


def count(workload: Workload) -> dict[str, str]:
    step = step_of(workload, model_of(workload))
    for number in range(WARM_UP_STEPS):
        step(number)
    megac._C.reset_peak_memory()
    take_counts()
    with timed() as spans:
        step(WARM_UP_STEPS)
    counts, calls = take_counts(), spans[1:]
    kernels = sum(number for name, number in counts.items() if not name.startswith(("cu", "bytes", "waits")))
    streaming = sum(call.bytes for call in calls if not call.flops)
    floor = sum(max(call.flops / FLOP_RATE, call.bytes / BYTE_RATE) for call in calls)
    return {
        "Tokens": f"{workload.global_batch_size * workload.seq_length:,}",
        "Products through cuBLASLt": f"{counts['cublasLtMatmul']:,}",
        "Launches of our kernels": f"{kernels:,}",
        "Waits for the card": f"{counts['waits for kernels']}",
        "Allocations by the driver": f"{counts.get('cudaMalloc', 0)}",
        "Uploaded, MB": f"{counts['bytes uploaded'] / 1e6:.1f}",
        "Downloaded, bytes": f"{counts['bytes downloaded']}",
        "Arithmetic, TFLOP": f"{sum(call.flops for call in calls) / 1e12:.0f}",
        "Least traffic, GB": f"{sum(call.bytes for call in calls) / 1e9:,.0f}",
        "Of that, in memory-bound kernels": f"{streaming / 1e9:,.0f}",
        "Peak of live bytes, GiB": f"{megac.memory_stats()['max_allocated'] / 2**30:.1f}",
        "Modelled floor, ms": f"{1e3 * floor:.0f}",
    }


def main() -> None:
    if not SIMULATOR.exists():
        report.unmeasured("the simulator is not built")
    os.environ |= {"MEGAC_CUDA_LIBRARY": str(SIMULATOR), "MEGAC_CUDA_UNCACHED": "0", "CUDASIM_IDLE": "1"}
    columns = {}
    for name, settings in WORKLOADS.items():
        if settings["device"] == "cuda":
            columns[f"`{name}`"] = count(Workload(**settings))
            gc.collect()
    figures = next(iter(columns.values()))
    print(report.table(["In one step", *columns], ([row, *(of[row] for of in columns.values())] for row in figures)))


if __name__ == "__main__":
    main()
