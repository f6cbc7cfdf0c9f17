"""Seeded property tests: attention equals its definition under any mask of key ranges, for any heads."""

import numpy as np
import pytest
from support.attention import Mask, Problem

from megac import bfloat16, float32


def random_mask(rng, longest):
    """Each end of a key range stays or jumps, so there are documents, prefixes, windows and overlaps of them."""
    samples, columns = map(int, rng.integers([1, 8], [4, longest]))
    column, jumps = np.arange(columns), rng.random((2, samples, columns)) < rng.choice([0.01, 0.1, 0.9], (2, 1, 1))
    behind, ahead = rng.integers(rng.choice([1, 5, columns], (2, 1, 1)), size=jumps.shape)
    lo = np.maximum.accumulate(np.where(jumps[0], column - behind, 0).clip(0), axis=1)
    hi = np.maximum.accumulate(column + 1 + jumps[1] * ahead, axis=1).clip(0, columns)
    keep = rng.random((samples, columns)) < rng.choice([0.5, 1])
    lo[0, :2], keep[0, :2] = 0, True  # some query has two keys, so no gradient is all rounding
    return Mask(samples, columns, {"lo": lo, "hi": hi, "keep": keep})


@pytest.mark.parametrize(
    "kernel, dtype, longest, count",
    [("cpu", float32, 200, 40), ("plain", float32, 20, 4), ("mma", bfloat16, 150, 4), ("hopper", bfloat16, 150, 4)],
    indirect=["kernel"],
    ids=str,
)
def test_any_mask_heads_and_dropout(kernel, dtype, longest, count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        groups, per_group, size = map(int, rng.integers(1, [3, 3, 17]))
        heads = groups, per_group, size if dtype == float32 else 8 * size
        Problem(rng, random_mask(rng, longest), heads, dtype, p=rng.choice([0, 0.3])).check()
