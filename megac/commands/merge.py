"""Join all the .bin and .idx pairs of a folder into one pair."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megac.errors import InputError


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac merge", description=__doc__)
    parser.add_argument("--input", type=Path, required=True, metavar="DIR", help="its pairs are joined in name order")
    parser.add_argument("--output-prefix", required=True, metavar="P", help="writes P.bin and P.idx")
    args = parser.parse_args(argv)
    if not args.input.is_dir():
        raise InputError(f"--input {args.input} is not a folder")
    names = sorted({path.stem for path in args.input.iterdir() if path.suffix in (".bin", ".idx")})
    prefixes = [args.input / name for name in names if not name.startswith(".")]
    if not prefixes:
        raise InputError(f"--input {args.input} has no .bin and .idx files")
    if Path(f"{args.output_prefix}.bin").resolve() in (Path(f"{prefix}.bin").resolve() for prefix in prefixes):
        raise InputError(
            f"--output-prefix {args.output_prefix} is one of the inputs; choose a place outside {args.input}"
        )
    dtypes = [IndexedDataset(prefix).dtype for prefix in prefixes]  # every pair is checked before any is copied
    with IndexedDatasetBuilder(f"{args.output_prefix}.bin", dtypes[0]) as builder:
        for prefix in tqdm(prefixes, desc="merging", unit=" files", disable=None):
            builder.add_index(prefix)
        builder.finalize(f"{args.output_prefix}.idx")
    print(f"{builder.documents:,} documents, {builder.tokens:,} tokens: --data-path {args.output_prefix}")
