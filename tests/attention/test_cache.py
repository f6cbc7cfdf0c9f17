"""Attention over a cache of keys and values."""

import numpy as np
import pytest
from support.attention import assert_accurate, dense_attention, rounding

import megac
from megac import _C, bfloat16, float16, float32

SLOTS = 900
RUNS = {
    "one token": [(0, 700)],
    "one token of each sequence": [(0, 1), (200, 328), (400, 529), (600, 900)],
    "a few tokens in a window": [(10, 300), (11, 301), (12, 302)],
    "prompts": [(0, 30 + t) for t in range(40)] + [(450, 451 + t) for t in range(100)],
}


def draw(rng, runs, heads, dtype):
    groups, per_group, size = heads
    shapes = (len(runs), groups, per_group + 2, size), (SLOTS, groups, 2, size)
    return [rounding(dtype)(rng.normal(size=shape)) for shape in shapes]


def attend(qkv, cache, runs, heads, dtype):
    runs = megac.tensor(np.array(runs, np.int32).T, device="cpu")
    qkv, cache = megac.tensor(qkv.reshape(len(qkv), -1).astype(dtype)), megac.tensor(cache.astype(dtype))
    return _C.attend_cache(qkv, cache, runs, heads).numpy().astype(np.float64).reshape(-1, *heads)


def check(rng, runs, heads, dtype):
    qkv, cache = draw(rng, runs, heads, dtype)
    seen = np.array([(lo <= np.arange(SLOTS)) & (np.arange(SLOTS) < hi) for lo, hi in runs])
    assert_accurate(
        {"out": attend(qkv, cache, runs, heads, dtype)},
        lambda dtype: dense_attention(qkv[:, :, :-2], cache[:, :, :1], cache[:, :, 1:], seen, dtype=dtype),
        dtype,
    )


@pytest.mark.parametrize("kernel", ["cpu", "mma", "hopper"], indirect=True)
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("runs", RUNS)
def test_each_kind_of_step(kernel, dtype, runs, rng):
    check(rng, RUNS[runs], (2, 2, 64), dtype)


@pytest.mark.parametrize("heads", [(3, 1, 8), (1, 9, 80), (2, 19, 128)], ids=str)
def test_each_shape_of_heads(device, heads, rng):
    check(rng, RUNS["one token of each sequence"], heads, float16)


def test_a_token_does_not_depend_on_the_rest_of_the_batch(device, rng):
    runs, heads = RUNS["one token of each sequence"], (1, 4, 64)
    qkv, cache = draw(rng, runs, heads, bfloat16)
    together = attend(qkv, cache, runs, heads, bfloat16)
    cache[:400] = cache[529:] = np.nan
    np.testing.assert_array_equal(attend(qkv[2:3], cache, runs[2:3], heads, bfloat16), together[2:3])


@pytest.mark.parametrize("runs", [[(0, 0)], [(-1, 4)], [(0, SLOTS + 1)], [(2, 5), (1, 6)], [(0, 5), (0, 4)]], ids=str)
def test_runs_outside_the_cache_or_out_of_order_are_refused(runs, rng):
    with pytest.raises(ValueError, match=rf"sees slots \[{runs[-1][0]}, {runs[-1][1]}\) of {SLOTS}"):
        attend(*draw(rng, runs, (1, 1, 8), float32), runs, (1, 1, 8), float32)
