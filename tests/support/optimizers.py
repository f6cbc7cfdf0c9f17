"""Muon's definition in float64, optimizers written in Python, and a job that takes one."""

import numpy as np
from support.checkpoints import tensors_in
from support.jobs import TINY, example, words

from megac import optim
from megac.training import pretrain

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def muon_update(momentum, iterations=QUINTIC):
    """With the `spectral` scale."""
    x = momentum.astype(np.float64) / max(np.linalg.norm(momentum), 1e-7)
    for a, b, c in iterations:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x * np.sqrt(max(x.shape))


def last_tensors(folder):
    return tensors_in(max(folder.glob("iter_*")))


def relative_error(found, expected, start=0):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - start)


class PythonAdamW(optim.CustomOptimizer):
    state_names, elementwise = ("first", "second"), True

    def __init__(self, model, lr, weight_decay, **options):
        super().__init__(model, {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-3}, **options)

    def update_parameter(self, weight, grad, state, group):
        beta1, beta2 = group["betas"]
        state["first"] = beta1 * state["first"] + (1 - beta1) * grad
        state["second"] = beta2 * state["second"] + (1 - beta2) * grad * grad
        first, second = state["first"] / (1 - beta1**self.steps), state["second"] / (1 - beta2**self.steps)
        return weight - group["lr"] * (first / (second.sqrt() + group["eps"]) + group["weight_decay"] * weight)


class RowNormalized(optim.CustomOptimizer):
    """Needs whole rows, and has a state of another shape than the parameter's."""

    state_names = ("momentum",)

    def __init__(self, model, lr, weight_decay, **options):
        super().__init__(model, {"lr": lr, "mode": "rows", "power": 2, "transform": abs}, **options)

    def update_parameter(self, weight, grad, state, group):
        state["momentum"] = 0.9 * state["momentum"] + grad
        state["rows"] = state.get("rows", 1e-4) + (grad * grad).mean(-1, keepdim=True)
        return weight - group["lr"] * state["momentum"] / state["rows"].sqrt()


def train_with(provider, *flags, family="gpt"):
    script = example(family)
    functions = (script[name] for name in ("train_valid_test_datasets_provider", "model_provider", "forward_step"))
    return pretrain(*functions, argv=words(TINY, *flags), optimizer_provider=provider)
