"""Repeats attention's forward and backward passes, whose blocks add to dQ in turns. Fails unless the bits repeat."""

import sys

import report
from workload import REHEARSAL

import megac
from megac import _C

REPEATS = 3 if REHEARSAL else 1000
# Sequences, their length, and (groups, heads in a group, head size). With few heads, the turns come closest together.
CASES = [(16, 1024, (12, 1, 64)), (2, 4096, (4, 4, 128)), (1, 8192, (2, 1, 128))]


def differing_repeats(sequences: int, length: int, heads: tuple[int, int, int]) -> int:
    (groups, per_group, size), batch = heads, megac.Batch(sequences, length)
    qkv, d_out = (
        megac.zeros(sequences * length, groups * count * size).normal_().bfloat16()
        for count in (per_group + 2, per_group)
    )
    qkv.requires_grad_()

    def gradient() -> megac.Tensor:
        qkv.grad = None
        _C.attention(qkv, batch, heads).backward(d_out)
        return qkv.grad

    first = gradient()
    return sum(bool((gradient() != first).any(1).any()) for _ in range(REPEATS))


def main() -> str | None:
    report.need_gpu()
    megac.set_device("cuda")
    print(report.table(["Batch", "Groups x heads x size", "Repeats", "That differ"], []))
    total = 0
    for sequences, length, heads in [(1, 300, (1, 2, 64))] if REHEARSAL else CASES:
        total += (differing := differing_repeats(sequences, length, heads))
        print(report.row([f"{sequences} x {length}", " x ".join(map(str, heads)), REPEATS, differing]))
    return "attention's gradients do not repeat" if total else None


if __name__ == "__main__":
    sys.exit(main())
