"""Causal attention, forward plus backward, beside PyTorch's cuDNN attention. Fails if their results disagree."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import report
from numpy.typing import NDArray
from sides import PEER_PYTHON, run_side
from workload import REHEARSAL, gap

TARGET = 0.9
# Each case has this many tokens of this many channels, however they are cut into sequences and heads.
TOKENS, WIDTH = {"cuda": 16384, "cpu": 1024}, {"cuda": 2048, "cpu": 256}
LENGTHS = {"cuda": (1024, 2048, 4096, 8192), "cpu": (256, 1024)}
REPEATS = {"cuda": 20, "cpu": 1}
if REHEARSAL:
    TOKENS["cuda"], WIDTH["cuda"], LENGTHS["cuda"], REPEATS["cuda"] = 256, 128, (256,), 1
Run = dict[str, list[Any]]  # a side's figures for each case
Array = NDArray[np.float32]
# Makes a step from qkv [tokens, heads, 3, size] and d_out [tokens, heads, size]. A step returns its results.
Step = Callable[[], tuple[Any, ...]]


def cases(device: str) -> list[tuple[int, int]]:
    return [(size, length) for size in (64, 128) for length in LENGTHS[device]]


def megac_side(device: str) -> tuple[Callable[[Array, Array, int], Step], Callable[[], None]]:
    import megac
    from megac import _C

    megac.set_device(device)
    dtype = megac.bfloat16 if device == "cuda" else megac.float32

    def prepare(inputs: Array, gradient: Array, length: int) -> Step:
        tokens, heads, size = gradient.shape
        qkv, d_out = (megac.tensor(x.reshape(tokens, -1)).to(dtype) for x in (inputs, gradient))
        batch = megac.Batch(tokens // length, length)
        qkv.requires_grad_()

        def step() -> tuple[Any, ...]:
            qkv.grad = None
            out = _C.fused_qkv_attention(qkv, batch, (heads, 1, size))
            out.backward(d_out)
            return out.detach(), qkv.grad

        return step

    return prepare, _C.synchronize


def torch_side(device: str) -> tuple[Callable[[Array, Array, int], Step], Callable[[], None]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    device = "cpu" if REHEARSAL else device
    backend = SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION

    def prepare(inputs: Array, gradient: Array, length: int) -> Step:
        # Three leaves, so that the peer is not charged for gathering their gradients into one array.
        q, k, v, d_out = (
            torch.tensor(x).to(device, dtype).contiguous().unflatten(0, (-1, length)).transpose(1, 2)
            for x in (*np.moveaxis(inputs, 2, 0), gradient)
        )
        leaves = [x.requires_grad_() for x in (q, k, v)]

        def step() -> tuple[Any, ...]:
            with sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

        return step

    return prepare, torch.get_device_module(device).synchronize


def measure(side: str, device: str) -> Run:
    """Each case's median seconds, and the sums of squares of its output and of its gradients."""
    prepare, synchronize = (megac_side if side == "megac" else torch_side)(device)
    tokens, repeats = TOKENS[device], REPEATS[device]
    rng = np.random.default_rng(0)
    inputs, gradient = (rng.standard_normal(parts * tokens * WIDTH[device], np.float32) for parts in (3, 1))
    results: Run = {"seconds": [], "squares": [], "flops": []}
    for size, length in cases(device):
        step = prepare(inputs.reshape(tokens, -1, 3, size), gradient.reshape(tokens, -1, size), length)
        out, *gradients = (float((x.float() * x.float()).sum()) for x in step())
        times = []
        for _ in range(6):
            synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            synchronize()
            times.append((time.perf_counter() - began) / repeats)
        results["seconds"].append(statistics.median(times[1:]))
        results["squares"].append([out, sum(gradients)])
        results["flops"].append(7 * tokens * length * WIDTH[device])  # seven GEMMs, over half of the scores
    return results


def range_of_rates(run: Run) -> str:
    rates = [flops / seconds / 1e12 for flops, seconds in zip(run["flops"], run["seconds"], strict=True)]
    return f"{min(rates):.3g} to {max(rates):.3g} TFLOP/s"


def disagreements(ours: Run, theirs: Run) -> list[str]:
    if np.allclose(ours["squares"], theirs["squares"], rtol=0.01):
        return []
    return [f"the results' sums of squares differ by {gap(ours, theirs, 'squares'):.2g}"]


def table(device: str, ours: Run | None, theirs: Run | None) -> str:
    sides = {"megac": ours, "cuDNN" if device == "cuda" else "PyTorch": theirs}
    rows = []
    for i, case in enumerate(cases(device)):
        times = [f"{1e3 * run['seconds'][i]:.3f}" if run else "unmeasured" for run in sides.values()]
        rate = f"{ours['flops'][i] / ours['seconds'][i] / 1e12:.3g}" if ours else ""
        rows.append(
            [*case, *times, rate, f"{theirs['seconds'][i] / ours['seconds'][i]:.2f}x" if ours and theirs else ""]
        )
    return report.table(["Head size", "Sequence", *(f"{side}, ms" for side in sides), "megac, TFLOP/s", "Speed"], rows)


def compare(device: str) -> None:
    ours, theirs = run_side(sys.executable, "attention.py", "--device", device, "--side", "megac"), None
    try:
        theirs = run_side(PEER_PYTHON, "attention.py", "--device", device, "--side", "torch")
    finally:
        print(table(device, ours, theirs))
    sys.exit("\n".join(disagreements(ours, theirs)) or None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(TOKENS), default="cuda", help="the CPU has small cases, in fp32")
    parser.add_argument("--side", choices=["megac", "torch"], help="measure one side alone, and print JSON")
    args = parser.parse_args()
    if args.device == "cuda" and args.side != "torch":
        report.need_gpu()
    if args.side:
        print(json.dumps(measure(args.side, args.device)))
    else:
        compare(args.device)


if __name__ == "__main__":
    main()
