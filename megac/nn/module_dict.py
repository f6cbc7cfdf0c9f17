"""A container of modules with names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from megac.nn.module import Module
from megac.nn.parameter import Parameter


class ModuleDict(Module):
    """Modules by name, in the order of their insertion."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self._modules: dict[str, Module] = {}
        self.update(modules)

    def _attributes(self) -> Iterable[tuple[str, object]]:
        return self._modules.items()

    def __setitem__(self, name: str, module: Module) -> None:
        if not isinstance(name, str) or not name or "." in name or "/" in name:
            raise ValueError(f"a module cannot be named {name!r}")
        if not isinstance(module, Module):
            raise TypeError(f"{name} is a {type(module).__name__}, expected a Module")
        self._modules[name] = module

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module | Parameter):
            self[name] = value  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_modules", ()):
            raise AttributeError(f"this ModuleDict has no module or attribute {name!r}")
        return self._modules[name]

    def __getitem__(self, name: str) -> Any:
        return self._modules[name]

    def __delitem__(self, name: str) -> None:
        del self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def keys(self) -> Iterable[str]:
        return self._modules.keys()

    def values(self) -> Iterable[Any]:
        return self._modules.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._modules.items()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module
