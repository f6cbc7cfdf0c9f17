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
from sides import PEER_PYTHON, SideFailed, run_side

TARGET = 0.9
# Each case has this many tokens of this many channels, however they are cut into sequences and heads.
TOKENS, WIDTH = {"cuda": 16384, "cpu": 1024}, {"cuda": 2048, "cpu": 256}
LENGTHS = {"cuda": (1024, 2048, 4096, 8192), "cpu": (256, 1024)}
REPEATS = {"cuda": 20, "cpu": 1}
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
            out = _C.attention(qkv, batch, (heads, 1, size))
            out.backward(d_out)
            return out.detach(), qkv.grad

        return step

    return prepare, _C.synchronize


def torch_side(device: str) -> tuple[Callable[[Array, Array, int], Step], Callable[[], None]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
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


def measure(side: str, device: str) -> dict[str, list[Any]]:
    """Each case's median seconds, and the sums of squares of its output and of its gradients."""
    prepare, synchronize = (megac_side if side == "megac" else torch_side)(device)
    tokens, repeats = TOKENS[device], REPEATS[device]
    rng = np.random.default_rng(0)
    inputs, gradient = (rng.standard_normal(parts * tokens * WIDTH[device], np.float32) for parts in (3, 1))
    results: dict[str, list[Any]] = {"seconds": [], "squares": []}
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
    return results


def compare(device: str) -> None:
    ours = run_side(sys.executable, "attention.py", "--device", device, "--side", "megac")
    theirs = run_side(PEER_PYTHON, "attention.py", "--device", device, "--side", "torch")
    peer = "cuDNN" if device == "cuda" else "PyTorch"
    print(f"| Head size | Sequence | megac ms | {peer} ms | megac TFLOP/s | Ratio (target {TARGET} on a GPU) |")
    print("|--:|--:|--:|--:|--:|--:|")
    for (size, length), mine, other in zip(cases(device), ours["seconds"], theirs["seconds"], strict=True):
        flops = 7 * TOKENS[device] * length * WIDTH[device]  # seven products, over half of the scores
        cells = f"{mine * 1e3:.3f} | {other * 1e3:.3f} | {flops / mine / 1e12:.3g} | {other / mine:.2f}"
        print(f"| {size} | {length} | {cells} |")
    if not np.allclose(ours["squares"], theirs["squares"], rtol=0.01):
        sys.exit(f"the results differ: their sums of squares are {ours['squares']} and {theirs['squares']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(TOKENS), default="cuda", help="the CPU has small cases, in fp32")
    parser.add_argument("--side", choices=["megac", "torch"], help="measure one side alone, and print JSON")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args.side, args.device)))
        return
    if args.device == "cuda":
        report.need_gpu()
    try:
        compare(args.device)
    except SideFailed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
