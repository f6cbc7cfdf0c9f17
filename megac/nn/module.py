"""The base of every layer and model: finding parameters by attribute, as PyTorch's Module does."""

import copy
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import groupby
from types import MemberDescriptorType
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike, NDArray

from megac import dtypes
from megac._C import Group, Rotary, Tensor
from megac.nn.parameter import Parameter

T = TypeVar("T")

_COMPUTING = ("__call__", "forward", "add_branch", "describe", "hidden_states", "logits")
# megac's own classes, each with the methods that decide what it computes, as they were before any patch.
BUILT_IN: dict[type, dict[str, Any]] = {}


@cache
def _members_in_c(bases: tuple[type, ...]) -> tuple[str, ...]:
    found = (item for base in bases for item in vars(base).items())
    return tuple(name for name, member in found if isinstance(member, MemberDescriptorType))


class Module:
    """Set parameters and other modules as attributes, and define `forward`. A layer type of the core goes first among
    the bases, and its parts count as attributes too."""

    training = True
    is_unit = False  # its parameters share flat buffers, and ZeRO-3 gathers them around its call
    splits_tokens = False  # inside it each tensor rank sees a slice of the tokens
    around_call: Callable[..., Any] | None = None  # if set, called with `forward` and its arguments

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith(("megac.nn.", "megac.model.", "megac.tensor_parallel")):
            BUILT_IN[cls] = {name: getattr(cls, name) for name in _COMPUTING if hasattr(cls, name)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around_call is None:
            return self.forward(*args, **kwargs)
        return self.around_call(self.forward, *args, **kwargs)

    def _parts(self) -> Iterable[tuple[str, object]]:
        return [*((name, getattr(self, name)) for name in _members_in_c(type(self).__mro__)), *vars(self).items()]

    def _parts_of(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        return ((name, part) for name, part in self._parts() if isinstance(part, kind))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return self._parts_of(Module)

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, each once, parents first."""
        seen, waiting = set(), [(prefix, self)]
        while waiting:
            path, module = waiting.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield path, module
                waiting += reversed([(_join(path, name), child) for name, child in module.named_children()])

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        seen = set()
        for path, module in self.named_modules(prefix) if recurse else [(prefix, self)]:
            for name, parameter in module._parts_of(Parameter):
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

    def _prepare_for_optimizer(self) -> None:
        """Completes the descriptions of parameters that were added after the constructor."""

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = False) -> None:
        """Keeps a constant. What a checkpoint is to hold must be a Parameter, with requires_grad=False if need be."""
        if persistent:
            raise ValueError(f"buffers are not saved: make {name} a Parameter with requires_grad=False")
        setattr(self, name, tensor)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the whole parameters, without the vocabulary's padding. Every rank must call."""
        return {name: parameter.gather() for name, parameter in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Takes whole values. Nothing changes unless all of them fit."""
        own = dict(self.named_parameters())
        if strict and (odd := sorted(own.keys() ^ state.keys())):
            raise ValueError(f"{odd[0]} is {'missing from the state' if odd[0] in own else 'not in the model'}")
        names = [name for name in own if name in state]
        for name in names:
            if (shape := tuple(state[name].shape)) != own[name].whole_shape:
                raise ValueError(f"{name} has shape {list(own[name].whole_shape)}, but was given {list(shape)}")
        for name in names:
            own[name].assign(state[name])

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
            if parameter.home:
                parameter.home[0].zero_grad()
            elif parameter.requires_grad:
                parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, target: DTypeLike) -> Self:
        """To another dtype. A device's name is only checked: a module stays where it was built."""
        for parameter in self.parameters():
            if not (isinstance(target, str) and target in ("cpu", "cuda")):
                parameter.convert(target)
            elif parameter._device != target:
                raise ValueError(f"a module cannot move: call megac.set_device({target!r}) before building it")
        return self

    def cuda(self) -> Self:
        return self.to("cuda")

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Groups of ranks and rotary tables are shared."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        for name, part in Module._parts(self):
            setattr(twin, name, part if isinstance(part, Group | Rotary) else copy.deepcopy(part, memo))
        return twin

    def _outline(self) -> str:
        """A run of children that look alike takes one entry."""
        shapes = ", ".join(f"{name}={list(part.whole_shape)}" for name, part in self._parts_of(Parameter))
        lines = ""
        for text, run in groupby(self.named_children(), lambda child: child[1]._outline()):
            names = [name for name, _ in run]
            label = f"{names[0]}-{names[-1]}" if len(names) > 1 and names[0].isdigit() else ", ".join(names)
            lines += f"({label}): {text}\n"
        return f"{type(self).__name__}({shapes}{lines and chr(10)}{textwrap.indent(lines, '  ')})"

    def __repr__(self) -> str:
        parameters = list(self.parameters())
        types = " and ".join(sorted({parameter.stored_dtype.name for parameter in parameters}))
        count = sum(parameter.whole_size for parameter in parameters)
        return self._outline() + (f" with {count:,} parameters in {types}" if parameters else "")


def runs_as(module: object, kind: type[Module]) -> bool:
    """Whether calling `module` runs the `forward` of megac's class `kind`, with no override or patch in between."""
    methods = BUILT_IN[kind]
    return (
        isinstance(module, kind)
        and type(module).__call__ is methods["__call__"]
        and module.forward == methods["forward"].__get__(module)
    )


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModuleList(Module):
    """Modules in order. Their names count from `first`, so that a pipeline stage's layers keep their global numbers."""

    def __init__(self, modules: Iterable[Module] = (), first: int = 0) -> None:
        self._modules, self.first = list(modules), first

    def _parts(self) -> Iterable[tuple[str, object]]:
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
