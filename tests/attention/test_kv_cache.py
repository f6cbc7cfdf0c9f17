"""Attention over a KV cache: the write of the new keys and values, prefill and decode."""

import numpy as np
import pytest
from support.attention import assert_accurate, dense_attention, rounding

import megac
from megac import _C, bfloat16, float16, float32

SLOTS = 900
# Each query's range of slots. Its own key and value go to the last of them.
RANGES = {
    "one token": [(0, 700)],
    "one token of each sequence": [(0, 1), (200, 328), (400, 529), (600, 900)],
    "a few tokens in a window": [(10, 300), (11, 301), (12, 302)],
    "prompts": [(0, 30 + t) for t in range(40)] + [(450, 451 + t) for t in range(100)],
}


def draw(rng, ranges, heads, dtype):
    """q, k, v and the two caches, for heads = (groups, heads in a group, qk_size, v_size)."""
    groups, per_group, *sizes = heads
    shapes = [(rows, groups, size) for rows in (len(ranges), SLOTS) for size in sizes]
    return [rounding(dtype)(rng.normal(size=shape)) for shape in [(len(ranges), groups * per_group, sizes[0]), *shapes]]


def batch_of(ranges):
    batch = megac.Batch(1, len(ranges))
    batch.set_kv_cache_ranges(np.array(ranges).T, True)
    return batch


def attend(arrays, ranges, dtype, scale=None):
    """The output, and the two caches afterwards."""
    q, k, v, *caches = (megac.tensor(array.astype(dtype)) for array in arrays)
    out = _C.attention_with_kv_cache(q, k, v, batch_of(ranges), *caches, scale)
    return [tensor.numpy().astype(np.float64) for tensor in (out, *caches)]


def check(rng, ranges, heads, dtype, scale=None):
    q, k, v, k_cache, v_cache = arrays = draw(rng, ranges, heads, dtype)
    out, *caches = attend(arrays, ranges, dtype, scale)
    own_slots = [hi - 1 for _, hi in ranges]
    k_cache[own_slots], v_cache[own_slots] = k, v
    np.testing.assert_equal(caches, [k_cache, v_cache])
    seen = np.array([(lo <= np.arange(SLOTS)) & (np.arange(SLOTS) < hi) for lo, hi in ranges])
    inputs = q.reshape(len(q), *heads[:3]), k_cache[:, :, None], v_cache[:, :, None]
    assert_accurate(
        {"out": out.reshape(len(q), *heads[:2], -1)},
        lambda dtype: dense_attention(*inputs, seen, dtype=dtype, scale=scale),
        dtype,
    )


@pytest.mark.parametrize("kernel", ["cpu", "mma", "hopper"], indirect=True)
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("ranges", RANGES)
def test_prefill_and_decode_match_the_definition(kernel, dtype, ranges, rng):
    check(rng, RANGES[ranges], (2, 2, 64, 64), dtype)


@pytest.mark.parametrize("heads", [(3, 1, 8, 8), (1, 9, 80, 80), (2, 19, 128, 128)], ids=str)
def test_decode_with_each_shape_of_heads(device, heads, rng):
    check(rng, RANGES["one token of each sequence"], heads, float16)


@pytest.mark.parametrize(
    "heads, dtype, scale",
    [
        ((1, 3, 192, 128), bfloat16, 0.13),
        ((1, 2, 256, 256), float16, 0.1),
        ((2, 2, 24, 72), float16, 0.3),
        ((1, 2, 72, 8), bfloat16, -0.2),
        ((2, 3, 5, 37), float32, 0.7),
        ((2, 3, 37, 5), float32, 0.1),
    ],
    ids=str,
)
def test_decode_with_a_value_size_and_a_scale(device, heads, dtype, scale, rng):
    check(rng, [(0, 1), (200, 333)], heads, dtype, scale)


def test_decode_is_batch_invariant(device, rng):
    ranges = RANGES["one token of each sequence"]
    *qkv, k_cache, v_cache = arrays = draw(rng, ranges, (1, 4, 64, 64), bfloat16)
    together = attend(arrays, ranges, bfloat16)[0]
    for cache in (k_cache, v_cache):
        cache[:400] = cache[529:] = np.nan
    alone = attend([*(x[2:3] for x in qkv), k_cache, v_cache], ranges[2:3], bfloat16)[0]
    np.testing.assert_array_equal(alone, together[2:3])


@pytest.mark.parametrize("ranges", [[(0, 0)], [(-1, 4)], [(0, SLOTS + 1)], [(2, 5), (1, 6)], [(0, 5), (0, 4)]], ids=str)
def test_ranges_outside_the_cache_or_out_of_order_are_refused(ranges, rng):
    with pytest.raises(ValueError, match=rf"sees slots \[{ranges[-1][0]}, {ranges[-1][1]}\) of {SLOTS}"):
        attend(draw(rng, ranges, (1, 1, 8, 8), float32), ranges, float32)


def test_a_cache_that_does_not_fit_and_a_gradient_are_refused():
    q, v, batch = megac.zeros(1, 2, 8), megac.zeros(1, 2, 4), batch_of([(0, 3)])
    k_cache, v_cache = megac.zeros(5, 2, 8), megac.zeros(5, 2, 4)
    with pytest.raises(ValueError, match=r"the key cache has shape \[5, 2, 4\], expected \[5, 2, 8\]"):
        _C.attention_with_kv_cache(q, q, v, batch, v_cache, v_cache)
    with pytest.raises(ValueError, match=r"the value cache has shape \[2, 2, 4\], expected \[5, 2, 4\]"):
        _C.attention_with_kv_cache(q, q, v, batch, k_cache, v_cache[:2])
    with pytest.raises(RuntimeError, match="the batch has no slots"):
        _C.attention_with_kv_cache(q, q, v, megac.Batch(1, 1), k_cache, v_cache)
    with pytest.raises(RuntimeError, match="no gradient flows through a KV cache"):
        _C.attention_with_kv_cache(q, q, v.requires_grad_(), batch, k_cache, v_cache)
