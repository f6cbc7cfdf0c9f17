"""Which layers each pipeline stage holds. Chunk j of rank r is stage j * ranks + r.

The order of a pipeline rank's passes, 1F1B or interleaved when it holds several chunks, and of its transfers.

What passes between pipeline stages: hidden states forward, their gradients backward, and the batch's description.
"""

import heapq
import math
from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.distributed.backends import subgroup
from megac.distributed.comm import Collective, ProcessGroup
from megac.errors import InputError


def layers_per_stage(
    layers: int, stages: int, first: int | None = None, last: int | None = None, pattern: str | None = None
) -> list[int]:
    """The layers of each stage: by the `|` in a hybrid's pattern, or else evenly but for the first and the last."""
    if stages == 1:
        return [layers]
    if pattern and "|" in pattern:
        if first is not None or last is not None:
            raise InputError(f"the pattern {pattern} already says where the stages end; give no first or last size")
        segments = [len(segment) for segment in pattern.split("|")]
        if len(segments) % stages:
            raise InputError(f"the pattern {pattern} has {len(segments)} segments, for {stages} pipeline stages")
        each = len(segments) // stages
        return [sum(segments[stage * each : (stage + 1) * each]) for stage in range(stages)]
    head, tail = [] if first is None else [first], [] if last is None else [last]
    rest, others = layers - sum(head + tail), stages - len(head + tail)
    if min([rest, *head, *tail]) < 0 or (rest % others if others else rest):
        ends = "".join(f", with {n} on the {end}" for n, end in ((first, "first"), (last, "last")) if n is not None)
        raise InputError(f"{layers} layers do not divide among {stages} pipeline stages{ends}")
    return [*head, *[rest // max(others, 1)] * others, *tail]


class Pass(NamedTuple):
    is_forward: bool
    chunk: int
    micro_batch: int


def micro_batch_group_size(micro_batches: int, ranks: int) -> int:
    """How many micro-batches go through one chunk before the next has its turn. Equal rounds cannot deadlock."""
    return next((n for n in range(ranks, micro_batches) if micro_batches % n == 0), micro_batches)


def schedule(rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True) -> list[Pass]:
    each = micro_batch_group_size(micro_batches, ranks)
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
    left = [schedule(rank, ranks, chunks, micro_batches, with_backward)[::-1] for rank in range(ranks)]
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
def transfer_order(
    rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True
) -> tuple[Turns, ...]:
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


SENDS_IN_FLIGHT = 2  # a rank waits for a send once this many later ones have started on its link


class P2PChannel:
    """One direction between two stages. It has a group to itself, so nothing can overtake or be mistaken on it."""

    def __init__(self, pair: ProcessGroup) -> None:
        self.pair, self.peer = pair, 1 - pair.rank
        self._under_way: deque[list[object]] = deque()

    def send(self, x: Tensor, header: object = None) -> None:
        """Does not wait. The other end must know whether a header comes first."""
        first = [] if header is None else self.pair.isend_object(header, self.peer)
        self._under_way.append([*first, self.pair.isend(x, self.peer)])

    def receive_header(self) -> Any:
        return self.pair.recv_object(self.peer)

    def receive(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.pair.recv(_C.full(shape, 0, dtype, None), self.peer)

    def flush(self, keep: int = 0) -> None:
        """Waits for all sends but the last `keep`."""
        while len(self._under_way) > keep:
            for request in self._under_way.popleft():
                self.pair.wait(request)


def p2p_channels(
    stages: ProcessGroup, wraps: bool, backward: bool = False
) -> tuple[P2PChannel | None, P2PChannel | None]:
    """The links to the previous rank and to the next. If the pipeline `wraps`, the first rank follows the last."""
    count, found = stages.size, {}
    edges = range(count - 1)  # edge i joins rank i and the next
    for turn, disjoint in enumerate((edges[::2], edges[1::2], [count - 1] if wraps else [])):
        colors = list(range(count))
        for edge in disjoint:
            colors[(edge + 1) % count] = edge
        pair = subgroup(stages, colors, f"link {turn} {backward}")
        if pair.size == 2:
            found[colors[stages.rank]] = P2PChannel(pair)
    return found.get((stages.rank - 1) % count), found.get(stages.rank)


class P2PCommunicator:
    """A rank's four links during one step. Each send is held back until its turn, which rules out deadlock."""

    def __init__(self, stages: ProcessGroup, chunks: int, micro_batches: int, with_backward: bool) -> None:
        self.inputs, self.outputs = p2p_channels(stages, chunks > 1)
        self.input_gradients, self.output_gradients = p2p_channels(stages, chunks > 1, backward=True)
        self._turns = iter(transfer_order(stages.rank, stages.size, chunks, micro_batches, with_backward))
        self._held: list[tuple[int, P2PChannel, Tensor, object]] = []  # a heap, by turn

    def begin_pass(self) -> None:
        self._now = next(self._turns)
        self._start_sends(self._now.end if self._now.receive is None else self._now.receive)

    def receive(self, link: P2PChannel, shape: tuple[int, ...], dtype: DType) -> Tensor:
        into = _C.full(shape, 0, dtype, None)
        request = link.pair.start(Collective.RECV, into, None, link.peer)
        self._start_sends(self._now.end)
        link.pair.wait(request)
        return into

    def send(self, link: P2PChannel, x: Tensor, header: object = None) -> None:
        assert self._now.send is not None
        heapq.heappush(self._held, (self._now.send, link, x, header))

    def finish(self) -> None:
        self._start_sends(math.inf)
        for link in filter(None, (self.outputs, self.input_gradients)):
            link.flush()

    def _start_sends(self, before: float) -> None:
        while self._held and self._held[0][0] < before:
            _, link, x, header = heapq.heappop(self._held)
            link.send(x, header)
            link.flush(SENDS_IN_FLIGHT)


class StageInput:
    """The input of one stage for one micro-batch. The model takes it once it knows what shape to expect.

    A script may give later stages no tokens or no mask. Those stages use the description in the header instead.
    """

    def __init__(self, link: P2PChannel | None, has_header: bool, transfers: P2PCommunicator | None = None) -> None:
        self._receive = transfers.receive if transfers else P2PChannel.receive
        self.link, self.header = link, link.receive_header() if link and has_header else None
        self.description: Any = None
        self.hidden: Tensor | None = None
        self.used_header = False

    def agree_on(self, description: Any) -> Any:
        """The first stage's description of the batch, given this stage's own or None."""
        if self.header and not _same(description, self.header["description"]):
            description, self.used_header = self.header["description"], True
        self.description = description
        return description

    def take(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if self.link is None or self.hidden is not None:
            raise RuntimeError("in a pipeline, forward_step must call the model once, built with this stage's flags")
        self.hidden = self._receive(self.link, shape, dtype).requires_grad_(_C.is_grad_enabled())
        return self.hidden

    def take_as_announced(self) -> Tensor:
        assert self.header is not None
        self.used_header = True
        return self.take(self.header["shape"], self.header["dtype"])

    def header_for(self, output: Tensor) -> dict[str, Any]:
        description = self.description and [x.numpy() if isinstance(x, Tensor) else x for x in self.description]
        return {"description": description, "shape": output.shape, "dtype": output.dtype}


def _same(one: Any, other: Any) -> bool:
    return one is other or (one and other and all(map(np.array_equal, one, other)))
