"""Make a checkpoint from a Hugging Face model or from Megatron's checkpoint."""

import argparse
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from megac.convert.importing import import_model
from megac.flags.types import pos_float, pos_int
from megac.tokenizer import add_tokenizer_flags, build_tokenizer


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac import", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", metavar="SOURCE", help="a Hugging Face or Megatron folder, or a model on the hub")
    parser.add_argument("destination", metavar="CHECKPOINT_DIR", type=Path, help="a new or empty folder")
    groups = "1 for Mamba-2 weights trained with one gated norm over all channels, as in transformers 5.17"
    parser.add_argument("--mamba-norm-groups", type=pos_int, metavar="N", help=groups)
    factor = "the factor that a Megatron model with --use-rope-scaling was trained with, if its arguments do not say 8"
    parser.add_argument("--rope-scaling-factor", type=pos_float, metavar="X", help=factor)
    only = "leave a Megatron run's optimizer state, step and position in the data behind, as for a fine-tune"
    parser.add_argument("--weights-only", action="store_true", help=only)
    long = "take a LongRoPE model's long factors, for sequences beyond its original length"
    parser.add_argument("--long-context", action="store_true", help=long)
    add_tokenizer_flags(parser)
    args = parser.parse_args(argv)
    has_flags = any((args.tokenizer_type, args.vocab_file, args.merge_file, args.tokenizer_model, args.vocab_size))
    given = build_tokenizer(args) if has_flags else None
    weights = import_model(
        args.source,
        args.destination,
        given,
        args.mamba_norm_groups,
        args.rope_scaling_factor,
        args.weights_only,
        args.long_context,
    )
    count = sum(math.prod(tensor.spec.shape) for tensor in weights.tensors.values())
    tokenizer = type(weights.tokenizer).__name__ if weights.tokenizer else "no tokenizer (--tokenizer-type adds one)"
    print(f"imported {count:,} parameters in {weights.config.params_dtype} to {args.destination}, with {tokenizer}")
    if run := weights.run:
        optimizer, flags = ("with", "") if run.optimizer else ("without", " --no-load-optim")
        print(
            f"--load {shlex.quote(str(args.destination))}{flags} resumes the run after iteration {run.iteration} and "
            f"{run.state['consumed_train_samples']:,} samples, {optimizer} its optimizer state"
        )
    for each in weights.left_behind:
        print(f"left behind: {each}")
