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


KINDS = {
    adamw: lambda parameters, clip: optim.AdamW(parameters, LR, (0.9, 0.95), 1e-3, DECAY, clip_grad=clip),
    sgd: lambda parameters, clip: optim.SGD(parameters, LR, 0.9, DECAY, clip_grad=clip),
}


def give_gradients(optimizer, parameters, grads):
    optimizer.zero_grad()
    sum((parameter.float() * grad).sum() for parameter, grad in zip(parameters, grads, strict=False)).backward()


@pytest.mark.parametrize(
    "definition, dtype, clip",
    [(adamw, megac.float32, 0), (adamw, megac.bfloat16, 1), (adamw, megac.float16, 1e4), (sgd, megac.float32, 1)],
)
def test_steps_match_the_definition(device, rng, definition, dtype, clip):
    parameters = [nn.Parameter(megac.tensor(rng.normal(size=shape), dtype)) for shape in SHAPES]
    weights, states = [parameter.numpy().astype(np.float64) for parameter in parameters], [[0, 0] for _ in SHAPES]
    optimizer = KINDS[definition](parameters, clip)
    for step in range(1, 4):
        grads = [rng.integers(-64, 64, shape) / 16 for shape in SHAPES]
        give_gradients(optimizer, parameters, grads)
        norm = np.sqrt(sum(np.sum((grad / 4) ** 2) for grad in grads))
        assert optimizer.step(1 / 4) == pytest.approx(norm, rel=1e-6)
        factor = min(1, clip / (norm + 1e-6)) if clip else 1
        for i, parameter in enumerate(parameters):
            weights[i] = definition(weights[i], grads[i] / 4 * factor, states[i], step, DECAY * (parameter.ndim > 1))
            master = optimizer.read(parameter, "master").numpy()
            assert_allclose(master, weights[i], rtol=1e-6, atol=1e-7)
            assert_array_equal(parameter.numpy(), master.astype(dtype))


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_changes_nothing(device, bad):
    parameters = [nn.Parameter(np.ones(3)), nn.Parameter(np.ones((2, 2)))]
    optimizer = optim.AdamW(parameters)
    give_gradients(optimizer, parameters, [1, bad])
    assert not np.isfinite(optimizer.step())
    assert optimizer.steps == 0
    for parameter in parameters:
        assert_array_equal(parameter.numpy(), 1)
        assert_array_equal(optimizer.read(parameter, "exp_avg").numpy(), 0)


def test_a_parameter_that_a_step_leaves_out_has_no_gradient_from_the_step_before():
    parameters = [nn.Parameter(np.zeros(4)), nn.Parameter(np.zeros(9))]
    optimizer = optim.SGD(parameters, lr=1)
    give_gradients(optimizer, parameters, [1, 1])
    optimizer.step()
    give_gradients(optimizer, parameters, [1])
    assert optimizer.step() == 2
    assert_array_equal(parameters[1].numpy(), -1)
