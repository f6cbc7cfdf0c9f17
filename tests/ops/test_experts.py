"""The experts' op, after routing: against float64, and under routings that leave experts and rows unused."""

from dataclasses import replace

import numpy as np
import pytest
from support.experts_op import Problem, as_tensors, check_against_float64

import megac
from megac import _C, nn
from megac.model.config import ACTIVATIONS, GATES

DTYPES = pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16], ids=str)
SMALL = Problem(tokens=21, d=16, f=8, experts=3, top_k=2, bias=True)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_every_activation_and_gate_matches_float64(device, rng, dtype):
    for activation in ACTIVATIONS:
        for gate in GATES:
            check_against_float64(replace(SMALL, activation=activation, gate=gate, experts=2), rng, dtype)


@DTYPES
@pytest.mark.parametrize(
    "problem",
    [
        Problem(37, 13, 7, 5, 3, bias=True, first_expert=2),
        Problem(5, 8, 136, 2, 5, gate=None),
        Problem(19, 24, 8, 3, 1, bias=True, weights_on_input=True),
    ],
    ids=["odd sizes", "few tokens", "weights on the input"],
)
def test_values_and_gradients_match_float64(device, rng, problem, dtype):
    check_against_float64(problem, rng, dtype)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_the_cpu_matches_float64_over_several_tasks_and_passes(rng, dtype):
    check_against_float64(Problem(700, 264, 392, 2, 2, bias=True), rng, dtype)


def test_the_sort_spans_several_warps(cuda, rng):
    check_against_float64(Problem(333, 2, 1, 3, 4), rng, megac.float32)


def fill_free_memory_with_nan():
    junk = [megac.full((2**power,), float("nan")) for power in range(4, 16) for _ in range(4)]
    del junk


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
@pytest.mark.parametrize("chosen", [1, -1], ids=["all to one expert", "all dropped"])
def test_an_expert_without_tokens_gets_a_zero_gradient_and_unused_rows_are_not_read(device, rng, chosen, dtype):
    fill_free_memory_with_nan()
    ids = np.tile(np.int32([chosen, -1]), (SMALL.tokens, 1))
    found = check_against_float64(SMALL, rng, dtype, ids)
    for name in "fc1", "fc2", "fc1_bias", "fc2_bias":
        assert not found[name][[0, 2]].any()
    assert not found["weights"][:, 1].any()


def test_an_expert_that_loses_its_tokens_does_not_keep_the_last_steps_gradient(device, rng):
    layer = nn.Module()
    for name, tensor in as_tensors(SMALL.draw(rng), megac.bfloat16, frozen=["x", "weights"]).items():
        setattr(layer, name, nn.Parameter(tensor) if tensor.requires_grad else tensor)
    optimizer, inputs = megac.optim.AdamW(layer), {"x": layer.x, "weights": layer.weights}
    for chosen in [0, 1], [1, 2], [2, -1]:
        SMALL.run(
            np.tile(np.int32(chosen), (SMALL.tokens, 1)), **inputs, **dict(layer.named_parameters())
        ).sum().backward()
        for parameter in layer.parameters():
            assert [gradient.any() for gradient in parameter.grad.numpy()] == [e in chosen for e in range(3)]
        assert np.isfinite(optimizer.step())
        optimizer.zero_grad()


def test_the_weights_of_experts_that_no_token_chose_reach_nothing(device, rng):
    arrays, ids, dy = SMALL.draw(rng), np.ones((SMALL.tokens, 2), np.int32), np.ones((SMALL.tokens, SMALL.d))
    clean = SMALL.results(ids, arrays, dy, megac.bfloat16)
    for name in "fc1", "fc2", "fc1_bias", "fc2_bias":
        arrays[name][[0, 2]] = np.nan
    for name, found in SMALL.results(ids, arrays, dy, megac.bfloat16).items():
        np.testing.assert_array_equal(found, clean[name])


def test_a_dropped_token_that_is_not_finite_reaches_nothing(device, rng):
    arrays, ids, dy = SMALL.draw(rng), SMALL.route(rng), np.ones((SMALL.tokens, SMALL.d))
    ids[[0, -1]] = -1
    clean = SMALL.results(ids, arrays, dy, megac.bfloat16)
    for array in arrays["x"], arrays["weights"], dy:
        array[[0, -1]] = np.nan
    for name, found in SMALL.results(ids, arrays, dy, megac.bfloat16).items():
        np.testing.assert_array_equal(found, clean[name])


def test_no_tokens_give_zero_gradients(device, rng):
    fill_free_memory_with_nan()
    assert not check_against_float64(replace(SMALL, tokens=0), rng, megac.float32)["fc1"].any()


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_gradients_accumulate_over_micro_batches(device, rng, dtype):
    arrays, dy = SMALL.draw(rng, dtype), np.ones((SMALL.tokens, SMALL.d))
    routings, tensors = [SMALL.route(rng), np.zeros((SMALL.tokens, 2), np.int32)], as_tensors(arrays, dtype)
    for ids in routings:
        SMALL.run(ids, **tensors).backward(megac.tensor(dy, dtype))
    first, second = (SMALL.results(ids, arrays, dy, dtype) for ids in routings)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor.grad.numpy(), first[name] + second[name], rtol=1e-5, atol=1e-5)


def test_frozen_inputs_leave_the_other_gradients_as_they_are(rng):
    arrays, ids, dy = SMALL.draw(rng), SMALL.route(rng), rng.normal(size=(SMALL.tokens, SMALL.d))
    everything = SMALL.results(ids, arrays, dy)
    for name in arrays:
        np.testing.assert_array_equal(SMALL.results(ids, arrays, dy, frozen={*arrays} - {name})[name], everything[name])


@DTYPES
def test_in_decoding_a_token_has_the_same_bits_alone_and_in_a_batch(device, rng, dtype):
    problem = Problem(16, 72, 40, 3, 2, bias=True)
    arrays, ids = problem.draw(rng, dtype), problem.route(rng)
    together = problem.run(ids, **as_tensors(arrays, dtype, arrays)).numpy()
    for token in 0, 15:
        own = arrays | {name: arrays[name][[token]] for name in ("x", "weights")}
        assert problem.run(ids[[token]], **as_tensors(own, dtype, own)).numpy().tobytes() == together[token].tobytes()


def test_memory_does_not_depend_on_the_routing(device, rng):
    arrays, dy, peaks = SMALL.draw(rng), np.ones((SMALL.tokens, SMALL.d)), set()
    for ids in SMALL.route(rng), np.zeros((SMALL.tokens, 2), np.int32), np.full((SMALL.tokens, 2), -1, np.int32):
        _C.reset_peak_memory()
        SMALL.results(ids, arrays, dy)
        peaks.add(_C.memory_stats()["max_allocated"])
    assert len(peaks) == 1


def test_a_promise_of_fewer_rows_changes_no_bit_and_cannot_overrun(device, rng):
    arrays, ids, dy = SMALL.draw(rng), SMALL.route(rng), np.ones((SMALL.tokens, SMALL.d))
    needed = ((ids >= 0) & (ids < SMALL.experts)).sum()
    expected = SMALL.results(ids, arrays, dy, megac.bfloat16)
    np.testing.assert_equal(SMALL.results(ids, arrays, dy, megac.bfloat16, max_rows=needed), expected)
    assert not SMALL.results(np.full_like(ids, -1), arrays, dy, max_rows=0)["fc1"].any()
    if device == "cpu":
        with pytest.raises(ValueError, match=f"{needed} ids name these experts, more than max_rows"):
            SMALL.results(ids, arrays, dy, max_rows=needed - 1)
    else:
        found = SMALL.results(ids, arrays, dy, max_rows=needed - (ids == 2).sum())
        np.testing.assert_equal(found, SMALL.results(np.where(ids == 2, -1, ids), arrays, dy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (21, 15)}, r"the input has shape \[21, 15\], expected \[21, 16\]"),
        ({"weights": (21, 3)}, r"the array of weights has shape \[21, 3\]"),
        ({"fc1": (3, 8, 16)}, r"fc1 has shape \[3, 8, 16\], expected \[3, 16, 16\]"),
        ({"fc2": (16, 8)}, r"expected \[experts, hidden size, width\]"),
        ({"fc1_bias": (16,)}, "fc1's bias has shape"),
        ({"fc2_bias": (3, 8)}, "fc2's bias has shape"),
        ({"weights_on_input": True}, "one expert for each token, not 2"),
        ({"first_expert": -1}, "first_expert is -1"),
    ],
)
def test_bad_arguments_are_refused_by_name(rng, change, message):
    arrays = SMALL.draw(rng)
    problem = replace(SMALL, **{name: value for name, value in change.items() if name not in arrays})
    arrays |= {name: np.zeros(shape) for name, shape in change.items() if name in arrays}
    with pytest.raises(ValueError, match=message):
        problem.run(SMALL.route(rng), **as_tensors(arrays, megac.float32))
