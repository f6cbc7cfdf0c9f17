"""Adds today's public names to tests/data/public_names.txt. It removes none, and a test checks that all still work.

A line is a name and its arguments, or a command's flag and its settings. Public are the names of the modules below, and
those members of their classes that the manual mentions.
"""

import importlib
import inspect
import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any
from unittest import mock

from megac import commands
from megac.flags import build_parser
from megac.model import GPTModel
from megac.training import pretraining

ROOT = Path(__file__).parents[1]
LIST = ROOT / "tests" / "data" / "public_names.txt"
MODULES = """autograd checkpoint data.gpt_dataset data.indexed_dataset data.loader examples.pretrain_glm
    examples.pretrain_gpt examples.pretrain_mamba generation glm model mpu nn nn.functional nn.init optim padding
    tensor_parallel testing tokenizer training utils zero"""
# These accept several of Megatron's forms, and hand the arguments on.
FORWARDED = {pretraining.pretrain: pretraining._pretrain, GPTModel: GPTModel._build}
Entries = dict[str, list[str]]


def _word(name: str, value: object) -> str:
    """Only plain values are pinned."""
    if isinstance(value, Enum):
        return f"{name}={value.name}"
    is_plain = isinstance(value, int | float | str | tuple | None)
    return f"{name}={repr(value).replace(' ', '') if is_plain else '...'}"


def _arguments(function: Any) -> list[str]:
    """Those after * are keywords. Python cannot see the arguments of a function in C."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    words: list[str] = []
    for parameter in parameters:
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) and "*" not in words:
            words.append("*")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            words.append("*args" if parameter.kind == parameter.VAR_POSITIONAL else "**keywords")
        elif parameter.name != "self":
            has_default = parameter.default is not parameter.empty
            words.append(_word(parameter.name, parameter.default) if has_default else parameter.name)
    return words


def _exported(module: Any) -> list[str]:
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def _python() -> Iterator[tuple[str, list[str], str | None]]:
    """Each name, its arguments, and for a member of a class, the word that the manual must have."""
    top = importlib.import_module("megac")
    names = {top: [name for name, value in vars(top).items() if name[0] != "_" and not inspect.ismodule(value)]}
    names |= {module: _exported(module) for module in (importlib.import_module(f"megac.{m}") for m in MODULES.split())}
    for module, exported in names.items():
        for name in exported:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", _arguments(FORWARDED.get(value, value)), None
            bases = value.__mro__ if inspect.isclass(value) else ()
            members = {member for base in bases if base.__module__.startswith("megac") for member in vars(base)}
            inherited = {member for base in bases[1:] if base in (top.Tensor, top.nn.Module) for member in vars(base)}
            for member in members - (inherited - {"forward"}):
                if member[0] != "_":
                    yield f"{module.__name__}.{name}.{member}", _arguments(getattr(value, member, None)), member


def _parser_of(command: str) -> ArgumentParser:
    """A command makes its parser as it starts, so this starts it and stops it there."""
    stop = mock.patch.object(ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with stop as parse, suppress(SystemExit):
        importlib.import_module(f"megac.commands.{command}").main([])
    return parse.call_args.args[0]


def _flags() -> Iterator[tuple[str, list[str]]]:
    modules = (path.stem for path in Path(commands.__file__).parent.glob("[!_]*.py"))
    parsers = [(module.rstrip("_"), _parser_of(module)) for module in modules]
    for command, parser in [*parsers, ("pretrain", build_parser())]:
        yield f"{command}:", []
        for action in parser._actions[1:]:
            words = [_word("dest", action.dest), *(_word("choice", choice) for choice in action.choices or ())]
            words += [] if action.default is None or command != "pretrain" else [_word("default", action.default)]
            for flag in action.option_strings or [action.dest]:
                yield f"{command}:{flag}", [] if action.help == SUPPRESS else words


def offered() -> Entries:
    return {name: words for name, words, _ in _python()} | dict(_flags())


def listed() -> Entries:
    return {name: words for name, *words in map(str.split, LIST.read_text().splitlines())}


def is_kept(old: list[str], new: list[str]) -> bool:
    """Whether every call that the old arguments allowed still means the same."""

    def by_position(words: list[str]) -> list[str]:
        return [word.partition("=")[0] for word in words[: words.index("*") if "*" in words else None]]

    names = {word.partition("=")[0] for word in new} | {"*"}
    return (
        all(word in new or word in names for word in old)
        and all(word in old for word in new if word.isidentifier())
        and by_position(new)[: len(by_position(old))] == by_position(old)
    )


def broken(old: Entries, new: Entries) -> list[str]:
    def is_broken(name: str, words: list[str]) -> bool:
        return name not in new or not (set(words) <= set(new[name]) if ":" in name else is_kept(words, new[name]))

    return [" ".join([name, *words]) for name, words in old.items() if is_broken(name, words)]


def main() -> None:
    old, new = listed(), offered()
    if lost := broken(old, new):
        raise SystemExit("\n".join(["These no longer work as they did:", *lost]))
    manual = "\n".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", manual, re.S))))
    private = {name for name, _, needs in _python() if needs is not None and needs not in mentioned} - old.keys()
    LIST.write_text("".join(" ".join([name, *new[name]]) + "\n" for name in sorted(new.keys() - private)))


if __name__ == "__main__":
    main()
