"""The general tensor ops without PyTorch. tests/parity/test_tensor_ops.py compares the same expressions with its."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.tensor_ops import ARRAYS, EXPRESSIONS, assert_same, evaluate, values_and_gradients

import megac
from megac import nn
from megac.testing import check_gradients

TENSORS = {name: megac.tensor(array) for name, array in ARRAYS.items()}


@pytest.mark.parametrize("expression", [each for each in EXPRESSIONS if "detach" not in each])
def test_gradients_match_finite_differences(expression):
    names = [name for name in ARRAYS if name in compile(f"({expression},)", "", "eval").co_names]

    def function(*inputs):
        tensors = dict(zip(names, map(megac.as_tensor, inputs), strict=True))
        return tuple(x.flatten() for x in evaluate(expression, megac, tensors) if x.dtype == megac.float32)

    if any(ARRAYS[name].dtype == np.float32 for name in names) and function(*(ARRAYS[name] for name in names)):
        check_gradients(function, *(ARRAYS[name] for name in names))


def test_the_gpu_gives_the_cpus_values_and_gradients(cuda):
    found = [values_and_gradients(expression, megac) for expression in EXPRESSIONS]
    megac.set_device("cpu")
    for expression, arrays in zip(EXPRESSIONS, found, strict=True):
        assert_same(arrays, values_and_gradients(expression, megac))


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16, megac.int64, megac.int32, megac.bool])
@pytest.mark.parametrize("shape", [(3, 1), (2, 4), (3, 37), (1, 300), (0, 5), (2, 0)])
def test_sorting_is_stable_and_puts_nan_last(device, rng, dtype, shape):
    is_float = dtype in (megac.float32, megac.bfloat16, megac.float16)
    pool = [-np.inf, -2.5, -0.0, 0.0, 1.0, 3.0, np.inf, np.nan, -np.nan] if is_float else [-(2**30) - 1, -(2**30), 0, 7]
    x = megac.tensor(rng.choice(pool, shape), dtype, device)
    ranks = np.nan_to_num(x.numpy().astype(np.float64), nan=2e10, posinf=1e10, neginf=-1e10)
    assert_array_equal(x.argsort().numpy(), np.argsort(ranks, kind="stable"))
    assert_array_equal(x.argsort(descending=True).numpy(), np.argsort(-ranks, kind="stable"))


def test_values_match_numpy():
    x, y, ids = (ARRAYS[name] for name in ("x", "y", "ids"))
    sums = x.copy()
    np.add.at(sums, ids, y)
    for expression, expected in {
        "x.topk(2).values": np.sort(x)[:, :-3:-1],
        "x.cumsum(1)": x.cumsum(1),
        "x.index_add(0, ids, y)": sums,
        "x.scatter_add(0, ids[:, None].expand(5, 7), y)": sums,
        "F.one_hot(ids)": np.eye(4)[ids],
        "x.std(0)": x.std(0, ddof=1),
        "x.roll(2, 1)": np.roll(x, 2, 1),
        "F.pad(x, (1, 2))": np.pad(x, ((0, 0), (1, 2))),
        "F.conv1d(x[:1], y[None, :1, :3])": np.correlate(x[0], y[0, :3])[None],
        "F.softplus(x)": np.logaddexp(0, x),
        "m.einsum('ij,kj->ki', x, y)": y @ x.T,
        "L.norm(x, 2)": np.linalg.norm(x, 2),
    }.items():
        assert_allclose(evaluate(expression, megac, TENSORS)[0].numpy(), expected, atol=1e-5, err_msg=expression)


def test_16_bit_values_are_summed_in_fp32_and_keep_their_dtype():
    ones = megac.ones(1024, dtype=megac.bfloat16)
    sums = ones.cumsum(0)[-1], ones[:1].index_add(0, np.zeros(1023, int), ones[1:]), ones.norm() ** 2
    assert [(each.item(), each.dtype) for each in sums] == [(1024, megac.bfloat16)] * 3


def test_draws_have_their_distribution_and_follow_the_seed(device):
    def draws():
        megac.manual_seed(5)
        weights = megac.tensor([[1.0, 0.0, 3.0], [0.0, 2.0, 2.0]])
        return (
            megac.randint(2, 6, (4000,)),
            megac.randint(4, (9,)),
            weights.multinomial(4000, True),
            weights.multinomial(2),
        )

    integers, few, with_replacement, without = first = draws()
    assert all(map(megac.equal, first, draws())) and not megac.equal(few, integers[:9] - 2)
    assert_allclose(integers.bincount().numpy() / 4000, [0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.03)
    assert_allclose(
        [row.bincount().numpy() / 4000 for row in with_replacement], [[0.25, 0, 0.75], [0, 0.5, 0.5]], atol=0.03
    )
    assert without.sort().values.tolist() == [[0, 2], [1, 2]]


def test_an_in_place_op_updates_a_parameter_only_under_no_grad():
    weight = nn.Parameter([1.0, -2.0])
    with pytest.raises(RuntimeError, match="mul_ has no gradient"):
        weight.mul_(2)
    with megac.no_grad():
        assert weight.add_(weight.sign(), alpha=-0.5) is weight
    assert weight.tolist() == [0.5, -1.5]


def test_a_module_dict_names_its_modules_parameters():
    heads = nn.ModuleDict({"train": nn.Linear(2, 3, bias=False), "skip": nn.Identity(2)})
    heads.value = nn.Linear(2, 1, bias=False)
    assert list(heads.eval()) == ["train", "skip", "value"] and "skip" in heads and not heads["train"].training
    assert list(heads.state_dict()) == ["train.weight", "value.weight"]
    assert heads.skip(TENSORS["x"]) is TENSORS["x"]


@pytest.mark.parametrize(
    "expression, message",
    {
        "x.topk(8)": "k is 8",
        "x.sort(2)": "axis",
        "x.scatter_add(0, index + 3, y)": r"outside \[0, 5\)",
        "x.scatter(0, index, v)": "smaller than the index",
        "x.index_add(0, ids, y.half())": "the source is float16",
        "x.index_add(1, ids, y)": r"expected \[5, 5\]",
        "F.one_hot(ids, 3)": "index 3 is outside",
        "(-ids).bincount()": "index -3 is outside",
        "ids.clone().add_(0.5)": "cannot hold",
        "m.einsum('ij,jk', x, y)": "sizes 5 and 7|sizes 7 and 5",
        "m.einsum('ij->k', x)": "belongs to no operand",
        "m.einsum('i', x)": "does not fit",
        "F.conv1d(signal, filters)": "does not fit",
        "F.pad(x, (1,))": "not a pair",
        "x.multinomial(1)": "not negative",
        "x.abs().multinomial(8)": "fewer than 8",
        "m.randint(0, (2,))": "is empty",
        "L.cholesky(-m.eye(2))": "not positive definite",
    }.items(),
)
def test_bad_input_is_named(expression, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        evaluate(expression, megac, TENSORS)
