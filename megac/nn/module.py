"""The base of every layer and model: finding parameters by attribute, as PyTorch's Module does."""

import copy
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from types import MappingProxyType, MemberDescriptorType
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac._C import ParallelState, ProcessGroup, Rotary, Tensor
from megac.core import dtypes
from megac.core.grad_hooks import RemovableHandle
from megac.nn.hooks import Hook, HookKind, call_with_hooks
from megac.nn.parameter import Parameter

T = TypeVar("T")

_SCALAR_TYPES = frozenset((bool, int, float, type(None)))
_COMPUTE_METHODS = ("__call__", "forward", "add_branch", "make_batch", "hidden_states", "logits", "gating", "routing")
# megac's own module classes, each with its unpatched versions of those methods.
BUILT_IN: dict[type, dict[str, Any]] = {}
# Each hook is called with every module, just before that module's forward.
forward_pre_hooks: ContextVar[tuple[Callable[["Module"], None], ...]] = ContextVar("forward_pre_hooks", default=())
_hook_changes = 0  # counts the hooks that any module has gained or lost
# Every live ModuleList, and every model that has named its parameters, by id. See `models_containing`.
_containers: "WeakValueDictionary[int, Module]" = WeakValueDictionary()


def _c_member_names(kind: type) -> tuple[str, ...]:
    found = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(name for name, member in found if isinstance(member, MemberDescriptorType))


class Module:
    """Set parameters and other modules as attributes, and define `forward`. A layer type from `megac._C` goes first
    among the bases, and its members count as attributes too."""

    training = True
    has_own_buckets = False  # its parameters are bucketed as one layer, as those of a ModuleList's items are
    is_sequence_parallel_region = False  # inside it, each tensor-parallel rank has a shard of the tokens
    # A hook that is called in place of `forward`, with it and its arguments. ZeRO-3 all-gathers a layer's weights here.
    forward_wrapper: Callable[..., Any] | None = None
    _hooks: tuple[Hook, ...] = ()  # replaced, never changed, so that recomputation's snapshots keep the old ones
    _c_attribute_names: tuple[str, ...] = ()
    _buffers: Mapping[str, bool] = MappingProxyType({})  # whether each is persistent

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._c_attribute_names = _c_member_names(cls)
        if cls.__module__.startswith(("megac.nn.", "megac.model.", "megac.tensor_parallel")):
            BUILT_IN[cls] = {name: getattr(cls, name) for name in _COMPUTE_METHODS if hasattr(cls, name)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in forward_pre_hooks.get():
            hook(self)
        forward = partial(call_with_hooks, self) if self._hooks else self.forward
        if self.forward_wrapper is None:
            return forward(*args, **kwargs)
        return self.forward_wrapper(forward, *args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook(Hook(HookKind.FORWARD_PRE, hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook(Hook(HookKind.FORWARD, hook, with_kwargs), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_output)` before the module's backward pass. It may return another `grad_output`."""
        return self._add_hook(Hook(HookKind.BACKWARD_PRE, hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` after that pass. It may return another `grad_input`."""
        return self._add_hook(Hook(HookKind.BACKWARD, hook), prepend)

    def _add_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"the hook is a {type(hook.function).__name__}, expected a function")
        self._set_hooks((hook, *self._hooks) if prepend else (*self._hooks, hook))
        return RemovableHandle(lambda: self._set_hooks(tuple(other for other in self._hooks if other is not hook)))

    def _set_hooks(self, hooks: tuple[Hook, ...]) -> None:
        global _hook_changes
        self._hooks, _hook_changes = hooks, _hook_changes + 1

    def _attributes(self) -> Iterable[tuple[str, object]]:
        return [*self._c_attributes().items(), *vars(self).items()]

    def _c_attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._c_attribute_names}

    def _attributes_of_type(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        return ((name, part) for name, part in self._attributes() if isinstance(part, kind))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return self._attributes_of_type(Module)

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, each once, parents first."""
        seen, pending = set(), [(prefix, self)]
        while pending:
            path, module = pending.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield path, module
                pending += reversed([(_join(path, name), child) for name, child in module.named_children()])

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        seen = set()
        for path, module in self.named_modules(prefix) if recurse else [(prefix, self)]:
            for name, parameter in module._attributes_of_type(Parameter):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield _join(path, name), parameter

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def name_parameters(self) -> None:
        """Gives each parameter its path from here as its global name."""
        for name, parameter in self.named_parameters():
            parameter.name = name
            parameter.decays &= not name.endswith(".bias")
        _containers[id(self)] = self

    def _prepare_for_optimizer(self) -> None:
        """Completes the descriptions of parameters that were added after the constructor."""

    def _before_optimizer_step(self) -> None:
        """Called on every rank once a step, after the last backward pass, even if the step will be skipped."""

    def _on_dtype_change(self, dtype: dtypes.DType) -> None:
        """Called after `to` has converted the parameters."""

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Sets an attribute that is not trained. If `persistent`, checkpoints and `state_dict` hold its value."""
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"the buffer {name} is a {type(tensor).__name__}, expected a megac.Tensor or None")
        if not name or "." in name or "/" in name:
            raise ValueError(f"a buffer cannot be named {name!r}")
        setattr(self, name, tensor)
        self._buffers = {**self._buffers, name: persistent}

    def _persistent_buffers(self) -> Iterator[tuple[str, "Module", str]]:
        """Each persistent buffer's path, and the module and attribute that hold it. Its value may be None."""
        for path, module in self.named_modules():
            for name, persistent in module._buffers.items():
                if persistent and hasattr(module, name) and not isinstance(getattr(module, name), Parameter):
                    yield _join(path, name), module, name

    def _set_buffer(self, name: str, value: Tensor) -> None:
        if (buffer := getattr(self, name)) is None:
            setattr(self, name, value)
        else:
            buffer.detach().copy_(value)

    def named_buffers(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """All buffers, whether or not they are persistent."""
        for path, module in self.named_modules(prefix):
            for name in module._buffers:
                if (buffer := getattr(module, name, None)) is not None:
                    yield _join(path, name), buffer

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the full parameters, without vocabulary padding, and the buffers. Every rank must call."""
        buffers = {path: getattr(module, name) for path, module, name in self._persistent_buffers()}
        parameters = {name: parameter.gather() for name, parameter in self.named_parameters()}
        return parameters | {name: buffer.numpy() for name, buffer in buffers.items() if buffer is not None}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Takes full, unsharded values. Nothing changes unless all of them fit."""
        parameters = dict(self.named_parameters())
        buffers = {path: (module, name) for path, module, name in self._persistent_buffers()}
        shapes = {name: parameter.whole_shape for name, parameter in parameters.items()}
        shapes |= {path: buffer.shape for path, where in buffers.items() if (buffer := getattr(*where)) is not None}
        missing, unexpected = shapes.keys() - state.keys(), state.keys() - shapes.keys() - buffers.keys()
        if strict and (missing or unexpected):
            name = min(missing | unexpected)
            raise ValueError(f"{name} is {'missing from the state' if name in missing else 'not in the model'}")
        for name in (name for name in shapes if name in state):
            if (shape := tuple(state[name].shape)) != shapes[name]:
                raise ValueError(f"{name} has shape {list(shapes[name])}, but was given {list(shape)}")
        for name in (name for name in parameters if name in state):
            parameters[name].assign(state[name])
        for path, (module, name) in buffers.items():
            if path in state:
                module._set_buffer(name, Tensor(state[path]))

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, function: Callable[["Module"], object]) -> Self:
        for module in reversed(list(self.modules())):
            function(module)
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            if bucket := parameter.zero_bucket:
                bucket.zero_grad()
            if parameter._is_materialized and parameter.requires_grad and not (bucket and bucket.trainable):
                parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, target: DTypeLike) -> Self:
        """Converts to another dtype. A device name is only checked, because a module stays where it was built."""
        if isinstance(target, str) and target in ("cpu", "cuda"):
            if any(parameter._device != target for parameter in self.parameters()):
                raise ValueError(f"a module cannot move: call megac.set_device({target!r}) before building it")
            return self
        if (dtype := np.dtype(target)) not in dtypes.FLOATS.values():
            raise TypeError(f"a module cannot be converted to {dtype}, only to {', '.join(dtypes.FLOATS)}")
        for parameter in self.parameters():
            if parameter.stored_dtype in dtypes.FLOATS.values():
                parameter.convert(dtype)
        return self.apply(lambda module: module._on_dtype_change(dtype))

    def cuda(self) -> Self:
        return self.to("cuda")

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares process groups and RoPE tables with the original."""
        clone = memo[id(self)] = type(self).__new__(type(self))
        for name, part in Module._attributes(self):
            is_shared = isinstance(part, ParallelState | ProcessGroup | Rotary)
            setattr(clone, name, part if is_shared else copy.deepcopy(part, memo))
        if id(self) in _containers:
            _containers[id(clone)] = clone
        return clone

    def _outline(self) -> str:
        """The module tree as text. Consecutive children that print the same share one entry."""
        shapes = ", ".join(f"{name}={list(part.whole_shape)}" for name, part in self._attributes_of_type(Parameter))
        lines = ""
        for text, children in groupby(self.named_children(), lambda child: child[1]._outline()):
            names = [name for name, _ in children]
            label = f"{names[0]}-{names[-1]}" if len(names) > 1 and names[0].isdigit() else ", ".join(names)
            lines += f"({label}): {text}\n"
        return f"{type(self).__name__}({shapes}{lines and chr(10)}{textwrap.indent(lines, '  ')})"

    def __repr__(self) -> str:
        parameters = list(self.parameters())
        types = " and ".join(sorted({parameter.stored_dtype.name for parameter in parameters}))
        count = sum(parameter.whole_size for parameter in parameters)
        return self._outline() + (f" with {count:,} parameters in {types}" if parameters else "")


def modules_and_parameters(roots: Iterable[object]) -> tuple[list[Module], list[Parameter]]:
    """The modules and the parameters at or below the roots. Builds no names, so it is cheap enough for each step."""
    modules: dict[int, Module] = {}
    parameters = []
    pending = list(roots)
    for part in pending:
        if isinstance(part, Parameter):
            parameters.append(part)
        elif isinstance(part, Module) and id(part) not in modules:
            modules[id(part)] = part
            pending += [value for _, value in part._attributes() if type(value) not in _SCALAR_TYPES]
    return list(modules.values()), parameters


def models_containing(parts: Sequence[Module | Parameter]) -> list[Module]:
    """The outermost known modules around the parts' parameters, oldest first.

    An optimizer that is given only parameters finds here which layers and sequence-parallel regions they lie in.
    """
    wanted = set(map(id, modules_and_parameters(parts)[1]))
    candidates = [*_containers.values(), *(part for part in parts if isinstance(part, Module))]
    found = {}
    for module in candidates:
        below, parameters = modules_and_parameters([module])
        if not wanted.isdisjoint(map(id, parameters)):
            found[id(module)] = module, below
    covered: set[int] = set()
    for module, below in sorted(found.values(), key=lambda item: -len(item[1])):
        if id(module) in covered:
            del found[id(module)]
        covered.update(map(id, below))
    return [module for module, _ in found.values()]


def built_in_base(module: Module) -> type[Module]:
    """The nearest of megac's classes that the module is an instance of."""
    return next((kind for kind in type(module).__mro__ if kind in BUILT_IN), Module)


def uses_forward_of(module: object, kind: type[Module]) -> bool:
    """Whether calling `module` runs the `forward` of megac's class `kind`, with no override, patch or hook."""
    methods = BUILT_IN[kind]
    return (
        isinstance(module, kind)
        and not module._hooks
        and type(module).__call__ is methods["__call__"]
        and module.forward == methods["forward"].__get__(module)
    )


def overridden(module: Module, kind: type[Module]) -> set[str]:
    """The methods of megac's class `kind` that a subclass or a patch has replaced in what this module computes."""
    methods = BUILT_IN[kind].items()
    return {name for name, method in methods if getattr(module, name) != method.__get__(module)}


def is_built_in(module: Module) -> bool:
    """Whether the module itself holds none of the user's code. Its children may."""
    if type(module) not in BUILT_IN or module._hooks or overridden(module, type(module)):
        return False
    functions = [name for name, part in module._attributes() if callable(part) and not isinstance(part, Module)]
    return all(name == "forward_wrapper" or name.startswith("_") for name in functions)


class HookFinder:
    """Says whether a model has hooks, cheaply enough to ask in every decode step."""

    def __init__(self, model: Module) -> None:
        self._model, self._changes, self._found = model, 0, False

    def finds_any(self) -> bool:
        if self._changes != _hook_changes:
            self._changes, self._found = _hook_changes, any(module._hooks for module in self._model.modules())
        return self._found


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModuleList(Module):
    """Modules in order. Their names count from `first`, so that a pipeline stage's layers keep their global numbers."""

    def __init__(self, modules: Iterable[Module] = (), first: int = 0) -> None:
        self._modules, self.first = list(modules), first
        _containers[id(self)] = self

    def _attributes(self) -> Iterable[tuple[str, object]]:
        return ((str(number), module) for number, module in enumerate(self._modules, self.first))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int | slice) -> Any:
        return self._modules[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._modules[index] = module

    def append(self, module: Module) -> None:
        self._modules.append(module)

    def insert(self, index: int, module: Module) -> None:
        self._modules.insert(index, module)


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
