"""Join all the .bin and .idx pairs of a folder into one pair."""

import argparse
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from megac.data.files import exit_on_signals
from megac.data.index_cache import digest
from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megac.data.tokenizer_checks import common_origin
from megac.errors import InputError

_COMPARED_TOKENS = 4096


def _pairs_of(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"--input {folder} is not a folder")
    names = {path.stem for path in folder.iterdir() if path.suffix in (".bin", ".idx")}
    if not (prefixes := [folder / name for name in sorted(names) if not name.startswith(".")]):
        raise InputError(f"--input {folder} has no .bin and .idx files")
    return prefixes


def _real(prefix: str | Path) -> str:
    return os.path.realpath(f"{prefix}.bin").removesuffix(".bin")


def _named_parts(files: Sequence[IndexedDataset]) -> Iterator[tuple[IndexedDataset, IndexedDataset]]:
    """Each (whole, part) of which the whole's origin says that it was merged from the part."""
    by_path = {_real(file.path_prefix): file for file in files}
    for path, whole in by_path.items():
        for name in whole.origin.merged_from:
            if (part := by_path.get(os.path.normpath(os.path.join(os.path.dirname(path), name)))) is not None:
                yield whole, part


def _leading_parts(files: Sequence[IndexedDataset]) -> Iterator[tuple[IndexedDataset, IndexedDataset]]:
    """Each (whole, part) of which the whole starts with the part, as a merge does that was moved or has no origin."""
    by_first = defaultdict(list)
    for file in files:
        if len(file):
            by_first[digest(file.get(0)[:_COMPARED_TOKENS])].append(file)
    for alike in by_first.values():
        whole = max(alike, key=len)
        for part in alike:
            tail = slice(max(len(part.tokens) - _COMPARED_TOKENS, 0), len(part.tokens))
            if len(part) < len(whole) and digest(part.tokens[tail]) == digest(whole.tokens[tail]):
                yield whole, part


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac merge", description=__doc__)
    add = parser.add_argument
    in_order = "a folder's pairs are joined in the order of their names"
    add("--input", type=Path, nargs="+", action="extend", required=True, metavar="DIR", help=in_order)
    add("--output-prefix", required=True, metavar="P", help="writes P.bin and P.idx")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    args = parser.parse_args(argv)
    prefixes, output = [prefix for folder in args.input for prefix in _pairs_of(folder)], args.output_prefix
    if not os.path.basename(output) or os.path.basename(output).startswith("."):
        raise InputError(f"--output-prefix {output!r} has no name for the files, as in {os.path.join(output, 'all')}")
    if _real(output) in map(_real, prefixes):
        raise InputError(f"--output-prefix {output} is one of the inputs; choose a place outside their folder")
    files = [IndexedDataset(prefix) for prefix in prefixes]  # every pair is checked before any is copied
    for whole, part in (*_named_parts(files), *_leading_parts(files)):
        raise InputError(
            f"{whole.path_prefix}.bin already includes {part.path_prefix}.bin, so its documents would be merged twice: "
            "move one of the two pairs out of the folder"
        )
    folder = os.path.realpath(os.path.dirname(output))
    origin = replace(common_origin(files), merged_from=[os.path.relpath(_real(each), folder) for each in prefixes])
    with exit_on_signals(), IndexedDatasetBuilder(f"{output}.bin", files[0].dtype, overwrite=args.overwrite) as builder:
        for file in tqdm(files, desc="merging", unit=" files", disable=None):
            builder.add_index(file.path_prefix)
        builder.finalize(f"{output}.idx", origin)
    print(f"{builder.documents:,} documents, {builder.tokens:,} tokens: --data-path {shlex.quote(output)}")
