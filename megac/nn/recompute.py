"""Running a function again in the backward pass, in the state that its first run saw.

The core replays the arguments and the random state. This adds the attributes of the modules that the function calls,
and checks the result where the function could have read anything else.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megac import _C
from megac._C import Tensor
from megac.autograd import enable_grad
from megac.core.dtypes import FLOATS
from megac.nn.batch import AuxLossesAsOutputs
from megac.nn.module import Module, forward_pre_hooks, modules_and_parameters
from megac.nn.parameter import Parameter

_TOLERANCE = 1e-5  # megac's ops repeat exactly, but another library's sums may not


class _Attributes:
    """One module's, those in C included. The values themselves are not copied."""

    def __init__(self, module: Module) -> None:
        self.module, self.in_python = module, dict(vars(module))
        self.in_c = module._c_attributes()

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [item for item in (self.in_c | self.in_python).items() if isinstance(item[1], Tensor)]

    def put_back(self) -> None:
        self.module.__dict__ = self.in_python
        for name, value in self.in_c.items():
            setattr(self.module, name, value)


def _checksums(result: Any) -> list[Tensor]:
    """The sums of each floating-point output's rows and columns."""
    outputs = result if isinstance(result, tuple | list) else (result,)
    floats = (out for out in outputs if isinstance(out, Tensor) and out.dtype in FLOATS.values() and out.numel())
    matrices = (out.detach().float().view(-1, out.shape[-1] if out.ndim else 1) for out in floats)
    return [_C.cat([matrix.sum(0), matrix.sum(1)]) for matrix in matrices]


def _differ(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or bool((first - second).abs().amax() > _TOLERANCE * first.abs().amax())


class _Recomputed:
    """The core calls it twice."""

    def __init__(self, function: Callable[..., Any], built_in: bool) -> None:
        self._function, self._built_in, self._has_run = function, built_in, False
        self._before: dict[int, _Attributes] = {}
        self._copies: dict[int, tuple[int, Tensor]] = {}  # by a constant's id: its version and values before the run
        self._versions: list[tuple[Module, str, Tensor, int]] = []
        self._checksums: list[Tensor] = []

    def __call__(self, *args: Any) -> Any:
        has_run, self._has_run = self._has_run, True
        return self._run_again(args) if has_run else self._run_first(args)

    def _note(self, called: Module) -> None:
        """Fused ops read sublayers without calling them, so this takes all that lies below."""
        for module in () if id(called) in self._before else modules_and_parameters([called])[0]:
            for _, tensor in self._before.setdefault(id(module), _Attributes(module)).tensors():
                if not (isinstance(tensor, Parameter) or tensor.requires_grad or id(tensor) in self._copies):
                    self._copies[id(tensor)] = tensor._version, tensor.clone()

    def _run_first(self, args: tuple[Any, ...]) -> Any:
        token = forward_pre_hooks.set((*forward_pre_hooks.get(), self._note))
        try:
            if self._built_in:
                result = self._function(*args)
            else:
                # The graph is dropped with the result. What the function puts aside, a loss of its own for
                # instance, keeps the part of it that leads there.
                with enable_grad():
                    result = self._function(*args)
                self._checksums = _checksums(result)
        finally:
            forward_pre_hooks.reset(token)
        for attributes in self._before.values():
            self._prepare(attributes)
        self._copies.clear()
        return result

    def _prepare(self, attributes: _Attributes) -> None:
        """The second run writes to a copy of what the first wrote to, and uses the parameters that the first made."""
        module, own = attributes.module, attributes.in_python
        for name, value in vars(module).items():
            if isinstance(value, Parameter | Module) and own.get(name) is None:
                own[name] = value
        for name, tensor in attributes.tensors():
            version, copy = self._copies.get(id(tensor), (None, None))
            if copy is not None and version != tensor._version:
                (own if name in own else attributes.in_c)[name] = copy
            elif tensor._is_materialized:
                self._versions.append((module, name, tensor, tensor._version))

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        now = [_Attributes(attributes.module) for attributes in self._before.values()]
        try:
            for attributes in self._before.values():
                attributes.put_back()
            yield
        finally:
            for attributes in now:
                attributes.put_back()

    def _run_again(self, args: tuple[Any, ...]) -> Any:
        for module, name, tensor, version in self._versions:
            if tensor._version != version:
                where = f"{type(module).__name__}.{name}"
                raise RuntimeError(f"backward: {where}, which recomputation reads, has been changed in place")
        with self._as_before():
            result = self._function(*args)
        if self._checksums and any(map(_differ, self._checksums, _checksums(result))):
            raise RuntimeError(
                "backward: recomputation gave another result than the forward pass. The function must not read what "
                "has changed since, nor draw random numbers from another library than megac"
            )
        return result


def recompute(function: Callable[..., Any], args: tuple[Any, ...], built_in: bool = False) -> Any:
    """`function(*args)`. `built_in` says that only megac's own layers run, which read nothing but their attributes."""
    if not _C.is_grad_enabled():
        return function(*args)
    wrapped = AuxLossesAsOutputs(function)
    return wrapped.unwrap(_C.checkpoint(_Recomputed(wrapped, built_in), args))
