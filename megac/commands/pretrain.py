"""Train a model: megac pretrain {gpt,glm,mamba} FLAGS."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from megac import examples

FAMILIES = ("gpt", "glm", "mamba")


def script_of(family: str) -> Path:
    return Path(examples.__path__[0], f"pretrain_{family}.py")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac pretrain", description="Runs examples/pretrain_FAMILY.py with the flags.")
    parser.add_argument("family", choices=FAMILIES, help="then Megatron's flags; `megac pretrain gpt -h` lists them")
    script = str(script_of(parser.parse_args(argv[:1]).family))
    original_argv, sys.argv = sys.argv, [script, *argv[1:]]
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        sys.argv = original_argv
