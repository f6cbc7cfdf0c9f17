"""Random problems for the experts' op, and its values and gradients in float64."""

from dataclasses import dataclass

import numpy as np
from support import definitions as define

import megac
from megac import _C
from megac.model.config import ACTIVATIONS, GATES


@dataclass
class Problem:
    tokens: int
    d: int
    f: int
    experts: int
    top_k: int
    activation: str = "silu"
    gate: str | None = "first"
    bias: bool = False
    first_expert: int = 0
    weights_on_input: bool = False

    def draw(self, rng, dtype=megac.float32):
        """The op's floating-point inputs by name, as float64 arrays that `dtype` holds exactly."""
        width = self.f * (2 if self.gate else 1)
        arrays = {
            "x": rng.normal(size=(self.tokens, self.d)),
            "weights": rng.uniform(0.1, 1, (self.tokens, self.top_k)),
            "fc1": rng.normal(size=(self.experts, width, self.d)) / self.d**0.5,
            "fc2": rng.normal(size=(self.experts, self.d, self.f)) / self.f**0.5,
        }
        if self.bias:
            arrays["fc1_bias"] = rng.normal(size=(self.experts, width))
            arrays["fc2_bias"] = rng.normal(size=(self.experts, self.d))
        return {name: array.astype(dtype).astype(np.float64) for name, array in arrays.items()}

    def route(self, rng):
        """Ids of which some are dropped, some are another rank's, and some repeat within a token."""
        return rng.integers(-1, self.first_expert + self.experts + 1, (self.tokens, self.top_k), np.int32)

    def run(self, ids, **arguments):
        options = {"first_expert": self.first_expert, "weights_on_input": self.weights_on_input}
        ids = megac.tensor(ids, megac.int32)
        return _C.experts(
            ids=ids, activation=ACTIVATIONS[self.activation], gate=GATES[self.gate], **arguments, **options
        )

    def results(self, ids, arrays, dy, dtype=megac.float32, frozen=(), **options):
        """The output, as "y", and the gradients of the inputs that are not frozen."""
        tensors = as_tensors(arrays, dtype, frozen)
        y = self.run(ids, **tensors, **options)
        y.backward(megac.tensor(dy, dtype))
        found = {"y": y.detach()} | {name: x.grad for name, x in tensors.items() if name not in frozen}
        return {name: x.numpy().astype(np.float64) for name, x in found.items()}

    def expected(self, ids, arrays, dy):
        """The same in float64, one expert at a time."""
        out = {"y": np.zeros_like(dy)} | {name: np.zeros_like(array) for name, array in arrays.items()}
        for e in range(self.experts):
            tokens, slots = np.nonzero(ids == self.first_expert + e)
            x, w, fc1, fc2 = arrays["x"][tokens], arrays["weights"][tokens, slots, None], *self._of(arrays, e)
            before, after = (w, 1) if self.weights_on_input else (1, w)
            hidden = define.linear(before * x, *fc1)
            activated = define.activate(hidden, self.activation, self.gate)
            output, d_output = define.linear(activated, *fc2), after * dy[tokens]
            d_hidden = self.activation_gradient(hidden, d_output @ fc2[0])
            d_input = d_hidden @ fc1[0]
            np.add.at(out["y"], tokens, after * output)
            np.add.at(out["x"], tokens, before * d_input)
            out["weights"][tokens, slots] = (d_input * x if self.weights_on_input else dy[tokens] * output).sum(-1)
            out["fc1"][e], out["fc2"][e] = d_hidden.T @ (before * x), d_output.T @ activated
            if self.bias:
                out["fc1_bias"][e], out["fc2_bias"][e] = d_hidden.sum(0), d_output.sum(0)
        return out

    def _of(self, arrays, e):
        return [(arrays[name][e], arrays[f"{name}_bias"][e] if self.bias else None) for name in ("fc1", "fc2")]

    def activation_gradient(self, hidden, dy, step=1e-7):
        """By central differences. An output depends on one element of each half."""
        halves = np.repeat(np.eye(hidden.shape[1] // self.f), self.f, 1)
        up, down = (
            [define.activate(hidden + s * half, self.activation, self.gate) for half in halves] for s in (step, -step)
        )
        return np.concatenate([dy * (high - low) / (2 * step) for high, low in zip(up, down, strict=True)], -1)


def as_tensors(arrays, dtype, frozen=()):
    return {
        name: megac.tensor(array, megac.float32 if name == "weights" else dtype, requires_grad=name not in frozen)
        for name, array in arrays.items()
    }


# A 16-bit result is rounded up to four times on its way, each time by at most the type's unit roundoff.
TOLERANCES = {megac.float32: 2e-6, megac.bfloat16: 2 * 2.0**-8, megac.float16: 2 * 2.0**-11}


def check_against_float64(problem, rng, dtype, ids=None):
    arrays, ids = problem.draw(rng, dtype), problem.route(rng) if ids is None else ids
    dy = rng.integers(-16, 16, (problem.tokens, problem.d)) / 16
    found = problem.results(ids, arrays, dy, dtype)
    for name, expected in problem.expected(ids, arrays, dy).items():
        assert np.linalg.norm(found[name] - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected), name
    return found
