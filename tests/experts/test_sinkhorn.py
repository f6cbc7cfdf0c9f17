"""Sinkhorn routing, against its definition in float64."""

import numpy as np
import pytest
from support.jobs import curve, train
from support.models import tiny_gpt

import megac
from megac.model import Router

SINKHORN = {"num_experts": 4, "moe_router_load_balancing_type": "sinkhorn"}


def router_of(topk, **settings):
    return Router(tiny_gpt(**SINKHORN, moe_router_topk=topk, **settings).config, 0)


def scores_of(logits, topk):
    return 1 / (1 + np.exp(-logits)) if topk == 1 else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def chosen_by_definition(logits, topk):
    plan = np.exp(logits)
    for _ in range(500):
        plan /= plan.sum(1, keepdims=True)
        plan /= plan.sum(0)
    return np.sort(np.argsort(-plan)[:, :topk])


def routed(router, logits):
    """Returns the weights by expert, and the gradient of their sum."""
    tensor = megac.tensor(logits.astype(np.float32)).requires_grad_()
    weights, ids = router.routing(tensor, megac.Batch(1, len(logits)))
    weights.sum().backward()
    dense = np.zeros((len(logits), 5))  # the last column takes the dropped choices
    np.put_along_axis(dense, ids.numpy(), weights.detach().numpy(), 1)
    return dense[:, :4], tensor.grad.numpy()


@pytest.mark.parametrize("topk", [1, 2])
def test_training_balances_the_choices_and_evaluation_takes_the_best(device, rng, topk):
    logits = rng.normal(size=(61, 4)) + np.array([3, 0, 0, -2])
    scores, router = scores_of(logits, topk), router_of(topk)
    for mode, ids in (True, chosen_by_definition(logits, topk)), (False, np.argsort(-logits)[:, :topk]):
        weights, gradient = routed(router.train(mode), logits)
        kept = scores * (ids[:, :, None] == np.arange(4)).any(1)
        np.testing.assert_allclose(weights, kept, atol=1e-6)
        expected = kept * (1 - scores) if topk == 1 else kept - scores * kept.sum(1, keepdims=True)
        np.testing.assert_allclose(gradient, expected, atol=1e-6)
        assert ((weights > 0).sum(0).max() < 20 * topk) == mode


@pytest.mark.parametrize("topk", [1, 2])
def test_a_capacity_keeps_each_experts_largest_weights(rng, topk):
    logits = rng.normal(size=(40, 4))
    whole, cut = (routed(router_of(topk, moe_expert_capacity_factor=factor), logits)[0] for factor in (None, 0.5))
    np.testing.assert_array_equal(cut, whole * (whole >= np.sort(whole, 0)[-5 * topk]))


def test_huge_logits_and_an_empty_batch_stay_finite(rng):
    weights, gradient = routed(router_of(2), 300 * rng.normal(size=(16, 4)))
    assert np.isfinite(weights).all() and np.isfinite(gradient).all()
    assert router_of(1).routing(megac.zeros(0, 4), megac.Batch(1, 1))[1].shape == (0, 1)


def test_its_checkpoint_is_that_of_a_plain_router(tmp_path):
    flags = "--num-experts 4 --moe-router-topk 1"
    _, history = train(flags, "--moe-router-load-balancing-type sinkhorn --save-interval 2 --save", tmp_path)
    _, resumed = train(flags, "--use-checkpoint-args --ckpt-step 2 --load", tmp_path)
    _, plain = train(flags, "--moe-router-score-function sigmoid --ckpt-step 2 --load", tmp_path)
    assert curve(resumed) == curve(history)[2:] != curve(plain)
