"""How a parameter is sharded among the ranks of its shard group, which by default are the tensor-parallel ranks.

Stored pickles of parameters name this module and the fields of Split, so neither can change.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from megac.errors import InputError

Ranges: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Split:
    """Along `axis`, rank r's shard is the ranges `ranges[r]` of the full tensor, concatenated and padded to `width`.

    Several ranks may hold the same last `shared` entries, as they do a KV head under GQA with fewer groups than ranks.
    The gradients of those entries are all-reduced among them.
    """

    axis: int
    ranges: tuple[Ranges, ...]
    width: int
    shared: int = 0

    @staticmethod
    def evenly(axis: int, parts: tuple[int, ...], ranks: int) -> "Split":
        """For an axis made of fused parts of the given sizes. Each rank gets an equal slice of every part."""
        for size in parts:
            if size % ranks:
                raise InputError(f"a width of {size} does not divide among {ranks} tensor-parallel ranks")
        starts = list(zip(accumulate(parts, initial=0), (size // ranks for size in parts), strict=False))
        ranges = tuple(tuple((at + r * step, at + (r + 1) * step) for at, step in starts) for r in range(ranks))
        return Split(axis, ranges, sum(parts) // ranks)

    @staticmethod
    def padded(rows: int, padded_rows: int, ranks: int) -> "Split":
        """For rows that are padded before they are sharded, as the vocabulary is."""
        width = -(-padded_rows // ranks)
        return Split(0, tuple(((min(r * width, rows), min((r + 1) * width, rows)),) for r in range(ranks)), width)

    @staticmethod
    def by_heads(heads: int, groups: int, head_size: int, ranks: int, gated: bool = False) -> "Split":
        """For a fused QKV projection, whose rows are each query group's queries, their gates if any, key and value."""
        query_rows, parts = heads // groups * head_size, 1 + gated
        group_rows = parts * query_rows + 2 * head_size
        if groups % ranks == 0:
            return Split.evenly(0, (groups * group_rows,), ranks)
        if ranks % groups or heads % ranks:
            raise InputError(f"{heads} heads in {groups} groups do not divide among {ranks} tensor-parallel ranks")
        queries, shared = heads // ranks * head_size, 2 * head_size
        ranges = []
        for rank in range(ranks):
            group, rank_in_group = divmod(rank, ranks // groups)
            start, end = group * group_rows + rank_in_group * queries, (group + 1) * group_rows
            own = ((at, at + queries) for at in (start, start + query_rows)[:parts])
            ranges.append((*own, (end - shared, end)))
        return Split(0, tuple(ranges), parts * queries + shared, shared)

    @property
    def is_whole(self) -> bool:
        """Whether one rank holds every entry, in its place."""
        return len(self.ranges) == 1 and list(self.ranges[0]) == sorted(self.ranges[0])

    def unpadded_width(self, rank: int) -> int:
        return sum(end - start for start, end in self.ranges[rank])

    def unique_width(self, rank: int) -> int:
        """How many of the rank's leading entries are neither padding nor held by a lower rank too."""
        is_duplicate = self.shared and rank and self.ranges[rank][-1] == self.ranges[rank - 1][-1]
        return self.unpadded_width(rank) - (self.shared if is_duplicate else 0)
