"""`Tensor.register_hook` and `retain_grad`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.decoding import small_model

import megac

TOKENS = np.random.default_rng(0).integers(40, size=(2, 5))


def test_a_hook_gets_the_whole_gradient_once_and_may_replace_it(device):
    x, seen = megac.tensor([1.0, 2.0], requires_grad=True), []
    y = 3 * x
    loss = (y * y + y).sum()
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(grad.tolist()))
    y.register_hook(lambda grad: -grad)
    y.register_hook(lambda grad: 0 * grad).remove()
    loss.backward()
    assert seen == [[7, 13]] and y.grad.tolist() == [-7, -13] and x.grad.tolist() == [-21, -39]


def test_a_hook_that_writes_to_its_gradient_changes_no_other():
    a, b = (2 * megac.ones(2, requires_grad=True) for _ in range(2))
    a.retain_grad()
    b.register_hook(lambda grad: grad.zero_())
    (a + b).sum().backward()
    assert a.grad.tolist() == [1, 1]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_each_parameters_hook_gets_the_gradient_of_one_pass(has_optimizer):
    """The embedding is tied to the output layer, so two ops add to its gradient."""
    model, seen = small_model("gpt").eval(), {}
    optimizer = megac.optim.SGD(model) if has_optimizer else model
    model(TOKENS, labels=TOKENS).mean().backward()
    expected = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    handles = [
        parameter.register_hook(lambda grad, name=name: seen.setdefault(name, []).append(grad) or 2 * grad)
        for name, parameter in model.named_parameters()
    ]
    model(TOKENS, labels=TOKENS).mean().backward()
    for name, parameter in model.named_parameters():
        assert_allclose(seen[name], [expected[name]], atol=1e-6)
        assert_allclose(parameter.grad.numpy(), 3 * expected[name], atol=1e-5)
    for handle in handles:
        handle.remove()
    optimizer.zero_grad()
    model(TOKENS, labels=TOKENS).mean().backward()
    assert all(np.array_equal(parameter.grad.numpy(), expected[name]) for name, parameter in model.named_parameters())


@pytest.mark.parametrize(
    "hook, message",
    [(lambda g: g[:1], r"shape \[1\], expected \[2\]"), (lambda g: 1, "a int"), (lambda g: 1 // 0, "zero")],
)
@pytest.mark.parametrize("on_leaf", [False, True])
def test_a_failing_hook_ends_the_pass_and_the_next_is_unaffected(hook, message, on_leaf):
    x = megac.ones(2, requires_grad=True)
    y = 2 * x
    with (x if on_leaf else y).register_hook(hook), pytest.raises(Exception, match=message):
        y.sum().backward()
    (3 * x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_tensor_whose_gradient_a_hook_could_not_see_is_refused():
    with pytest.raises(RuntimeError, match="does not require one"):
        megac.ones(2).retain_grad()
    first, second = small_model("gpt").decoder.layers
    second(hidden := first(megac.randn(6, 32), batch := megac.Batch(2, 3)), batch).sum()
    with pytest.raises(RuntimeError, match="fused this tensor into its norm"):
        hidden.retain_grad()
