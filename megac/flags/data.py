"""The flags that say where samples come from."""

from argparse import ArgumentParser, Namespace

from megac.data.blending import DEFAULT_SPLIT, read_data_list
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_float


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Data")
    add.value(
        "--data-path", str, None, "prefixes of .bin/.idx pairs, each after a weight or not", nargs="*", metavar="P"
    )
    add.value("--data-args-path", str, None, "a file that holds those words", metavar="FILE")
    add.value("--split", str, None, "shares for training, validation and test; 969,30,1", metavar="A,B,C")
    for split, purpose in (("train", "training"), ("valid", "validation"), ("test", "the test")):
        add.value(f"--{split}-data-path", str, None, f"data used whole for {purpose}", nargs="*", metavar="P")
    add.value("--per-split-data-args-path", str, None, "those three lists in a JSON object", metavar="FILE")
    add.value(
        "--mid-level-dataset-surplus", nonneg_float, 0.005, "the margin by which a blend's members are built longer"
    )
    add.switch("--mock-data", "made-up tokens, with no files")
    add.value("--data-cache-path", str, None, "where to keep the sample indices", metavar="DIR")
    add.value(
        "--dataloader-type", ("single", "cyclic", "external"), None, "one pass, epochs, or the script's iterators"
    )
    add.switch("--no-data-sharding", "with cyclic, shuffle across the data ranks", "data_sharding")
    add.switch("--reset-position-ids", "positions start again at each document")
    add.switch("--reset-attention-mask", "no token sees an earlier document")
    add.switch("--dataloader-inter-document-masking", "both, at the borders of the files' sequences rather than at eod")
    add.switch("--eod-mask-loss", "no loss on the token after an end of document")


def resolve(args: Namespace) -> None:
    for per_split in ("train_data_path", "valid_data_path", "test_data_path", "per_split_data_args_path"):
        mutually_exclusive(args, "mock_data", "data_path", "data_args_path", per_split)
        mutually_exclusive(args, "split", per_split)
    if args.data_args_path:
        args.data_path, args.data_args_path = read_data_list(args.data_args_path), None
    if args.data_path or args.mock_data:
        args.split = args.split or DEFAULT_SPLIT
    args.dataloader_type = args.dataloader_type or "single"
