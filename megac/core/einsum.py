"""`einsum`, as batched GEMMs. The operands are contracted from left to right."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megac._C import Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labeled(NamedTuple):
    """A tensor with a label for each axis. The axes of `...` are labeled by digits, counting from its last."""

    tensor: Tensor
    labels: str

    def size(self, label: str) -> int:
        return self.tensor.size(self.labels.index(label))

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """Orders the axes as the groups list them, and makes each group one axis."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([math.prod(map(self.size, group)) for group in groups])

    def summed_to(self, needed: str) -> "_Labeled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = "".join(label for label in self.labels if label in needed)
        return _Labeled(self.tensor.sum(axes), kept) if axes else self


def _expand(term: str, ndim: int | None, broadcast_axes: int = 0) -> str:
    """Replaces `...` by its labels. `ndim` is an operand's, and None for the result."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: {term!r} is not made of letters and at most one '...'")
    before, dots, after = match.groups()
    count = broadcast_axes if ndim is None else ndim - len(before + after)
    if ndim is not None and (count < 0 or (count and not dots)):
        raise ValueError(f"einsum: {term!r} does not fit an operand of {ndim} axes")
    return before + "".join(map(str, reversed(range(count if dots else 0)))) + after


def _distinct(x: _Labeled, sizes: dict[str, int]) -> _Labeled:
    """Drops the axes that broadcast, and takes the diagonal where a label repeats."""
    for label, size in zip(x.labels, x.tensor.shape, strict=True):
        if size not in (1, sizes[label]) or size != x.size(label):
            raise ValueError(f"einsum: the axes labeled {label!r} have the sizes {size} and {sizes[label]}")
    labels = "".join(label for label in x.labels if x.size(label) == sizes[label])
    tensor, unique = x.tensor.reshape([sizes[label] for label in labels]), "".join(dict.fromkeys(labels))
    if unique != labels:
        grids = np.indices([sizes[label] for label in unique], sparse=True)
        tensor = tensor[tuple(grids[unique.index(label)] for label in labels)]
    return _Labeled(tensor, unique)


def _contract(a: _Labeled, b: _Labeled, needed: str) -> _Labeled:
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    shape = [*map(a.size, batch + rows), *map(b.size, columns)]
    return _Labeled((left @ right if inner else left * right).reshape(shape), "".join(batch + rows + columns))


def einsum(equation: str, *operands: Tensor) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise ValueError(f"einsum: {equation!r} has {len(terms)} operands, but {len(operands)} were given")
    parts = [_Labeled(x, _expand(term, x.ndim)) for term, x in zip(terms, operands, strict=True)]
    sizes: dict[str, int] = {}
    for x in parts:
        sizes |= {label: x.size(label) for label in x.labels if sizes.get(label, 1) == 1}
    if not arrow:
        output = "..." + "".join(sorted(label for label in sizes if inputs.count(label) == 1))
    output = _expand(output, None, sum(map(str.isdigit, sizes)))
    if len(set(output) & sizes.keys()) != len(output):
        raise ValueError(f"einsum: in {equation!r}, a label of the result repeats, or belongs to no operand")
    result, *rest = (_distinct(x, sizes) for x in parts)
    for number, x in enumerate(rest, 1):
        result = _contract(result, x, output + "".join(later.labels for later in rest[number:]))
    result = result.summed_to(output)
    return result.tensor.permute([result.labels.index(label) for label in output])
