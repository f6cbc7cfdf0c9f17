"""The inference engine: continuous batching, and the scheduler that shares the KV cache among requests."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from megac import mpu
from megac._C import MAX_POSITIONS
from megac.errors import InputError
from megac.generation.kv_cache import CacheSlot, KVCache
from megac.generation.model_runner import (
    Decode,
    ModelRunner,
    Prefill,
    SamplerOutput,
    next_prefill_batch,
    sampled_vocab_size,
)
from megac.generation.requests import Answer, FinishReason, Request
from megac.generation.sequence_group import ModelCalls, SequenceGroup
from megac.glm import GLMTokenizer
from megac.glm.objective import next_blank
from megac.model import LanguageModel
from megac.model.custom_layers import check_decodable

TIME_SLICE = 64  # steps that a request runs before another client's may preempt it
SWAP_SPACE = 2  # the host memory for preempted requests, as a multiple of the KV cache


def max_length_of(request: Request, model: LanguageModel) -> int:
    """The most tokens that a sequence of this request can reach. GLM appends up to two to a prompt."""
    blank = next_blank(request.prompt, model.tokenizer) if isinstance(model.tokenizer, GLMTokenizer) else None
    return len(blank.tokens if blank else request.prompt) + request.tokens_to_generate


def max_model_length(model: LanguageModel) -> int:
    """The most tokens that the model has positions for."""
    return (model.config.position_embedding_type != "none" and model.config.max_position_embeddings) or MAX_POSITIONS


def check_request(request: Request, model: Any) -> None:
    """Raises InputError if the model cannot answer the request. No other rank takes part."""
    if not isinstance(model, LanguageModel):
        raise InputError(f"the model is a {type(model).__name__}; generation takes one GPTModel or MambaModel a rank")
    is_glm = isinstance(model.tokenizer, GLMTokenizer)
    if model.config.position_axes == 2 and not is_glm:
        raise InputError("this model has GLM's 2-D positions, but its `tokenizer` is no GLMTokenizer")
    if not (request.prompt or is_glm):
        raise InputError("the prompt is empty: start it with a token, such as the end of a document")
    vocab_size = sampled_vocab_size(model)
    for token in (*request.prompt, *request.banned_after.values(), *request.logit_bias):
        if not 0 <= token < vocab_size:
            raise InputError(f"token id {token} is outside the model's vocabulary of {vocab_size}")
    if (length := max_length_of(request, model)) > (limit := max_model_length(model)):
        raise InputError(
            f"a prompt of {length - request.tokens_to_generate} tokens and {request.tokens_to_generate} more to "
            f"generate do not fit the model's {limit} positions"
        )


@dataclass(eq=False)
class _RequestState:
    answer: Answer
    client: int
    max_length: int
    group: SequenceGroup | None = None  # None until the request is first admitted
    calls: ModelCalls | None = None  # the generator of `group.run()`
    pending: Prefill | list[Decode] | None = None  # what that has asked for last
    steps: int = 0  # since the request was last admitted
    swapped: list[NDArray[Any]] | None = None  # the contents of its cache slots, while it is preempted

    @property
    def slots(self) -> list[CacheSlot]:
        return self.group.slots if self.group else []


class Scheduler:
    """Decides which requests hold the KV cache, and which of those run in a step.

    A client's requests start in order. Among clients, the one with the fewest running requests is admitted next. If
    the cache is full, it preempts other clients' requests that have used their time slice, by swapping them out.
    """

    def __init__(self, cache: KVCache, request_errors: tuple[type[Exception], ...]) -> None:
        self._cache, self._request_errors = cache, request_errors
        self.waiting: dict[int, deque[_RequestState]] = {}  # by client, the one that has waited longest first
        self.running: list[_RequestState] = []  # oldest first
        self.swapped: set[_RequestState] = set()  # these are waiting too
        self._prefill_order: dict[int, None] = {}  # the clients that have prompts to prefill, in round-robin order

    def add(self, state: _RequestState) -> None:
        self.waiting.setdefault(state.client, deque()).append(state)

    def remove(self, state: _RequestState) -> None:
        if state in self.running:
            self.running.remove(state)
            self._cache.release(state.slots)
        else:
            self._dequeue(state)

    def admit(self) -> Iterator[_RequestState]:
        """Yields waiting requests for as long as the cache has room. Each must take its slots before the next."""
        while self.waiting:
            counts = Counter(state.client for state in self.running)
            # At least one of the first len(counts) + 1 clients has nothing running, so the others need no look.
            client = min(islice(self.waiting, len(counts) + 1), key=counts.__getitem__)
            state = self.waiting[client][0]
            if not self._make_room(state, [each for each in self.running if counts[each.client] > counts[client]]):
                return
            self.waiting[client] = self.waiting.pop(client)  # to the back of the queue
            self._dequeue(state)
            self.running.append(state)
            state.steps = 0
            yield state

    def schedule(self) -> tuple[dict[_RequestState, Prefill], dict[_RequestState, list[Decode]]]:
        """Returns one prefill batch, and the decode steps of every client that has no prompt left to prefill."""
        prefills = {state: state.pending for state in self.running if isinstance(state.pending, Prefill)}
        prefilling = dict.fromkeys(state.client for state in prefills)
        decodes = {
            state: state.pending
            for state in self.running
            if isinstance(state.pending, list) and state.client not in prefilling
        }
        if prefills:
            order = [client for client in self._prefill_order | prefilling if client in prefilling]
            self._prefill_order = dict.fromkeys(order[1:] + order[:1])
            states = sorted(prefills, key=lambda state: order.index(state.client))
            prefills = dict(zip(states, next_prefill_batch([prefills[state] for state in states]), strict=False))
        return prefills, decodes

    def _dequeue(self, state: _RequestState) -> None:
        self.swapped.discard(state)
        self.waiting[state.client].remove(state)
        if not self.waiting[state.client]:
            del self.waiting[state.client]

    def _make_room(self, state: _RequestState, preemptible: list[_RequestState]) -> bool:
        """Returns whether the request now fits the cache. Swaps out the oldest of `preemptible` that have used their
        time slice, but only if that makes enough room and they fit the swap space."""
        candidates = [each for each in preemptible if each.steps >= TIME_SLICE]
        victims: list[_RequestState] = []
        freed: list[CacheSlot] = []
        while not self._cache.has_room(state.answer.request.num_sequences, state.max_length, without=freed):
            if not candidates:
                return False
            victims.append(candidates.pop(0))
            freed += victims[-1].slots
        if victims:
            on_host = freed + [slot for each in self.swapped for slot in each.slots]
            tokens = sum(slot.length for slot in on_host)
            if max(len(on_host) / self._cache.sequences, tokens / self._cache.tokens) > SWAP_SPACE:
                return False
        for victim in victims:
            try:
                victim.swapped = self._cache.swap_out(victim.slots)
            except self._request_errors:
                return False
            self.running.remove(victim)
            self.swapped.add(victim)
            self.waiting.setdefault(victim.client, deque()).appendleft(victim)
        return True


class Engine:
    """Generates for many requests at once. Each joins the running batch when the KV cache has room for it.

    Every rank that holds a part of the model makes the same calls. A request must have passed `check_request` and
    `assign_seeds`, and fit the empty cache.
    """

    def __init__(self, model: LanguageModel, max_sequences: int, max_tokens: int, cuda_graphs: bool = True) -> None:
        check_decodable(model)
        self._model, self._cache = model, KVCache(model, max_sequences, max_tokens)
        self._runner = ModelRunner(model, self._cache, cuda_graphs)
        # These errors end one request, and not the engine. With several ranks a MemoryError is fatal, because it may
        # happen on one rank only.
        self._request_errors = (InputError,) if mpu.get_model_parallel_group().size > 1 else (InputError, MemoryError)
        self.scheduler = Scheduler(self._cache, self._request_errors)
        self._states: dict[Answer, _RequestState] = {}

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._states)

    def add_request(self, answer: Answer, client: int = 0) -> None:
        self._states[answer] = state = _RequestState(answer, client, max_length_of(answer.request, self._model))
        self.scheduler.add(state)

    def finish_request(self, answer: Answer, reason: FinishReason, error: BaseException | None = None) -> None:
        self.scheduler.remove(self._states.pop(answer))
        answer.end(reason, error)

    def step(self) -> None:
        """Admits the requests that fit, and runs one prefill batch and one decode step."""
        for state in self.scheduler.admit():
            self._take_slots(state)
        prefills, decodes = self.scheduler.schedule()
        if prefills:
            self._execute(self._runner.prefill, prefills)
        if decodes:
            self._execute(self._runner.decode, decodes)

    def _take_slots(self, state: _RequestState) -> None:
        contents, state.swapped = state.swapped, None
        if contents is None:
            slots = self._cache.reserve(state.answer.request.num_sequences, state.max_length)
            state.group = SequenceGroup(self._runner, state.answer, slots)
            state.calls = state.group.run()
            self._process_outputs(state, None)
            return
        try:
            self._cache.swap_in(state.slots, contents)
        except self._request_errors as error:
            self.finish_request(state.answer, "error", error)

    def _execute(self, run: Callable[[list[Any]], list[list[SamplerOutput]]], batch: dict[_RequestState, Any]) -> None:
        try:
            results = run(list(batch.values()))
        except self._request_errors as error:
            for state in batch:
                self.finish_request(state.answer, "error", error)
            return
        for state, outputs in zip(batch, results, strict=True):
            state.steps += 1
            self._process_outputs(state, outputs)

    def _process_outputs(self, state: _RequestState, outputs: list[SamplerOutput] | None) -> None:
        """Runs the request's generator up to its next model call. None starts it."""
        assert state.group and state.calls
        try:
            state.pending = next(state.calls) if outputs is None else state.calls.send(outputs)
        except StopIteration:
            self.finish_request(state.answer, state.group.finish_reason)
        except self._request_errors as error:
            self.finish_request(state.answer, "error", error)
