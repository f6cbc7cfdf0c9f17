"""Many requests at once. Each joins when the cache has room for it, and leaves when it ends."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megac import mpu
from megac.errors import InputError
from megac.generation.answers import Answer, Ending
from megac.generation.cache import Cache
from megac.generation.decoder import Choice, Decoder, Reading, Step, first_pass, vocabulary_of
from megac.generation.requests import MOST_TOKENS, Request
from megac.generation.search import Search, Steps
from megac.glm import GLMTokenizer
from megac.glm.prompts import next_blank
from megac.model import LanguageModel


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


@dataclass
class _Running:
    search: Search
    course: Steps[None]
    wanted: Reading | list[Step]


class Engine:
    """Every rank that holds a part of the model makes the same calls, with requests that have passed `check`, fit the
    empty cache and are `seeded`."""

    def __init__(self, model: LanguageModel, sequences: int, tokens: int) -> None:
        self._model, self._cache = model, Cache(model, sequences, tokens)
        self._decoder = Decoder(model, self._cache)
        self._waiting: deque[Answer] = deque()
        self._running: dict[Answer, _Running] = {}
        # Faults that end one request. Memory may run out on one rank alone, which the others could not follow.
        self._faults = (InputError,) if mpu.get_model_parallel_group().size > 1 else (InputError, MemoryError)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, answer: Answer) -> None:
        self._waiting.append(answer)

    def end(self, answer: Answer, ending: Ending, error: BaseException | None = None) -> None:
        if answer in self._running:
            self._cache.release(self._running.pop(answer).search.places)
        else:
            self._waiting.remove(answer)
        answer.end(ending, error)

    def step(self) -> None:
        """Reads the next prompts that there is room for; or if there are none, adds a token to every sequence."""
        self._admit()
        wanted = [(answer, running.wanted) for answer, running in self._running.items()]
        if unread := {answer: each for answer, each in wanted if isinstance(each, Reading)}:
            readings = first_pass(list(unread.values()))
            self._serve(list(unread)[: len(readings)], lambda: self._decoder.read(readings))
        elif steps := {answer: each for answer, each in wanted if isinstance(each, list)}:
            self._serve(list(steps), lambda: self._decoder.advance(list(steps.values())))

    def _serve(self, answers: list[Answer], run: Callable[[], list[list[Choice]]]) -> None:
        try:
            results = run()
        except self._faults as error:
            for answer in answers:
                self.end(answer, "error", error)
            return
        for answer, choices in zip(answers, results, strict=True):
            self._resume(answer, choices)

    def _admit(self) -> None:
        while self._waiting:
            request = self._waiting[0].request
            if not (places := self._cache.reserve(request.sequences, length_of(request, self._model))):
                break
            search = Search(self._decoder, answer := self._waiting.popleft(), places)
            self._running[answer] = _Running(search, search.run(), [])
            self._resume(answer, None)

    def _resume(self, answer: Answer, choices: list[Choice] | None) -> None:
        running = self._running[answer]
        try:
            running.wanted = next(running.course) if choices is None else running.course.send(choices)
        except StopIteration:
            self.end(answer, running.search.ending)
        except self._faults as error:
            self.end(answer, "error", error)
