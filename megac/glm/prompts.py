"""Laying out a prompt for blank filling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megac.tokenizer.glm import GLMTokenizer


@dataclass(frozen=True)
class Blank:
    """One blank to fill. Feed `tokens`, of which the first `separator` see each other, and decode up to a stop id."""

    tokens: list[int]  # the prompt, then sop
    index: int  # of the blank's mask token
    stop_ids: tuple[int, int]
    is_suffix: bool  # [gMASK]

    @property
    def separator(self) -> int:
        return len(self.tokens) - 1

    def positions(self, length: int, axes: int = 1) -> NDArray[np.int64]:
        """Of the first `length` tokens, generated ones included: [length], or with two axes [2, length]."""
        columns = np.arange(length)
        held = np.where(columns < self.separator, columns, self.index)
        if axes == 2:
            return np.stack([held, np.maximum(columns - self.separator + 1, 0)])
        return columns if self.is_suffix else held

    def filled(self, generated: Sequence[int]) -> list[int]:
        """The prompt with these tokens, less any stop id, in the mask's place."""
        return [*self.tokens[: self.index], *generated, *self.tokens[self.index + 1 : -1]]


def next_blank(
    prompt: Sequence[int], tokenizer: GLMTokenizer, mask_id: int | None = None, start: int = 0
) -> Blank | None:
    """The first blank of a new prompt. For the later ones pass `blank.filled(...)` and `blank.tokens[blank.index]`,
    until there is none; each needs a fresh cache, since Part A has changed. Masks before `start` are passed
    over, so that one which the model wrote is no new blank.

    A prompt without a mask gets [gMASK], and one that does not end in a mask gets the end-of-text token. One kind
    of mask is filled: [MASK] if there is any, else [sMASK], else [gMASK].
    """
    ids, tokens = tokenizer.ids, list(prompt)
    if mask_id is None:
        kinds = ids.mask, ids.smask, ids.gmask
        mask_id = next((kind for kind in kinds if kind in tokens), ids.gmask)
        if mask_id not in tokens or tokens[-1] not in kinds:
            tokens.append(tokenizer.eod if mask_id in tokens else mask_id)
    if mask_id not in tokens[start:]:
        return None
    return Blank([*tokens, ids.sop], tokens.index(mask_id, start), (ids.eop, tokenizer.eod), mask_id == ids.gmask)
