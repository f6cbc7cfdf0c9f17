"""Checks a backward pass against finite differences of the forward pass."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.autograd import enable_grad, no_grad
from megac.core.dtypes import FLOATS, float32
from megac.nn import Module
from megac.nn.batch import collect_aux_losses

Array: TypeAlias = NDArray[np.float64]
Values: TypeAlias = dict[str, Array]


def check_gradients(
    function: Callable[..., Any],
    *inputs: Any,
    definition: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    directions: int = 4,
) -> None:
    """Raises AssertionError, naming the input or parameter, unless `function(*inputs)` has the right gradients.

    Floating-point arrays and tensors among the inputs are checked in fp32, and so are a Module's parameters, which
    keep their values but not their gradients. Other inputs are passed as they are. The result is a tensor or a tuple
    of them. Every run gets the same dropout.

    `definition` computes the same result from float64 NumPy arrays; for a Module, its first argument is a dict of the
    parameters by name. With it, values are checked too, and the default tolerance is 2e-5 instead of 2e-3. An error is
    measured along random `directions`, relative to the norm of the whole gradient.
    """
    tolerance = tolerance or (2e-5 if definition else 2e-3)
    tested, rng = _FunctionUnderTest(function, inputs, definition), np.random.default_rng(0)
    try:
        output, leaves = tested.run(tested.initial_values, enable_grad)
        weights = rng.normal(size=output.shape).astype(np.float32)
        if definition:
            _compare_values(_float64(output), tested.evaluate(tested.initial_values), tolerance)
        output.backward(Tensor(weights, device=output.device))
        grads = {name: _float64(leaf.detach() * 0 if leaf.grad is None else leaf.grad) for name, leaf in leaves.items()}
        floor = 0.01 * max(map(_norm, grads.values()))
        for name, grad in grads.items():
            steps = [rng.normal(size=grad.shape) for _ in range(directions)]
            below, above = np.transpose([tested.finite_differences(name, step, weights) for step in steps])
            error = _norm([np.vdot(grad, step) for step in steps] - (below + above) / 2) / directions**0.5
            slack = _norm(above - below) / directions**0.5  # in case a step crossed a kink, as ReLU has
            if not error <= tolerance * max(_norm(grad), floor) + slack:
                raise AssertionError(f"the gradient of {name} is off by {error:.3g}; its norm is {_norm(grad):.3g}")
    finally:
        tested.load(tested.initial_values)


def _float64(x: Any) -> Array:
    return np.asarray(x.detach() if isinstance(x, Tensor) else x).astype(np.float64)


def _norm(x: Any) -> float:
    return float(np.sqrt(np.sum(np.square(x))))


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and (x.dtype.kind == "f" or x.dtype in FLOATS.values())


def _outputs(result: Any) -> list[Any]:
    return [part for part in (result if isinstance(result, tuple | list) else [result]) if part is not None]


def _compare_values(found: Array, expected: Array, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise AssertionError(f"the result has {found.size} elements, and the definition's has {expected.size}")
    error, size = np.abs(found - expected).max(initial=0), np.abs(expected).max(initial=0)
    if not error <= tolerance * size:
        raise AssertionError(f"the result is off by {error:.3g}; its largest element is {size:.3g}")


class _FunctionUnderTest:
    """A function of named arrays: the floating-point inputs and the trained parameters."""

    def __init__(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], definition: Callable[..., Any] | None
    ) -> None:
        self.function, self.definition, self.random_state = function, definition, _C.get_random_state()
        self.inputs = {f"input {number}": value for number, value in enumerate(inputs)}
        self.parameters = dict(function.named_parameters()) if isinstance(function, Module) else {}
        for name, parameter in self.parameters.items():
            if parameter.dtype != float32:
                raise ValueError(f"{name} is {parameter.dtype}; gradients are checked in float32")
        checked = {name: value for name, value in self.inputs.items() if _is_float(value)}
        checked |= {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        if not checked:
            raise ValueError("there is no floating-point input and no parameter to check")
        self.initial_values = {name: _float64(_float64(value).astype(np.float32)) for name, value in checked.items()}
        self.frozen = {name: _float64(value) for name, value in self.parameters.items() if name not in checked}

    def load(self, values: Values) -> None:
        for name in self.parameters.keys() & values.keys():
            self.parameters[name].copy_(Tensor(values[name]))

    def run(self, values: Values, mode: Callable[[], Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns all outputs flattened into one vector, and the leaf tensors that they were computed from."""
        self.load(values)
        if isinstance(self.function, Module):
            self.function.zero_grad()
        leaves = {
            name: self.parameters[name] if name in self.parameters else Tensor(value, requires_grad=True)
            for name, value in values.items()
        }
        _C.set_random_state(*self.random_state)
        with mode(), collect_aux_losses() as aux_losses:
            result = self.function(*(leaves.get(name, value) for name, value in self.inputs.items()))
            parts = [*_outputs(result), *aux_losses.by_name().values()]
            return _C.cat([part.float().reshape(part.numel()) for part in parts]), leaves

    def evaluate(self, values: Values) -> Array:
        if self.definition is None:
            return _float64(self.run(values, no_grad)[0])
        arguments = [values.get(name, value) for name, value in self.inputs.items()]
        if isinstance(self.function, Module):
            arguments.insert(0, {name: (self.frozen | values)[name] for name in self.parameters})
        return np.concatenate([np.ravel(part) for part in _outputs(self.definition(*arguments))])

    def finite_differences(self, name: str, direction: Array, weights: NDArray[np.float32]) -> tuple[float, float]:
        """Returns the backward and the forward difference of dot(weights, result) along a direction."""
        value = self.initial_values[name]
        step = (1e-8 if self.definition else 1e-3) * (_norm(value) / max(value.size, 1) ** 0.5 or 1)
        low, middle, high = (
            self.evaluate(self.initial_values | {name: value + i * step * direction}) for i in (-1, 0, 1)
        )
        return float(weights @ (middle - low)) / step, float(weights @ (high - middle)) / step
