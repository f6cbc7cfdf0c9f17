"""check_gradients accepts correct layers, and names the wrong gradient of incorrect ones."""

import numpy as np
import pytest

import megac
from megac import nn
from megac.testing import check_gradients


class Cube(megac.autograd.Function):
    @staticmethod
    def forward(ctx, x, slopes):
        ctx.save_for_backward(x)
        ctx.slopes = slopes
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] ** 2 * ctx.slopes, None


class Layer(nn.Module):
    def __init__(self, slope):
        self.inner = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 40), nn.ReLU(), nn.Dropout(0.3), nn.Linear(40, 6))
        self.gain, self.slope = nn.Parameter(np.linspace(1, 2, 6)), slope

    def forward(self, x):
        return self.inner(x) * Cube.apply(self.gain, self.slope)


def test_a_correct_layer_passes_and_keeps_its_weights(device, rng):
    layer = Layer(3)
    before = layer.state_dict()
    check_gradients(layer, rng.normal(size=(30, 6)), directions=2)
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize("slope", [3.1, 0, np.nan])
def test_a_wrong_parameter_gradient_is_named(rng, slope):
    with pytest.raises(AssertionError, match="the gradient of gain is off"):
        check_gradients(Layer(slope), rng.normal(size=(30, 6)))


def test_a_definition_finds_one_wrong_element_among_thousands():
    x, slopes = np.linspace(1, 2, 5000), np.full(5000, 3.0)
    check_gradients(lambda x: Cube.apply(x, slopes), x, definition=lambda x: x**3)
    slopes[-1] = 3.3
    with pytest.raises(AssertionError, match="the gradient of input 0 is off"):
        check_gradients(lambda x: Cube.apply(x, slopes), x, definition=lambda x: x**3)


def test_a_wrong_value_and_a_detached_input_are_found(rng):
    with pytest.raises(AssertionError, match="the result is off"):
        check_gradients(lambda x: x + 0.001, rng.normal(size=5), definition=lambda x: x)
    with pytest.raises(AssertionError, match="input 1"):
        check_gradients(lambda a, b: a * b.detach(), *rng.normal(size=(2, 5)))


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="no floating-point input"):
        check_gradients(megac.abs, np.arange(3))
    with pytest.raises(ValueError, match="weight is bfloat16"):
        check_gradients(nn.Linear(2, 2).bfloat16(), np.ones((1, 2)))
