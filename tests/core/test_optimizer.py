"""The optimizers against their definitions in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import megac
from megac import nn, optim

SHAPES = [(3, 7), (5,), (130, 131)]
LR, DECAY = 0.01, 0.1


def adamw(weight, grad, state, step, decay):
    state[:] = 0.9 * state[0] + 0.1 * grad, 0.95 * state[1] + 0.05 * grad**2
    return weight * (1 - LR * decay) - LR * state[0] / (1 - 0.9**step) / (np.sqrt(state[1] / (1 - 0.95**step)) + 1e-3)


def sgd(weight, grad, state, step, decay):
    state[0] = 0.9 * state[0] + grad + decay * weight
    return weight - LR * state[0]


OPTIMIZERS = {
    adamw: lambda parameters, clip: optim.AdamW(parameters, LR, (0.9, 0.95), 1e-3, DECAY, clip_grad=clip),
    sgd: lambda parameters, clip: optim.SGD(parameters, LR, 0.9, DECAY, clip_grad=clip),
}


def set_gradients(optimizer, parameters, grads):
    optimizer.zero_grad()
    sum((parameter.float() * grad).sum() for parameter, grad in zip(parameters, grads, strict=False)).backward()


@pytest.mark.parametrize(
    "definition, dtype, clip",
    [(adamw, megac.float32, 0), (adamw, megac.bfloat16, 1), (adamw, megac.float16, 1e4), (sgd, megac.float32, 1)],
)
def test_steps_match_the_definition(device, rng, definition, dtype, clip):
    parameters = [nn.Parameter(megac.tensor(rng.normal(size=shape), dtype)) for shape in SHAPES]
    weights, states = [parameter.numpy().astype(np.float64) for parameter in parameters], [[0, 0] for _ in SHAPES]
    optimizer = OPTIMIZERS[definition](parameters, clip)
    for step in range(1, 4):
        grads = [rng.integers(-64, 64, shape) / 16 for shape in SHAPES]
        set_gradients(optimizer, parameters, grads)
        norm = np.sqrt(sum(np.sum((grad / 4) ** 2) for grad in grads))
        assert optimizer.step(1 / 4) == pytest.approx(norm, rel=1e-6)
        factor = min(1, clip / (norm + 1e-6)) if clip else 1
        for i, parameter in enumerate(parameters):
            weights[i] = definition(weights[i], grads[i] / 4 * factor, states[i], step, DECAY * (parameter.ndim > 1))
            master = optimizer.read(parameter, "master").numpy()
            assert_allclose(master, weights[i], rtol=1e-6, atol=1e-7)
            assert_array_equal(parameter.numpy(), master.astype(dtype))


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_gradient_skips_the_step(device, bad):
    parameters = [nn.Parameter(np.ones(3)), nn.Parameter(np.ones((2, 2)))]
    optimizer = optim.AdamW(parameters)
    set_gradients(optimizer, parameters, [1, bad])
    assert not np.isfinite(optimizer.step())
    assert optimizer.steps == 0
    for parameter in parameters:
        assert_array_equal(parameter.numpy(), 1)
        assert_array_equal(optimizer.read(parameter, "exp_avg").numpy(), 0)


def test_an_unused_parameter_does_not_keep_the_previous_steps_gradient():
    parameters = [nn.Parameter(np.zeros(4)), nn.Parameter(np.zeros(9))]
    optimizer = optim.SGD(parameters, lr=1)
    set_gradients(optimizer, parameters, [1, 1])
    optimizer.step()
    set_gradients(optimizer, parameters, [1])
    assert optimizer.step() == 2
    assert_array_equal(parameters[1].numpy(), -1)


def unfreeze(model):
    model[1].requires_grad_(True)


CHANGES = {
    "0.weight was converted from float32": lambda model: model.bfloat16(),
    "0.bias was converted from float32": lambda model: [model[0].bias.convert(d) for d in (megac.half, megac.float)],
    "0.bias was frozen": lambda model: model[0].bias.requires_grad_(False),
    "1.weight was unfrozen or added": unfreeze,
    "0.weight was unfrozen or added": lambda model: setattr(model[0], "weight", nn.Parameter(np.ones((2, 2)))),
    "2.weight was unfrozen or added": lambda model: model.append(nn.Linear(2, 2)),
    "0.weight was given to another optimizer": lambda model: setattr(model, "other", optim.SGD(model)),
    "0.weight got another `decays`": lambda model: setattr(model[0].weight, "decays", False),
}


def half_frozen():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    return model, optim.SGD(model, lr=1)


def backward(model):
    model(megac.ones(1, 2, dtype=model[0].weight.dtype)).sum().backward()


@pytest.mark.parametrize("message", CHANGES)
def test_step_refuses_a_parameter_that_changed_after_the_optimizer_was_made(message):
    model, optimizer = half_frozen()
    CHANGES[message](model)
    backward(model)
    before = model.state_dict()
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    np.testing.assert_equal(model.state_dict(), before)


def test_step_accepts_changes_that_keep_the_buckets_valid():
    """Freezing for a while, tying, and unfreezing a layer for a second optimizer."""
    model, optimizer = half_frozen()
    model[0].requires_grad_(False).requires_grad_(True)
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(True)
    second = optim.SGD([model[1].bias], lr=1)
    backward(model)
    expected = {name: p.numpy() - p.grad.numpy() for name, p in model.named_parameters()}
    assert optimizer.step() > 0 < second.step()
    np.testing.assert_equal(model.state_dict(), expected)


def test_a_gradient_survives_dtype_conversion_and_optimizer_construction(device):
    x = nn.Parameter([1.0])
    (x * 3).backward()
    x.convert(megac.bfloat16)
    assert (optim.SGD([x], lr=1).step(), x.item()) == (3, -2)


def test_augmented_assignment_updates_a_frozen_parameter_in_place():
    average = nn.Linear(1, 1).requires_grad_(False)
    before = average.weight.item()
    with megac.no_grad():
        for parameter in average.parameters():
            parameter *= 2
    assert average.weight.item() == 2 * before


def test_a_parameter_in_a_plain_list_is_refused_if_it_gets_a_gradient():
    model = nn.Linear(2, 2)
    model.teachers, model.blocks = [nn.Linear(2, 2)], [nn.Linear(2, 2)]
    optimizer = optim.SGD(model)
    model.blocks[0](model(megac.ones(1, 2))).sum().backward()
    with pytest.raises(RuntimeError, match="blocks holds a parameter that gets a gradient"):
        optimizer.step()
