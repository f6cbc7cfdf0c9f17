"""What an optimizer checks before a step, so that no parameter is left out of it or gets a part of its gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from megac import _C, mpu
from megac._C import Tensor
from megac.nn import Module, Parameter
from megac.nn.module import is_built_in, modules_and_parameters

_COPIES_TOLERANCE = 1e-3  # the data groups of two tensor ranks may add in different orders


def named_parameters(parts: Sequence[Module | Parameter]) -> Iterator[tuple[str, Parameter]]:
    for part in parts:
        yield from part.named_parameters() if isinstance(part, Module) else [(part.name, part)]


def _in_containers(module: Module) -> Iterator[tuple[str, Parameter]]:
    """The parameters in its lists, tuples and dicts, where `parameters()` does not look."""
    for name, part in module._attributes():
        items = part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
        found = [item for item in items if isinstance(item, Module | Parameter)]
        yield from ((name, parameter) for _, parameter in named_parameters(found))


class Checks:
    def __init__(self, parts: Sequence[Module | Parameter], homes: Mapping[int, tuple[_C.Bucket, int]]) -> None:
        held = {id(p): p for _, p in named_parameters(parts) if id(p) in homes}
        self._parts, self._steps = parts, 0
        self._held = [(p, homes[key][0], p.stored_dtype, (p.decays, p.partial)) for key, p in held.items()]

    def _name(self, parameter: Parameter) -> str:
        return next((name for name, each in named_parameters(self._parts) if each is parameter), parameter.name)

    def _modules(self) -> Iterator[tuple[str, Module]]:
        return (found for part in self._parts if isinstance(part, Module) for found in part.named_modules())

    def _changes(self) -> Iterator[tuple[Parameter, str]]:
        """Those that the flat buffers cannot follow."""
        for parameter, bucket, dtype, settings in self._held:
            if (parameter.decays, parameter.partial) != settings:
                yield parameter, "got another `decays` or `partial`"
            elif bucket.holds(parameter):
                continue
            elif not parameter.requires_grad:
                yield parameter, "was frozen"
            elif parameter._has_optimizer:
                yield parameter, "was given to another optimizer"
            else:
                yield parameter, f"was converted from {dtype.name}"
        for parameter in modules_and_parameters(self._parts)[1]:
            if not parameter._is_materialized or (parameter.requires_grad and not parameter._has_optimizer):
                yield parameter, "was unfrozen or added"

    def _check_containers(self) -> None:
        for path, module in self._modules():
            for name, parameter in _in_containers(module):
                if parameter._is_materialized and not parameter._has_optimizer and parameter.grad is not None:
                    raise RuntimeError(
                        f"optimizer: {f'{path}.{name}'.lstrip('.')} holds a parameter that gets a gradient, but is "
                        "neither trained nor saved; keep it in an nn.ModuleList or as an attribute, or freeze it"
                    )

    def _check_copies(self, gradient_of: Callable[[Parameter], Tensor]) -> None:
        ranks = mpu.get_tensor_model_parallel_group()
        if ranks.size == 1 or all(is_built_in(module) for _, module in self._modules()):
            return
        odd = []
        for parameter in (
            parameter for parameter, *_ in self._held if parameter.split is None and parameter.local_size
        ):
            gradient = gradient_of(parameter)
            most, least = ranks.all_reduce(gradient, "max"), -ranks.all_reduce(-gradient, "max")
            if (most - least).amax() > _COPIES_TOLERANCE * most.maximum(-least).amax():
                odd.append(parameter)
        if odd:
            raise RuntimeError(
                f"optimizer: the tensor ranks each hold all of {self._name(odd[-1])}, but found different gradients "
                "for it. If it acts on a rank's share of the activations, set its `partial` to True; if its output "
                "feeds a split weight, pass that output through copy_to_tensor_model_parallel_region"
            )

    def before_step(self, gradient_of: Callable[[Parameter], Tensor]) -> None:
        """The dearer checks run at steps 1, 2, 4 and so on. Weights that start at zero hide a fault in the first."""
        for parameter, what in self._changes():
            raise RuntimeError(
                f"optimizer: the parameter {self._name(parameter)} {what} after this optimizer was made; make a new one"
            )
        if not self._steps & (self._steps + 1):
            self._check_containers()
            if self._steps:  # `check_layout` takes one step, and says more
                self._check_copies(gradient_of)
        self._steps += 1
