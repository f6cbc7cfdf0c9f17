"""Choosing tokens, and products of few rows, against their definitions."""

import numpy as np
import pytest

import megac
from megac import _C
from megac.generation.model_runner import SamplingParams

DTYPES = pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16], ids=str)


def choose(logits, rules, listed=0, tokens=None):
    logits = megac.as_tensor(logits)
    found = _C.choose(
        logits, tuple(rule[:-1] for rule in rules), logits.shape[1], tokens or logits.shape[1], listed
    ).numpy()
    return found[..., 0], found[..., 1].view(np.float32)


def distribution(logits, rule):
    """As Megatron samples: the temperature, then top-k with its ties, then top-p up to the token that crosses it."""
    weights = np.exp((logits - logits.max()) / rule.temperature) * (np.arange(len(logits)) != rule.banned)
    if rule.top_k:
        weights *= weights >= np.sort(weights)[-min(rule.top_k, len(logits))]
    falling = np.sort(weights)[::-1] / weights.sum()
    if rule.top_p < 1:
        weights *= weights / weights.sum() >= falling[np.argmax(falling.cumsum() > rule.top_p)]
    return weights / weights.sum()


RULES = {
    "plain": SamplingParams(top_k=0),
    "cold": SamplingParams(0.4, 0),
    "top-k": SamplingParams(2, 5),
    "top-k with a tie": SamplingParams(top_k=2),
    "top-k of all": SamplingParams(top_k=1000),
    "top-p": SamplingParams(1, 0, 0.7),
    "top-p of one": SamplingParams(1, 0, 1e-6),
    "both": SamplingParams(1.5, 8, 0.8),
    "banned": SamplingParams(1, 3, banned=4),
}
LOGITS = np.float32([0.5, -1, 2, 0, 3, -np.inf, 2, 1.25, -0.5, 1, 0.25, -2, 1.5])


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("varied", ["seed", "step"])
def test_draws_follow_the_filtered_distribution(rule, varied):
    count, expected = 4000, distribution(LOGITS, rule)
    tokens, _ = choose(np.tile(LOGITS, (count, 1)), [rule._replace(**{varied: n}) for n in range(count)])
    found = np.bincount(tokens[:, 0], minlength=len(LOGITS)) / count
    assert (found > 0).tolist() == (expected > 0).tolist() or expected[found == 0].max() < 1e-3
    assert (abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count)).all()


@DTYPES
@pytest.mark.parametrize("size", [13, 1100])
def test_the_card_draws_what_the_cpu_draws(cuda, rng, dtype, size):
    logits = 2 * rng.normal(size=(len(RULES), size))
    rules = [rule._replace(seed=n, step=3) for n, rule in enumerate(RULES.values())]
    found, expected = (choose(megac.tensor(logits, dtype, device), rules, 2) for device in (cuda, "cpu"))
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], rtol=0, atol=1e-5)


def test_the_likeliest_are_listed_in_order_with_the_models_own_probabilities(device):
    """The last two classes are padding: they count in the softmax, and are never named."""
    logits = np.float32([[1, 7, -0.0, 7, 0, 9, 8]] * 3)
    tokens, logprobs = choose(
        logits, [SamplingParams(0.1), SamplingParams(banned=1), SamplingParams(forced=2)], listed=5, tokens=5
    )
    assert tokens.tolist() == [[first, 1, 3, 0, 2, 4] for first in (1, 3, 2)]
    np.testing.assert_allclose(logprobs, logits[0][tokens] - np.logaddexp.reduce(logits[0]), rtol=1e-6)


@pytest.mark.parametrize("rule", [SamplingParams(), SamplingParams(top_k=0), SamplingParams(1, 2, 0.5)])
def test_logits_that_give_no_distribution_give_no_token(device, rule):
    logits = np.float32([[1, np.nan, 0], [1, np.inf, 0], [-np.inf] * 3, [np.nan] * 3, [-np.inf, 5, -np.inf]])
    assert choose(logits, [rule] * 5, listed=3)[0][:, 0].tolist() == [-1, -1, -1, -1, 1]


@DTYPES
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (77, 17), (1064, 21)])
def test_each_of_a_few_rows_is_multiplied_as_it_would_be_alone(device, rng, dtype, inputs, outputs):
    sizes = (16, inputs), (outputs, inputs), outputs
    x, weight, bias = (megac.tensor(rng.normal(size=size), dtype) for size in sizes)
    found = _C.linear(x, weight, bias).numpy()
    expected = np.float64(x.numpy()) @ np.float64(weight.numpy()).T + np.float64(bias.numpy())
    step = {megac.float32: 1e-6, megac.bfloat16: 2**-8, megac.float16: 2**-11}[dtype]
    np.testing.assert_allclose(np.float64(found), expected, rtol=0, atol=step * abs(expected).max())
    for rows in (slice(11, 12), slice(3, 12)):
        assert _C.linear(x[rows], weight, bias).numpy().tobytes() == found[rows].tobytes()
