"""Make a Hugging Face model from a checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megac.checkpoint import find
from megac.convert.exporting import export_model


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac export", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", metavar="CHECKPOINT_DIR", help="what --save was given, or one iteration's folder")
    parser.add_argument("destination", metavar="HF_DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--no-tokenizer", action="store_true", help="leave out the tokenizer's files")
    stacked = "store a layer's experts in one tensor, and not one by one; by default, only if they were imported so"
    parser.add_argument("--stacked-experts", action=argparse.BooleanOptionalAction, help=stacked)
    args = parser.parse_args(argv)
    checkpoint = find(args.source)
    architecture = export_model(checkpoint, args.destination, not args.no_tokenizer, args.stacked_experts)
    print(f"exported {checkpoint.folder} to {args.destination}, as {architecture.class_name}")
