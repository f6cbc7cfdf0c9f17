"""A linear layer's LoRA adapter: its attributes `lora_A`, `lora_B` and `lora`. csrc/ops/lora.h has the formula."""

from typing import Any, NamedTuple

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
