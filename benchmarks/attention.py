"""Causal attention, forward plus backward, beside PyTorch's cuDNN attention. Fails if their results disagree."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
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
# The sizes of a query or key head and of a value head, by whether they are wide. Only the others have a target.
HEADS = {False: ((64, 64), (128, 128)), True: ((192, 128), (256, 256))}
REPEATS = {"cuda": 20, "cpu": 1}
if REHEARSAL:
    TOKENS["cuda"], WIDTH["cuda"], LENGTHS["cuda"], REPEATS["cuda"] = 256, 128, (256,), 1
Run = dict[str, list[Any]]  # a side's figures for each case
Array = NDArray[np.float32]
Step = Callable[[], tuple[Any, ...]]  # returns its results
# Makes a step from q, k, v and d_out, each [tokens, heads, size], and the length of a sequence.
Prepare = Callable[[list[Array], int], Step]


def cases(device: str, wide: bool) -> list[tuple[int, int, int]]:
    return [(*sizes, length) for sizes in HEADS[wide] for length in LENGTHS[device]]


def megac_side(device: str, wide: bool) -> tuple[Prepare, Callable[[], None]]:
    import megac
    from megac import _C

    megac.set_device(device)
    dtype = megac.bfloat16 if device == "cuda" else megac.float32

    def prepare(arrays: list[Array], length: int) -> Step:
        tokens, heads, size = arrays[0].shape
        inputs = arrays[:3] if wide else [np.stack(arrays[:3], 2).reshape(tokens, -1)]
        leaves = [megac.tensor(x).to(dtype).requires_grad_() for x in inputs]
        d_out, batch = megac.tensor(arrays[3].reshape(tokens, -1)).to(dtype), megac.Batch(tokens // length, length)

        def step() -> tuple[Any, ...]:
            for leaf in leaves:
                leaf.grad = None
            if wide:
                out = _C.attention(leaves[0], leaves[1], leaves[2], batch)
            else:
                out = _C.fused_qkv_attention(leaves[0], batch, (heads, 1, size))
            out.backward(d_out)
            return out.detach(), *(leaf.grad for leaf in leaves)

        return step

    return prepare, _C.synchronize


def torch_side(device: str, wide: bool) -> tuple[Prepare, Callable[[], None]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    device = "cpu" if REHEARSAL else device
    backend = SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION

    def prepare(arrays: list[Array], length: int) -> Step:
        # Three leaves, so that the peer is not charged for gathering their gradients into one array.
        q, k, v, d_out = (
            torch.tensor(x).to(device, dtype).contiguous().unflatten(0, (-1, length)).transpose(1, 2) for x in arrays
        )
        leaves = [x.requires_grad_() for x in (q, k, v)]

        def step() -> tuple[Any, ...]:
            with nullcontext() if wide else sdpa_kernel(backend):
                out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

        return step

    return prepare, torch.get_device_module(device).synchronize


def measure(side: str, device: str, wide: bool) -> Run:
    """Each case's median seconds, and the sums of squares of its output and of its gradients."""
    prepare, synchronize = (megac_side if side == "megac" else torch_side)(device, wide)
    tokens, repeats = TOKENS[device], REPEATS[device]
    rng = np.random.default_rng(0)
    results: Run = {"seconds": [], "squares": [], "flops": []}
    for qk_size, v_size, length in cases(device, wide):
        heads = max(WIDTH[device] // v_size, 1)
        shapes = [(tokens, heads, size) for size in (qk_size, qk_size, v_size, v_size)]
        step = prepare([rng.standard_normal(shape, np.float32) for shape in shapes], length)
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
        results["flops"].append(tokens * length * heads * (4 * qk_size + 3 * v_size))  # seven GEMMs, half masked
    return results


def range_of_rates(run: Run) -> str:
    rates = [flops / seconds / 1e12 for flops, seconds in zip(run["flops"], run["seconds"], strict=True)]
    return f"{min(rates):.3g} to {max(rates):.3g} TFLOP/s"


def disagreements(ours: Run, theirs: Run) -> list[str]:
    if np.allclose(ours["squares"], theirs["squares"], rtol=0.01):
        return []
    return [f"the results' sums of squares differ by {gap(ours, theirs, 'squares'):.2g}"]


def table(device: str, ours: Run | None, theirs: Run | None, wide: bool = False) -> str:
    sides = {"megac": ours, "cuDNN" if device == "cuda" and not wide else "PyTorch": theirs}
    rows = []
    for i, (qk_size, v_size, length) in enumerate(cases(device, wide)):
        case = qk_size if qk_size == v_size else f"{qk_size}, values {v_size}", length
        times = [f"{1e3 * run['seconds'][i]:.3f}" if run else "unmeasured" for run in sides.values()]
        rate = f"{ours['flops'][i] / ours['seconds'][i] / 1e12:.3g}" if ours else ""
        rows.append(
            [*case, *times, rate, f"{theirs['seconds'][i] / ours['seconds'][i]:.2f}x" if ours and theirs else ""]
        )
    return report.table(["Head size", "Sequence", *(f"{side}, ms" for side in sides), "megac, TFLOP/s", "Speed"], rows)


def compare(device: str, wide: bool) -> None:
    flags = ["--device", device, "wide" if wide else "target"]
    ours, theirs = run_side(sys.executable, "attention.py", *flags, "--side", "megac"), None
    try:
        theirs = run_side(PEER_PYTHON, "attention.py", *flags, "--side", "torch")
    finally:
        print(table(device, ours, theirs, wide))
    sys.exit("\n".join(disagreements(ours, theirs)) or None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(TOKENS), default="cuda", help="the CPU has small cases, in fp32")
    parser.add_argument("--side", choices=["megac", "torch"], help="measure one side alone, and print JSON")
    parser.add_argument("heads", nargs="?", choices=["target", "wide"], help="wide: 192 with values of 128, and 256")
    args = parser.parse_args()
    if args.device == "cuda" and args.side != "torch":
        report.need_gpu()
    if args.side:
        print(json.dumps(measure(args.side, args.device, args.heads == "wide")))
    else:
        compare(args.device, args.heads == "wide")


if __name__ == "__main__":
    main()
