"""The engine of a server. Threads of rank 0 submit requests, and rank 0 broadcasts them before each step."""

import secrets
import threading
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from megac import mpu
from megac.errors import InputError
from megac.generation.engine import Engine, check_request, max_length_of
from megac.generation.requests import Answer, Request, assign_seeds
from megac.model import LanguageModel

_HEARTBEAT_SECONDS = 0.5  # an idle rank 0 still broadcasts this often, so that the other ranks do not time out


class EngineUnavailable(RuntimeError):
    """The queue is full, or the engine has stopped."""


class _SchedulerUpdate(NamedTuple):
    """What rank 0 broadcasts before each step."""

    added: dict[int, tuple[Request, int]]  # by request id, each new request and its client
    aborted: list[int]
    is_stopping: bool


class AsyncEngine:
    """Every rank makes one and calls `run`, on the thread that loaded the model.

    The KV cache holds `max_sequences` sequences of `max_tokens` tokens in all. Further requests wait in a queue, until
    `max_requests` are unfinished.
    """

    def __init__(
        self, model: LanguageModel, max_sequences: int, max_tokens: int, max_requests: int, cuda_graphs: bool = True
    ) -> None:
        self.model, self.max_sequences, self.max_tokens = model, max_sequences, max_tokens
        self.max_requests = max_requests
        self._group = mpu.get_model_parallel_group()
        self._engine = Engine(model, max_sequences, max_tokens, cuda_graphs)
        self._changed, self._ids, self._is_stopping = threading.Condition(), count(), False
        self._submitted: dict[int, tuple[Answer, int]] = {}  # not yet broadcast, each with its client
        self._unfinished: dict[int, Answer] = {}  # in the engine

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping

    def submit(self, requests: Iterable[Request]) -> list[Answer]:
        """Queues all the requests and returns at once, or raises InputError or EngineUnavailable and queues none.

        Each call counts as one client to the scheduler, however many requests it has.
        """
        for request in (requests := list(requests)):
            self._check(request)
        answers = [Answer(request) for request in assign_seeds(requests, lambda: secrets.randbits(64))]
        with self._changed:
            if self._is_stopping:
                raise EngineUnavailable("the engine is stopping")
            if (queued := len(self._submitted) + len(self._unfinished)) + len(answers) > self.max_requests:
                raise EngineUnavailable(
                    f"{queued} requests are unanswered, and {len(answers)} more exceed {self.max_requests}"
                )
            client = next(self._ids)
            self._submitted |= {next(self._ids): (answer, client) for answer in answers}
            self._changed.notify()
        return answers

    def stop(self) -> None:
        """On rank 0, makes `run` return on every rank after this step. Unfinished answers raise EngineUnavailable."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        try:
            while True:
                update = self._group.broadcast_object(self._next_update() if self._group.rank == 0 else None)
                assert update is not None
                self._apply(update)
                if update.is_stopping:
                    return
                self._engine.step()
                with self._changed:
                    self._unfinished = {key: answer for key, answer in self._unfinished.items() if not answer.ending}
        finally:
            self.stop()
            for answer in (*(answer for answer, _ in self._submitted.values()), *self._unfinished.values()):
                if not answer.ending:
                    answer.end("error", EngineUnavailable("the engine has stopped"))

    def _check(self, request: Request) -> None:
        check_request(request, self.model)
        if request.num_sequences > self.max_sequences:
            raise InputError(
                f"beam_width is {request.beam_width}, but the KV cache holds {self.max_sequences} sequences"
            )
        if (tokens := request.num_sequences * max_length_of(request, self.model)) > self.max_tokens:
            raise InputError(f"the request needs {tokens} tokens, but the KV cache holds {self.max_tokens}")

    def _next_update(self) -> _SchedulerUpdate:
        """On rank 0, waits until there is work or a heartbeat is due."""
        timeout = _HEARTBEAT_SECONDS if self._group.size == 1 else min(_HEARTBEAT_SECONDS, self._group.timeout / 4)
        with self._changed:
            self._changed.wait_for(lambda: self._submitted or self._unfinished or self._is_stopping, timeout)
            submitted, self._submitted = self._submitted, {}
            self._unfinished |= {key: answer for key, (answer, _) in submitted.items()}
            added = {key: (answer.request, client) for key, (answer, client) in submitted.items()}
            aborted = [key for key, answer in self._unfinished.items() if answer.is_aborted]
            return _SchedulerUpdate(added, aborted, self._is_stopping)

    def _apply(self, update: _SchedulerUpdate) -> None:
        """Rank 0 has the Answer that its client reads. Each other rank makes one of its own."""
        for key, (request, client) in update.added.items():
            self._engine.add_request(self._unfinished.setdefault(key, Answer(request)), client)
        for key in update.aborted:
            self._engine.finish_request(self._unfinished[key], "abort")
