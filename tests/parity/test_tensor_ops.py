"""The general tensor ops and the hooks against PyTorch's."""

import pytest
import torch
from support.tensor_ops import ARRAYS, EXPRESSIONS, assert_same, values_and_gradients

import megac


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_shapes_dtypes_and_gradients_are_pytorchs(expression):
    assert_same(values_and_gradients(expression, megac), values_and_gradients(expression, torch))


def hook_calls(m):
    """Runs a layer twice under every kind of hook. Returns the order of the calls, and what they and the leaves got."""

    class Layer(m.nn.Module):
        def forward(self, x, y, power=1):
            return (x * y).tanh(), 3 * x.sum() ** power

    layer, names, values = Layer(), [], []

    def noting(name, *tensors, result=None):
        names.append((name, [x is None for x in tensors]))
        values.extend(x.detach().numpy().copy() for x in tensors if x is not None)
        return result

    layer.register_forward_pre_hook(lambda _, args: noting("pre", *args, result=(2 * args[0], args[1])))
    layer.register_forward_pre_hook(lambda _, args, kwargs: (args, {"power": 2}), with_kwargs=True, prepend=True)
    layer.register_forward_hook(lambda _, args, out: noting("forward", *args, *out, result=(out[0] + 1, out[1])))
    layer.register_full_backward_pre_hook(lambda _, out: noting("backward pre", *out, result=(-out[0], out[1])))
    layer.register_full_backward_hook(lambda _, ins, out: noting("backward", *ins, *out, result=(ins[0] / 2, ins[1])))
    x, y = m.tensor(ARRAYS["x"] / 9, requires_grad=True), m.tensor(ARRAYS["y"], requires_grad=True)
    x.register_hook(lambda grad: noting("leaf", grad, result=grad.clamp(-1, 1)))
    middle, first = layer(x, y)
    middle.retain_grad()
    middle.register_hook(lambda grad: noting("tensor", grad, result=3 * grad))
    last, second = layer(middle / 50, x)
    (last.sum() + first + second).backward()
    return names, [*values, x.grad.numpy(), middle.grad.numpy()]


def test_hooks_run_in_pytorchs_order_and_with_its_arguments():
    (names, values), (expected_names, expected) = hook_calls(megac), hook_calls(torch)
    assert names == expected_names
    assert_same(values, expected)
