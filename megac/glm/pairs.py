"""Multitask data: prompts and their answers, from JSON Lines."""

import re
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.errors import InputError
from megac.glm.tokenizer import GLMTokenizer
from megac.textfiles import FilePath, numbered_lines, parse_json_line

_SUFFIX = re.compile(r"\.jsonl?(\.gz)?$", re.IGNORECASE)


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

    def __init__(self, paths: Iterable[Path], tokenizer: GLMTokenizer, own_masks: bool) -> None:
        ids, self._ends = array("i"), array("q", [0])
        for path in paths:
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


def _files_of(entry: Path) -> list[Path]:
    if (entry / "data.mdb").exists():
        raise InputError(
            f"{entry} is an LMDB database of pickles, which can run code and which megac does not read. Convert it "
            'to JSON Lines, with {"prompt": ids, "answer": ids} for each record; docs/glm.md has a script for that'
        )
    found = sorted(entry.iterdir()) if entry.is_dir() else [entry]
    return [path for path in found if _SUFFIX.search(path.name) and not path.name.startswith(".")]


def read_pairs(folder: FilePath, tokenizer: GLMTokenizer, own_masks: bool) -> tuple[Pairs, Pairs]:
    """Training and validation pairs. Those of a file or subfolder whose name ends in `eval` are for validation."""
    groups: tuple[list[Path], list[Path]] = [], []
    if not (path := Path(folder)).exists():
        raise InputError(f"--multitask-data-path {path} does not exist")
    for entry in sorted(path.iterdir()) if path.is_dir() and not (path / "data.mdb").exists() else [path]:
        if not entry.name.startswith("."):
            groups[_SUFFIX.sub("", entry.name).endswith("eval")].extend(_files_of(entry))
    train, valid = (Pairs(group, tokenizer, own_masks) for group in groups)
    if not train:
        raise InputError(f"--multitask-data-path {path} has no training pairs: expected .jsonl files not named *eval")
    return train, valid
