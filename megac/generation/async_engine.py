"""An engine that other threads of rank 0 hand requests to, while the other ranks follow."""

import secrets
import threading
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from megac import mpu
from megac.errors import InputError
from megac.generation.engine import Engine, check, length_of
from megac.generation.requests import Answer, Request, seeded
from megac.model import LanguageModel

_IDLE_SECONDS = 0.5  # between signs of life, so that idling never looks like a silent rank


class Busy(RuntimeError):
    """Too many requests are waiting, or the service has stopped."""


class _SchedulerUpdate(NamedTuple):
    """What rank 0 tells the others before each step. Requests go by number."""

    arrived: dict[int, tuple[Request, int]]  # each with its caller
    abandoned: list[int]
    is_last: bool


class AsyncEngine:
    """Every rank makes one and calls `run`, on the thread that loaded the model. The cache holds `max_sequences`
    sequences of `max_tokens` in all; further requests wait their turn, until `max_requests` are unanswered."""

    def __init__(self, model: LanguageModel, max_sequences: int, max_tokens: int, max_requests: int) -> None:
        self.model, self.max_sequences, self.max_tokens = model, max_sequences, max_tokens
        self.max_requests = max_requests
        self._ranks, self._engine = mpu.get_model_parallel_group(), Engine(model, max_sequences, max_tokens)
        self._changed, self._numbers, self._is_stopping = threading.Condition(), count(), False
        self._arrived: dict[int, Answer] = {}
        self._callers: dict[int, int] = {}  # of those that have arrived
        self._open: dict[int, Answer] = {}

    def check(self, request: Request) -> None:
        check(request, self.model)
        if request.sequences > self.max_sequences:
            raise InputError(f"beam_width is {request.beam_width}, but the cache holds {self.max_sequences} sequences")
        if (tokens := request.sequences * length_of(request, self.model)) > self.max_tokens:
            raise InputError(f"the request comes to {tokens} tokens, but the cache holds {self.max_tokens}")

    def submit(self, requests: Iterable[Request]) -> list[Answer]:
        """Takes all of them, or raises InputError or Busy before any rank has seen one. Returns at once.
        Each call gets its share of the cache, however many requests it has."""
        for request in (requests := list(requests)):
            self.check(request)
        answers = [Answer(request) for request in seeded(requests, lambda: secrets.randbits(64))]
        with self._changed:
            if self._is_stopping:
                raise Busy("the service is stopping")
            if (unanswered := len(self._arrived) + len(self._open)) + len(answers) > self.max_requests:
                raise Busy(f"{unanswered} requests are unanswered, and {len(answers)} more exceed {self.max_requests}")
            caller, numbered = next(self._numbers), {next(self._numbers): answer for answer in answers}
            self._arrived |= numbered
            self._callers |= dict.fromkeys(numbered, caller)
            self._changed.notify()
        return answers

    def stop(self) -> None:
        """On rank 0: makes `run` return on every rank after this step. Unfinished answers raise Busy."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        try:
            while self._take(self._ranks.broadcast_object(self._news() if self._ranks.rank == 0 else None)):
                self._engine.step()
                with self._changed:
                    self._open = {number: each for number, each in self._open.items() if not each.ending}
        finally:
            self.stop()
            for answer in (*self._arrived.values(), *self._open.values()):
                if not answer.ending:
                    answer.end("error", Busy("the service has stopped"))

    def _news(self) -> _SchedulerUpdate:
        patience = _IDLE_SECONDS if self._ranks.size == 1 else min(_IDLE_SECONDS, self._ranks.timeout / 4)
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._open or self._is_stopping, patience)
            arrived, self._arrived = self._arrived, {}
            self._open |= arrived
            abandoned = [number for number, answer in self._open.items() if answer.is_abandoned]
            requests = {number: (answer.request, self._callers.pop(number)) for number, answer in arrived.items()}
            return _SchedulerUpdate(requests, abandoned, self._is_stopping)

    def _take(self, news: _SchedulerUpdate | None) -> bool:
        assert news is not None
        for number, (request, caller) in news.arrived.items():
            self._engine.add(self._open.setdefault(number, Answer(request)), caller)
        for number in news.abandoned:
            self._engine.end(self._open[number], "closed")
        return not news.is_last
