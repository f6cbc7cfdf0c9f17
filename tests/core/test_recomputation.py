"""Activation recomputation sees the state that the forward pass saw, or raises an error."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_equal
from support.models import tiny_gpt

import megac
from megac import nn
from megac.tensor_parallel import checkpoint

TOKENS = np.arange(18).reshape(2, 9)
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def replace_weight(linear):
    linear.weight = nn.Parameter(linear.weight.detach() * 2)


CHANGES = {
    "mode": lambda model, layer: model.eval(),
    "dropout": lambda model, layer: setattr(layer, "dropout", 0.5),
    "setting in C": lambda model, layer: setattr(layer.mlp, "activation", 3),
    "weight": lambda model, layer: replace_weight(layer.mlp.linear_fc1),
    "sublayer": lambda model, layer: setattr(layer, "mlp", None),
    "patch": lambda model, layer: setattr(layer.input_layernorm, "forward", lambda x: x),
    "seed": lambda model, layer: megac.manual_seed(5),
}


def gradients(change, **settings):
    megac.manual_seed(0)
    model = tiny_gpt(**settings)
    parameters, loss = list(model.parameters()), model(TOKENS, labels=TOKENS).mean()
    change(model, model.decoder.layers[0])
    loss.backward()
    return model, [parameter.grad.numpy() for parameter in parameters]


@pytest.mark.parametrize("change", CHANGES)
def test_changing_a_module_after_the_forward_pass_does_not_change_the_gradient(change):
    model, found = gradients(CHANGES[change], **RECOMPUTED)
    assert_equal(found, gradients(lambda model, layer: None)[1])
    assert {module.training for module in model.modules()} == {change != "mode"}


@pytest.mark.parametrize("change", [lambda weight: weight.fill_(7), lambda weight: weight.convert(megac.bfloat16)])
def test_a_weight_modified_in_place_is_refused(change):
    with pytest.raises(RuntimeError, match=r"ColumnParallelLinear\.weight, which recomputation reads"):
        gradients(lambda model, layer: change(layer.mlp.linear_fc1.weight), **RECOMPUTED)
    linear = nn.Linear(2, 2)
    y = checkpoint(lambda x: linear(x), megac.ones(1, 2))
    change(linear.weight)
    with pytest.raises(RuntimeError, match=r"Linear\.weight"):
        y.sum().backward()


def test_a_change_outside_any_module_is_caught_by_comparing_the_outputs(device, rng):
    x, factor, constant = megac.ones(2, 3, requires_grad=True), 2, megac.ones(3)
    outputs = [checkpoint(f, x) for f in (lambda x: x * factor, lambda x: x * constant, lambda x: x * rng.normal())]
    factor = 3
    constant.fill_(2)
    for y in outputs:
        with pytest.raises(RuntimeError, match="another result"):
            y.sum().backward()


class Stateful(nn.Module):
    """Reads two buffers and then updates them, creates a parameter on first use, and stores a loss of its own."""

    def __init__(self):
        self.register_buffer("written", megac.ones(3))
        self.register_buffer("replaced", megac.ones(3))
        self.gain, self.calls = None, 0

    def forward(self, x):
        self.gain = nn.Parameter(np.ones(3)) if self.gain is None else self.gain
        y = x * self.gain * self.written.clone() * self.replaced
        self.written.copy_(self.written + x.detach().mean(0))
        self.replaced, self.calls, self.penalty = self.replaced * 2, self.calls + 1, y.square().sum()
        return y


def test_a_layer_with_state_trains_as_it_does_without_recomputation(device):
    def results(call):
        layer, x = Stateful(), megac.ones(2, 3, requires_grad=True)
        losses = [call(layer, x * k).sum() + layer.penalty for k in (1, 2)]
        for loss in losses:
            loss.backward()
        return [layer.calls, *(each.numpy() for each in (x.grad, layer.gain.grad, layer.written, layer.replaced))]

    expected = results(lambda layer, x: layer(x))
    assert_equal(results(checkpoint), expected)
    assert_equal(results(lambda layer, x: checkpoint(lambda x: checkpoint(layer, x), x)), expected)


def test_random_numbers_in_another_thread_do_not_change_the_dropout_mask():
    draws = iter([1, 3])

    def drop(x):
        (thread := threading.Thread(target=lambda: [megac.randn(1) for _ in range(next(draws))])).start()
        thread.join()
        return nn.functional.dropout(x, 0.5)

    x = megac.ones(64, requires_grad=True)
    y = checkpoint(drop, x)
    y.sum().backward()
    assert_equal(x.grad.numpy(), y.numpy())
