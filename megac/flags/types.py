"""Helpers for defining flags: argparse value types, flag groups, and checks between flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from megac.errors import InputError


def _number(convert: Callable[[str], Any], is_valid: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"got {text!r}, expected {expected}")

    return parse


pos_int = _number(int, lambda n: 0 < n < 2**31, "a whole number from 1 to 2^31 - 1")
pos_int64 = _number(int, lambda n: 0 < n < 2**63, "a whole number from 1 to 2^63 - 1")
nonneg_int = _number(int, lambda n: 0 <= n < 2**63, "a whole number from 0 to 2^63 - 1")
seed = _number(int, lambda n: 0 < n < 2**32, "a whole number from 1 to 2^32 - 1")
nonneg_float = _number(float, lambda x: 0 <= x < math.inf, "a number, 0 or more")
finite_float = _number(float, math.isfinite, "a number")
pos_float = _number(float, lambda x: 0 < x < math.inf, "a number above 0")
fraction = _number(float, lambda x: 0 <= x < 1, "a number that is at least 0 and less than 1")
probability = _number(float, lambda x: 0 <= x <= 1, "a number from 0 to 1")


def path(text: str) -> str:
    """Refuses an empty path, so that an unset variable in a job script cannot turn off saving or loading."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return text


class FlagGroup:
    """An argument group with a shorter `add_argument`. `names` holds a flag and its aliases, separated by spaces."""

    def __init__(self, parser: ArgumentParser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def value(self, names: str, kind: Any, default: Any, help: str, **options: Any) -> None:
        """Adds a flag that takes a value. `kind` is its argparse type, or a tuple of its choices."""
        if isinstance(kind, tuple):
            options.update(choices=kind, type=type(kind[0]))
        else:
            options.update(type=kind, metavar=options.get("metavar", "N"))
        self._group.add_argument(*names.split(), default=default, help=help, **options)

    def switch(self, names: str, help: str, clears: str | None = None) -> None:
        """Adds a flag that sets its own attribute to True, or the attribute `clears` to False."""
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
