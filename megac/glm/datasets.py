"""Token files cut into rows of one length, and each split's share of the rows.

The fade between two multitask folders, which needs the step that will read each sample.

GLM's datasets. Sample j is drawn with replacement, as a function of j alone, so resuming needs only a count.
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

from megac import _C
from megac.core.files import map_file
from megac.data.blending import SPLITS, split_shares
from megac.data.index_cache import digest
from megac.data.indexed_dataset import IndexedDataset
from megac.data.progress import logged
from megac.data.tokenizer_checks import check_tokenizer
from megac.errors import InputError
from megac.glm.multitask import Pairs, read_pairs
from megac.glm.objective import Objective, Sample, collate
from megac.global_vars import get_args, print_rank_0
from megac.optim.schedules import BatchSchedule
from megac.tokenizer.glm import GLMTokenizer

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


def _step_ends(args: Namespace, steps: range, trained: int, skipped: int) -> list[int]:
    """The position in the data after each of the steps."""
    batches, skips, ends = BatchSchedule.from_args(args), args.skip_train_iteration_range or (), []
    for step in steps:
        size = batches.size(trained)
        skipped += size * sum(last - first + 1 for first, last in skips if first == step)
        trained += size
        ends.append(trained + skipped)
    return ends


def chance_of_second(args: Namespace) -> Callable[[int], float]:
    """By training sample. A resumed job counts on from its checkpoint, whatever the batch size was before."""
    start, length = args.multitask_data_transform_steps
    counters = "iteration", "consumed_train_samples", "skipped_train_samples"
    done, trained, skipped = (getattr(args, name, 0) for name in counters)
    last = min(start + length, args.train_iters or 0)
    past = _step_ends(args, range(1, min(done, last) + 1), 0, 0)
    coming = _step_ends(args, range(done + 1, last + 1), trained, skipped)

    def chance(index: int) -> float:
        step = 1 + (bisect_right(past, index) if index < trained + skipped else done + bisect_right(coming, index))
        return 1.0 if step >= start + length else max(step - start, 0) / max(length, 1)

    return chance


_PASSES = 200  # a set of n items is said to hold at least this many times n samples
_MOST_ITEMS = 2**32


class Items(Protocol):
    fingerprint: str

    def __len__(self) -> int: ...
    def __getitem__(self, item: int, /) -> Sample: ...


def _pick(index: int, items: int, count: int = 1, salt: int = 0) -> NDArray[np.int64]:
    picked = np.empty(count, np.int64)
    _C.glm_pick(index, salt, items, picked)
    return picked


class _Corrupted:
    def __init__(self, rows: Rows, objective: Objective) -> None:
        self.rows, self.objective, self.fingerprint = rows, objective, digest(rows.fingerprint, objective)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, item: int) -> Sample:
        return self.objective.corrupt(*self.rows[item])


class _OnePairASlot:
    def __init__(self, pairs: Pairs, objective: Objective) -> None:
        self.pairs, self.objective, self.slots = pairs, objective, objective.aggregated_samples_per_sequence
        self.fingerprint = digest(pairs.ids, pairs.sizes, objective)

    def __len__(self) -> int:
        return max(_PASSES * len(self.pairs) // self.slots, 1)

    def __getitem__(self, item: int) -> Sample:
        picks = (_pick(item * self.slots + slot, len(self.pairs)).item() for slot in range(self.slots))
        return self.objective.lay_out_pairs([self.pairs[pick] for pick in picks])


class _PackedPairs:
    def __init__(self, pairs: Pairs, objective: Objective) -> None:
        self.pairs, self.objective, self.most = pairs, objective, objective.seq_length // pairs.sizes.min() + 1
        self.fingerprint = digest(pairs.ids, pairs.sizes, objective, "packed")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, item: int) -> Sample:
        picks = _pick(item, len(self.pairs), self.most)
        fitting = np.searchsorted(self.pairs.sizes[picks].cumsum(), self.objective.seq_length, side="right")
        return self.objective.lay_out_pairs([self.pairs[pick] for pick in picks[: fitting or 1]], greedy=True)


class GLMDataset:
    """Draws from the text's items, followed by as many multitask entries as make up `ratio` of the whole.

    Of two multitask sets, sample j takes the second with the chance `fade(j)`.
    """

    collate = staticmethod(collate)

    def __init__(
        self,
        text: Items | None,
        multitask: Sequence[Items],
        ratio: float,
        samples: int,
        salt: int = 0,
        fade: Callable[[int], float] | None = None,
    ) -> None:
        self.text, self.multitask, self.salt, self.fade = text or (), multitask, salt, fade
        entries = len(multitask[0]) if multitask else 0
        if entries and text:
            entries = int(entries * (ratio * len(text) / (entries * (1 - ratio))))
        elif entries:
            entries = max(map(len, multitask))
        self.items = len(self.text) + entries
        if self.items > _MOST_ITEMS:
            raise InputError(f"the data has {self.items:,} rows and multitask entries, and the limit is 2^32")
        self._length = self.items * max(_PASSES, 1 + samples // self.items)
        self.fingerprint = digest(self.items, salt, *(part.fingerprint for part in (text, *multitask) if part))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        index = range(self._length)[index]
        item = _pick(index, self.items, salt=self.salt).item()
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


def _text(files: Sequence[TokenFile], split: str, wanted: Sequence[int], objective: Objective) -> list[Items | None]:
    splits = split_rows(files, split)
    for name, rows, samples in zip(SPLITS, splits, wanted, strict=True):
        if rows is not None and not rows and samples:
            raise InputError(
                f"--split {split} gives the {name} split none of the data's {sum(map(len, files))} rows of "
                f"{files[0].row_length} tokens: give it a larger share, or 0"
            )
    return [_Corrupted(rows, objective) if rows else None for rows in splits]


def _multitask(args: Namespace, objective: Objective, has_text: bool) -> list[list[Items]]:
    """Each split's multitask sets."""
    own_masks = args.unified_multitask_encoding or args.adaptive_multitask_encoding or objective.position_axes == 2
    folders = [read_pairs(folder, args.tokenizer, own_masks) for folder in args.multitask_data_path]
    packing: Callable[[Pairs, Objective], Items] = _PackedPairs if args.greedily_aggregate_multitask else _OnePairASlot
    train = [packing(pairs, objective) for pairs, _ in folders]
    valid = [packing(folders[-1][1], objective)] if folders[-1][1] else []
    return [train, valid, []] if has_text else [train, valid or train[-1:], valid or train[-1:]]


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | None,
    splits_string: str | None,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    length_per_sample: int | None,
    aggregated_samples_per_sequence: int = 1,
    args: Namespace | None = None,
) -> tuple[GLMDataset | None, ...]:
    """None for a split without data. The objective, the tokenizer and the multitask data come from `args`."""
    args, wanted = args or get_args(), train_valid_test_num_samples
    if not isinstance(tokenizer := args.tokenizer, GLMTokenizer):
        raise InputError("GLM's data needs --glm and a --tokenizer-type; for ids of your own, NullTokenizer")
    if not (data_prefix or args.multitask_data_path):
        raise InputError("there is no data: give --data-path or --multitask-data-path")
    objective = _objective(args, tokenizer, seq_length, aggregated_samples_per_sequence)
    if args.curriculum_learning:
        print_rank_0("warning: the curriculum cuts samples on the right, where GLM's scored tokens lie")

    text: list[Items | None] = [None] * len(SPLITS)
    if data_prefix:
        if length_per_sample is None:
            raise InputError("GLM's --data-path needs --length-per-sample")
        prefixes = logged(data_prefix, "opening token files")
        files = [TokenFile(str(prefix), length_per_sample, tokenizer.vocab_size) for prefix in prefixes]
        check_tokenizer([file.indexed for file in files if file.indexed is not None], tokenizer)
        text = _text(files, splits_string or "969,30,1", wanted, objective)
    multitask = _multitask(args, objective, bool(data_prefix)) if args.multitask_data_path else [[]] * len(SPLITS)

    salt = 0 if args.data_shuffle_seed is None else random.Random(args.data_shuffle_seed).randrange(2**32)
    fade = chance_of_second(args) if args.multitask_data_transform_steps else None
    options: list[dict[str, Any]] = [{"salt": salt, "fade": fade}, {}, {}]
    return tuple(
        GLMDataset(rows, pairs, args.multitask_ratio, samples or 0, **more) if rows or pairs else None
        for rows, pairs, samples, more in zip(text, multitask, wanted, options, strict=True)
    )
