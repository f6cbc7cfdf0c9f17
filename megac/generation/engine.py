"""Many requests at once. Each joins when the cache has room for it, and leaves when it ends or is preempted."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from megac import mpu
from megac.errors import InputError
from megac.generation.kv_cache import CacheSlot, KVCache
from megac.generation.model_runner import Choice, Decode, ModelRunner, Prefill, first_pass, vocabulary_of
from megac.generation.requests import MOST_TOKENS, Answer, Ending, Request
from megac.generation.search import SequenceGroup, Steps
from megac.glm import GLMTokenizer
from megac.glm.objective import next_blank
from megac.model import LanguageModel
from megac.model.custom_layers import check_decodable

TIME_SLICE = 64  # passes that a request runs before another caller's may take its place
SWAP_SPACE = 2  # the host memory for preempted requests, as a multiple of the cache


def length_of(request: Request, model: LanguageModel) -> int:
    """The most tokens that one of its sequences may come to. GLM adds up to two to a prompt."""
    blank = next_blank(request.prompt, model.tokenizer) if isinstance(model.tokenizer, GLMTokenizer) else None
    return len(blank.tokens if blank else request.prompt) + request.tokens_to_generate


def positions_of(model: LanguageModel) -> int:
    """The most tokens in a sequence."""
    return (model.config.position_embedding_type != "none" and model.config.max_position_embeddings) or MOST_TOKENS


def check(request: Request, model: Any) -> None:
    """Refuses what this model cannot answer. No other rank takes part."""
    if not isinstance(model, LanguageModel):
        raise InputError(f"the model is a {type(model).__name__}; generation takes one GPTModel or MambaModel a rank")
    config, is_glm = model.config, isinstance(model.tokenizer, GLMTokenizer)
    if config.position_axes == 2 and not is_glm:
        raise InputError("this model has GLM's 2-D positions, but its `tokenizer` is no GLMTokenizer")
    if not (request.prompt or is_glm):
        raise InputError("the prompt is empty: start it with a token, such as the end of a document")
    size = vocabulary_of(model)
    for token in (*request.prompt, *request.banned_after.values()):
        if not 0 <= token < size:
            raise InputError(f"token id {token} is outside the model's vocabulary of {size}")
    if (length := length_of(request, model)) > (most := positions_of(model)):
        raise InputError(
            f"a prompt of {length - request.tokens_to_generate} tokens and {request.tokens_to_generate} more to "
            f"generate do not fit the model's {most} positions"
        )


@dataclass(eq=False)
class _Task:
    answer: Answer
    caller: int
    search: SequenceGroup | None = None  # from its first admission
    course: Steps[None] | None = None
    wanted: Prefill | list[Decode] | None = None
    passes: int = 0  # since its latest admission
    swapped: list[NDArray[Any]] | None = None

    @property
    def places(self) -> list[CacheSlot]:
        return self.search.places if self.search else []


class Engine:
    """Every rank that holds a part of the model makes the same calls, with requests that have passed `check`, fit the
    empty cache and are `seeded`.

    One caller's requests start in order, and callers share the cache: the one with the fewest running is admitted
    next, and may preempt the requests of others that have had their time slice.
    """

    def __init__(self, model: LanguageModel, sequences: int, tokens: int) -> None:
        check_decodable(model)
        self._model, self._cache = model, KVCache(model, sequences, tokens)
        self._decoder = ModelRunner(model, self._cache)
        self._tasks: dict[Answer, _Task] = {}
        self._waiting: dict[int, deque[_Task]] = {}  # by caller, longest wait first
        self._running: list[_Task] = []  # oldest first
        self._swapped: set[_Task] = set()
        self._readers: dict[int, None] = {}  # callers with prompts to be read, in the order of their turns
        # Faults that end one request. Memory may run out on one rank alone, which the others could not follow.
        self._faults = (InputError,) if mpu.get_model_parallel_group().size > 1 else (InputError, MemoryError)

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def add(self, answer: Answer, caller: int = 0) -> None:
        self._tasks[answer] = _Task(answer, caller)
        self._waiting.setdefault(caller, deque()).append(self._tasks[answer])

    def end(self, answer: Answer, ending: Ending, error: BaseException | None = None) -> None:
        if (task := self._tasks.pop(answer)) in self._running:
            self._running.remove(task)
            self._cache.release(task.places)
        else:
            self._dequeue(task)
        answer.end(ending, error)

    def step(self) -> None:
        """Reads the next prompts that there is room for, and adds a token to the sequences of every caller that has
        no prompt to be read. Callers take turns at being read."""
        self._admit()
        unread = {task: task.wanted for task in self._running if isinstance(task.wanted, Prefill)}
        readers = dict.fromkeys(task.caller for task in unread)
        steps = {task: task.wanted for task in self._running if isinstance(task.wanted, list)}
        steps = {task: wanted for task, wanted in steps.items() if task.caller not in readers}
        if unread:
            order = [caller for caller in self._readers | readers if caller in readers]
            self._readers = dict.fromkeys(order[1:] + order[:1])
            tasks = sorted(unread, key=lambda task: order.index(task.caller))
            readings = first_pass([unread[task] for task in tasks])
            self._serve(tasks[: len(readings)], lambda: self._decoder.read(readings))
        if steps:
            self._serve(list(steps), lambda: self._decoder.advance(list(steps.values())))

    def _serve(self, tasks: list[_Task], run: Callable[[], list[list[Choice]]]) -> None:
        try:
            results = run()
        except self._faults as error:
            for task in tasks:
                self.end(task.answer, "error", error)
            return
        for task, choices in zip(tasks, results, strict=True):
            task.passes += 1
            self._resume(task, choices)

    def _dequeue(self, task: _Task) -> None:
        self._swapped.discard(task)
        self._waiting[task.caller].remove(task)
        if not self._waiting[task.caller]:
            del self._waiting[task.caller]

    def _admit(self) -> None:
        while self._waiting:
            shares = Counter(task.caller for task in self._running)
            caller = min(islice(self._waiting, len(shares) + 1), key=shares.__getitem__)
            task = self._waiting[caller][0]
            room = task.answer.request.sequences, length_of(task.answer.request, self._model)
            if not self._make_room(room, [each for each in self._running if shares[each.caller] > shares[caller]]):
                return
            self._waiting[caller] = self._waiting.pop(caller)
            self._dequeue(task)
            self._running.append(task)
            contents, task.swapped, task.passes = task.swapped, None, 0
            if contents is None:
                task.search = SequenceGroup(self._decoder, task.answer, self._cache.reserve(*room))
                task.course = task.search.run()
                self._resume(task, None)
                continue
            try:
                self._cache.swap_in(task.places, contents)
            except self._faults as error:
                self.end(task.answer, "error", error)

    def _make_room(self, room: tuple[int, int], rivals: list[_Task]) -> bool:
        """Swaps out the oldest rivals that have had their time slice, if that is enough and the host may hold them."""
        victims, freed = [task for task in rivals if task.passes >= TIME_SLICE], list[CacheSlot]()
        chosen: list[_Task] = []
        while not self._cache.has_room(*room, without=freed):
            if not victims:
                return False
            chosen.append(victims.pop(0))
            freed += chosen[-1].places
        if chosen:
            held = freed + [place for task in self._swapped for place in task.places]
            tokens = sum(place.length for place in held)
            if max(len(held) / self._cache.sequences, tokens / self._cache.tokens) > SWAP_SPACE:
                return False
        for task in chosen:
            try:
                task.swapped = self._cache.swap_out(task.places)
            except self._faults:
                return False
            self._running.remove(task)
            self._swapped.add(task)
            self._waiting.setdefault(task.caller, deque()).appendleft(task)
        return True

    def _resume(self, task: _Task, choices: list[Choice] | None) -> None:
        assert task.search and task.course
        try:
            task.wanted = next(task.course) if choices is None else task.course.send(choices)
        except StopIteration:
            self.end(task.answer, task.search.ending)
        except self._faults as error:
            self.end(task.answer, "error", error)
