"""A linear layer's LoRA adapter: its attributes `lora_A`, `lora_B` and `lora`. csrc/ops/lora.h has the formula."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import float32


class LoRA(NamedTuple):
    """The rows of this rank's weight are `groups` equal blocks. Each part is (first row, rows) of every block."""

    scale: float
    dropout: float
    site: int  # of its dropout masks
    groups: int
    parts: tuple[tuple[int, int], ...]

    def expand(self, b: Tensor, outputs: int) -> Tensor:
        """Returns the fp32 [outputs, parts * rank] whose product with A is the unscaled update of the whole weight."""
        rank, blocks, done = b.size(1), b.detach().float().view(self.groups, -1, b.size(1)), 0
        expanded = _C.full((self.groups, outputs // self.groups, len(self.parts), rank), 0, float32, b.device)
        for number, (first, rows) in enumerate(self.parts):
            expanded[:, first : first + rows, number] = blocks[:, done : done + rows]
            done += rows
        return expanded.view(outputs, -1)

    def merge(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Returns weight + scale * B A in fp32."""
        return weight.detach().float() + (self.scale * self.expand(b, len(weight))) @ a.detach().float()


def effective_weight(linear: Any) -> Tensor:
    """The matrix that a linear layer multiplies by in eval mode."""
    weight: Tensor = linear.weight
    return weight if linear.lora is None else linear.lora.merge(weight, linear.lora_A, linear.lora_B).to(weight.dtype)


def adapter_row_parts(linear: Any) -> Iterator[tuple[Tensor, NDArray[np.int_]]]:
    """If a layer's adapter has several parts, yields A and B, each with the part of every row of its full matrix."""
    lora = getattr(linear, "lora", None)
    if not isinstance(lora, LoRA) or len(lora.parts) < 2:
        return
    numbers, b = np.arange(len(lora.parts)), linear.lora_B
    local = np.tile(np.repeat(numbers, [rows for _, rows in lora.parts]), lora.groups)
    whole = np.empty(b.whole_shape[0], int)
    for ranges in b.split.ranges if b.split else [[(0, len(whole))]]:
        whole[np.concatenate([np.arange(*span) for span in ranges])] = local
    yield linear.lora_A, np.repeat(numbers, b.whole_shape[1])
    yield b, whole
