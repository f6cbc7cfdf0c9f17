"""Soft-capped scores in every attention kernel."""

import numpy as np
import pytest
from support.attention import Problem, assert_accurate, causal, dense_attention, documents, rounding, split

import megac
from megac import _C, bfloat16, float16, float32

CASES = [
    ("cpu", float32, 20, 0.0),
    ("cpu", bfloat16, 64, 0.2),
    ("plain", float32, 5, 0.2),
    ("mma", bfloat16, 32, 0.2),
    ("mma", float16, 96, 0.0),
    ("hopper", bfloat16, 64, 0.0),
    *(pytest.param("hopper", float16, size, 0.2, marks=pytest.mark.long) for size in (128, 192, 256)),
]


@pytest.mark.parametrize("kernel, dtype, size, p", CASES, indirect=["kernel"], ids=str)
def test_values_and_gradients_match_the_definition(kernel, dtype, size, p, rng):
    mask = documents(1, 280, 9) if kernel == "cpu" else documents(1, 70, 9)
    Problem(rng, mask, (1, 2, size), dtype, p, spread=1.5, softcap=2.0).check()


@pytest.mark.parametrize("softcap", [1e-3, 50, 1e6])
def test_small_and_large_caps_are_accurate(device, softcap, rng):
    Problem(rng, causal(1, 20), (1, 1, 8), float32, spread=2, softcap=softcap).check()


@pytest.mark.parametrize("dtype, size", [(float32, 8), (bfloat16, 64), (bfloat16, 256)], ids=str)
def test_decode_matches_the_definition(device, dtype, size, rng):
    layer, batch, keys = _C.Attention(), megac.Batch(1, 1), 150
    layer.groups, layer.heads_per_group, layer.head_size, layer.softcap, layer.softmax_scale = 1, 2, size, 2.0, 0.3
    qkv = rounding(dtype)(rng.normal(size=(keys, 1, 4, size)))
    layer.cache = megac.tensor(qkv[:, :, 2:].astype(dtype))
    batch.set_kv_cache_ranges([[0], [keys]], True)
    out = layer._attend(megac.tensor(qkv[-1:].reshape(1, -1).astype(dtype)), batch).numpy().astype(np.float64)
    (q, k, v), seen = split(qkv), np.ones((1, keys), bool)
    assert_accurate(
        {"out": out.reshape(1, 1, 2, size)},
        lambda dtype: dense_attention(q[-1:], k, v, seen, dtype=dtype, scale=0.3, softcap=2.0),
        dtype,
    )


@pytest.mark.parametrize("softcap", [-1, np.inf, np.nan])
def test_a_cap_that_is_not_a_positive_number_is_refused(softcap, rng):
    with pytest.raises(ValueError, match="the soft cap is"):
        Problem(rng, causal(1, 2), (1, 1, 8), float32, softcap=softcap).run()
