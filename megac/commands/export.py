"""Make a Hugging Face model from a checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megac.checkpoint import find
from megac.convert.exporting import export_adapter, export_model
from megac.core.dtypes import FLOATS
from megac.errors import InputError


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac export", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", metavar="CHECKPOINT_DIR", help="what --save was given, or one iteration's folder")
    parser.add_argument("destination", metavar="HF_DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--no-tokenizer", action="store_true", help="leave out the tokenizer's files")
    stacked = "store a layer's experts in one tensor, and not one by one; by default, only if they were imported so"
    parser.add_argument("--stacked-experts", action=argparse.BooleanOptionalAction, help=stacked)
    parser.add_argument("--dtype", choices=list(FLOATS), help="of the weights; by default the checkpoint's")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapters, for PEFT; do not merge")
    parser.add_argument("--base-model", metavar="NAME", help="with --adapter: the model that PEFT should load first")
    args = parser.parse_args(argv)
    if args.base_model and not args.adapter:
        raise InputError("--base-model needs --adapter")
    if args.adapter and (args.dtype or args.stacked_experts is not None):
        raise InputError("--adapter takes neither --dtype nor --stacked-experts: it writes fp32, as PEFT does")
    checkpoint = find(args.source)
    if args.adapter:
        architecture = export_adapter(checkpoint, args.destination, args.base_model)
        print(f"exported {checkpoint.folder} to {args.destination}, as an adapter for {architecture.class_name}")
        return
    dtype = FLOATS.get(args.dtype)
    architecture = export_model(checkpoint, args.destination, not args.no_tokenizer, args.stacked_experts, dtype)
    print(f"exported {checkpoint.folder} to {args.destination}, as {architecture.class_name}")
