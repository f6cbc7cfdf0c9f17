"""Optimizers written in Python, and `optimizer_provider`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.jobs import curve, train
from support.optimizers import PythonAdamW, RowNormalized, last_tensors, train_with

import megac
from megac import nn, optim

SCHEDULES = """--lr-warmup-iters 1 --lr-warmup-init 1e-3 --clip-grad 0.5 --weight-decay-incr-style linear
    --start-weight-decay 2 --end-weight-decay 1 --adam-eps 1e-3 --num-layers 1"""


@pytest.mark.parametrize("elementwise", [True, False])
def test_adamw_in_python_trains_as_the_built_in_one(device, elementwise):
    kind = type("AdamW", (PythonAdamW,), {"elementwise": elementwise})
    flags = SCHEDULES, f"--device {device}", "--train-iters 2 --global-batch-size 2" * (device == "cuda")
    (found, _), (expected, history) = train_with(kind, *flags), train(*flags)
    assert history[0]["grad norm"] > 0.5
    for name, values in expected.state_dict().items():
        assert_allclose(found.state_dict()[name], values, atol=1e-6, err_msg=name)


def test_loss_scaling_skips_the_same_steps_as_with_the_built_in_one():
    flags = SCHEDULES, "--fp16 --initial-loss-scale 2097152 --hysteresis 1 --train-iters 8"
    found, expected = (
        np.array(curve(result.history), float) for result in (train_with(PythonAdamW, *flags), train(*flags))
    )
    assert 0 < np.isfinite(expected[:, 2]).sum() < 8
    assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "provider", [PythonAdamW, lambda chunks, **options: RowNormalized([{"params": chunks}], **options)]
)
def test_resuming_is_bit_identical(tmp_path, provider):
    flags = "--bf16 --use-precision-aware-optimizer --main-grads-dtype bf16 --num-layers 1 --save"
    whole = train_with(provider, flags, tmp_path / "whole").history
    train_with(provider, "--exit-interval 2", flags, tmp_path / "parts")
    resumed = train_with(provider, flags, tmp_path / "parts", "--load", tmp_path / "parts").history
    assert curve(resumed) == curve(whole)[2:]
    assert_equal(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))


def test_each_groups_options_follow_the_schedules_in_proportion():
    seen = []

    class Recording(optim.CustomOptimizer):
        def update_parameter(self, weight, grad, state, group):
            seen.append((self.steps, group["name"], round(group["lr"], 9), round(group["weight_decay"], 9)))
            return weight

    def provider(chunks, lr, weight_decay, **options):
        first, second, *rest = chunks[0].parameters()
        groups = [{"params": first, "name": "a", "lr": 0.04, "weight_decay": 0.5}, {"params": rest, "name": "c"}]
        groups.append({"params": second, "name": "b", "is_decoupled_lr": True})
        return Recording(groups, {"lr": lr, "weight_decay": weight_decay}, **options)

    train_with(provider, "--train-iters 2 --weight-decay 0.1 --decoupled-lr 0.5")
    last = {tuple(options) for step, *options in seen if step == 2}
    assert last == {("a", 0.02, 0.5), ("b", 0.25, 0.1), ("c", 0.005, 0.1), ("c", 0.005, 0)}


@pytest.mark.parametrize(
    "provider, flags, error, message",
    [
        (lambda chunks, **options: None, "", TypeError, "returned NoneType"),
        (lambda chunks, **options: optim.AdamW(chunks), "", megac.InputError, "clip_grad is 0.0, but the flags ask"),
        (lambda chunks, **options: optim.SGD(chunks[0].decoder, **options), "", megac.InputError, "left out embedding"),
        (optim.Lion, "--decoupled-lr 0.1", megac.InputError, "needs a parameter group"),
        (PythonAdamW, "--use-precision-aware-optimizer --exp-avg-dtype bf16", megac.InputError, "keeps fp32 states"),
    ],
)
def test_a_provider_that_would_ignore_a_flag_or_a_parameter_is_refused(provider, flags, error, message):
    with pytest.raises(error, match=message):
        train_with(provider, flags)


@pytest.mark.parametrize(
    "update, elementwise, error, message",
    [
        (lambda weight, state: None, False, TypeError, "its result is NoneType"),
        (lambda weight, state: weight.sum(), False, ValueError, r"its result has shape \[\], expected \[3, 2\]"),
        (lambda weight, state: state.update(step=1) or weight, False, TypeError, r"state\['step'\] is int"),
        (lambda weight, state: state.setdefault("other", weight), True, ValueError, "is not in state_names"),
    ],
)
def test_a_wrong_result_is_named(update, elementwise, error, message):
    members = {"elementwise": elementwise, "update_parameter": lambda self, w, grad, state, group: update(w, state)}
    with pytest.raises(error, match=message):
        type("Mine", (optim.CustomOptimizer,), members)(nn.Linear(2, 3), {"lr": 1}).step()
