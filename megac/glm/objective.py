"""GLM's blank infilling: training samples, their attention mask and loss, and prompts laid out the same way.

A sample is one or more slots side by side. A slot holds Part A, the text with blanks, which attends in both directions;
then Part B, the removed spans, which is causal; then padding. Its separator is the length of Part A.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megac import _C
from megac._C import GLMRow, Tensor, where
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.errors import InputError
from megac.tokenizer.glm import GLMTokenizer, SpecialIds

Sample: TypeAlias = dict[str, NDArray[np.int64]]
_RATIOS = ("gpt_prob", "sent_prob", "short_seq_prob", "single_span_prob", "mask_prob", "min_gmask_ratio")
_MAX_MEAN_LENGTH = 100
MIN_EPOCHS = 200  # as in GLM-130B, a dataset of n items has a length of at least this many times n


class Task(IntEnum):
    """A sample's `task_type`. The names are those of the logged losses."""

    bert = _C.GLMTask.SPANS  # [MASK]
    gpt = _C.GLMTask.SUFFIX  # [gMASK]
    multitask = _C.GLMTask.PAIRS
    sentence = _C.GLMTask.SENTENCES  # [sMASK]


@dataclass(frozen=True)
class Objective:
    """Fields from `seq_length` on are named after their flags. A dataset's fingerprint hashes this class's repr, so
    renaming a field would make old checkpoints look as if their data had changed."""

    ids: SpecialIds
    seq_length: int
    aggregated_samples_per_sequence: int = 1
    aggregate_gpt_sample: bool = False
    gpt_prob: float = 0.0
    sent_prob: float = 0.0
    short_seq_prob: float = 0.1
    single_span_prob: float = 0.02
    mask_prob: float = 0.15
    average_block_length: float = 3
    min_gmask_ratio: float = 0.2
    unified_multitask_encoding: bool = False
    adaptive_multitask_encoding: bool = False
    adaptive_multitask_encoding_length: float = 5.0
    position_axes: int = 1
    sentence_end_ids: Collection[int] = ()

    @classmethod
    def from_args(cls, args: Any, **settings: Any) -> "Objective":
        """Takes from the flags whatever `settings` leaves out."""
        flags = {field.name: getattr(args, field.name) for field in fields(cls) if hasattr(args, field.name)}
        return cls(**flags | settings)

    def __post_init__(self) -> None:
        for name in _RATIOS:
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise InputError(f"--{name.replace('_', '-')} is {value}, expected a number from 0 to 1")
        if self.gpt_prob + self.sent_prob > 1 + 1e-9:
            raise InputError(f"--gpt-prob {self.gpt_prob} and --sent-prob {self.sent_prob} add up to more than 1")
        for name in ("average_block_length", "adaptive_multitask_encoding_length"):
            if not 0 < (value := getattr(self, name)) <= _MAX_MEAN_LENGTH:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value}, expected a positive number up to {_MAX_MEAN_LENGTH}"
                )
        self.check_length("--seq-length", self.seq_length, shortest=2)

    def check_length(self, name: str, length: int, shortest: int = 1) -> None:
        slots = self.aggregated_samples_per_sequence
        if slots < 1 or length % slots or length < shortest * slots:
            raise InputError(
                f"{name} {length} does not divide into --aggregated-samples-per-sequence {slots} equal slots "
                f"of {shortest} or more tokens"
            )

    @cached_property
    def _settings(self) -> tuple[object, ...]:
        """The fields of mg_glm_objective, as csrc/python/glm.c unpacks them."""
        slots, ends = self.aggregated_samples_per_sequence, np.bincount(np.fromiter(self.sentence_end_ids, int)) > 0
        probabilities = self.gpt_prob, self.sent_prob, self.short_seq_prob, self.single_span_prob
        sizes = self.mask_prob, self.average_block_length, self.min_gmask_ratio
        encoding = _C.GLMEncoding.UNIFIED if self.unified_multitask_encoding else _C.GLMEncoding.COUNTING
        if self.adaptive_multitask_encoding:
            encoding = _C.GLMEncoding.ADAPTIVE
        positions = self.position_axes, encoding, self.adaptive_multitask_encoding_length
        return (
            self.ids,
            (slots, slots if self.aggregate_gpt_sample else 1),
            probabilities + sizes,
            positions,
            ends.tobytes(),
        )

    def corrupt(self, row: ArrayLike, number: int) -> Sample:
        """Makes a sample from a row of ids. The row's number within its file seeds every random choice."""
        ids, rows = _int32(row), self._empty_rows()
        self.check_length("--length-per-sample", len(ids))
        task, slots = _C.glm_corrupt(self._settings, ids, number, rows)
        return self._sample(rows, task, slots)

    def lay_out_pairs(self, pairs: Sequence[tuple[ArrayLike, ArrayLike]], greedy: bool = False) -> Sample:
        """Puts each (prompt, answer) in a slot. Slots have equal widths, or if `greedy`, only the last has padding."""
        rows, first, slots = self._empty_rows(), 0, []
        for number, (prompt, answer) in enumerate(pairs, 1):
            width = np.size(prompt) + np.size(answer) + 2 if greedy else self.seq_length // len(pairs)
            width = width if number < len(pairs) else self.seq_length - first
            slots.append(_C.glm_lay_out_pair(self._settings, _int32(prompt), _int32(answer), rows, first, width))
            first += width
        return self._sample(rows, Task.multitask, slots, with_widths=greedy)

    def _empty_rows(self) -> NDArray[np.int64]:
        return np.zeros((len(GLMRow), self.seq_length), np.int64)

    def _sample(
        self, rows: NDArray[np.int64], task: int, slots: list[tuple[int, int, int]], with_widths: bool = False
    ) -> Sample:
        table = np.array(slots, np.int64).T
        return {
            "text": rows[GLMRow.TEXT],
            "target": rows[GLMRow.TARGET],
            "loss_mask": rows[GLMRow.LOSS_MASK],
            "position_id": rows[GLMRow.POSITION] if self.position_axes == 1 else rows[GLMRow.POSITION :],
            "attention_mask": table[:2] if with_widths else table[0],
            "task_type": np.array([task], np.int64),
            "slot_lengths": table[2],
        }


def _int32(ids: ArrayLike) -> NDArray[np.int32]:
    return np.ascontiguousarray(ids, np.int32)


def draw_items(index: int, items: int, count: int = 1, salt: int = 0) -> NDArray[np.int64]:
    """Returns `count` random numbers below `items`, as GLM-130B draws them for the sample with this index."""
    drawn = np.empty(count, np.int64)
    _C.glm_draw_items(index, salt, items, drawn)
    return drawn


def collate(samples: Sequence[Sample]) -> Sample:
    """Stacks samples. If their slots differ, `attention_mask` becomes [b, 2, slots], padded with empty slots."""
    if len({sample["attention_mask"].shape for sample in samples}) > 1:
        num_slots = max(len(sample["slot_lengths"]) for sample in samples)
        samples = [_with_slots(sample, num_slots) for sample in samples]
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def _with_slots(sample: Sample, num_slots: int) -> Sample:
    table, count = np.zeros((3, num_slots), np.int64), len(sample["slot_lengths"])
    given = np.atleast_2d(sample["attention_mask"])
    table[1, :count] = len(sample["text"]) // count
    table[: len(given), :count] = given
    table[2, :count] = sample["slot_lengths"]
    return sample | {"attention_mask": table[:2], "slot_lengths": table[2]}


def build_mask_matrix(separator: Any, batch_size: int, seq_length: int, lengths: Any = None) -> AttentionMask:
    """Within a slot, column i attends to column j if j < separator or j <= i, and to no other slot.

    `separator` is [b] for one slot a sample, [b, slots] for slots of equal width, or [b, 2, slots] with the widths
    below the separators. With `lengths`, one for each separator, the rest of a slot is padding, which is dropped.
    """
    table = np.asarray(separator)
    if not (table.ndim in (1, 2) or table.shape[1:-1] == (2,)) or len(table) != batch_size or not table.size:
        raise ValueError(
            f"build_mask_matrix: the separators have shape {list(table.shape)}, "
            f"expected [{batch_size}], [{batch_size}, slots] or [{batch_size}, 2, slots]"
        )
    if table.ndim == 3:
        separators, widths = table[:, 0], table[:, 1]
    else:
        separators = table.reshape(batch_size, -1)
        if seq_length % separators.shape[1]:
            raise ValueError(f"build_mask_matrix: {seq_length} columns do not divide into {separators.shape[1]} slots")
        widths = np.full(separators.shape, seq_length // separators.shape[1])
    kept = widths if lengths is None else np.asarray(lengths)
    if kept.shape not in (widths.shape, table.shape[:1] if widths.size == batch_size else None):
        raise ValueError(f"build_mask_matrix: the lengths have shape {list(kept.shape)}, expected {list(widths.shape)}")
    lo, hi, keep = _C.glm_mask(np.stack([separators, widths, kept.reshape(widths.shape)], axis=1), seq_length)
    return AttentionMask(batch_size, seq_length, lo, hi, None if lengths is None else keep)


def masked_loss(losses: Tensor, loss_mask: Any, task_type: Any = None) -> tuple[Tensor, dict[str, Any]]:
    """Returns the mean of the losses [b, s] that the mask selects, or 0 for none, and the (sum, count) pairs to log.

    A task's pair sums the means of its samples. A sample or micro-batch with no selected token is not counted.
    """
    weights = as_tensor(loss_mask).float()
    sums, tokens = (where(weights != 0, losses.float(), 0) * weights).sum(1), weights.sum(1)
    loss = sums.sum() / _one_if_zero(tokens.sum())
    report = {"lm loss": (loss, (tokens.sum() > 0).float())}
    if task_type is not None:
        tasks, means = as_tensor(task_type).view(-1), sums.detach() / _one_if_zero(tokens)
        for task in map(Task, sorted(set(tasks.tolist()))):
            counted = where(tasks == task.value, (tokens > 0).float(), 0)
            report[f"{task.name} loss"] = (means * counted).sum(), counted.sum()
    return loss, report


def _one_if_zero(count: Tensor) -> Tensor:
    return where(count > 0, count, 1)


@dataclass(frozen=True)
class Blank:
    """One blank to fill: prefill `tokens`, whose first `separator` are Part A, and decode up to a stop id."""

    tokens: list[int]  # the prompt, then sop
    index: int  # of the blank's mask token
    stop_ids: tuple[int, int]
    is_suffix: bool  # [gMASK]

    @property
    def separator(self) -> int:
        return len(self.tokens) - 1

    def positions(self, length: int, axes: int = 1) -> NDArray[np.int64]:
        """Position ids of the first `length` tokens, generated ones included: [length], or [2, length] for 2-D."""
        columns = np.arange(length)
        repeated = np.where(columns < self.separator, columns, self.index)
        if axes == 2:
            return np.stack([repeated, np.maximum(columns - self.separator + 1, 0)])
        return columns if self.is_suffix else repeated

    def filled(self, generated: Sequence[int]) -> list[int]:
        """The prompt with these tokens, which hold no stop id, in place of the mask."""
        return [*self.tokens[: self.index], *generated, *self.tokens[self.index + 1 : -1]]


def next_blank(
    prompt: Sequence[int], tokenizer: GLMTokenizer, mask_id: int | None = None, start: int = 0
) -> Blank | None:
    """Returns the first blank of a new prompt, or None. For the later blanks, pass `blank.filled(...)` and
    `blank.tokens[blank.index]`; each needs a new prefill, since Part A has changed. Masks before `start` are skipped,
    so that a mask which the model generated is not filled in turn.

    A prompt without a mask gets [gMASK], and one that does not end in a mask gets the end-of-text token. One kind
    of mask is filled: [MASK] if there is any, else [sMASK], else [gMASK].
    """
    ids, tokens = tokenizer.ids, list(prompt)
    if mask_id is None:
        mask_ids = ids.mask, ids.smask, ids.gmask
        mask_id = next((each for each in mask_ids if each in tokens), ids.gmask)
        if mask_id not in tokens or tokens[-1] not in mask_ids:
            tokens.append(tokenizer.eod if mask_id in tokens else mask_id)
    if mask_id not in tokens[start:]:
        return None
    return Blank([*tokens, ids.sop], tokens.index(mask_id, start), (ids.eop, tokenizer.eod), mask_id == ids.gmask)
