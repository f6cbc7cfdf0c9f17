"""Token files cut into rows of one length, and each split's share of the rows."""

import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.core.files import map_file
from megac.data.blending import split_shares
from megac.data.index_cache import digest
from megac.data.indexed_dataset import IndexedDataset
from megac.errors import InputError

BLOCK, _BLOCK_SEED = 10000, 1130
_CHECKED_ON_OPENING = 1 << 16  # tokens; the rest are checked as they are read


class TokenFile:
    """PREFIX.bin: of the type that PREFIX.idx states, or without one, raw int32. A last, partial row is dropped."""

    def __init__(self, prefix: str, row_length: int, vocab_size: int) -> None:
        self.path, self.row_length, self.vocab_size = f"{prefix}.bin", row_length, vocab_size
        self.is_raw = os.path.isfile(self.path) and not os.path.exists(f"{prefix}.idx")
        self.indexed = None if self.is_raw else _indexed(prefix)
        self.tokens = self._raw_tokens() if self.indexed is None else _without_gaps(self.indexed)
        self.fingerprint = digest(row_length, len(self), self._checked(0, _CHECKED_ON_OPENING).astype(np.int32))
        if not len(self):
            raise InputError(f"{self.path} has {len(self.tokens)} tokens, fewer than --length-per-sample {row_length}")

    def _wrong(self, fault: str) -> InputError:
        as_raw = "with no .idx beside it, it is read as int32. Is it uint16, and its .idx missing, or "
        return InputError(f"{self.path}: {fault}; {as_raw if self.is_raw else ''}was it made by another tokenizer?")

    def _raw_tokens(self) -> NDArray[Any]:
        if len(content := map_file(self.path)) % 4:
            raise self._wrong(f"its {len(content):,} bytes are no whole number of tokens")
        return content.view(np.int32)

    def _checked(self, first: int, count: int) -> NDArray[Any]:
        ids = self.tokens[first : first + count]
        if len(ids) and not 0 <= ids.min().item() <= ids.max().item() < self.vocab_size:
            place = first + np.argmin((ids >= 0) & (ids < np.int64(self.vocab_size)))
            raise self._wrong(f"token {place} has id {self.tokens[place]}, outside the vocabulary of {self.vocab_size}")
        return ids

    def __len__(self) -> int:
        return len(self.tokens) // self.row_length

    def row(self, number: int) -> NDArray[Any]:
        return self._checked(number * self.row_length, self.row_length)


def _indexed(prefix: str) -> IndexedDataset:
    if prefix.replace(".", "", 1).isdigit() and not os.path.exists(f"{prefix}.idx"):
        raise InputError(f"{prefix}.bin does not exist; GLM's --data-path takes prefixes alone, without weights")
    if not os.path.exists(f"{prefix}.idx") and prefix.endswith(".bin") and os.path.isfile(prefix):
        raise InputError(f"{prefix}.bin does not exist; did you mean the prefix {prefix.removesuffix('.bin')}?")
    return IndexedDataset(prefix)


def _without_gaps(file: IndexedDataset) -> NDArray[Any]:
    if file.sequence_lengths.sum(dtype=np.int64) == len(file.tokens):
        return file.tokens
    return np.concatenate(file[:])


class Rows:
    """The rows of several files, in order, that lie at these places within each block of BLOCK rows."""

    def __init__(self, files: Sequence[TokenFile], places: NDArray[np.int64]) -> None:
        self.files, self.places = files, np.sort(places)
        self.fingerprint = digest(self.places, *(file.fingerprint for file in files))
        self._firsts = list(accumulate(map(len, files), initial=0))
        blocks, rest = divmod(self._firsts[-1], BLOCK)
        self._length = blocks * len(places) + int(np.searchsorted(self.places, rest))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, item: int) -> tuple[NDArray[Any], int]:
        """A row, and its number within its file."""
        block, place = divmod(item, len(self.places))
        row = block * BLOCK + self.places.item(place)
        file = bisect_right(self._firsts, row) - 1
        return self.files[file].row(row - self._firsts[file]), row - self._firsts[file]


def split_rows(files: Sequence[TokenFile], split: str) -> list[Rows | None]:
    """Deals a fixed permutation of a block's places to the splits. A share that is not zero gets at least one."""
    order, shares = np.random.default_rng(_BLOCK_SEED).permutation(BLOCK), split_shares(split)
    splits: list[Rows | None] = []
    first = 0
    for number, share in enumerate(shares):
        left_for_later = sum(later is not None for later in shares[number + 1 :])
        end = min(max(math.floor(round(share[1] * BLOCK, 6)), first + 1), BLOCK - left_for_later) if share else first
        splits.append(Rows(files, order[first:end]) if share else None)
        first = end
    return splits
