"""Activation recomputation: runs a function again in the backward pass, in the state that its first run saw.

The C checkpoint function restores the arguments and the random state. This module restores the attributes of the
modules that the function calls. A user's function could read anything else too, so its two results are compared.
Forward hooks run only the first time; see `megac.nn.hooks`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megac import _C
from megac._C import Tensor
from megac.autograd import enable_grad
from megac.core.dtypes import FLOATS
from megac.nn.batch import AuxLossesAsOutputs
from megac.nn.hooks import HookWatcher, watching_hooks
from megac.nn.module import Module, forward_pre_hooks, modules_and_parameters
from megac.nn.parameter import Parameter

_TOLERANCE = 1e-5  # megac's ops repeat exactly, but another library's sums may not


class _Snapshot:
    """A shallow copy of one module's attributes, including those stored in C."""

    def __init__(self, module: Module) -> None:
        self.module, self.in_python = module, dict(vars(module))
        self.in_c = module._c_attributes()

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [item for item in (self.in_c | self.in_python).items() if isinstance(item[1], Tensor)]

    def restore(self) -> None:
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
    """Wraps the function. C calls this once in the forward pass, and once more in the backward pass."""

    def __init__(self, function: Callable[..., Any], built_in: bool) -> None:
        self._function, self._built_in, self._has_run = function, built_in, False
        self._snapshots: dict[int, _Snapshot] = {}
        self._copies: dict[int, tuple[int, Tensor]] = {}  # by a buffer's id: its version and values before the run
        self._versions: list[tuple[Module, str, Tensor, int]] = []
        self._checksums: list[Tensor] = []
        self.result_with_graph: Any = None  # of the first run, if its hooks rule out a second

    def __call__(self, *args: Any) -> Any:
        has_run, self._has_run = self._has_run, True
        return self._run_again(args) if has_run else self._run_first(args)

    def _take_snapshots(self, called: Module) -> None:
        """Covers all modules below the called one too, because fused ops read sublayers without calling them."""
        for module in () if id(called) in self._snapshots else modules_and_parameters([called])[0]:
            for _, tensor in self._snapshots.setdefault(id(module), _Snapshot(module)).tensors():
                if not (isinstance(tensor, Parameter) or tensor.requires_grad or id(tensor) in self._copies):
                    self._copies[id(tensor)] = tensor._version, tensor.clone()

    def _run_first(self, args: tuple[Any, ...]) -> Any:
        token = forward_pre_hooks.set((*forward_pre_hooks.get(), self._take_snapshots))
        try:
            if self._built_in:
                result = self._function(*args)
            else:
                # The graph is freed with the result, except for the part behind a tensor that the function stores,
                # such as a loss of its own.
                with enable_grad(), watching_hooks(watcher := HookWatcher()):
                    result = self._function(*args)
                if watcher.saw_effects:
                    self.result_with_graph = result
                self._checksums = _checksums(result)
        finally:
            forward_pre_hooks.reset(token)
        for snapshot in self._snapshots.values():
            self._prepare_rerun(snapshot)
        self._copies.clear()
        return result

    def _prepare_rerun(self, snapshot: _Snapshot) -> None:
        """Gives the rerun a copy of each buffer that the first run wrote to, and the parameters that it created."""
        module, saved = snapshot.module, snapshot.in_python
        for name, value in vars(module).items():
            if isinstance(value, Parameter | Module) and saved.get(name) is None:
                saved[name] = value
        for name, tensor in snapshot.tensors():
            version, copy = self._copies.get(id(tensor), (None, None))
            if copy is not None and version != tensor._version:
                (saved if name in saved else snapshot.in_c)[name] = copy
            elif tensor._is_materialized:
                self._versions.append((module, name, tensor, tensor._version))

    @contextmanager
    def _restored(self) -> Iterator[None]:
        now = [_Snapshot(snapshot.module) for snapshot in self._snapshots.values()]
        try:
            for snapshot in self._snapshots.values():
                snapshot.restore()
            yield
        finally:
            for snapshot in now:
                snapshot.restore()

    def _run_again(self, args: tuple[Any, ...]) -> Any:
        for module, name, tensor, version in self._versions:
            if tensor._version != version:
                where = f"{type(module).__name__}.{name}"
                raise RuntimeError(f"backward: {where}, which recomputation reads, has been changed in place")
        with self._restored(), watching_hooks(None):
            result = self._function(*args)
        if self._checksums and any(map(_differ, self._checksums, _checksums(result))):
            raise RuntimeError(
                "backward: recomputation gave another result than the forward pass. The function must not read what "
                "has changed since, nor draw random numbers from another library than megac"
            )
        return result


def recompute(function: Callable[..., Any], args: tuple[Any, ...], built_in: bool = False) -> Any:
    """Returns `function(*args)`. `built_in` says that only megac's layers run, which read only their attributes."""
    if not _C.is_grad_enabled():
        return function(*args)
    wrapped = AuxLossesAsOutputs(function)
    result = _C.checkpoint(recomputed := _Recomputed(wrapped, built_in), args)
    return wrapped.unwrap(result if recomputed.result_with_graph is None else recomputed.result_with_graph)
