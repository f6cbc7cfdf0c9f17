"""The fields of a request's body. One that is null counts as absent.

What both interfaces share: the model's vocabulary, the limits on a request, and waiting for its answers.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from megac.errors import InputError
from megac.generation import Answer, Request
from megac.generation.async_engine import AsyncEngine
from megac.generation.engine import length_of, vocabulary_of
from megac.generation.generation_config import GenerationConfig
from megac.glm import GLMTokenizer
from megac.tokenizer import NullTokenizer


class Fields:
    def __init__(self, body: bytes) -> None:
        try:
            record = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f"the body is a JSON {type(record).__name__}, expected an object")
        self.given: dict[str, Any] = {name: value for name, value in record.items() if value is not None}

    def switch(self, name: str) -> bool:
        if not isinstance(value := self.given.get(name, False), bool):
            raise InputError(f"{name} must be a boolean value")
        return value

    def integer(self, name: str, default: Any, least: float, most: float, refusal: str = "") -> Any:
        return self._bounded(name, default, (int,), least, most, refusal)

    def number(self, name: str, default: Any, least: float, most: float, refusal: str = "") -> Any:
        return self._bounded(name, default, (int, float), least, most, refusal)

    def _bounded(
        self, name: str, default: Any, kinds: tuple[type, ...], least: float, most: float, refusal: str
    ) -> Any:
        if name not in self.given:
            return default
        if type(value := self.given[name]) not in kinds or not least <= value <= most:
            kind = "a number" if float in kinds else "an integer"
            raise InputError(refusal or f"{name} is {value!r:.60}, expected {kind} from {least} to {most}")
        return value


MOST_PROMPTS = 128
PATIENCE_SECONDS = 0.1  # between looks at whether the client is still there


class ClientDisconnected(Exception):
    """The client has closed its connection."""


class Failed(Exception):
    """The model could not answer a request that was in order."""


@contextmanager
def decoding(has_left: Callable[[], bool]) -> Iterator[None]:
    """Around a wait for an answer."""
    if has_left():
        raise ClientDisconnected
    try:
        yield
    except (InputError, MemoryError) as error:
        raise Failed(str(error) or "out of memory") from None


class RequestHandler:
    """Any thread of rank 0 may use it. Without a tokenizer, texts are ids between spaces, and no id ends one."""

    def __init__(self, service: AsyncEngine, name: str) -> None:
        self.service, self.model, self.name = service, service.model, name
        self.tokenizer = self.model.tokenizer or NullTokenizer(self.model.config.vocab_size)
        self.defaults = GenerationConfig(self.model.tokenizer)
        self.ends = self.defaults.ends
        self.fills_blanks = isinstance(self.tokenizer, GLMTokenizer)
        words = ([token] for token in range(vocabulary_of(self.model)) if self.tokenizer.detokenize([token]).isalnum())
        self._word = next(words, []) if self.model.tokenizer else []

    def tokenize(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a prompt has half of a surrogate pair at character {error.start}") from None
        return self.tokenizer.tokenize(text)

    def segment(self, token: int) -> str:
        """A token's text after a word, since some tokenizers drop a space from the start of a text."""
        return self.tokenizer.detokenize([*self._word, token])[len(self.tokenizer.detokenize(self._word)) :]

    @cached_property
    def marks(self) -> dict[int, str]:
        """The tokens that end in a line break or are a colon, with their texts."""
        texts = ((token, self.segment(token)) for token in range(vocabulary_of(self.model)))
        return {token: text for token, text in texts if text.endswith("\n") or text == ":"}

    def submit(self, requests: Sequence[Request], copies: int = 1) -> list[Answer]:
        """Each request's copies are neighbours."""
        count, most = len(requests) * copies, min(MOST_PROMPTS, self.service.max_requests)
        if count > most:
            raise InputError(f"Maximum number of prompts is {most}")
        tokens = copies * sum(each.sequences * length_of(each, self.model) for each in requests)
        if tokens > self.service.max_tokens:
            raise InputError(f"Too many tokens.  {tokens} is greater than {self.service.max_tokens}")
        return self.service.submit(each for each in requests for _ in range(copies))
