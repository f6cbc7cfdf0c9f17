"""Each GPU workload at a small size, trained on real text: the GPU's losses beside the CPU's."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import report
from megac_side import build_model, step_of
from numpy.typing import NDArray
from workload import FP8_WORKLOADS, GPU_WORKLOADS, REHEARSAL, Workload, gap, workload_named

import megac

TEXT = np.frombuffer((Path(__file__).parents[1] / "README.md").read_bytes(), np.uint8).astype(np.int64)
LENGTH, STEPS = (160, 3) if REHEARSAL else (640, 10)  # more than one tile of attention, and chunk of the scan


class OnText(Workload):
    def batches(self, step: int) -> NDArray[np.int64]:
        shape = self.micro_batches, 1, self.micro_batch_size, 1
        starts = np.random.default_rng(step).integers(len(TEXT) - self.seq_length, size=shape)
        return TEXT[starts + np.arange(2)[:, None, None] + np.arange(self.seq_length)]


def curve(workload: Workload, device: str) -> dict[str, Any]:
    losses, norms = zip(*map(step_of(workload, build_model(workload, device)), range(STEPS)), strict=True)
    return {"losses": losses, "grad_norms": norms}


def main() -> str | None:
    report.need_gpu()
    header = "Shaped like", "Type", "First loss", "Last loss", "On the CPU", "Losses differ by", "Gradient norms by"
    print(report.table(header, []))
    faults = []
    for name in *GPU_WORKLOADS, *FP8_WORKLOADS:
        small = workload_named(name).small(LENGTH)
        if name in FP8_WORKLOADS and megac._C.why_no_fp8("cuda", small.config["fp8_recipe"] == "blockwise"):
            continue
        for dtype in ["bfloat16"] if name in FP8_WORKLOADS else ["bfloat16", "float32"]:
            config = small.config | {"params_dtype": dtype}
            workload = OnText(**vars(replace(small, config=config, learning_rate=3e-4)))
            gpu, cpu = curve(workload, "cuda"), curve(workload, "cpu")
            losses = (f"{loss:.5f}" for loss in (gpu["losses"][0], gpu["losses"][-1], cpu["losses"][-1]))
            print(report.row([f"`{name}`", dtype, *losses, *(f"{gap(gpu, cpu, key):.0e}" for key in gpu)]))
            faults += [f"{name} in {dtype}: {how}" for how in workload.disagreements(gpu, cpu)]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
