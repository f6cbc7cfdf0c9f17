"""Blank infilling: from a row of text, or from prompts and answers, to a sample.."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megac import _C
from megac.errors import InputError
from megac.tokenizer.glm import SpecialIds

Sample: TypeAlias = dict[str, NDArray[np.int64]]
_RATIOS = ("gpt_prob", "sent_prob", "short_seq_prob", "single_span_prob", "mask_prob", "min_gmask_ratio")
_LONGEST_MEAN = 100


class Task(IntEnum):
    """A sample's `task_type`. The names are those of the logged losses."""

    bert = 0  # [MASK]
    gpt = 1  # [gMASK]
    multitask = 2
    sentence = 3  # [sMASK]


@dataclass(frozen=True)
class Objective:
    """Fields from `seq_length` on are named after their flags."""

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
    def of(cls, args: Any, **settings: Any) -> "Objective":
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
            if not 0 < (value := getattr(self, name)) <= _LONGEST_MEAN:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value}, expected a positive number up to {_LONGEST_MEAN}"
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
        slots, ends = self.aggregated_samples_per_sequence, np.bincount(np.fromiter(self.sentence_end_ids, int)) > 0
        chances = self.gpt_prob, self.sent_prob, self.short_seq_prob, self.single_span_prob
        sizes = self.mask_prob, self.average_block_length, self.min_gmask_ratio
        encoding = 2 if self.adaptive_multitask_encoding else int(self.unified_multitask_encoding)
        positions = self.position_axes, encoding, self.adaptive_multitask_encoding_length
        return self.ids, (slots, slots if self.aggregate_gpt_sample else 1), chances + sizes, positions, ends.tobytes()

    def corrupt(self, row: ArrayLike, number: int) -> Sample:
        """The sample made of a row of ids. Its number within its file decides every draw."""
        ids, rows = _int32(row), self._empty_rows()
        self.check_length("--length-per-sample", len(ids))
        task, slots = _C.glm_corrupt(self._settings, ids, number, rows)
        return self._sample(rows, task, slots)

    def lay_out_pairs(self, pairs: Sequence[tuple[ArrayLike, ArrayLike]], greedy: bool = False) -> Sample:
        """One (prompt, answer) a slot. Slots are of equal width, or if `greedy`, all but the last are tight."""
        rows, first, slots = self._empty_rows(), 0, []
        for number, (prompt, answer) in enumerate(pairs, 1):
            width = np.size(prompt) + np.size(answer) + 2 if greedy else self.seq_length // len(pairs)
            width = width if number < len(pairs) else self.seq_length - first
            slots.append(_C.glm_lay_out_pair(self._settings, _int32(prompt), _int32(answer), rows, first, width))
            first += width
        return self._sample(rows, Task.multitask, slots, with_widths=greedy)

    def _empty_rows(self) -> NDArray[np.int64]:
        return np.zeros((5, self.seq_length), np.int64)

    def _sample(
        self, rows: NDArray[np.int64], task: int, slots: list[tuple[int, int, int]], with_widths: bool = False
    ) -> Sample:
        table = np.array(slots, np.int64).T
        return {
            "text": rows[0],
            "target": rows[1],
            "loss_mask": rows[2],
            "position_id": rows[3] if self.position_axes == 1 else rows[3:],
            "attention_mask": table[:2] if with_widths else table[0],
            "task_type": np.array([task], np.int64),
            "slot_lengths": table[2],
        }


def _int32(ids: ArrayLike) -> NDArray[np.int32]:
    return np.ascontiguousarray(ids, np.int32)


def collate(samples: Sequence[Sample]) -> Sample:
    """Stacks samples. If their slots differ, `attention_mask` becomes [b, 2, slots], filled up with empty slots."""
    if len({sample["attention_mask"].shape for sample in samples}) > 1:
        most = max(len(sample["slot_lengths"]) for sample in samples)
        samples = [_with_slots(sample, most) for sample in samples]
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def _with_slots(sample: Sample, most: int) -> Sample:
    table, count = np.zeros((3, most), np.int64), len(sample["slot_lengths"])
    given = np.atleast_2d(sample["attention_mask"])
    table[1, :count] = len(sample["text"]) // count
    table[: len(given), :count] = given
    table[2, :count] = sample["slot_lengths"]
    return sample | {"attention_mask": table[:2], "slot_lengths": table[2]}
