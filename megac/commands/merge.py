"""Merge all the indexed datasets (.bin and .idx pairs) of a folder into one."""

import argparse
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from megac.core.files import exit_on_signals
from megac.data.index_cache import digest
from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megac.data.tokenizer_checks import common_origin
from megac.errors import InputError

_COMPARED_TOKENS = 4096


def _prefixes_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"--input {folder} is not a folder")
    names = {path.stem for path in folder.iterdir() if path.suffix in (".bin", ".idx")}
    if not (prefixes := [folder / name for name in sorted(names) if not name.startswith(".")]):
        raise InputError(f"--input {folder} has no .bin and .idx files")
    return prefixes


def _real_prefix(prefix: str | Path) -> str:
    return os.path.realpath(f"{prefix}.bin").removesuffix(".bin")


def _starts_with(merged: IndexedDataset, part: IndexedDataset) -> bool:
    """The caller knows that their first sequences agree, so this compares the end of `part`."""
    tail = slice(max(len(part.tokens) - _COMPARED_TOKENS, 0), len(part.tokens))
    return len(part) < len(merged) and digest(part.tokens[tail]) == digest(merged.tokens[tail])


def _duplicate_error(merged: str | Path, part: str | Path) -> InputError:
    return InputError(
        f"{merged}.bin already includes {part}.bin, whose documents would be merged twice: "
        "move one of the two pairs out of the folder"
    )


def _open_and_check(prefixes: Sequence[Path]) -> Iterator[IndexedDataset]:
    """Opens the files one at a time, since there may be more than a process can map. Refuses the result of an earlier
    merge beside one of its inputs: its origin names that input or, if it was moved or has none, it starts with it."""
    by_path, by_start = {_real_prefix(prefix): prefix for prefix in prefixes}, defaultdict(list)
    for prefix in tqdm(prefixes, desc="checking", unit=" files", disable=None, leave=False):
        file, folder = IndexedDataset(prefix), os.path.dirname(_real_prefix(prefix))
        for name in file.origin.merged_from:
            if part := by_path.get(os.path.normpath(os.path.join(folder, name))):
                raise _duplicate_error(prefix, part)
        if len(file):
            by_start[digest(file.get(0)[:_COMPARED_TOKENS])].append((len(file), prefix))
        yield file
    for same_start in by_start.values():
        *shorter, (_, merged) = sorted(same_start)
        for _, part in shorter:
            if _starts_with(IndexedDataset(merged), IndexedDataset(part)):
                raise _duplicate_error(merged, part)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megac merge", description=__doc__)
    add = parser.add_argument
    in_order = "a folder's pairs are joined in the order of their names"
    add("--input", type=Path, nargs="+", action="extend", required=True, metavar="DIR", help=in_order)
    add("--output-prefix", required=True, metavar="P", help="writes P.bin and P.idx")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    args = parser.parse_args(argv)
    prefixes, output = [prefix for folder in args.input for prefix in _prefixes_in(folder)], args.output_prefix
    if not os.path.basename(output) or os.path.basename(output).startswith("."):
        raise InputError(f"--output-prefix {output!r} has no name for the files, as in {os.path.join(output, 'all')}")
    if _real_prefix(output) in map(_real_prefix, prefixes):
        raise InputError(f"--output-prefix {output} is one of the inputs; choose a place outside their folder")
    folder = os.path.realpath(os.path.dirname(output))
    origin = common_origin(_open_and_check(prefixes))  # every pair is checked before any is copied
    origin = replace(origin, merged_from=[os.path.relpath(_real_prefix(prefix), folder) for prefix in prefixes])
    dtype = IndexedDataset(prefixes[0]).dtype
    with exit_on_signals(), IndexedDatasetBuilder(f"{output}.bin", dtype, overwrite=args.overwrite) as builder:
        for prefix in tqdm(prefixes, desc="merging", unit=" files", disable=None):
            builder.add_index(prefix)
        builder.finalize(f"{output}.idx", origin)
    print(f"{builder.documents:,} documents, {builder.tokens:,} tokens: --data-path {shlex.quote(output)}")
