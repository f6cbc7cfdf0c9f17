"""Autograd: gradient accumulation, grad modes, users' Functions and Modules, and recomputation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import megac
from megac import nn
from megac.autograd import Function
from megac.tensor_parallel import checkpoint


def leaf(values, dtype=None):
    return megac.tensor(np.asarray(values, np.float32), dtype, requires_grad=True)


def test_gradients_accumulate_over_uses_and_backward_passes_until_cleared(device):
    x = leaf([1, 2])
    assert x.grad is None
    for _ in range(2):
        y = x * x
        (y + y * x).sum().backward()
    assert x.grad.tolist() == [10, 32]
    x.grad = None
    assert x.grad is None
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_16_bit_leaf_accumulates_its_gradient_in_fp32(device):
    x = leaf([1], megac.bfloat16)
    for factor in (256, 1, 1):
        (x * factor).sum().backward()
    assert (x.grad.dtype, x.grad.item()) == (megac.float32, 258)


def test_no_graph_is_recorded_where_no_gradient_is_needed():
    x = leaf([1])
    with megac.no_grad():
        assert not (x * 2).requires_grad
        with megac.enable_grad():
            assert (x * 2).requires_grad
    assert not any(y.requires_grad for y in (x.detach(), x > 0, x.long(), x.argmax()))
    with pytest.raises(RuntimeError, match="depends on nothing"):
        x.detach().sum().backward()


def test_backward_modifies_neither_its_argument_nor_the_users_tensors(device, rng):
    """Several backward kernels work in place, which they may do only on memory that nothing else holds."""
    logits, grad = leaf(rng.normal(size=(4, 8))), megac.ones(4, 8)
    before = logits.numpy()
    nn.functional.cross_entropy(logits, [0, 1, 2, 3]).backward()
    normed, through = nn.LayerNorm(8).with_residual(logits * 1)
    (normed + through).backward(grad)
    assert_array_equal(logits.numpy(), before)
    assert_array_equal(grad.numpy(), 1)


def test_a_second_backward_pass_and_a_modified_input_are_refused():
    x = leaf([1, 2])
    y = (x * x).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="already run"):
        y.backward()
    y = (x * x).sum()
    x.fill_(0)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize("run_backward", [False, True])
def test_a_long_chain_does_not_overflow_the_stack(run_backward):
    y = x = leaf(0)
    for _ in range(50_000):
        y = y + 1
    if run_backward:
        y.backward()
        assert x.grad.item() == 1
    assert y.item() == 50_000


def test_a_selected_gradient_is_zero_beside_nan(device):
    logits = leaf([[1, 2], [np.nan, np.inf]])
    nn.functional.cross_entropy(logits, [1, -100]).backward()
    assert_allclose(logits.grad.numpy(), [[1 / (1 + np.e), -1 / (1 + np.e)], [0, 0]], rtol=1e-5)


def test_gradients_at_the_edges_of_powers_and_ties(device):
    base, exponent = leaf([0, 0, 2]), leaf([0, 2, 2])
    (base**exponent + base**0 + 0**exponent).sum().backward()
    assert_allclose(base.grad.numpy(), [0, 0, 4], rtol=1e-6)
    assert_allclose(exponent.grad.numpy(), [0, 0, 4 * np.log(2)], rtol=1e-6)
    x = leaf([3, 0, 3])
    (x.max() + x.abs().sum()).backward()
    assert x.grad.tolist() == [1.5, 0, 1.5]


class Halves(Function):
    @staticmethod
    def forward(ctx, x, scale, unused):
        ctx.scale = scale
        return x[:1] * scale, x[1:] * scale, x.argmax(), "text"

    @staticmethod
    def backward(ctx, first, second, *others):
        assert ctx.needs_input_grad == (True, False, False)
        return megac.cat([first, second]) * ctx.scale, None, None


def test_a_function_gets_zeros_for_outputs_that_were_not_used(device):
    x = leaf([1, 2, 3])
    _, second, index, text = Halves.apply(x, 5, megac.ones(1))
    second.sum().backward()
    assert (x.grad.tolist(), index.item(), text) == ([0, 5, 5], 2, "text")


def with_backward(backward):
    members = {"forward": staticmethod(lambda ctx, x: x * 1), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


@pytest.mark.parametrize(
    "backward, error, message",
    [
        (lambda ctx, grad: (grad, grad), ValueError, "2 gradients for 1 inputs"),
        (lambda ctx, grad: grad[:1], ValueError, r"shape \[1\], expected \[2\]"),
        (lambda ctx, grad: "gradient", TypeError, "expected a megac.Tensor"),
        (lambda ctx, grad: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_failing_backward_raises_and_frees_the_graph(backward, error, message):
    x = leaf([1, 2])
    before = megac.memory_stats()["allocations"]
    with pytest.raises(error, match=message):
        with_backward(backward)(x.exp()).sum().backward()
    assert megac.is_grad_enabled()
    assert megac.memory_stats()["allocations"] == before


def test_a_function_may_run_a_nested_backward_pass():
    def backward(ctx, grad):
        with megac.enable_grad():
            inner = leaf([3, 4])
            (inner * inner).backward(grad)
        return inner.grad

    x = leaf([1, 2])
    (with_backward(backward)(x * 2) + x.exp() * 0).sum().backward()
    assert x.grad.tolist() == [12, 16]


class Block(nn.Module):
    def __init__(self):
        self.norm, self.up, self.down = nn.RMSNorm(8), nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        return x + nn.functional.dropout(self.down(nn.functional.silu(self.up(self.norm(x)))), 0.5)


def test_recomputation_replays_dropout_and_changes_no_bit(device, rng):
    """For a user's own layer, and with nested recomputation."""
    block, values = Block(), rng.normal(size=(5, 8))

    def gradients(function):
        megac.manual_seed(3)
        block.zero_grad()
        x = leaf(values)
        (block(function(x)) * x).sum().backward()
        return [x.grad.numpy(), *(parameter.grad.numpy() for parameter in block.parameters())]

    plain = gradients(lambda x: block(block(x)))
    np.testing.assert_equal(gradients(lambda x: checkpoint(block, checkpoint(block, x))), plain)
    np.testing.assert_equal(gradients(lambda x: checkpoint(lambda y: block(checkpoint(block, y)), x)), plain)


def test_recomputation_trains_parameters_though_no_argument_needs_a_gradient():
    block = Block()
    checkpoint(block, megac.ones(5, 8)).sum().backward()
    assert block.up.weight.grad.numpy().any()


def test_recomputation_refuses_an_argument_that_has_changed():
    x, data = leaf([1, 2]), megac.ones(2)
    y = checkpoint(lambda a, b: (a * b).sum(), x, data)
    data.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_a_users_module_learns(rng):
    model, x = nn.Sequential(Block(), nn.Linear(8, 2)).eval(), megac.tensor(rng.normal(size=(64, 8)))
    labels, optimizer = (x[:, 0] * x[:, 1] > 0).long(), megac.optim.AdamW(model, lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert (model(x).argmax(-1) == labels).float().mean().item() > 0.9


def test_a_module_finds_each_parameter_once_and_loads_all_or_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.LayerNorm(2))
    model[1].weight = model[0].weight
    state = model.state_dict()
    assert list(state) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    with pytest.raises(ValueError, match=r"2\.bias has shape"):
        model.load_state_dict({name: np.zeros(3) if name == "2.bias" else value * 0 for name, value in state.items()})
    np.testing.assert_equal(model.state_dict(), state)


def test_nodes_run_newest_first_in_a_wide_graph(rng):
    ran, nodes = [], [leaf(1)]
    for number in range(500):
        note = with_backward(lambda ctx, grad, number=number: ran.append(number) or grad)
        nodes.append(note(nodes[rng.integers(len(nodes))]))
    megac.stack([nodes[i] for i in rng.permutation(len(nodes))]).sum().backward()
    assert (ran, nodes[0].grad.item()) == (list(range(499, -1, -1)), 501)
