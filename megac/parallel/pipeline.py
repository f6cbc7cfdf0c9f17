"""What passes between pipeline stages: hidden states forward, their gradients backward, and the batch's description."""

import heapq
import math
from collections import deque
from typing import Any

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.dtypes import DType
from megac.parallel import schedule
from megac.parallel.engines import part_of
from megac.parallel.group import Group
from megac.parallel.kinds import Collective

SENDS_IN_FLIGHT = 2  # a rank waits for a send once this many later ones have started on its link


class Link:
    """One direction between two stages. It has a group to itself, so nothing can overtake or be mistaken on it."""

    def __init__(self, pair: Group) -> None:
        self.pair, self.peer = pair, 1 - pair.rank
        self._under_way: deque[list[object]] = deque()

    def send(self, x: Tensor, header: object = None) -> None:
        """Does not wait. The other end must know whether a header comes first."""
        first = [] if header is None else self.pair.send_object(header, self.peer)
        self._under_way.append([*first, self.pair.send(x, self.peer)])

    def receive_header(self) -> Any:
        return self.pair.receive_object(self.peer)

    def receive(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.pair.receive(_C.full(shape, 0, dtype, None), self.peer)

    def flush(self, keep: int = 0) -> None:
        """Waits for all sends but the last `keep`."""
        while len(self._under_way) > keep:
            for request in self._under_way.popleft():
                self.pair.finish(request)


def links(stages: Group, wraps: bool, backward: bool = False) -> tuple[Link | None, Link | None]:
    """The links to the previous rank and to the next. If the pipeline `wraps`, the first rank follows the last."""
    count, found = stages.size, {}
    edges = range(count - 1)  # edge i joins rank i and the next
    for turn, disjoint in enumerate((edges[::2], edges[1::2], [count - 1] if wraps else [])):
        colors = list(range(count))
        for edge in disjoint:
            colors[(edge + 1) % count] = edge
        pair = part_of(stages, colors, f"link {turn} {backward}")
        if pair.size == 2:
            found[colors[stages.rank]] = Link(pair)
    return found.get((stages.rank - 1) % count), found.get(stages.rank)


class Transfers:
    """A rank's four links during one step. Each send is held back until its turn, which rules out deadlock."""

    def __init__(self, stages: Group, chunks: int, micro_batches: int, with_backward: bool) -> None:
        self.inputs, self.outputs = links(stages, chunks > 1)
        self.input_gradients, self.output_gradients = links(stages, chunks > 1, backward=True)
        self._turns = iter(schedule.turns(stages.rank, stages.size, chunks, micro_batches, with_backward))
        self._held: list[tuple[int, Link, Tensor, object]] = []  # a heap, by turn

    def begin_pass(self) -> None:
        self._now = next(self._turns)
        self._start_sends(self._now.end if self._now.receive is None else self._now.receive)

    def receive(self, link: Link, shape: tuple[int, ...], dtype: DType) -> Tensor:
        into = _C.full(shape, 0, dtype, None)
        request = link.pair.start(Collective.RECEIVE, into, None, link.peer)
        self._start_sends(self._now.end)
        link.pair.finish(request)
        return into

    def send(self, link: Link, x: Tensor, header: object = None) -> None:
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


class Inlet:
    """The input of one stage for one micro-batch. The model takes it once it knows what shape to expect.

    A script may give later stages no tokens or no mask. Those stages use the description in the header instead.
    """

    def __init__(self, link: Link | None, has_header: bool, transfers: Transfers | None = None) -> None:
        self._receive = transfers.receive if transfers else Link.receive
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
