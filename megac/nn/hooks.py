"""Runs a module's forward and backward hooks, which have PyTorch's signatures.

A forward hook runs once for each forward pass. Recomputation therefore skips the forward hooks, which is right as long
as they only look. If one does more, a `HookWatcher` notes that, and the first run's graph is kept instead.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from megac import _C
from megac._C import Tensor
from megac.core import grad_hooks
from megac.nn.batch import collect_aux_losses, record_loss

Values = tuple[Any, ...]


class HookKind(Enum):
    FORWARD_PRE = auto()
    FORWARD = auto()
    BACKWARD_PRE = auto()
    BACKWARD = auto()


@dataclass(frozen=True, eq=False)
class Hook:
    kind: HookKind
    function: Callable[..., Any]
    with_kwargs: bool = False

    def __deepcopy__(self, memo: object) -> "Hook":
        """A copy of a module shares its hooks, and whatever they are bound to."""
        return self


@dataclass
class HookWatcher:
    saw_effects: bool = False  # a forward hook has done what a recomputation without it would lose


# The watchers of the enclosing recomputed functions, or None while one of those runs again.
_watchers: ContextVar[tuple[HookWatcher, ...] | None] = ContextVar("hook_watchers", default=())


@contextmanager
def watching_hooks(watcher: HookWatcher | None) -> Iterator[None]:
    """With None, forward hooks do not run inside the block."""
    outer = _watchers.get()
    token = _watchers.set(None if watcher is None or outer is None else (*outer, watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def call_with_hooks(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    hooks = {kind: [hook for hook in module._hooks if hook.kind is kind] for kind in HookKind}
    for hook in hooks[HookKind.FORWARD_PRE]:
        result = _call(hook, module, (args, kwargs) if hook.with_kwargs else (args,))
        if result is not None:
            args, kwargs = result if hook.with_kwargs else (_as_tuple(result), kwargs)
    backward = _BackwardHooks(module, hooks[HookKind.BACKWARD_PRE], hooks[HookKind.BACKWARD])
    output = module.forward(*(args := backward.wrap_inputs(args)), **kwargs)
    for hook in hooks[HookKind.FORWARD]:
        result = _call(hook, module, (args, kwargs, output) if hook.with_kwargs else (args, output))
        output = output if result is None else result
    return backward.wrap_output(output)


def _as_tuple(value: Any) -> Values:
    return value if isinstance(value, tuple) else (value,)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Leaves parameters as they are."""
    if type(value) is Tensor:
        return function(value)
    if isinstance(value, tuple):
        return _like(value, [_map_tensors(function, part) for part in value])
    if type(value) is dict:
        return {name: _map_tensors(function, part) for name, part in value.items()}
    return value


def _like(template: Values, parts: Sequence[Any]) -> Values:
    return getattr(template, "_make", tuple)(parts)  # a named tuple keeps its type


def _call(hook: Hook, module: Any, values: Values) -> Any:
    if (watchers := _watchers.get()) is None:
        return None
    _map_tensors(Tensor.contiguous, values)  # computes a lazy residual sum, which the next norm would otherwise absorb
    if not watchers:
        return hook.function(module, *values)

    tensors: list[Tensor] = []
    aliases: list[weakref.ref[Tensor]] = []

    def alias_of(x: Tensor) -> Tensor:
        """A second object for the same tensor, which outlives the call only if the hook keeps it."""
        alias = x.to(x.dtype)
        tensors.append(x)
        aliases.extend([weakref.ref(alias)] * x.requires_grad)
        return alias

    def state() -> Values:
        attributes = [(name, id(value)) for name, value in module._attributes() if isinstance(value, Tensor)]
        return attributes, [x._version for x in tensors], grad_hooks.registrations, _C.get_random_state()

    values = _map_tensors(alias_of, values)
    before = state()
    with collect_aux_losses() as losses:
        result = hook.function(module, *values)
    del values
    for loss in losses:
        record_loss(loss)
    if result is not None or losses or state() != before or any(alias() is not None for alias in aliases):
        for watcher in watchers:
            watcher.saw_effects = True
    return result


class _BackwardHooks:
    """Puts an autograd node before and after one call of a module. The two nodes run its backward hooks."""

    def __init__(self, module: Any, pre_hooks: list[Hook], hooks: list[Hook]) -> None:
        self._module, self._pre_hooks, self._hooks = module, pre_hooks, hooks
        self._is_active = bool(pre_hooks or hooks) and _C.is_grad_enabled()
        self._constant_inputs: int | None = None  # their number, if none of them needs a gradient
        self._grad_output: Values | None = None

    def wrap_inputs(self, args: Values) -> Values:
        if not (self._is_active and self._hooks):
            return args
        self._constant_inputs = None if any(map(_needs_grad, args)) else len(args)
        return _through_node(self._after_backward, args)

    def wrap_output(self, output: Any) -> Any:
        if not self._is_active:
            return output
        wrapped = _through_node(self._before_backward, _as_tuple(output))
        return wrapped if isinstance(output, tuple) else wrapped[0]

    def _before_backward(self, grads: Values) -> Values:
        for hook in self._pre_hooks:
            grads = _replaced(grads, hook.function(self._module, grads))
        self._grad_output = grads
        if self._constant_inputs is not None:
            self._after_backward((None,) * self._constant_inputs)
        return grads

    def _after_backward(self, grads: Values) -> Values:
        grad_output, self._grad_output = self._grad_output, None
        for hook in () if grad_output is None else self._hooks:
            grads = _replaced(grads, hook.function(self._module, grads, grad_output))
        return grads


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _through_node(change: Callable[[Values], Values], values: Values) -> Values:
    """Returns the same values, whose gradients now pass through `change`. Values that need none have None."""
    tensors = tuple(value if _needs_grad(value) else None for value in values)
    outputs = _C.record_function(lambda *grads: change(grads), tensors, tensors)
    return _like(values, [old if new is None else new for old, new in zip(values, outputs, strict=True)])


def _replaced(grads: Values, result: Any) -> Values:
    if result is None:
        return grads
    if not isinstance(result, tuple | list) or len(result) != len(grads):
        raise TypeError(f"a backward hook must return None, or a tuple of {len(grads)} gradients")
    pairs = zip(result, grads, strict=True)
    return tuple(new if new is None or old is None else grad_hooks.checked_gradient(new, old) for new, old in pairs)
