"""`Tensor.register_hook` and `Tensor.retain_grad`. Importing this makes them methods."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Self

from megac._C import Tensor
from megac.core.tensor_ops import add_methods

GradHook = Callable[[Tensor], Tensor | None]

registrations = 0  # counts all calls of the two methods


class RemovableHandle:
    """What registering a hook returns. As a context manager, it removes the hook at the end of the block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove: Callable[[], object] | None = remove

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove:
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _NodeHooks(dict[object, tuple[int, GradHook]]):
    """The hooks of one autograd node, each with the number of its output. csrc/python/grad_hooks.c calls this."""

    def __call__(self, output: int, grad: Tensor) -> Tensor:
        hooks = [hook for number, hook in self.values() if number == output]
        for hook in sorted(hooks, key=lambda hook: isinstance(hook, _RetainGrad)):
            if (new := hook(grad)) is not None:
                grad = checked_gradient(new, grad)
        return grad


class _RetainGrad:
    def __init__(self, x: Tensor) -> None:
        self._tensor = weakref.ref(x)  # the tensor holds its node, and that holds this

    def __call__(self, grad: Tensor) -> None:
        if (x := self._tensor()) is not None:
            x._set_retained_grad(grad)


def checked_gradient(new: object, old: Tensor) -> Tensor:
    """Returns a hook's replacement for a gradient, in the dtype and on the device of that."""
    if not isinstance(new, Tensor):
        raise TypeError(f"a gradient hook returned a {type(new).__name__}, expected a megac.Tensor or None")
    if new.shape != old.shape:
        raise ValueError(f"a gradient hook returned shape {list(new.shape)}, expected {list(old.shape)}")
    return new.to(old.dtype).to(old.device)


def register_hook(x: Tensor, hook: GradHook) -> RemovableHandle:
    """Calls `hook(grad)` once in each backward pass that reaches x. If it returns a tensor, that replaces `grad`."""
    global registrations
    if not callable(hook):
        raise TypeError(f"the hook is a {type(hook).__name__}, expected a function")
    hooks, output = x._grad_hooks(_NodeHooks())
    hooks[key := object()] = output, hook
    registrations += 1
    return RemovableHandle(partial(hooks.pop, key))


def retain_grad(x: Tensor) -> None:
    """Makes the backward pass set `x.grad`, as it does anyway for a leaf."""
    if not (x.is_leaf and x.requires_grad):
        register_hook(x, _RetainGrad(x))


add_methods(register_hook, retain_grad)
