"""Grad mode (`no_grad`, `enable_grad`), and `Function`, for ops with a backward pass written in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megac import _C
from megac._C import Tensor


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    previous = _C.set_grad_enabled(enabled)
    try:
        yield
    finally:
        _C.set_grad_enabled(previous)


def no_grad() -> Any:
    """A context, or a decorator, in which ops record nothing."""
    return _grad_mode(False)


def enable_grad() -> Any:
    return _grad_mode(True)


class FunctionContext:
    """Carries whatever `forward` sets on it over to `backward`. Such tensors must not be modified in between."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


class _SavedTensors:
    """Keeps the tensors of a context as they were when `forward` returned."""

    def __init__(self, ctx: FunctionContext) -> None:
        tensors = [value for value in (*ctx.saved_tensors, *vars(ctx).values()) if isinstance(value, Tensor)]
        self._saved = {id(tensor): (_C.save_tensor(tensor), tensor) for tensor in tensors}

    def restore(self, ctx: FunctionContext, op: str) -> None:
        tensors = {key: _C.restore_tensor(*saved, op) for key, saved in self._saved.items()}
        ctx.saved_tensors = tuple(tensors.get(id(value), value) for value in ctx.saved_tensors)
        vars(ctx).update({name: tensors[id(value)] for name, value in vars(ctx).items() if id(value) in tensors})


class Function:
    """An op of the user's own. Subclass it with a static `forward` and `backward`, and call `apply`."""

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function needs a static forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("a Function needs a static backward(ctx, ...) to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        recording = _C.is_grad_enabled()
        ctx = FunctionContext(tuple(recording and isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        with no_grad():
            result = cls.forward(ctx, *args)
        if not any(ctx.needs_input_grad):
            return result
        outputs = result if isinstance(result, tuple | list) else (result,)
        specs = [(out.shape, 0, out.dtype, out.device) if isinstance(out, Tensor) else None for out in outputs]
        saved = _SavedTensors(ctx)

        def backward(*grads: Tensor | None) -> Any:
            saved.restore(ctx, cls.__name__)
            pairs = zip(grads, specs, strict=True)
            return cls.backward(ctx, *(_C.full(*spec) if grad is None and spec else grad for grad, spec in pairs))

        return _C.record_function(backward, args, result)
