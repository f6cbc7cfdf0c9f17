"""Kinds of value that flags take, and the wording of the rules between flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from megac.errors import InputError


def _number(kind: Callable[[str], Any], holds: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"got {text!r}, expected {expected}")

    return read


pos_int = _number(int, lambda n: 0 < n < 2**31, "a whole number from 1 to 2^31 - 1")
pos_int64 = _number(int, lambda n: 0 < n < 2**63, "a whole number from 1 to 2^63 - 1")
nonneg_int = _number(int, lambda n: 0 <= n < 2**63, "a whole number from 0 to 2^63 - 1")
seed = _number(int, lambda n: 0 < n < 2**32, "a whole number from 1 to 2^32 - 1")
nonneg_float = _number(float, lambda x: 0 <= x < math.inf, "a number, 0 or more")
pos_float = _number(float, lambda x: 0 < x < math.inf, "a number above 0")
fraction = _number(float, lambda x: 0 <= x < 1, "a number from 0 up to, but not, 1")


def path(text: str) -> str:
    """An unset variable in a job script must not turn saving or loading off."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return text


class FlagGroup:
    """A titled group of flags. `names` holds a flag's spellings, between spaces."""

    def __init__(self, parser: ArgumentParser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def value(self, names: str, kind: Any, default: Any, help: str, **options: Any) -> None:
        """`kind` reads the value, or is the tuple of its choices."""
        if isinstance(kind, tuple):
            options.update(choices=kind, type=type(kind[0]))
        else:
            options.update(type=kind, metavar=options.get("metavar", "N"))
        self._group.add_argument(*names.split(), default=default, help=help, **options)

    def switch(self, names: str, help: str, clears: str | None = None) -> None:
        """Sets its own attribute, or else clears the one named."""
        action = "store_false" if clears else "store_true"
        self._group.add_argument(*names.split(), action=action, help=help, dest=clears)


def flag_name(attribute: str) -> str:
    return "--" + attribute.replace("_", "-")


def require(args: Namespace, *attributes: str, by: str = "") -> None:
    if missing := " and ".join(flag_name(name) for name in attributes if getattr(args, name) is None):
        raise InputError(f"{by} needs {missing}" if by else f"{missing} must be given")


def mutually_exclusive(args: Namespace, *attributes: str) -> None:
    if len(present := [flag_name(name) for name in attributes if getattr(args, name)]) > 1:
        raise InputError(f"{' and '.join(present)} exclude each other")
