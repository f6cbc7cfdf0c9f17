"""The `megac` command. Each module of megac.commands is one subcommand, with a `main(argv)`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

import megac
from megac import commands
from megac.errors import reported


def _summary(name: str) -> str:
    return (importlib.import_module(f"megac.commands.{name}").__doc__ or "").partition("\n")[0]


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    modules = {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    if not words or words[0] not in modules:
        parser = argparse.ArgumentParser("megac", description="Megatron-style pretraining, without PyTorch.")
        parser.add_argument("--version", action="version", version=f"megac {megac.__version__}")
        choices = parser.add_subparsers(metavar="COMMAND", required=True)
        for command, module in modules.items():
            choices.add_parser(command, help=_summary(module))
        parser.parse_args(words)
    try:
        with reported():
            importlib.import_module(f"megac.commands.{modules[words[0]]}").main(words[1:])
    except KeyboardInterrupt:
        sys.exit(130)
