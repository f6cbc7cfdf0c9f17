"""The CPU's GEMM, at sizes on both sides of each tile boundary."""

import numpy as np
import pytest

import megac
from megac.nn import functional

SIDES = [1, 2, 3, 4, 5, 6, 7, 11, 15, 16, 17, 31, 48, 64, 65, 97, 130, 257]


def small_integers(rng, dtype, *shape):
    """An array and a tensor of integers so small that every sum of their products is exact in fp32."""
    array = rng.integers(-4, 5, shape).astype(np.float64)
    return array, megac.tensor(array, dtype, requires_grad=True)


def check_linear(rng, dtype, m, n, k):
    """A linear layer and its two gradients are the three layouts of a GEMM. The second pass accumulates."""
    (x, x_), (w, w_), (b, b_), (g, g_) = (
        small_integers(rng, dtype, *shape) for shape in [(m, k), (n, k), (n,), (m, n)]
    )
    for _ in range(2):
        y = functional.linear(x_, w_, b_)
        y.backward(g_.detach())
    expected = [(x @ w.T + b).astype(dtype), 2 * (g @ w).astype(dtype).astype(np.float64), 2 * g.T @ x]
    for found, value in zip((y, x_.grad, w_.grad), expected, strict=True):
        assert np.array_equal(found.numpy(), value), (m, n, k)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16], ids=str)
def test_gemms_of_small_integers_are_exact(rng, dtype):
    for sides in rng.choice(SIDES, (80, 3)):
        check_linear(rng, dtype, *sides)
    for sides in [(1031, 70, 9), (9, 1031, 70), (70, 9, 1031), (520, 520, 520), (3, 70, 1040)]:
        check_linear(rng, dtype, *sides)
    # Two tiles down; the weight gradient's wide tiles; AMX's tiles with more than one pass over k.
    for sides in [(2200, 20, 30), (530, 100, 1100), (1040, 270, 1030)]:
        check_linear(rng, dtype, *sides)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_the_skinny_gemm_is_batch_invariant(rng, dtype):
    x, weight = megac.tensor(rng.normal(size=(16, 200)), dtype), megac.tensor(rng.normal(size=(50, 200)), dtype)
    together = functional.linear(x, weight)
    for first in range(16):
        assert megac.equal(functional.linear(x[first:], weight), together[first:])


@pytest.mark.parametrize("rows", [3, 20])
def test_nan_stays_in_its_row_and_column(rows):
    x, weight = megac.ones(rows, 7).bfloat16(), megac.ones(9, 7).bfloat16()
    x[1, 0] = weight[1, 0] = np.nan
    found = megac.isnan(functional.linear(x, weight)).numpy()
    np.testing.assert_array_equal(found, (np.arange(rows)[:, None] == 1) | (np.arange(9) == 1))
