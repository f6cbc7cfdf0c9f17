"""The sampler and the skinny GEMM, against their definitions."""

import numpy as np
import pytest

import megac
from megac import _C
from megac.generation.model_runner import SamplingParams

DTYPES = pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16], ids=str)


def sample(logits, params, top_logprobs=0, tokens=None):
    logits = megac.as_tensor(logits)
    found = _C.sample(
        logits, tuple(each[:-1] for each in params), logits.shape[1], tokens or logits.shape[1], top_logprobs
    ).numpy()
    return found[..., 0], found[..., 1].view(np.float32)


def distribution(logits, params):
    """As Megatron samples: the temperature, then top-k with its ties, then top-p up to the token that crosses it."""
    weights = np.exp((logits - logits.max()) / params.temperature) * (np.arange(len(logits)) != params.banned)
    if params.top_k:
        weights *= weights >= np.sort(weights)[-min(params.top_k, len(logits))]
    falling = np.sort(weights)[::-1] / weights.sum()
    if params.top_p < 1:
        weights *= weights / weights.sum() >= falling[np.argmax(falling.cumsum() > params.top_p)]
    return weights / weights.sum()


PARAMS = {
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


@pytest.mark.parametrize("params", PARAMS.values(), ids=PARAMS)
@pytest.mark.parametrize("varied", ["seed", "step"])
def test_samples_follow_the_filtered_distribution(params, varied):
    count, expected = 4000, distribution(LOGITS, params)
    tokens, _ = sample(np.tile(LOGITS, (count, 1)), [params._replace(**{varied: n}) for n in range(count)])
    found = np.bincount(tokens[:, 0], minlength=len(LOGITS)) / count
    assert (found > 0).tolist() == (expected > 0).tolist() or expected[found == 0].max() < 1e-3
    assert (abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count)).all()


@DTYPES
@pytest.mark.parametrize("size", [13, 1100])
def test_cuda_samples_the_tokens_that_the_cpu_samples(cuda, rng, dtype, size):
    logits = 2 * rng.normal(size=(len(PARAMS), size))
    params = [each._replace(seed=n, step=3) for n, each in enumerate(PARAMS.values())]
    found, expected = (sample(megac.tensor(logits, dtype, device), params, 2) for device in (cuda, "cpu"))
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], rtol=0, atol=1e-5)


def test_top_logprobs_are_sorted_and_ignore_the_sampling_params(device):
    """The last two logits are vocabulary padding: they count in the softmax, and are never returned."""
    logits = np.float32([[1, 7, -0.0, 7, 0, 9, 8]] * 3)
    tokens, logprobs = sample(
        logits, [SamplingParams(0.1), SamplingParams(banned=1), SamplingParams(forced=2)], top_logprobs=5, tokens=5
    )
    assert tokens.tolist() == [[first, 1, 3, 0, 2, 4] for first in (1, 3, 2)]
    np.testing.assert_allclose(logprobs, logits[0][tokens] - np.logaddexp.reduce(logits[0]), rtol=1e-6)


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(top_k=0), SamplingParams(1, 2, 0.5)])
def test_logits_that_give_no_distribution_give_no_token(device, params):
    logits = np.float32([[1, np.nan, 0], [1, np.inf, 0], [-np.inf] * 3, [np.nan] * 3, [-np.inf, 5, -np.inf]])
    assert sample(logits, [params] * 5, top_logprobs=3)[0][:, 0].tolist() == [-1, -1, -1, -1, 1]


@DTYPES
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 3), (77, 17), (1064, 21)])
def test_the_skinny_gemm_is_batch_invariant(device, rng, dtype, inputs, outputs):
    sizes = (16, inputs), (outputs, inputs), outputs
    x, weight, bias = (megac.tensor(rng.normal(size=size), dtype) for size in sizes)
    found = _C.linear(x, weight, bias).numpy()
    expected = np.float64(x.numpy()) @ np.float64(weight.numpy()).T + np.float64(bias.numpy())
    step = {megac.float32: 1e-6, megac.bfloat16: 2**-8, megac.float16: 2**-11}[dtype]
    np.testing.assert_allclose(np.float64(found), expected, rtol=0, atol=step * abs(expected).max())
    for rows in (slice(11, 12), slice(3, 12)):
        assert _C.linear(x[rows], weight, bias).numpy().tobytes() == found[rows].tobytes()
