"""Seeded property tests: ops on random shapes and dtypes give what NumPy gives."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import megac

DTYPES = [megac.float32, megac.bfloat16, megac.float16, megac.int64, megac.int32]
OPERATORS = [getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "eq", "ne")]


def random_shape(rng):
    return [int(rng.choice([0, 1, 2, 3, 5], p=[0.04, 0.26, 0.3, 0.2, 0.2])) for _ in range(rng.integers(6))]


def random_pair(rng, shape, dtype, device):
    """An array and a tensor of the same small nonzero integers, on which every dtype's arithmetic is exact."""
    array = np.asarray(rng.integers(1, 9, shape) * rng.choice([-1, 1], shape), np.float64)
    return array, megac.tensor(array, dtype, device)


def assert_same(tensor, array):
    assert tensor.shape == np.shape(array)
    assert_array_equal(tensor.numpy().astype(np.float64), array)


def test_operators_broadcast(device, rng):
    for _ in range(150):
        shape, op = random_shape(rng), rng.choice(OPERATORS)
        shapes = [[size if rng.random() < 0.7 else 1 for size in shape[rng.integers(3) :]] for _ in range(2)]
        (a, x), (b, y) = (random_pair(rng, shape, rng.choice(DTYPES), device) for shape in shapes)
        assert_same(op(x, y), op(a, b))
        assert_same(op(-3, y), op(-3, b))


def random_index(rng, shape):
    def part(size):
        if size and rng.random() < 0.3:
            return int(rng.integers(-size, size))
        return slice(*(rng.choice([None, *range(-6, 7)]) for _ in range(2)), rng.choice([None, 1, 2, 3]))

    index = [part(size) for size in shape]
    first = rng.integers(len(shape) + 1)
    index[first : first + rng.integers(3)] = [...]
    index.insert(rng.integers(len(index) + 1), None)
    return tuple(index)


def test_indexing_reads_and_writes(device, rng):
    for _ in range(150):
        array, tensor = random_pair(rng, random_shape(rng), rng.choice(DTYPES), device)
        index = random_index(rng, array.shape)
        assert_same(tensor[index], array[index])
        tensor[index], array[index] = -tensor[index], -array[index]
        assert_same(tensor, array)


def test_assignment_by_array_indices_matches_numpy(device, rng):
    array, tensor = random_pair(rng, (4, 5), megac.float32, device)
    for key, value in [(array > 2, 0.5), ([3, -4], np.arange(5.0)), ((slice(1, 3), [4, 0]), [[7.0], [8.0]])]:
        tensor[megac.tensor(key) if isinstance(key, np.ndarray) else key], array[key] = value, value
        assert_same(tensor, array)


def test_an_augmented_assignment_changes_a_leaf_in_place_only_under_no_grad():
    weight = alias = megac.ones(2, requires_grad=True)
    with megac.no_grad():
        alias -= 3
    assert alias is weight
    alias *= weight
    alias.sum().backward()
    assert weight.tolist() == [-2, -2] and weight.grad.tolist() == [-4, -4]


def test_permutations_and_reductions(device, rng):
    for _ in range(60):
        array, tensor = random_pair(rng, [*random_shape(rng), 4], rng.choice(DTYPES), device)
        order, axis = rng.permutation(array.ndim).tolist(), int(rng.integers(-array.ndim, array.ndim))
        array, tensor = array.transpose(order), tensor.permute(order)
        assert_same(tensor.sum(axis, keepdim=True), array.sum(axis, keepdims=True))
        assert_same((tensor > 6).any(axis), (array > 6).any(axis))
        assert_same((tensor > -6).all(axis), (array > -6).all(axis))
        if array.size:
            assert_same(tensor.amin(axis), array.min(axis))
            assert_same(tensor.argmax(axis), array.argmax(axis))


@pytest.mark.parametrize("dtype", [megac.bfloat16, megac.float16], ids=str)
def test_every_16_bit_number_converts_both_ways_and_ties_go_to_even(device, dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = numbers.astype(np.float32)
    assert_array_equal(megac.tensor(numbers).float().numpy(), wide)
    with np.errstate(all="ignore"):
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        values = np.concatenate(
            [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([65520, 3e38])]
        )
        assert_array_equal(
            megac.tensor(values).to(dtype).numpy().astype(np.float32), values.astype(dtype).astype(np.float32)
        )


@pytest.mark.parametrize(
    "result, dtype",
    [
        (lambda: megac.ones(2).bfloat16() * 2.5, megac.bfloat16),
        (lambda: megac.ones(2).bfloat16() * megac.tensor(2.5), megac.bfloat16),
        (lambda: megac.ones(2).bfloat16() * megac.ones(2).half(), megac.float32),
        (lambda: megac.ones(2).half() * megac.arange(2), megac.float16),
        (lambda: megac.arange(2).int() + 1, megac.int32),
        (lambda: megac.arange(2) / 2, megac.float32),
        (lambda: (megac.arange(2) > 0).sum(), megac.int64),
    ],
)
def test_types_promote_as_in_pytorch(result, dtype):
    assert result().dtype == dtype


def test_max_and_min_propagate_nan_and_long_sums_stay_accurate(device):
    x = megac.tensor(np.where(np.arange(3000) == 1234, np.nan, 1))
    assert np.isnan([x.max().item(), x.min().item(), x.maximum(0).sum().item()]).all()
    assert x.argmax().item() == 1234
    assert_allclose(megac.full([300_000], 0.1).sum().item(), 30_000, rtol=2e-6)


def test_the_loss_is_stable_for_extreme_logits(device):
    logits = megac.tensor([[1e4, -1e4, 0], [-1e4, -np.inf, -1e4], [np.nan, 0, 0], [np.inf, 0, 0]])
    losses = megac.nn.functional.cross_entropy(logits, [1, 0, 1, 1], reduction="none").numpy()
    assert_allclose(losses[:2], [2e4, np.log(2)], rtol=1e-3)
    assert not np.isfinite(losses[2:]).any()
