"""The order of a pipeline rank's passes, 1F1B or interleaved when it holds several chunks, and of its transfers."""

from functools import lru_cache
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


class Turns(NamedTuple):
    """Of one pass, in the one order in which all ranks start their transfers. None where it has no such transfer."""

    receive: int | None
    send: int | None
    end: int  # this rank's sends with earlier turns start before the pass computes


@lru_cache(maxsize=4)
def _start_times(ranks: int, chunks: int, micro_batches: int, with_backward: bool) -> list[dict[Pass, int]]:
    """For each rank, when its passes would start if forward took 1, backward 2, and sending no time."""
    left = [passes(rank, ranks, chunks, micro_batches, with_backward)[::-1] for rank in range(ranks)]
    starts: list[dict[Pass, int]] = [{} for _ in range(ranks)]
    clocks, may_go_on = [0] * ranks, set(range(ranks))
    while may_go_on:
        rank = may_go_on.pop()
        while left[rank]:
            one = left[rank][-1]
            if sender := _neighbor(rank, one, -1, ranks, chunks):
                if (began := starts[sender[0]].get(sender[1])) is None:
                    break
                clocks[rank] = max(clocks[rank], began + _duration(one))
            starts[rank][left[rank].pop()] = clocks[rank]
            clocks[rank] += _duration(one)
            may_go_on.add((rank + (1 if one.is_forward else -1)) % ranks)
    return starts


def _duration(one: Pass) -> int:
    """Any lengths are safe, but the further from the true ones, the longer an interleaved pipeline holds its sends."""
    return 1 if one.is_forward else 2


def _neighbor(rank: int, one: Pass, steps: int, ranks: int, chunks: int) -> tuple[int, Pass] | None:
    """The rank and the pass that take this one's result, or with `steps` -1, that give its input."""
    chunk, other = divmod(one.chunk * ranks + rank + (steps if one.is_forward else -steps), ranks)
    return (other, Pass(one.is_forward, chunk, one.micro_batch)) if 0 <= chunk < chunks else None


@lru_cache(maxsize=16)
def turns(rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True) -> tuple[Turns, ...]:
    """For each of the rank's passes. A transfer's turn follows the time at which its receiver would need it.

    A transfer that has started then depends only on earlier ones, never on what its own rank does next. So a rank may
    wait for it at any moment, as cudaFree and a kernel's first launch do, and transfers may run one at a time.
    """
    starts = _start_times(ranks, chunks, micro_batches, with_backward)

    def turn(receiver: int, one: Pass) -> int:
        return (2 * starts[receiver][one] + one.is_forward) * ranks + receiver

    return tuple(
        Turns(
            receive=turn(rank, one) if _neighbor(rank, one, -1, ranks, chunks) else None,
            send=turn(*receiver) if (receiver := _neighbor(rank, one, 1, ranks, chunks)) else None,
            end=2 * (start + _duration(one)) * ranks,
        )
        for one, start in starts[rank].items()
    )
