"""A tensor that is stored as a grid of chunks. It can be indexed and joined without reading anything."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from megac.checkpoint.tensor_files import Array
from megac.convert.architecture import Shape
from megac.core.dtypes import DType
from megac.errors import InputError


class Source(Protocol):
    """Stored elements, in row-major order."""

    def read(self, start: int, count: int) -> Array: ...


class Chunk(NamedTuple):
    offsets: Shape
    shape: Shape
    source: Source
    start: int = 0  # of its elements in the source

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Array:
        return self.source.read(self.start, self.size).reshape(self.shape)


@dataclass(frozen=True)
class Chunked:
    name: str  # for messages: the file and the key
    shape: Shape
    dtype: DType
    chunks: Sequence[Chunk]

    def checked(self) -> "Chunked":
        """Returns itself, having checked that the chunks cover it once."""
        cuts = [sorted({(c.offsets[axis], c.shape[axis]) for c in self.chunks}) for axis in range(len(self.shape))]
        is_cut_once = all(
            [*(start for start, _ in axis), end] == list(accumulate((size for _, size in axis), initial=0))
            for axis, end in zip(cuts, self.shape, strict=True)
        )
        counts = {len(self.chunks), len({chunk.offsets for chunk in self.chunks}), math.prod(map(len, cuts))}
        if not self.chunks or not is_cut_once or len(counts) > 1:
            raise InputError(f"{self.name}, of shape {list(self.shape)}, has chunks that overlap or leave a gap")
        return self

    def entries(self, limit: int) -> Iterator["Chunked"]:
        """Iterates over the first axis, which may be up to `limit` long."""
        if len(self.shape) < 2 or self.shape[0] > limit:
            raise InputError(f"{self.name}, of shape {list(self.shape)}, is not a stack of layers or of experts")
        entries = [list[Chunk]() for _ in range(self.shape[0])]
        for (first, *offsets), (count, *shape), source, start in self.chunks:
            for row in range(count):
                entries[first + row].append(Chunk(tuple(offsets), tuple(shape), source, start + row * math.prod(shape)))
        return (Chunked(self.name, self.shape[1:], self.dtype, chunks) for chunks in entries)

    def read(self, dtype: DType | None = None) -> Array:
        if len(self.chunks) == 1:
            return self.chunks[0].read().astype(dtype or self.dtype, copy=False)
        whole = np.empty(self.shape, dtype or self.dtype)
        for chunk in self.chunks:
            whole[tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.shape, strict=True))] = chunk.read()
        return whole


def concatenate(parts: Sequence[Chunked]) -> Chunked:
    """Joins tensors along their first axis."""
    first, rows, chunks = parts[0], 0, []
    for part in parts:
        if not part.shape or (part.shape[1:], part.dtype) != (first.shape[1:], first.dtype):
            raise InputError(f"{part.name} is {part.dtype} {list(part.shape)}, which does not fit the other parts")
        chunks += [chunk._replace(offsets=(rows + chunk.offsets[0], *chunk.offsets[1:])) for chunk in part.chunks]
        rows += part.shape[0]
    return Chunked(first.name, (rows, *first.shape[1:]), first.dtype, chunks)


class Flat:
    """Chunks that follow each other along their last axis, as one source. Each is read whole, to check its CRC."""

    def __init__(self, name: str, chunks: Iterable[Chunk]) -> None:
        self.name, self.chunks = name, sorted(chunks, key=lambda chunk: chunk.offsets[-1])
        self._starts = [chunk.offsets[-1] for chunk in self.chunks]

    def _overlaps(self, start: int, count: int) -> Iterator[tuple[Chunk, int, int]]:
        """Yields each chunk in the range, with the first of its elements that are in it and their number."""
        while count:
            chunk = self.chunks[bisect_right(self._starts, start) - 1]
            if not 0 <= (first := start - chunk.offsets[-1]) < chunk.size:
                raise InputError(f"{self.name} has no chunk with element {start}")
            yield chunk, first, (taken := min(count, chunk.size - first))
            start, count = start + taken, count - taken

    def peek(self, start: int, count: int) -> Array:
        """Reads only these elements, without a check."""
        return np.concatenate([c.source.read(c.start + first, n) for c, first, n in self._overlaps(start, count)])

    def read(self, start: int, count: int) -> Array:
        parts = [chunk.read().ravel()[first : first + n] for chunk, first, n in self._overlaps(start, count)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
