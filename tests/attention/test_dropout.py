"""The statistics of attention's dropout mask, and the mask itself as each kernel applies it."""

import numpy as np
import pytest
from support.attention import FIRST_HEAD, SITE, Mask, causal, dropout_factors

import megac
from megac import _C, bfloat16


def assert_like_independent_draws(counts, draws, p):
    """Each count is of `draws` draws. Their mean and variance are binomial, within five standard errors."""
    z = ((counts - draws * p) / np.sqrt(draws * p * (1 - p))).ravel()
    assert abs(z.mean()) < 5 / np.sqrt(z.size)
    assert abs(z.var() - 1) < 5 * np.sqrt(2 / z.size)


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5])
def test_scores_are_dropped_independently_with_the_probability_asked_for(p):
    dropped = dropout_factors(causal(1, 1024), 2, p) == 0
    for axis in (1, 2):
        assert_like_independent_draws(dropped.sum(axis), 1024, p)
    neighbors = {
        "keys": (dropped[:, :, ::2], dropped[:, :, 1::2]),
        "queries": (dropped[:, ::2], dropped[:, 1::2]),
        "heads": (dropped[0], dropped[1]),
    }
    for first, second in neighbors.values():
        differ = first ^ second
        for axis in (-1, -2):
            assert_like_independent_draws(differ.sum(axis), differ.shape[axis], 2 * p * (1 - p))
    # The draw multiplies a row's hash by a column's, so a correlation would show in the corners of rectangles.
    corners = np.logical_xor.reduce([dropped[:, i::2, j::2] for i in (0, 1) for j in (0, 1)])
    assert_like_independent_draws(corners.sum(-1), 512, (1 - (1 - 2 * p) ** 4) / 2)


def ragged(rng):
    """Holes, and documents that start at odd tokens: neither tiles nor pairs of keys line up with the columns."""
    starts = np.repeat([0, 37, 170], [37, 133, 30])
    return Mask(2, 200, {"keep": rng.random((2, 200)) < 0.8, "lo": np.stack([starts, 0 * starts])})


@pytest.mark.parametrize("kernel", ["cpu", "mma", "hopper"], indirect=True)
@pytest.mark.parametrize("legacy_mask", [False, True])
def test_each_kernel_drops_exactly_the_scores_of_the_definition(kernel, legacy_mask, rng):
    """With equal scores, a channel of the output counts the kept keys whose value has a 1 there. So does dv."""
    mask, size = ragged(rng), 64
    tokens = len(mask.coords()[0])
    ones = np.eye(size)[np.arange(tokens) % size]
    qkv = megac.tensor(np.hstack([0 * ones, 0 * ones, ones]).astype(bfloat16)).requires_grad_()
    out = _C.fused_qkv_attention(qkv, mask.batch(), (1, 1, size), 0.5, SITE, FIRST_HEAD, legacy_mask=legacy_mask)
    out.backward(megac.tensor(ones.astype(bfloat16)))
    seen = mask.seen()
    weights = seen / seen.sum(1, keepdims=True) * dropout_factors(mask, 1, 0.5, legacy_mask)[0]
    np.testing.assert_allclose(out.numpy().astype(float), weights @ ones, rtol=2**-7)
    np.testing.assert_allclose(qkv.grad.numpy().astype(float)[:, -size:], weights.T @ ones, rtol=2**-7)
