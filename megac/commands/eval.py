"""Measure a checkpoint's perplexity and bits per byte, over every token of some files."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from megac import mpu
from megac.data.preprocessing import FORMATS
from megac.evaluation.perplexity import MAX_DEFAULT_LENGTH, evaluate_files
from megac.flags.types import FlagGroup, nonneg_int, pos_int
from megac.generation.loading import add_model_flags, load_model, trained_length
from megac.global_vars import print_rank_0

_SETTINGS = "input_format", "json_key", "seq_length", "stride", "start_token", "append_eod"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac eval", description=__doc__, allow_abbrev=False)
    add_model_flags(parser, generates=False)
    add = parser.add_argument_group("data").add_argument
    files = "text, JSON Lines or Parquet files, quoted patterns, or the prefixes of .bin and .idx files"
    add("--input", nargs="+", action="extend", required=True, metavar="FILE", help=files)
    formats = "what a document is (default: whole for .txt, parquet for .parquet, else jsonl)"
    add("--input-format", choices=FORMATS, help=formats)
    add("--json-keys", dest="json_key", default="text", metavar="KEY", help="the field or column to score: %(default)s")
    add("--append-eod", action="store_true", help="score an end-of-document token after each document too")
    windows = FlagGroup(parser, "windows")
    length = f"tokens that the model reads at once; default: its positions, up to {MAX_DEFAULT_LENGTH}"
    windows.value("--seq-length", pos_int, None, length)
    windows.value("--stride", pos_int, None, "new tokens in each window after the first; default: --seq-length")
    windows.value("--start-token", nonneg_int, None, "the id before each document; default: BOS, or else EOD")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    try:
        model = load_model(args, generates=False)
        args.seq_length = args.seq_length or trained_length(model, args)
        score = evaluate_files(model, args.input, **{name: getattr(args, name) for name in _SETTINGS})
        means = {"loss": score.loss, "perplexity": score.perplexity, "bits_per_byte": score.bits_per_byte}
        print_rank_0(json.dumps(asdict(score) | means, indent=2))
    finally:
        mpu.destroy_model_parallel()
