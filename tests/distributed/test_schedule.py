"""The pipeline schedules and the global order of their transfers, simulated without any ranks."""

import itertools

import pytest

from megac.distributed.pipeline import micro_batch_groups, schedule, transfer_order


def transfers_of(rank, ranks, chunks, count, with_backward, group_size):
    """Yields the rank's transfers in the order in which they start, as (key, receiving stage, pass, role)."""
    queued = []
    shape = rank, ranks, chunks, count, with_backward, group_size
    for (is_forward, chunk, number), keys in zip(schedule(*shape), transfer_order(*shape), strict=True):
        stage, direction = chunk * ranks + rank, 1 if is_forward else -1
        due = [transfer for transfer in queued if transfer[0] < keys.end]
        queued = [transfer for transfer in queued if transfer not in due]
        if 0 <= stage - direction < ranks * chunks:
            due.append((keys.receive, stage, (is_forward, number), "receive"))
        yield from sorted(due)
        if 0 <= stage + direction < ranks * chunks:
            queued.append((keys.send, stage + direction, (is_forward, number), "send"))
    yield from sorted(queued)


@pytest.mark.parametrize("ranks", range(2, 9))
def test_nothing_deadlocks_even_if_every_transfer_blocks_until_its_peer_starts_it(ranks):
    larger_groups = itertools.product(
        (2,), (2 * ranks + 1, 2 * ranks + 2, 3 * ranks + 1), (True,), (ranks + 1, 2 * ranks)
    )
    for shape in [*itertools.product((1, 2, 3), range(1, 14), (False, True), (None,)), *larger_groups]:
        programs = [list(transfers_of(rank, ranks, *shape))[::-1] for rank in range(ranks)]
        assert sum(map(len, programs)) == 2 * (ranks * shape[0] - 1) * shape[1] * (1 + shape[2])
        while any(programs):
            first, second = sorted(filter(None, programs), key=lambda left: left[-1])[:2]
            message = first[-1][:3]
            assert (first.pop(), second.pop()) == ((*message, "receive"), (*message, "send")), shape


@pytest.mark.parametrize("ranks", range(2, 9))
def test_1f1b_delays_no_send_past_the_next_pass(ranks):
    for rank, count in itertools.product(range(ranks), range(1, 14)):
        for keys, following in itertools.pairwise(transfer_order(rank, ranks, 1, count)):
            assert keys.send is None or keys.send < following.end


@pytest.mark.parametrize("ranks, chunks, count", [(2, 2, 8), (4, 1, 8), (4, 2, 16), (8, 4, 16)])
def test_queued_sends_do_not_widen_the_bubble_when_backward_takes_twice_as_long(ranks, chunks, count):
    shapes = [(rank, ranks, chunks, count) for rank in range(ranks)]
    left = [list(zip(schedule(*shape), transfer_order(*shape), strict=True))[::-1] for shape in shapes]
    clocks, queued, sent = [0] * ranks, [set() for _ in range(ranks)], {None: 0}
    for rank in list(range(ranks)) * (4 * chunks * count):
        due = {send for send in queued[rank] - {None} if not left[rank] or send < left[rank][-1][1].end}
        sent |= dict.fromkeys(due, clocks[rank])
        queued[rank] -= due
        if left[rank] and left[rank][-1][1].receive in sent:
            one, keys = left[rank].pop()
            clocks[rank] = max(clocks[rank], sent[keys.receive]) + (1 if one.is_forward else 2)
            queued[rank].add(keys.send)
    assert not any(left)
    assert max(clocks) == 3 * (chunks * count + ranks - 1)


@pytest.mark.parametrize("rank", range(4))
def test_1f1b_has_no_more_micro_batches_in_flight_than_remaining_stages(rank):
    alive = list(itertools.accumulate(1 if one.is_forward else -1 for one in schedule(rank, 4, 1, 9)))
    assert (max(alive), alive[-1]) == (4 - rank, 0)


def test_interleaving_has_megatrons_order():
    forward = [(one.chunk, one.micro_batch) for one in schedule(0, 2, 2, 4) if one.is_forward]
    assert forward == [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3)]
    assert [one.is_forward for one in schedule(0, 2, 2, 4)].index(False) == 5


def test_a_remainder_is_a_last_group_if_it_fills_the_pipeline_and_else_joins_the_other_groups():
    forward = [(one.chunk, one.micro_batch) for one in schedule(0, 2, 2, 5, False, 3)]
    assert forward == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (0, 4), (1, 3), (1, 4)]
    assert [len(group) for group in micro_batch_groups(31, 4)] == [5, 5, 5, 4, 4, 4, 4]
