"""The order of a pipeline's passes, played out on paper."""

import itertools
from collections import Counter

import pytest

from megac.parallel.schedule import passes, sends_in_flight


def program(rank, ranks, chunks, count, with_backward):
    """The rank's steps as (what it waits for, what it then has done)."""
    counts = Counter()
    for is_forward, chunk, number in passes(rank, ranks, chunks, count, with_backward):
        stage, way = chunk * ranks + rank, 1 if is_forward else -1
        if 0 <= stage - way < ranks * chunks:
            link = way, (rank - way) % ranks
            counts["in", link] += 1
            yield ("sent", link, counts["in", link], stage, number), ("received", link, counts["in", link])
        if 0 <= stage + way < ranks * chunks:
            link = way, rank
            counts["out", link] += 1
            yield None, ("sent", link, counts["out", link], stage + way, number)
            if (oldest := counts["out", link] - sends_in_flight(count, ranks, chunks)) > 0:
                yield ("received", link, oldest), None


@pytest.mark.parametrize("ranks", range(2, 7))
def test_each_message_meets_its_receiver_and_nothing_deadlocks(ranks):
    """Pitfall 30, where a send ends only once it is received."""
    for shape in itertools.product((1, 2, 3), range(1, 14), (False, True)):
        programs, done = [list(program(rank, ranks, *shape))[::-1] for rank in range(ranks)], {None}
        while ready := [steps for steps in programs if steps and steps[-1][0] in done]:
            done.update(steps.pop()[1] for steps in ready)
        assert not any(programs), shape


@pytest.mark.parametrize("rank", range(4))
def test_1f1b_keeps_no_more_micro_batches_than_there_are_ranks_ahead(rank):
    alive = list(itertools.accumulate(1 if one.is_forward else -1 for one in passes(rank, 4, 1, 9)))
    assert (max(alive), alive[-1]) == (4 - rank, 0)


def test_interleaving_has_megatrons_order():
    forward = [(one.chunk, one.micro_batch) for one in passes(0, 2, 2, 4) if one.is_forward]
    assert forward == [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3)]
    assert [one.is_forward for one in passes(0, 2, 2, 4)].index(False) == 5
