"""How a parameter is divided among the ranks of a tensor group."""

from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from megac.errors import InputError

Ranges: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Split:
    """Along `axis`, rank r holds the ranges `ranges[r]` of the whole tensor, end to end, then zeros up to `width`.

    Ranks may share their last `shared` entries with others. Those gradients are summed among the ranks that share.
    """

    axis: int
    ranges: tuple[Ranges, ...]
    width: int
    shared: int = 0

    @staticmethod
    def evenly(axis: int, parts: tuple[int, ...], ranks: int) -> "Split":
        """The axis is made of fused parts, and each rank takes its slice of every one."""
        for size in parts:
            if size % ranks:
                raise InputError(f"a width of {size} does not divide among {ranks} tensor-parallel ranks")
        starts = list(zip(accumulate(parts, initial=0), (size // ranks for size in parts), strict=False))
        ranges = tuple(tuple((at + r * each, at + (r + 1) * each) for at, each in starts) for r in range(ranks))
        return Split(axis, ranges, sum(parts) // ranks)

    @staticmethod
    def padded(rows: int, padded_rows: int, ranks: int) -> "Split":
        """Rows that are first padded, as a vocabulary's are."""
        each = -(-padded_rows // ranks)
        return Split(0, tuple(((min(r * each, rows), min((r + 1) * each, rows)),) for r in range(ranks)), each)

    @staticmethod
    def by_heads(heads: int, groups: int, head_size: int, ranks: int) -> "Split":
        """A fused QKV projection, whose rows are each group's queries, key and value."""
        group_rows = (heads // groups + 2) * head_size
        if groups % ranks == 0:
            return Split.evenly(0, (groups * group_rows,), ranks)
        if ranks % groups or heads % ranks:
            raise InputError(f"{heads} heads in {groups} groups do not divide among {ranks} tensor-parallel ranks")
        queries, shared = heads // ranks * head_size, 2 * head_size
        ranges = []
        for rank in range(ranks):
            group, turn = divmod(rank, ranks // groups)
            first, end = group * group_rows + turn * queries, (group + 1) * group_rows
            ranges.append(((first, first + queries), (end - shared, end)))
        return Split(0, tuple(ranges), queries + shared, shared)

    def held(self, rank: int) -> int:
        """How many of the rank's entries are not padding."""
        return sum(end - first for first, end in self.ranges[rank])

    def owned(self, rank: int) -> int:
        """How many of the rank's first entries no lower rank holds."""
        repeats = self.shared and rank and self.ranges[rank][-1] == self.ranges[rank - 1][-1]
        return self.held(rank) - (self.shared if repeats else 0)
