"""The datasets of --sft: conversations, shuffled in each epoch and packed into samples.

A conversation of n tokens takes n - 1 columns, since its last token is only a label. So no label crosses into the next
conversation. Attention, positions and Mamba's state restart at each, and the rest of a sample is padding.
"""

import math
import sys
from argparse import Namespace
from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.core.functional import IGNORED_LABEL
from megac.data.blending import SPLITS, Blend, BlendedDataset, normalize, parse_split
from megac.data.conversations import ConversationEncoder, ConversationFile
from megac.data.gpt_dataset import GPTDatasetConfig, config_from_args
from megac.data.index_cache import digest
from megac.data.progress import Progress
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.tokenizer import Tokenizer

__all__ = ["SFTDataset", "build_sft_datasets"]

_OPEN_SAMPLES = 64
_SHOWN_RUNS, _SHOWN_CHARACTERS = 12, 200


class SplitPart:
    """The lines of a file that belong to a split, cut to the sequence length.

    `numbers` are the conversations that still have a trained token, and `columns` what each takes of a sample. With
    `is_prepacked`, as for Megatron's SFTTokenizer, it is a whole line that is cut, to `length` tokens.
    """

    def __init__(self, file: ConversationFile, interval: tuple[float, float], length: int, is_prepacked: bool) -> None:
        line_starts = np.flatnonzero(np.diff(file.lines, prepend=0, append=0))
        first, end = (line_starts[round(edge * (len(line_starts) - 1))] for edge in interval)
        lengths, lines = file.lengths[first:end], file.lines[first:end]
        room = np.full(len(lengths), length + 1)
        if is_prepacked:
            starts = lengths.cumsum() - lengths
            room = np.maximum(length - (starts - starts[lines.searchsorted(lines)]), 0)
        kept = np.minimum(lengths, room)
        is_used = file.first_trained[first:end] < kept
        self.file, self.numbers, self.columns = file, first + np.flatnonzero(is_used), kept[is_used] - 1
        self.total, self.cut_tokens = len(lengths), int((lengths - kept * is_used).sum())
        self.cut_lines = lines[is_used & (kept < lengths)]
        self.dropped_lines = lines[~is_used]
        self.fingerprint = digest(file.fingerprint, int(first), int(end), length, is_prepacked)

    def get(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        ids, mask = self.file.get(self.numbers[index])
        return ids[: self.columns[index] + 1], mask[: self.columns[index] + 1]

    def summary(self) -> str:
        def counted(lines: NDArray[Any], what: str) -> str:
            return f"{len(lines):,} {what}" + (f" (the first in line {lines[0]})" if len(lines) else "")

        return (
            f"{self.total:,} conversations of {self.file.path}, {(self.columns + 1).sum():,} tokens; "
            f"{counted(self.cut_lines, 'cut')} and {counted(self.dropped_lines, 'left out')} "
            f"for --seq-length, which loses {self.cut_tokens:,} tokens"
        )


def _pack(sizes: list[int], length: int) -> NDArray[np.int64]:
    """Gives each size the number of its sample: the fullest with room for it, among a few that are still open."""
    open_samples: list[tuple[int, int]] = []  # the free columns, and the number
    samples, count = np.empty(len(sizes), np.int64), 0
    for at, size in enumerate(sizes):
        if (best := bisect_left(open_samples, (size, 0))) < len(open_samples):
            free, samples[at] = chosen = open_samples.pop(best)
            insort(open_samples, (free - size, chosen[1]))
        else:
            samples[at], count = count, count + 1
            insort(open_samples, (length - size, count - 1))
            del open_samples[:-_OPEN_SAMPLES]
    return samples


class SFTDataset:
    """At least `num_samples` samples, in whole epochs. None is one epoch. More samples never change the earlier ones.

    With `is_prepacked`, each line is a sample, and they stay in order.
    """

    def __init__(
        self, parts: Sequence[SplitPart], num_samples: int | None, config: GPTDatasetConfig, is_prepacked: bool = False
    ) -> None:
        self.parts, self.length = parts, config.sequence_length
        self._part_starts = np.cumsum([0, *(len(part.numbers) for part in parts)])
        columns, random = np.concatenate([part.columns for part in parts]), np.random.RandomState(config.random_seed)
        orders, sizes, count = [], [], 0  # for each epoch: the conversations in order, and how many each sample has
        progress = Progress("packing conversations", num_samples or 1)
        while count < (num_samples or 1):
            progress.report(count)
            if is_prepacked:
                orders.append(np.arange(len(columns)))
                lines = (part.file.lines[part.numbers] for part in parts)
                sizes.append(np.concatenate([np.unique(each, return_counts=True)[1] for each in lines]))
            else:
                order = random.permutation(len(columns))
                samples = _pack(columns[order].tolist(), self.length)
                orders.append(order[samples.argsort(kind="stable")])
                sizes.append(np.bincount(samples))
            count += len(sizes[-1])
        self._order, self._starts = np.concatenate(orders), np.concatenate([[0], *sizes]).cumsum()
        self.samples_per_epoch = len(sizes[0])
        self.fill = columns.sum() / (self.samples_per_epoch * self.length)
        self.fingerprint = digest("sft", config.random_seed, *(part.fingerprint for part in parts))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def conversations(self, index: int) -> list[tuple[SplitPart, int]]:
        """Those of a sample, each as its part and its index there."""
        index = range(len(self))[index]
        numbers = self._order[self._starts[index] : self._starts[index + 1]]
        parts = self._part_starts.searchsorted(numbers, "right") - 1
        return [(self.parts[part], n - self._part_starts[part]) for part, n in zip(parts, numbers, strict=True)]

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        """`attention_mask` is False for padding. `document_starts` has the first column that each token attends to."""
        tokens, labels = np.zeros(self.length, np.int64), np.full(self.length, IGNORED_LABEL)
        columns, starts, used = np.arange(self.length), np.arange(self.length), 0
        for part, number in self.conversations(index):
            ids, mask = part.get(number)
            place = slice(used, used + len(ids) - 1)
            tokens[place], labels[place], starts[place] = ids[:-1], np.where(mask, ids, IGNORED_LABEL)[1:], used
            used = place.stop
        return {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": (labels != IGNORED_LABEL).astype(np.float32),
            "position_ids": columns - starts,
            "document_starts": starts,
            "attention_mask": columns < used,
        }


def _show_first_conversation(dataset: SFTDataset, tokenizer: Tokenizer) -> None:
    part, number = dataset.conversations(0)[0]
    ids, mask = part.get(number)
    where = f"{part.file.path}, line {part.file.lines[part.numbers[number]]}"
    lines = [f"> {where}, as the model reads it; the loss covers {mask.sum()} of its {len(ids)} tokens:"]
    for is_trained, run in groupby(range(len(ids)), mask.item):
        text, half = tokenizer.detokenize(ids[list(run)]), _SHOWN_CHARACTERS // 2
        shown = repr(text) if len(text) <= 2 * half else f"{text[:half]!r} ... {text[-half:]!r}"
        lines.append(f"    {'trained' if is_trained else 'masked '} {shown}")
    shown, encoding = "\n".join(lines[: _SHOWN_RUNS + 1]), sys.stdout.encoding or "utf-8"
    print_rank_0(
        shown.encode(encoding, "backslashreplace").decode(encoding) + "\n    ..." * (len(lines) > _SHOWN_RUNS + 1)
    )


def _build_split(
    split: str, parts: list[SplitPart], blend: Blend, size: int | None, config: GPTDatasetConfig, is_prepacked: bool
) -> SFTDataset | BlendedDataset | None:
    """Without weights, or for one epoch, the files' conversations are shuffled together."""
    for part in parts:
        if not len(part.numbers) and size == 0:
            return None
        if not part.total:
            raise InputError(f"the {split} split of {part.file.path} gets no line; change --split {config.split!r}")
        if not len(part.numbers):
            raise InputError(
                f"no conversation in the {split} split of {part.file.path} has a token to train on within "
                f"--seq-length {config.sequence_length}"
            )
        print_rank_0(f"> {split}: {part.summary()}")
    result: SFTDataset | BlendedDataset
    if len(parts) > 1 and blend.weights and size:
        result = BlendedDataset([], blend.weights, sum(math.ceil(size * weight) for weight in normalize(blend.weights)))
        for part, count in zip(parts, result.sample_counts.tolist(), strict=True):
            result.datasets.append(SFTDataset([part], count, config, is_prepacked))
        datasets = result.datasets
    else:
        datasets = [result := SFTDataset(parts, size, config, is_prepacked)]
    if split == "train":
        for dataset in datasets:
            files = ", ".join(part.file.path for part in dataset.parts)
            print_rank_0(
                f"> an epoch of {files} is about {dataset.samples_per_epoch:,} samples, {dataset.fill:.0%} full"
            )
        _show_first_conversation(datasets[0], config.tokenizer)
    return result


def build_sft_datasets(
    args: Namespace, sizes: Sequence[int | None], config: GPTDatasetConfig | None = None
) -> list[Any]:
    """Returns the train, valid and test datasets that the flags describe, with None for a split that has no data.
    `sizes` are the samples wanted of each. Every file is checked whole, and building needs no other rank."""
    config, is_prepacked = config or config_from_args(args, args.tokenizer), args.tokenizer_type == "SFTTokenizer"
    prompt_format = args.sft_tokenizer_prompt_format if is_prepacked else None
    encoder = ConversationEncoder(config.tokenizer, args.sft_train_on == "all", prompt_format)
    blends = config.blend_per_split or [config.blend] * len(SPLITS)
    intervals = parse_split(config.split or args.split) if config.blend else [(0.0, 1.0)] * len(SPLITS)
    paths = dict.fromkeys(path for blend in blends if blend for path in blend.prefixes)
    files = {path: ConversationFile(path, encoder, config.path_to_cache) for path in paths}
    datasets: list[Any] = [None] * len(SPLITS)
    for number, (split, blend, interval, size) in enumerate(zip(SPLITS, blends, intervals, sizes, strict=True)):
        if blend and interval:
            parts = [SplitPart(files[path], interval, config.sequence_length, is_prepacked) for path in blend.prefixes]
            datasets[number] = _build_split(split, parts, blend, size, config, is_prepacked)
    return datasets
