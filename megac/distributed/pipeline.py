"""Pipeline parallelism: the 1F1B and interleaved schedules, and p2p communication.

With virtual stages, model chunk j of rank r is stage j * ranks + r. Hidden states travel forward between stages, and
their gradients backward. All ranks start these transfers in one global order, which rules out deadlock.
"""

import heapq
import math
from collections import deque
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.distributed.comm import Collective, ProcessGroup

_MAX_SENDS_IN_FLIGHT = 2  # a rank waits for a send once this many later ones have started on the same channel


class Pass(NamedTuple):
    """The forward or backward pass of one micro-batch through one model chunk."""

    is_forward: bool
    chunk: int
    micro_batch: int


def micro_batch_groups(micro_batches: int, ranks: int, group_size: int | None = None) -> list[range]:
    """Returns the runs of micro-batches that go through one chunk before the next. `group_size` defaults to `ranks`.

    As in Megatron, a remainder is a last, smaller group. One that is too small to fill the pipeline could deadlock, so
    it is spread over the other groups.
    """
    size = max(group_size or ranks, ranks)
    count, left = divmod(micro_batches, size)
    if not count or left >= ranks:
        sizes = [size] * count + [left]
    else:
        sizes = [size + left // count + (number < left % count) for number in range(count)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def schedule(
    rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True, group_size: int | None = None
) -> list[Pass]:
    """Returns a rank's passes in order: warmup, steady 1F1B and cooldown. Several chunks are interleaved."""
    groups = micro_batch_groups(micro_batches, ranks, group_size)
    order = [(chunk, number) for group in groups for chunk in range(chunks) for number in group]
    forward = [Pass(True, chunk, number) for chunk, number in order]
    if not with_backward:
        return forward
    backward = [Pass(False, chunks - 1 - chunk, number) for chunk, number in order]
    later_ranks = ranks - rank - 1
    warmup = min(later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * len(groups[0]), len(order))
    steady = [each for pair in zip(forward[warmup:], backward, strict=False) for each in pair]
    return forward[:warmup] + steady + backward[len(order) - warmup :]


class TransferKeys(NamedTuple):
    """The sort keys of one pass's transfers in the global order. A key is None if the pass has no such transfer."""

    receive: int | None
    send: int | None
    end: int  # this rank's queued sends with smaller keys start before the pass computes


@lru_cache(maxsize=16)
def transfer_order(
    rank: int, ranks: int, chunks: int, micro_batches: int, with_backward: bool = True, group_size: int | None = None
) -> tuple[TransferKeys, ...]:
    """Returns the keys for each of a rank's passes. Transfers are sorted by the time at which the receiver needs them.

    A transfer that has started then depends only on earlier ones, never on what its own rank does next. So a rank may
    wait for it at any moment, as cudaFree and a kernel's first launch do, and transfers may run one at a time.
    """
    starts = _simulated_start_times(ranks, chunks, micro_batches, with_backward, group_size)

    def key(receiver: int, receiving: Pass) -> int:
        return (2 * starts[receiver][receiving] + receiving.is_forward) * ranks + receiver

    return tuple(
        TransferKeys(
            receive=key(rank, each) if _neighbor(rank, each, -1, ranks, chunks) else None,
            send=key(*receiver) if (receiver := _neighbor(rank, each, 1, ranks, chunks)) else None,
            end=2 * (start + _duration(each)) * ranks,
        )
        for each, start in starts[rank].items()
    )


@lru_cache(maxsize=4)
def _simulated_start_times(
    ranks: int, chunks: int, micro_batches: int, with_backward: bool, group_size: int | None
) -> list[dict[Pass, int]]:
    """Returns when each rank's passes would start, if they took `_duration` and transfers took no time."""
    remaining = [schedule(rank, ranks, chunks, micro_batches, with_backward, group_size)[::-1] for rank in range(ranks)]
    starts: list[dict[Pass, int]] = [{} for _ in range(ranks)]
    clocks, runnable = [0] * ranks, set(range(ranks))
    while runnable:
        rank = runnable.pop()
        while remaining[rank]:
            current = remaining[rank][-1]
            if sender := _neighbor(rank, current, -1, ranks, chunks):
                if (sender_start := starts[sender[0]].get(sender[1])) is None:
                    break
                clocks[rank] = max(clocks[rank], sender_start + _duration(current))
            starts[rank][remaining[rank].pop()] = clocks[rank]
            clocks[rank] += _duration(current)
            runnable.add((rank + (1 if current.is_forward else -1)) % ranks)
    return starts


def _duration(current: Pass) -> int:
    """Any durations are safe. The further they are from the true ones, the longer interleaving delays its sends."""
    return 1 if current.is_forward else 2


def _neighbor(rank: int, current: Pass, offset: int, ranks: int, chunks: int) -> tuple[int, Pass] | None:
    """Returns the rank and the pass that receive this pass's output (offset 1), or that send its input (offset -1)."""
    chunk, other = divmod(current.chunk * ranks + rank + (offset if current.is_forward else -offset), ranks)
    return (other, Pass(current.is_forward, chunk, current.micro_batch)) if 0 <= chunk < chunks else None


class P2PChannel:
    """One direction between two stages. It has its own process group, so its messages cannot mix with any others."""

    def __init__(self, pair: ProcessGroup) -> None:
        self.pair, self.peer = pair, 1 - pair.rank
        self._in_flight: deque[list[object]] = deque()

    def send(self, x: Tensor, header: object = None) -> None:
        """Starts the send and returns at once. The receiver must know whether a header comes first."""
        header_requests = [] if header is None else self.pair.isend_object(header, self.peer)
        self._in_flight.append([*header_requests, self.pair.isend(x, self.peer)])

    def receive_header(self) -> Any:
        return self.pair.recv_object(self.peer)

    def receive(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.pair.recv(_C.full(shape, 0, dtype, None), self.peer)

    def flush(self, keep: int = 0) -> None:
        """Waits for all sends but the last `keep`."""
        while len(self._in_flight) > keep:
            for request in self._in_flight.popleft():
                self.pair.wait(request)


def p2p_channels(
    stages: ProcessGroup, wraps: bool, backward: bool = False
) -> tuple[P2PChannel | None, P2PChannel | None]:
    """Returns the channels to the previous rank and to the next. If `wraps`, the first rank follows the last."""
    count, channels = stages.size, {}
    edges = range(count - 1)  # edge i joins rank i and the next
    for number, disjoint_edges in enumerate((edges[::2], edges[1::2], [count - 1] if wraps else [])):
        colors = list(range(count))
        for edge in disjoint_edges:
            colors[(edge + 1) % count] = edge
        pair = stages.split(colors, f"p2p {number} {backward}")
        if pair.size == 2:
            channels[colors[stages.rank]] = P2PChannel(pair)
    return channels.get((stages.rank - 1) % count), channels.get(stages.rank)


class P2PCommunicator:
    """Runs a rank's transfers during one step. It queues each send until the global order reaches it."""

    def __init__(
        self, stages: ProcessGroup, chunks: int, micro_batches: int, with_backward: bool, group_size: int | None
    ) -> None:
        self.inputs, self.outputs = p2p_channels(stages, chunks > 1)
        self.input_gradients, self.output_gradients = p2p_channels(stages, chunks > 1, backward=True)
        self._order = iter(transfer_order(stages.rank, stages.size, chunks, micro_batches, with_backward, group_size))
        self._queued_sends: list[tuple[int, P2PChannel, Tensor, object]] = []  # a heap, by key

    def begin_pass(self) -> None:
        self._keys = next(self._order)
        self._start_sends(self._keys.end if self._keys.receive is None else self._keys.receive)

    def receive(self, channel: P2PChannel, shape: tuple[int, ...], dtype: DType) -> Tensor:
        buffer = _C.full(shape, 0, dtype, None)
        request = channel.pair.start(Collective.RECV, buffer, None, channel.peer)
        self._start_sends(self._keys.end)
        channel.pair.wait(request)
        return buffer

    def send(self, channel: P2PChannel, x: Tensor, header: object = None) -> None:
        assert self._keys.send is not None
        heapq.heappush(self._queued_sends, (self._keys.send, channel, x, header))

    def finish(self) -> None:
        self._start_sends(math.inf)
        for channel in filter(None, (self.outputs, self.input_gradients)):
            channel.flush()

    def _start_sends(self, before: float) -> None:
        while self._queued_sends and self._queued_sends[0][0] < before:
            _, channel, x, header = heapq.heappop(self._queued_sends)
            channel.send(x, header)
            channel.flush(_MAX_SENDS_IN_FLIGHT)


class StageInput:
    """The input of one stage for one micro-batch. Without padding its size varies, so the model asks for it by shape.

    A script may give the later stages no tokens or no mask, and a user's own model does not say what shape it expects.
    Such stages rely on a header, which has the shape and the first stage's batch inputs.
    """

    def __init__(self, channel: P2PChannel | None, has_header: bool, p2p: P2PCommunicator | None = None) -> None:
        self._receive = p2p.receive if p2p else P2PChannel.receive
        self.channel, self._header = channel, channel.receive_header() if channel and has_header else None
        self._batch_inputs: Any = None
        self.hidden: Tensor | None = None
        self.used_header = False

    def resolve_batch_inputs(self, local: Any) -> Any:
        """Returns the arguments that the first stage built its Batch from, given this stage's own or None."""
        self._batch_inputs = local
        if self._header and not _same_arrays(local, self._header["batch_inputs"]):
            self._batch_inputs, self.used_header = self._header["batch_inputs"], True
        return self._batch_inputs

    def receive(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if self.channel is None or self.hidden is not None:
            raise RuntimeError("in a pipeline, forward_step must call the model once, built with this stage's flags")
        self.hidden = self._receive(self.channel, shape, dtype).requires_grad_(_C.is_grad_enabled())
        return self.hidden

    def receive_by_header(self) -> Tensor:
        assert self._header is not None
        self.used_header = True
        return self.receive(self._header["shape"], self._header["dtype"])

    def header_for(self, output: Tensor) -> dict[str, Any]:
        """Returns the header that goes with this stage's output."""
        inputs = self._batch_inputs and [x.numpy() if isinstance(x, Tensor) else x for x in self._batch_inputs]
        return {"batch_inputs": inputs, "shape": output.shape, "dtype": output.dtype}


def _same_arrays(first: Any, second: Any) -> bool:
    return first is second or (first and second and all(map(np.array_equal, first, second)))
