"""What all the APIs share: typed request bodies, the model's tokenizer, the limits on a request, and its failures."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar

import msgspec

from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.generation import Answer, Request
from megac.generation.async_engine import AsyncEngine
from megac.generation.engine import max_length_of
from megac.generation.generation_config import GenerationConfig
from megac.generation.model_runner import sampled_vocab_size
from megac.glm import GLMTokenizer
from megac.tokenizer import NullTokenizer
from megac.tokenizer.base import BYTES_TO_UNICODE

MAX_PROMPTS = 128
POLL_SECONDS = 0.1  # between two checks that the client is still connected

Body = TypeVar("Body", bound=msgspec.Struct)
_fields_of = cache(msgspec.structs.fields)


class ClientDisconnected(Exception):
    """The client has closed its connection."""


class GenerationFailed(Exception):
    """The model could not answer a valid request."""


def parse_json_body(body: bytes) -> dict[str, Any]:
    """Returns the fields that are not null. The standard library parses them, because it also reads UTF-16 and a
    byte-order mark, as in a file that an editor on Windows saved."""
    try:
        record = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise InputError(f"the body is a JSON {type(record).__name__}, expected an object")
    return {name: value for name, value in record.items() if value is not None}


def convert_body(fields: Mapping[str, Any], schema: type[Body], messages: Mapping[str, str]) -> Body:
    """Checks the fields that the schema declares. They are converted one by one, so that the error for a bad one can
    be its entry in `messages`."""
    values = {}
    for field in _fields_of(schema):
        if field.name in fields:
            try:
                values[field.name] = get_field(fields, field.name, field.type, "the request")
            except InputError as error:
                raise InputError(messages.get(field.name, str(error))) from None
    return schema(**values)


@contextmanager
def waiting_for_engine(is_disconnected: Callable[[], bool]) -> Iterator[None]:
    """Wraps one short wait for an answer. The request was valid, so an error from the engine is the server's fault."""
    if is_disconnected():
        raise ClientDisconnected
    try:
        yield
    except (InputError, MemoryError) as error:
        raise GenerationFailed(str(error) or "out of memory") from None


class RequestHandler:
    """Tokenizes prompts and submits them to the engine, from any thread of rank 0.

    If the model has no tokenizer, a text is ids separated by spaces, and no id ends it.
    """

    def __init__(self, engine: AsyncEngine, model_name: str) -> None:
        self.engine, self.model, self.model_name = engine, engine.model, model_name
        self.tokenizer = self.model.tokenizer or NullTokenizer(self.model.config.vocab_size)
        self.generation_config = GenerationConfig(self.model.tokenizer)
        self.eos_ids = self.generation_config.eos_ids
        self.is_glm = isinstance(self.tokenizer, GLMTokenizer)
        tokens = range(sampled_vocab_size(self.model))
        words = ([token] for token in tokens if self.tokenizer.detokenize([token]).isalnum())
        self._some_word = next(words, []) if self.model.tokenizer else []

    def tokenize(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a prompt has half of a surrogate pair at character {error.start}") from None
        return self.tokenizer.tokenize(text)

    def token_text(self, token: int) -> str:
        """The token is detokenized after a word, because some tokenizers drop a space at the start of a text."""
        word = self.tokenizer.detokenize(self._some_word)
        return self.tokenizer.detokenize([*self._some_word, token])[len(word) :]

    def token_name(self, token: int) -> str:
        """A token that is part of a character is named by its id. As text, all of those would be U+FFFD."""
        text = self.token_text(token)
        return f"token_id:{token}" if "\ufffd" in text else text

    def token_bytes(self, token: int) -> bytes:
        """For part of a character, they are read from the vocabulary: a byte's token, or byte-level BPE's letters."""
        text, piece = self.token_text(token), self.tokenizer.piece(token)
        if "\ufffd" in text and (byte := re.fullmatch("<0x([0-9A-F]{2})>", piece)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and set(piece) <= set(BYTES_TO_UNICODE):
            return bytes(map(BYTES_TO_UNICODE.index, piece))
        return text.encode()

    @cached_property
    def newline_and_colon_tokens(self) -> dict[int, str]:
        """The text of each token that ends in a line break or is a colon."""
        texts = ((token, self.token_text(token)) for token in range(sampled_vocab_size(self.model)))
        return {token: text for token, text in texts if text.endswith("\n") or text == ":"}

    def submit(self, requests: Sequence[Request], n: int = 1) -> list[Answer]:
        """Returns `n` consecutive answers for each request. The errors are worded as Megatron's."""
        if len(requests) * n > (max_prompts := min(MAX_PROMPTS, self.engine.max_requests)):
            raise InputError(f"Maximum number of prompts is {max_prompts}")
        tokens = n * sum(request.num_sequences * max_length_of(request, self.model) for request in requests)
        if tokens > self.engine.max_tokens:
            raise InputError(f"Too many tokens.  {tokens} is greater than {self.engine.max_tokens}")
        return self.engine.submit(request for request in requests for _ in range(n))
