"""Attention's backward pass, whose blocks add to dQ in a fixed order: its time under each tile schedule.

Fails unless every order, and each of many repeats, gives the same gradient.
"""

import os
import sys
from collections.abc import Callable
from statistics import median

import report
from workload import REHEARSAL

import megac
from megac import _C
from megac.training.profiler import record_spans

# Sequences, their length, and (groups, heads in a group, head size): GPT-2, Llama, the hybrid, and a rank's few heads.
CASES = [(64, 1024, (12, 1, 64)), (4, 4096, (4, 4, 128)), (4, 4096, (8, 2, 64)), (4, 4096, (4, 1, 128))]
ROUNDS, REPEATS = 15, 1000
if REHEARSAL:
    CASES, ROUNDS, REPEATS = [(2, 256, (1, 2, 64))], 1, 3
ORDERS = {"By default": "", "By heads": "heads", "Sections of 16 MB": "16", "Of 64 MB": "64"}
VARIABLE = "MEGAC_CUDA_ATTENTION_ORDER"  # which each call reads


def gradient_of(sequences: int, length: int, heads: tuple[int, int, int]) -> Callable[[], megac.Tensor]:
    (groups, per_group, size), batch = heads, megac.Batch(sequences, length)
    qkv, d_out = (
        megac.zeros(sequences * length, groups * count * size).normal_().bfloat16()
        for count in (per_group + 2, per_group)
    )
    qkv.requires_grad_()

    def gradient() -> megac.Tensor:
        qkv.grad = None
        _C.fused_qkv_attention(qkv, batch, heads).backward(d_out)
        return qkv.grad

    return gradient


def measure(gradient: Callable[[], megac.Tensor]) -> tuple[list[float], int]:
    """Each order's median seconds, and how many gradients differ from the first."""
    first, times, differing = gradient(), {order: [] for order in ORDERS.values()}, 0
    for order in list(times) * ROUNDS + [""] * REPEATS:
        os.environ[VARIABLE] = order
        with record_spans() as spans:
            found = gradient()
        times[order] += [span.seconds for span in spans if span.name == "attention backward"]
        differing += float((found - first).abs().sum(0).sum()) != 0
    return [median(seconds[:ROUNDS]) for seconds in times.values()], differing


def main() -> str | None:
    report.need_gpu()
    megac.set_device("cuda")
    print(
        report.table(
            ["Batch", "Groups x heads x size", *(f"{name}, ms" for name in ORDERS), "Gradients that differ"], []
        )
    )
    total = 0
    for sequences, length, heads in CASES:
        seconds, differing = measure(gradient_of(sequences, length, heads))
        cells = *(f"{1e3 * each:.3f}" for each in seconds), f"{differing} of {REPEATS + ROUNDS * len(ORDERS):,}"
        print(report.row([f"{sequences} x {length}", " x ".join(map(str, heads)), *cells]))
        total += differing
    return "attention's gradients do not repeat" if total else None


if __name__ == "__main__":
    sys.exit(main())
