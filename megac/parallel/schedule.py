"""The order in which a pipeline rank runs its passes: 1F1B, or interleaved when it holds several chunks."""

from typing import NamedTuple


class Pass(NamedTuple):
    is_forward: bool
    chunk: int
    micro_batch: int


def round_size(micro_batches: int, ranks: int) -> int:
    """How many micro-batches go through one chunk before the next has its turn. Equal rounds cannot deadlock."""
    return next((n for n in range(ranks, micro_batches) if micro_batches % n == 0), micro_batches)


def passes(rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True) -> list[Pass]:
    each = round_size(micro_batches, ranks)
    order = [(chunk, at + i) for at in range(0, micro_batches, each) for chunk in range(chunks) for i in range(each)]
    forward = [Pass(True, chunk, number) for chunk, number in order]
    if not with_backward:
        return forward
    backward = [Pass(False, chunks - 1 - chunk, number) for chunk, number in order]
    later_ranks = ranks - rank - 1
    warm_up = min(later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * each, len(order))
    steady = [one for pair in zip(forward[warm_up:], backward, strict=False) for one in pair]
    return forward[:warm_up] + steady + backward[len(order) - warm_up :]


def sends_in_flight(micro_batches: int, ranks: int, chunks: int) -> int:
    """A rank waits for a send once this many later ones have started on its link.

    What the last rank sends round to the first is not received until that has finished its round.
    """
    return 2 + (max(round_size(micro_batches, ranks) - ranks, 0) if chunks > 1 else 0)
