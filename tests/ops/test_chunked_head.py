"""The LM head fused with cross-entropy, on enough tokens that it works in chunks."""

import numpy as np
import pytest
from support.models import tiny_gpt, train_step

import megac
from megac import _C
from megac.nn import functional

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def run_head(x, weight, labels, weights, dtype, recomputes, softcap=0):
    head, x = _C.LMHead(), megac.tensor(x, dtype, requires_grad=True)
    head.weight, head.size = megac.tensor(weight, dtype, requires_grad=True), len(weight)
    head.grad_scale, head.recomputes, head.softcap = 1.0, recomputes, softcap
    losses = head.forward(x, labels)
    losses.backward(megac.tensor(weights, megac.float32))
    return [each.numpy() for each in (losses, x.grad, head.weight.grad)]


def run_unfused(x, weight, labels, weights, dtype):
    x, weight = (megac.tensor(each, dtype, requires_grad=True) for each in (x, weight))
    losses = functional.cross_entropy(functional.linear(x, weight), labels, reduction="none")
    losses.backward(megac.tensor(weights, megac.float32))
    return [each.numpy() for each in (losses, x.grad, weight.grad)]


def case(rng, rows, vocab_size=24):
    weights = rng.random(rows) * (rng.random(rows) < 0.8)
    return rng.normal(size=(rows, 8)), rng.normal(size=(vocab_size, 8)), rng.integers(vocab_size, size=rows), weights


@pytest.mark.parametrize("rows", [0, 1023, 1025, 4099])
@pytest.mark.parametrize("recomputes", [False, True])
def test_chunks_match_the_definition(rng, rows, recomputes):
    x, weight, labels, weights = case(rng, rows)
    probabilities, one_hot = np.exp(x @ weight.T), np.eye(len(weight))[labels]
    probabilities /= probabilities.sum(1, keepdims=True)
    grad = weights[:, None] * (probabilities - one_hot)
    expected = -np.log((probabilities * one_hot).sum(1)), grad @ weight, grad.T @ x
    for found, value in zip(run_head(x, weight, labels, weights, megac.float32, recomputes), expected, strict=True):
        np.testing.assert_allclose(found, value, rtol=1e-5, atol=1e-5 * np.abs(value).max(initial=0))


@pytest.mark.parametrize("dtype, tolerance", [(megac.float32, 1e-5), (megac.bfloat16, 2e-2)], ids=str)
@pytest.mark.parametrize("recomputes, vocab_size", [(False, 24), (True, 21)])
def test_soft_capped_logits_match_the_definition(device, rng, dtype, tolerance, recomputes, vocab_size):
    x, weight, labels, weights = case(rng, 30, vocab_size)
    tanh, one_hot = np.tanh(x @ weight.T / 3), np.eye(len(weight))[labels]
    probabilities = np.exp(3 * tanh) / np.exp(3 * tanh).sum(1, keepdims=True)
    grad = weights[:, None] * (probabilities - one_hot) * (1 - tanh**2)
    expected = -np.log((probabilities * one_hot).sum(1)), grad @ weight, grad.T @ x
    for found, value in zip(run_head(x, weight, labels, weights, dtype, recomputes, 3), expected, strict=True):
        np.testing.assert_allclose(found.astype(np.float64), value, rtol=0, atol=tolerance * np.abs(value).max())


def test_recomputing_the_logits_gives_the_same_bits(device, rng):
    inputs = case(rng, 1025)
    saved, recomputed = (run_head(*inputs, megac.bfloat16, recomputes) for recomputes in (False, True))
    assert [each.tobytes() for each in saved] == [each.tobytes() for each in recomputed]


def test_evaluation_and_full_recomputation_hold_one_chunk_of_logits(rng):
    def peak_in_logit_sizes(function):
        function()
        megac.reset_peak_memory()
        function()
        stats = megac.memory_stats()
        return (stats["max_allocated"] - stats["allocated"]) / (4 * 4096 * 4096)

    def training(**settings):
        model = tiny_gpt(num_layers=1, vocab_size=4096, **settings)
        optimizer = megac.optim.AdamW(model)
        return peak_in_logit_sizes(lambda: train_step(model, optimizer, tokens))

    tokens, model = rng.integers(4096, size=(64, 65)), tiny_gpt(num_layers=1, vocab_size=4096)
    assert 1 < training() < 1.25
    assert training(**FULL) < 0.25
    with megac.no_grad():
        assert peak_in_logit_sizes(lambda: model(tokens[:, :-1], labels=tokens[:, 1:])) < 0.25


@pytest.mark.long
@pytest.mark.parametrize("is_fused", [True, False])
def test_the_last_rows_of_more_than_2_to_the_31_logits_are_right(rng, is_fused):
    """48 x 1024 x 50304 logits. Only the last rows have loss weights, so they alone give the gradient."""
    x, weight, labels, weights = case(rng, 48 * 1024, 50304)
    last = slice(-256, None)
    weights[: last.start] = 0

    def run(rows):
        inputs = x[rows], weight, labels[rows], weights[rows], megac.bfloat16
        losses, dx, d_weight = run_head(*inputs, False) if is_fused else run_unfused(*inputs)
        return losses[last].tobytes(), dx[last].tobytes(), d_weight.tobytes()

    assert run(slice(None)) == run(last)
    megac.empty_cache()


@pytest.mark.parametrize(
    ("rows", "share", "dtype", "recomputes"),
    [(9, 0.5, megac.float32, False), (9, 0, megac.float16, False), (1200, 0.9, megac.bfloat16, True)],
    ids=["fused", "all ignored", "chunked"],
)
def test_ignored_labels_leave_the_bits_of_the_other_rows_alone(device, rng, rows, share, dtype, recomputes):
    x, weight, weights = rng.normal(size=(rows, 8)), rng.normal(size=(24, 8)), rng.random(rows)
    labels, kept = rng.integers(24, size=rows), rng.random(rows) < share
    expected = run_head(x[kept], weight, labels[kept], weights[kept], dtype, recomputes)
    x[~kept] = np.nan
    losses, dx, dw = run_head(x, weight, np.where(kept, labels, -100), weights, dtype, recomputes)
    assert [each.tobytes() for each in (losses[kept], dx[kept], dw)] == [each.tobytes() for each in expected]
    assert not losses[~kept].any() and not dx[~kept].any()
