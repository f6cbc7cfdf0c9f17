"""The router's kernels at awkward sizes and values, against definitions in float64."""

import numpy as np
import pytest
from support.megatron_steps import assert_close

import megac
from megac import _C
from megac._C import ScoreFunction

SCORES = {
    ScoreFunction.SOFTMAX: lambda z: np.exp(z - np.logaddexp.reduce(z, 1, keepdims=True)),
    ScoreFunction.SIGMOID: lambda z: 1 / (1 + np.exp(-z)),
    ScoreFunction.SQRTSOFTPLUS: lambda z: np.sqrt(np.logaddexp(z, 0)),
}


def top(values, k):
    return np.argsort(-values, axis=-1, kind="stable")[..., :k]


def route(logits, score=ScoreFunction.SIGMOID, topk=2, bias=None, **options):
    bias = None if bias is None else megac.tensor(bias, megac.float32)
    weights, ids = _C.route(megac.tensor(logits, megac.float32), score, topk, bias=bias, **options)
    return weights.numpy(), ids.numpy()


def assert_gradient(definition, logits, found, rng):
    """Compares the derivatives along random directions."""
    for direction in rng.normal(size=(3, *logits.shape)):
        expected = (definition(logits + 1e-6 * direction) - definition(logits - 1e-6 * direction)) / 2e-6
        assert abs((found * direction).sum() - expected) < 1e-5 * np.linalg.norm(found)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_top_k_of_more_groups_and_choices_than_a_warp_has_lanes(device, rng, score, normalize):
    tokens, groups, size, topk, capacity = 7, 35, 3, 34, 3
    z = rng.normal(size=(tokens, groups * size)).astype(np.float32).astype(np.float64)
    ranks = z if score == ScoreFunction.SOFTMAX and normalize else SCORES[score](z)
    best_groups = top(np.sort(ranks.reshape(tokens, groups, size))[..., -2:].sum(-1), 20)
    is_allowed = (np.arange(groups * size)[:, None] // size == best_groups[:, None]).any(-1)
    chosen = top(np.where(is_allowed, ranks, -np.inf), topk)

    def weights_of(z):
        s = np.take_along_axis(SCORES[score](z), chosen, 1)
        return 2.5 * (s / s.sum(1, keepdims=True) if normalize else s)

    w = weights_of(z)
    is_kept = ((chosen[..., None] == chosen.ravel()) & (w[..., None] < w.ravel())).sum(-1) < capacity
    logits, grad = megac.tensor(z, megac.float32, requires_grad=True), rng.normal(size=w.shape)
    options = {"groups": groups, "group_topk": 20, "group_score_topk": 2, "capacity": capacity}
    weights, ids = _C.route(logits, score, topk, normalize=normalize, scale=2.5, **options)
    weights.backward(grad)
    assert not is_kept.all() and (ids.numpy() == np.where(is_kept, chosen, -1)).all()
    assert_close(weights.detach().numpy(), w * is_kept)
    assert_gradient(lambda z: (weights_of(z) * is_kept * grad).sum(), z, logits.grad.numpy(), rng)


@pytest.mark.parametrize("score", SCORES)
def test_the_losses_terms_over_samples_of_several_tiles_and_of_none(device, rng, score):
    keep = np.arange(70) < np.array([[0], [70], [0], [33], [1]])
    in_sample = np.nonzero(keep)[0] == np.arange(5)[:, None]
    z = rng.normal(size=(keep.sum(), 37)).astype(np.float32).astype(np.float64)

    def terms(z):
        s = SCORES[score](z)
        return in_sample @ (s / s.sum(1, keepdims=True)), np.logaddexp.reduce(z, 1)

    logits, grads = megac.tensor(z, megac.float32, requires_grad=True), [rng.normal(size=t.shape) for t in terms(z)]
    sums, counts, lse = _C.balance_terms(logits, megac.Batch(5, 70, keep=keep), score, 3)
    ((sums * grads[0]).sum() + (lse * grads[1]).sum()).backward()
    assert (counts.numpy() == in_sample @ (top(z, 3)[..., None] == np.arange(37)).sum(1)).all()
    assert_close(sums.detach().numpy(), terms(z)[0])
    assert_close(lse.detach().numpy(), terms(z)[1])
    assert_gradient(lambda z: sum(map(np.vdot, terms(z), grads)), z, logits.grad.numpy(), rng)


def test_an_excluded_group_loses_even_to_negative_scores(device):
    _, ids = route([[3, 2, 0, 1]], bias=[-5] * 4, groups=2, group_topk=1, group_score_topk=2)
    assert ids.tolist() == [[0, 1]]


def test_a_large_bias_does_not_round_a_small_score_away(device):
    weights, ids = route([[-20, -21, 5]], bias=[12, 11, 0], normalize=False)
    assert ids.tolist() == [[0, 1]]
    np.testing.assert_allclose(weights, np.exp([[-20, -21]]), rtol=1e-5)


@pytest.mark.parametrize("score", SCORES)
def test_any_logits_give_distinct_experts_and_ties_go_to_the_lower(device, score):
    rows = [[0] * 4, [-200] * 4, [np.nan] * 4, [-np.nan] * 4, [-np.inf] * 4, [np.inf, np.nan, 0, -np.inf]]
    for groups in ({}, {"groups": 2, "group_topk": 1, "capacity": 6}):
        weights, ids = route(rows, score, **groups)
        assert ids[:2].tolist() == [[0, 1]] * 2 and np.isfinite(weights[:2]).all() and np.isnan(weights[2:4]).all()
        assert all(len({*row} & {0, 1, 2, 3}) == 2 for row in ids.tolist())


def test_the_load_is_counted_in_integers(device, rng):
    ids, before = rng.integers(-1, 6, 5000).astype(np.int32), np.full(6, 2**40 + 1)
    counts = megac.tensor(before).to(device)
    _C.add_expert_load(counts, megac.tensor(ids).to(device))
    assert (counts.numpy() == before + np.bincount(np.where(ids < 0, 5, ids))).all()


def test_a_tokens_noise_depends_on_its_sample_and_column_alone(device):
    def noise(keep=None, step=0, site=5, normal=False):
        _C.set_random_state(1, step)
        return _C.token_noise(megac.Batch(2, 6, keep=keep), site, 300, normal, 0.9, 0.2).numpy()

    keep, full = np.arange(12).reshape(2, 6) % 3 > 0, noise()
    assert (noise(keep) == full[keep.ravel()]).all()
    assert len({row.tobytes() for row in (*full, *noise(step=1), *noise(site=6))}) == 36
    assert 0.9 <= full.min() < 0.901 and 1.099 < full.max() <= 1.1
    assert (noise(normal=True).mean(), noise(normal=True).std()) == pytest.approx((0.9, 0.2), abs=0.01)


@pytest.mark.parametrize("dtype", [megac.bfloat16, megac.float16])
@pytest.mark.parametrize("rows", [3, 40])
def test_16_bit_operands_give_fp32_logits(device, rng, dtype, rows):
    inputs = [megac.tensor(rng.normal(size=shape), dtype, requires_grad=True) for shape in ((rows, 24), (5, 24), 5)]
    x, weight, bias = (each.detach().float().numpy().astype(np.float64) for each in inputs)
    logits, grad = _C.router_logits(*inputs), rng.normal(size=(rows, 5))
    logits.backward(grad)
    assert_close(logits.detach().numpy(), x @ weight.T + bias)
    for each, expected in zip(inputs, (grad @ weight, grad.T @ x, grad.sum(0)), strict=True):
        assert_close(each.grad.float().numpy(), expected, 1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 5}, "top-5 of 4 experts"),
        ({"groups": 3}, "4 experts do not divide into 3 groups"),
        ({"groups": 4}, "top 2 experts from 1 of 4 groups"),
        ({"groups": 2, "group_score_topk": 3}, "a group of 2 by its best 3"),
        ({"bias": [0, 0]}, "the expert bias"),
        ({"bias": [0] * 4, "score": ScoreFunction.SOFTMAX}, "no expert bias"),
        ({"capacity": -1}, "the capacity is -1"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        route([[0] * 4], **options)
