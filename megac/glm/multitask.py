"""Multitask data: prompts and their answers, from JSON Lines."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import FilePath, numbered_lines, parse_json_line, uncompressed_name
from megac.data.progress import logged
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.tokenizer.glm import GLMTokenizer

_SUFFIX = re.compile(r"\.(jsonl?|ndjson|jsonlines)$", re.IGNORECASE)
_VALIDATION = re.compile(r"(^|[-_. ])eval$")
_LISTED = 20  # files in a line of the log


def _ids(record: dict[str, Any], key: str, tokenizer: GLMTokenizer) -> list[int]:
    value = record.get(key)
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise InputError(f'"{key}" has half of a surrogate pair')
        return tokenizer.tokenize(value) if key == "prompt" else tokenizer.tokenize_plain(value)
    if not isinstance(value, list) or not all(type(token) is int for token in value):
        raise InputError(f'expected an object whose "{key}" is text or a list of ids')
    if outside := [token for token in value if not 0 <= token < tokenizer.vocab_size]:
        raise InputError(f'"{key}" has id {outside[0]}, outside the vocabulary of {tokenizer.vocab_size}')
    return value


class Pairs:
    """The lines of some files, as ids in memory. `own_masks` says whether a prompt may hold [MASK] itself."""

    def __init__(self, paths: Sequence[Path], tokenizer: GLMTokenizer, own_masks: bool) -> None:
        ids, self._ends = array("i"), array("q", [0])
        for path in logged(paths, "reading multitask pairs"):
            for number, line in numbered_lines(path):
                record = parse_json_line(line, path, number)
                try:
                    prompt, answer = (_ids(record, key, tokenizer) for key in ("prompt", "answer"))
                    if not own_masks and tokenizer.ids.mask in prompt:
                        raise InputError("a prompt with its own [MASK] needs --unified-multitask-encoding")
                except InputError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
                self._ends.extend((len(ids) + len(prompt), len(ids) + len(prompt) + len(answer)))
                ids.extend(prompt + answer)
        self.ids = np.frombuffer(ids, np.int32)
        self.sizes = np.diff(self._ends[::2]) + 2  # columns that each takes, with its mask and sop

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, item: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        first, middle, end = self._ends[2 * item : 2 * item + 3]
        return self.ids[first:middle], self.ids[middle:end]


def _files(entry: Path) -> Iterator[Path]:
    """At any depth, in the order of their names, but for hidden ones."""
    if (entry / "data.mdb").exists():
        raise InputError(
            f"{entry} is an LMDB database of pickles, which can run code and which megac does not read. Convert it "
            'to JSON Lines, with {"prompt": ids, "answer": ids} for each record; docs/glm.md has a script for that'
        )
    if not entry.is_dir():
        yield entry
        return
    for path in sorted(entry.iterdir()):
        if not path.name.startswith("."):
            yield from _files(path)


def _starts_with_a_pair(path: Path) -> bool:
    try:
        with closing(numbered_lines(path)) as lines:
            return "prompt" in parse_json_line(next(lines, (1, ""))[1], path, 1)
    except InputError:
        return False


def _use_of(file: Path, root: Path) -> str:
    names = file.relative_to(root.parent if file == root else root).parts
    stem, has_suffix = _SUFFIX.subn("", uncompressed_name(names[-1]))
    if not (has_suffix or file == root):
        if _starts_with_a_pair(file):
            raise InputError(f"{file} holds pairs, but is not named *.jsonl: rename it, or move it out of {root}")
        return "skipped"
    return "validation" if any(map(_VALIDATION.search, (*names[:-1], stem))) else "training"


def read_pairs(folder: FilePath, tokenizer: GLMTokenizer, own_masks: bool) -> tuple[Pairs, Pairs]:
    """Training and validation pairs. A file or subfolder whose name ends in the word `eval` is for validation."""
    if not (root := Path(folder)).exists():
        raise InputError(f"--multitask-data-path {root} does not exist")
    groups: dict[str, list[Path]] = {"training": [], "validation": [], "skipped": []}
    for file in _files(root):
        groups[_use_of(file, root)].append(file)
    for use, files in groups.items():
        if files:
            more = f" and {len(files) - _LISTED:,} more" * (len(files) > _LISTED)
            print_rank_0(f"> multitask files, {use}: {', '.join(map(str, files[:_LISTED]))}{more}")
    train, valid = (Pairs(groups[use], tokenizer, own_masks) for use in ("training", "validation"))
    if not train:
        raise InputError(f"--multitask-data-path {root} has no training pairs: expected .jsonl files not named *_eval")
    return train, valid
