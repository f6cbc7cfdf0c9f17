"""Whatever happens to memory between the forward and backward passes, the gradient is right or there is an error."""

import threading

import numpy as np
import pytest
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu, nn, optim
from megac.autograd import Function
from megac.model.transformer import TransformerLayer
from megac.tensor_parallel import checkpoint


def leaf(*values):
    return megac.tensor(np.array(values, np.float32), requires_grad=True)


def function_with(backward, forward=lambda ctx, x: x * 1):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


saving_square = function_with(
    lambda ctx, g: 2 * g * ctx.saved_tensors[0], lambda ctx, x: ctx.save_for_backward(x) or x * x
)
attribute_square = function_with(lambda ctx, g: 2 * g * ctx.x, lambda ctx, x: setattr(ctx, "x", x) or x * x)
SQUARES = {"op": lambda x: x * x, "saved": saving_square, "attribute": attribute_square}
WRITES = {
    "fill_": lambda x: x.fill_(100),
    "copy_": lambda x: x.copy_([100.0]),
    "zero_": lambda x: x.zero_(),
    "normal_": lambda x: x.normal_(),
    "uniform_": lambda x: x.uniform_(),
    "item": lambda x: x.__setitem__(0, 100),
    "items": lambda x: x.__setitem__([0], 100),
    "mask": lambda x: x.__setitem__(x > 0, 100),
    "-=": lambda x: x.__isub__(1),
    "data": lambda x: setattr(x, "data", megac.ones(1)),
    "view": lambda x: x.detach().view(1, 1)[0].zero_(),
    "assign": lambda x: x.assign(np.ones(1)),
    "step": lambda x: x.optimizer.step(),
    "master": lambda x: x.optimizer.write(x, "master", megac.ones(1)),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_to_a_saved_tensor_is_refused(write):
    for square in [*SQUARES.values(), lambda x: checkpoint(SQUARES["op"], x)]:
        x = nn.Parameter([3.0])
        x.optimizer = optim.SGD([x])
        y = square(x)
        with megac.no_grad():
            WRITES[write](x)
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize("shared", ["imported", "exported before", "exported after"])
def test_another_librarys_write_does_not_reach_the_gradient(square, shared):
    array = np.array([0, 3], np.float32)
    base = megac.from_dlpack(array) if shared == "imported" else megac.tensor(array)
    array = np.from_dlpack(base) if shared == "exported before" else array
    x = base[1:].requires_grad_()
    y = SQUARES[square](x)
    array = np.from_dlpack(base) if shared == "exported after" else array
    array[1] = 100
    y.backward()
    assert (x.item(), x.grad.item()) == (100, 6)


def test_dropout_reads_its_input_at_once():
    x = megac.ones(64)
    y = nn.functional.dropout(x, 0.5)
    x.zero_()
    assert y.amax().item() == 2


def test_a_layers_output_does_not_follow_a_later_write_to_its_input():
    config = megac.model.ModelConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, vocab_size=8, position_embedding_type="none"
    )
    x = megac.ones(2, 8)
    y = TransformerLayer(config, 0, None, attention=False)(x, megac.Batch(1, 2))
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum()


def test_a_function_may_write_to_its_incoming_and_returned_gradients(device):
    x, z, given = leaf(1), leaf(1), megac.ones(1)
    (z * 1 + function_with(lambda ctx, grad: grad.fill_(0))(x)).backward(given)
    assert (z.grad.item(), x.grad.item(), given.item()) == (1, 0, 1)
    buffer = megac.zeros(1)
    reusing = function_with(lambda ctx, grad: buffer.copy_(grad))
    a, b = x * 1, z * 1
    (2 * reusing(a) + 5 * reusing(b)).backward()
    assert (x.grad.item(), z.grad.item()) == (2, 6)


def test_a_node_cannot_run_in_two_backward_passes():
    x = leaf(1)
    y = function_with(lambda ctx, grad: y.backward(grad))(x)
    with pytest.raises(RuntimeError, match="already run"):
        y.backward()


@pytest.mark.parametrize("meets_the_running_node", [True, False])
def test_a_second_thread_cannot_join_a_backward_pass(meets_the_running_node):
    x, errors = leaf(1), []

    def other_pass():
        with pytest.raises(RuntimeError, match="already run") as caught:
            other.backward()
        errors.append(caught.value)

    def backward(ctx, grad):
        (thread := threading.Thread(target=other_pass)).start()
        thread.join()
        return grad

    waiting = x * 2
    running = function_with(backward)(x)
    other = (running if meets_the_running_node else waiting) * 1
    (running + waiting).backward()
    assert (len(errors), x.grad.item()) == (1, 3)


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("clear", ["module", "None", "assign", "never"])
def test_a_gradient_that_a_user_holds_never_changes(device, with_optimizer, clear):
    layer, held = nn.Linear(2, 1), []
    optimizer = optim.SGD(layer) if with_optimizer else layer
    for k in (2.0, 5.0):
        layer(megac.full((1, 2), k)).sum().backward()
        held += [layer.weight.grad, layer.weight.grad[0, 1:]]
        if clear == "module":
            optimizer.zero_grad()
        elif clear != "never":
            layer.weight.grad = None if clear == "None" else 0
    last = 7 if clear == "never" else 5
    assert [grad.tolist() for grad in held] == [[[2, 2]], [2], [[last, last]], [last]]


def test_a_gradient_is_writable_and_is_copied_only_if_a_user_still_holds_it(device):
    x = nn.Parameter([1.0, 1.0])
    optimizer = optim.SGD([x], lr=1)
    (x * 3).sum().backward()
    before = megac.memory_stats()["allocations"]
    grad, read = x.grad, optimizer.read(x, "grad")
    assert megac.memory_stats()["allocations"] == before + 1
    grad[0] = 0
    optimizer.step()
    assert (x.tolist(), read.tolist()) == ([1, -2], [3, 3])
    del grad
    optimizer.zero_grad(set_to_none=False)
    assert (x.grad.tolist(), megac.memory_stats()["allocations"]) == ([0, 0], before + 1)


def test_a_gradient_exported_through_dlpack_never_changes():
    x = leaf(1)
    (x * 2).backward()
    held = np.from_dlpack(x.grad)
    (x * 5).backward()
    assert held.tolist() == [2]


class Scale(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter([1.0])

    def forward(self, x):
        return x * self.weight, self.weight


def gradients_at_each_zero_stage():
    mpu.initialize_model_parallel()
    rank, found = mpu.get_data_parallel_rank(), {}
    for stage in range(3):
        model = nn.ModuleList([Scale(), Scale()])
        optimizer, weight = optim.SGD(model, lr=0, zero_stage=stage), model[0].weight
        y, returned = checkpoint(model[0], megac.full((1,), rank + 1.0))
        (y + 10 * returned).backward()
        held = weight.grad if stage < 2 else None
        found[stage] = [optimizer.step(), held and held.item()]
        try:
            found[stage].append(weight.grad.item())
        except RuntimeError as error:
            found[stage].append("shard" in str(error))
        model.zero_grad()
        model[1](megac.ones(1))[0].backward()
        found[stage].append(optimizer.step())
    return found


def tie_after_sharding():
    """The first layer reads the second's weights while ZeRO-3 is still prefetching them."""
    model = nn.ModuleList([nn.Linear(256, 256, bias=False) for _ in range(2)])
    expected, optimizer = model[1].weight.numpy().sum(), optim.SGD(model, zero_stage=3)
    model[0].weight = model[1].weight
    total = model[0](megac.ones(1, 256)).sum()
    total.backward()
    return total.item() / expected, optimizer.step()


def run_on_each_rank():
    return gradients_at_each_zero_stage(), tie_after_sharding()


@needs_mpi
def test_gradient_aliases_under_data_parallelism():
    """A recomputed function may return a parameter. The reduction does not change a gradient that a user holds. `grad`
    never returns a shard as if it were the full gradient. An unused layer keeps no gradient from the last step."""
    for own, (found, tied) in enumerate(on_ranks(2, run_on_each_rank), 11):
        assert tied == pytest.approx((1, 512), rel=1e-4)
        assert found == {0: [23, own, 23, 2], 1: [23, own, True, 2], 2: [23, None, True, 2]}
