"""GLM's datasets: token files cut into rows, the split of the rows, and their mix with multitask samples.

Sample j is drawn with replacement, as a function of j alone, so resuming needs only the number of consumed samples.
"""

import math
import os
import random
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from megac.core.files import map_file
from megac.data.blending import DEFAULT_SPLIT, SPLITS, parse_split
from megac.data.index_cache import digest
from megac.data.indexed_dataset import IndexedDataset
from megac.data.progress import with_progress
from megac.data.tokenizer_checks import check_tokenizer
from megac.errors import InputError
from megac.glm.multitask import OnePairPerSlot, PackedPairs, Pairs, fade_schedule, read_pairs
from megac.glm.objective import MIN_EPOCHS, Objective, Sample, collate, draw_items
from megac.global_vars import get_args, print_rank_0
from megac.tokenizer.glm import GLMTokenizer

BLOCK, _BLOCK_SEED = 10000, 1130  # --split divides each block of this many rows by one fixed permutation
_MAX_ITEMS = 2**32
_TOKENS_CHECKED_AT_OPEN = 1 << 16  # the rest are checked as they are read


class TokenFile:
    """The rows of PREFIX.bin, whose dtype PREFIX.idx gives, or else is int32. A last, partial row is dropped."""

    def __init__(self, prefix: str, row_length: int, vocab_size: int) -> None:
        self.path, self.row_length, self.vocab_size = f"{prefix}.bin", row_length, vocab_size
        self.is_raw = os.path.isfile(self.path) and not os.path.exists(f"{prefix}.idx")
        self.indexed = None if self.is_raw else _open_indexed(prefix)
        self.tokens = self._raw_tokens() if self.indexed is None else _without_gaps(self.indexed)
        self.fingerprint = digest(
            row_length, len(self), self._read_checked(0, _TOKENS_CHECKED_AT_OPEN).astype(np.int32)
        )
        if not len(self):
            raise InputError(f"{self.path} has {len(self.tokens)} tokens, fewer than --length-per-sample {row_length}")

    def _error(self, problem: str) -> InputError:
        as_raw = "with no .idx beside it, it is read as int32. Is it uint16, and its .idx missing, or "
        return InputError(f"{self.path}: {problem}; {as_raw if self.is_raw else ''}was it made by another tokenizer?")

    def _raw_tokens(self) -> NDArray[Any]:
        if len(content := map_file(self.path)) % 4:
            raise self._error(f"its {len(content):,} bytes are no whole number of tokens")
        return content.view(np.int32)

    def _read_checked(self, first: int, count: int) -> NDArray[Any]:
        ids = self.tokens[first : first + count]
        if len(ids) and not 0 <= ids.min().item() <= ids.max().item() < self.vocab_size:
            index = first + np.argmin((ids >= 0) & (ids < np.int64(self.vocab_size)))
            raise self._error(f"token {index} has id {self.tokens[index]}, outside the vocabulary of {self.vocab_size}")
        return ids

    def __len__(self) -> int:
        return len(self.tokens) // self.row_length

    def row(self, number: int) -> NDArray[Any]:
        return self._read_checked(number * self.row_length, self.row_length)


def _open_indexed(prefix: str) -> IndexedDataset:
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
    """The rows of several files, in order, that lie at these offsets within each block of BLOCK rows."""

    def __init__(self, files: Sequence[TokenFile], offsets: NDArray[np.int64]) -> None:
        self.files, self.offsets = files, np.sort(offsets)
        self.fingerprint = digest(self.offsets, *(file.fingerprint for file in files))
        self._firsts = list(accumulate(map(len, files), initial=0))
        blocks, rest = divmod(self._firsts[-1], BLOCK)
        self._length = blocks * len(offsets) + int(np.searchsorted(self.offsets, rest))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, item: int) -> tuple[NDArray[Any], int]:
        """Returns a row, and its number within its file."""
        block, offset = divmod(item, len(self.offsets))
        row = block * BLOCK + self.offsets.item(offset)
        file = bisect_right(self._firsts, row) - 1
        return self.files[file].row(row - self._firsts[file]), row - self._firsts[file]


def split_rows(files: Sequence[TokenFile], split: str) -> list[Rows | None]:
    """Divides a fixed permutation of a block's offsets among the splits. A nonzero weight gets at least one."""
    order, intervals = np.random.default_rng(_BLOCK_SEED).permutation(BLOCK), parse_split(split)
    splits: list[Rows | None] = []
    first = 0
    for number, interval in enumerate(intervals):
        reserved = sum(later is not None for later in intervals[number + 1 :])
        end = min(max(math.floor(round(interval[1] * BLOCK, 6)), first + 1), BLOCK - reserved) if interval else first
        splits.append(Rows(files, order[first:end]) if interval else None)
        first = end
    return splits


class SampleSource(Protocol):
    fingerprint: str

    def __len__(self) -> int: ...
    def __getitem__(self, item: int, /) -> Sample: ...


class _CorruptedRows:
    def __init__(self, rows: Rows, objective: Objective) -> None:
        self.rows, self.objective, self.fingerprint = rows, objective, digest(rows.fingerprint, objective)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, item: int) -> Sample:
        return self.objective.corrupt(*self.rows[item])


class GLMDataset:
    """Draws from the text's rows, followed by as many multitask entries as make up `ratio` of all items.

    With two multitask sets, sample j comes from the second with the probability `fade(j)`. If `samples` is None,
    nothing is drawn: each row and each entry is one sample, in order.
    """

    collate = staticmethod(collate)

    def __init__(
        self,
        text: SampleSource | None,
        multitask: Sequence[SampleSource],
        ratio: float,
        samples: int | None,
        salt: int = 0,
        fade: Callable[[int], float] | None = None,
    ) -> None:
        self.text, self.multitask, self.salt, self.fade = text or (), multitask, salt, fade
        entries = len(multitask[0]) if multitask else 0
        self._is_drawn = samples is not None
        if entries and text and self._is_drawn:
            entries = int(entries * (ratio * len(text) / (entries * (1 - ratio))))
        elif entries:
            entries = max(map(len, multitask))
        self.items = len(self.text) + entries
        if self.items > _MAX_ITEMS:
            raise InputError(f"the data has {self.items:,} rows and multitask entries, and the limit is 2^32")
        self._length = self.items * (1 if samples is None else max(MIN_EPOCHS, 1 + samples // self.items))
        self.fingerprint = digest(self.items, salt, *(part.fingerprint for part in (text, *multitask) if part))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        index = range(self._length)[index]
        item = draw_items(index, self.items, salt=self.salt).item() if self._is_drawn else index
        if item < len(self.text):
            return self.text[item]
        is_second = self.fade is not None and random.Random(f"fade {index}").random() < self.fade(index)
        multitask = self.multitask[is_second]
        return multitask[(item - len(self.text)) % len(multitask)]


def _objective(args: Namespace, tokenizer: GLMTokenizer, seq_length: int, slots: int) -> Objective:
    ends = args.sentence_end_ids or (tokenizer.sentence_end_ids() if args.sent_prob else ())
    if args.sent_prob and not ends:
        raise InputError("--sent-prob needs --sentence-end-ids, since no token's text ends a sentence")
    if max(ends, default=0) >= tokenizer.vocab_size:
        raise InputError(f"--sentence-end-ids has {max(ends)}, outside the vocabulary of {tokenizer.vocab_size}")
    return Objective.from_args(
        args,
        ids=tokenizer.ids,
        seq_length=seq_length,
        aggregated_samples_per_sequence=slots,
        position_axes=args.model_config.position_axes,
        sentence_end_ids=ends,
    )


def _text_splits(
    files: Sequence[TokenFile], split: str, wanted: Sequence[int | None], objective: Objective
) -> list[SampleSource | None]:
    splits = split_rows(files, split)
    for name, rows, samples in zip(SPLITS, splits, wanted, strict=True):
        if rows is not None and not rows and samples:
            raise InputError(
                f"--split {split} gives the {name} split none of the data's {sum(map(len, files))} rows of "
                f"{files[0].row_length} tokens: give it a larger share, or 0"
            )
    return [_CorruptedRows(rows, objective) if rows else None for rows in splits]


def _multitask_splits(args: Namespace, objective: Objective, has_text: bool) -> list[list[SampleSource]]:
    """Returns each split's multitask sets."""
    allow_masks = args.unified_multitask_encoding or args.adaptive_multitask_encoding or objective.position_axes == 2
    folders = [read_pairs(folder, args.tokenizer, allow_masks) for folder in args.multitask_data_path]
    packing: Callable[[Pairs, Objective], SampleSource] = (
        PackedPairs if args.greedily_aggregate_multitask else OnePairPerSlot
    )
    train = [packing(pairs, objective) for pairs, _ in folders]
    valid = [packing(folders[-1][1], objective)] if folders[-1][1] else []
    return [train, valid, []] if has_text else [train, valid or train[-1:], valid or train[-1:]]


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | None,
    splits_string: str | None,
    train_valid_test_num_samples: Sequence[int | None],
    seq_length: int,
    length_per_sample: int | None,
    aggregated_samples_per_sequence: int = 1,
    args: Namespace | None = None,
) -> tuple[GLMDataset | None, ...]:
    """Returns the three datasets, with None for a split without data. The objective, the tokenizer and the multitask
    data come from `args`."""
    args, wanted = args or get_args(), train_valid_test_num_samples
    if not isinstance(tokenizer := args.tokenizer, GLMTokenizer):
        raise InputError("GLM's data needs --glm and a --tokenizer-type; for ids of your own, NullTokenizer")
    if not (data_prefix or args.multitask_data_path):
        raise InputError("there is no data: give --data-path or --multitask-data-path")
    objective = _objective(args, tokenizer, seq_length, aggregated_samples_per_sequence)
    if args.curriculum_learning:
        print_rank_0("warning: the curriculum truncates samples on the right, where GLM's scored tokens lie")

    text: list[SampleSource | None] = [None] * len(SPLITS)
    if data_prefix:
        if length_per_sample is None:
            raise InputError("GLM's --data-path needs --length-per-sample")
        prefixes = with_progress(data_prefix, "opening token files")
        files = [TokenFile(str(prefix), length_per_sample, tokenizer.vocab_size) for prefix in prefixes]
        check_tokenizer([file.indexed for file in files if file.indexed is not None], tokenizer)
        text = _text_splits(files, splits_string or DEFAULT_SPLIT, wanted, objective)
    multitask = (
        _multitask_splits(args, objective, bool(data_prefix)) if args.multitask_data_path else [[]] * len(SPLITS)
    )

    salt = 0 if args.data_shuffle_seed is None else random.Random(args.data_shuffle_seed).randrange(2**32)
    fade = fade_schedule(args) if args.multitask_data_transform_steps else None
    options: list[dict[str, Any]] = [{"salt": salt, "fade": fade}, {}, {}]
    sizes = wanted[0] or 0, wanted[1], wanted[2] or 0
    return tuple(
        GLMDataset(rows, pairs, args.multitask_ratio, samples, **more) if rows or pairs else None
        for rows, pairs, samples, more in zip(text, multitask, sizes, options, strict=True)
    )
