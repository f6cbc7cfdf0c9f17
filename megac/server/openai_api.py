"""What OpenAI's two endpoints share: the sampling fields, each choice's text, and the response or its stream."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from msgspec import Meta, Struct, field

from megac.errors import InputError
from megac.generation import Answer, Request, Token
from megac.generation.detokenizer import OutputDetokenizer
from megac.server.handler import MAX_PROMPTS, POLL_SECONDS, Body, RequestHandler, convert_body, waiting_for_engine

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256
_StopString: TypeAlias = Annotated[str, Meta(min_length=1, max_length=_MAX_STOP_LENGTH)]
_Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
_TokenId: TypeAlias = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]
TopLogprobs: TypeAlias = Annotated[int, Meta(ge=0, le=20)]
MESSAGES = {
    "prompt": "prompt must be a string, a list of token ids, or a list of either",
    "stop": f"stop must be a string of 1 to {_MAX_STOP_LENGTH} characters, or a list of up to {_MAX_STOPS}",
    "logit_bias": "logit_bias must be an object from token ids to numbers from -100 to 100",
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class SamplingBody(Struct):
    """The fields of both endpoints."""

    model: Any = None  # ignored
    user: Any = None  # ignored
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0  # -1 and 0 are off
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float | None = None  # by default, the model's own
    logit_bias: dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]] = field(default_factory=dict)
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_PROMPTS)] = 1
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=_MAX_STOPS)] = field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)

    def make_request(self, handler: RequestHandler, prompt: list[int], max_tokens: int, **settings: Any) -> Request:
        if not -(2**63) <= (self.seed or 0) < 2**64:  # msgspec's bounds end at 2^63
            raise InputError(f"seed is {self.seed!r:.60}, expected an integer of 64 bits")
        settings |= handler.generation_config.request_settings(prompt)
        if self.repetition_penalty is not None:
            settings["repetition_penalty"] = self.repetition_penalty
        return Request(
            prompt,
            max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0) if self.top_p else 1,  # in this API a top_p of 0 is greedy, not off
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=None if self.seed is None else self.seed % 2**64,
            **settings,
        )


def read_body(fields: Mapping[str, Any], schema: type[Body], off_values: Mapping[str, list[Any]]) -> Body:
    """Refuses any field that the schema lacks, unless `off_values` lists its value as one that turns it off."""
    for name, value in fields.items():
        if name not in schema.__struct_fields__ and name not in off_values:
            raise InputError(f"{name!r:.60} is not a field that megac implements")
        if name in off_values and value not in off_values[name]:
            accepted = " or ".join(map(repr, off_values[name]))
            raise InputError(f"{name} is {value!r:.60}, but megac implements only {accepted}")
    return convert_body(fields, schema, MESSAGES)


class Prompt(NamedTuple):
    """The prompt of a completion, whose text the answer continues."""

    ids: list[int]
    text: str | None = None  # None if the client sent ids, which may end inside a character
    num_prefix_ids: int = 0  # leading ids that are not in the text, such as BOS


class Delta(NamedTuple):
    """What is new in a choice."""

    text: str
    tokens: list[tuple[Token, int]]  # each with its offset in the text
    finish_reason: str | None


class Choice:
    """One choice of a completion: an answer's tokens as text in whole characters, up to a stop string.

    Without a `prompt`, the answer is a text of its own. The result does not depend on how many tokens each `update`
    finds.
    """

    def __init__(
        self,
        handler: RequestHandler,
        body: SamplingBody,
        answer: Answer,
        has_logprobs: bool,
        prompt: Prompt | None = None,
        echo: bool = False,
    ) -> None:
        self._answer, self._has_logprobs, self._echo = answer, has_logprobs, echo
        self._has_prompt_text = bool(prompt and prompt.text is not None)
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._detokenizer = OutputDetokenizer(handler.tokenizer, stops + handler.generation_config.stop_strings)
        self._tokens_seen, self._is_in_prompt = (0, True) if prompt else (len(answer.request.prompt), False)
        self._unsent_text = ""
        self._unsent_tokens: list[tuple[Token, int]] = []
        self._prompt_offsets: list[int] = []  # only for a prompt that is echoed as the client sent it
        if prompt and prompt.text is not None and not handler.is_glm:
            offsets = self._detokenizer.set_prompt(prompt.text, prompt.ids[prompt.num_prefix_ids :])
            self._prompt_offsets = [0] * prompt.num_prefix_ids + offsets
            self._append_text(prompt.text)

    def update(self, timeout: float) -> None:
        """Processes the tokens that have arrived, or waits for one."""
        ending = self._answer.ending
        for token in self._answer.tokens_from(self._tokens_seen, timeout):
            if not self.finish_reason:
                self._append_token(token)
        if ending and not self.finish_reason:
            self._answer.wait()
            self._append_text(self._detokenizer.finish(self._is_in_prompt))
            self.finish_reason = self.finish_reason or ending

    def _append_token(self, token: Token) -> None:
        if token.is_prompt != self._is_in_prompt and self._has_prompt_text:
            self._append_text(self._detokenizer.finish(self._is_in_prompt))
        self._is_in_prompt, is_in_prompt_text = token.is_prompt, self._tokens_seen < len(self._prompt_offsets)
        if self._has_logprobs and (self._echo or not token.is_prompt):
            offset = self._prompt_offsets[self._tokens_seen] if is_in_prompt_text else self._detokenizer.length
            self._unsent_tokens.append((token, offset))
        self._tokens_seen += 1
        self.completion_tokens += not token.is_prompt
        if not is_in_prompt_text and (token.is_prompt or token.id not in self._answer.request.stop_tokens):
            self._append_text(self._detokenizer.add(token.id, token.is_prompt))

    def _append_text(self, text: str) -> None:
        if self._echo or not self._is_in_prompt:
            self._unsent_text += text
        if self._detokenizer.has_stopped:
            self.finish_reason = "stop"
            self._answer.abort()

    def pop_delta(self) -> Delta:
        delta = Delta(self._unsent_text, self._unsent_tokens, self.finish_reason)
        self._unsent_text, self._unsent_tokens = "", []
        return delta


class OpenAICall:
    """One call of either endpoint. A subclass checks the body, submits its requests, and sets `choices`."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    choices: list[Choice]

    def __init__(self, handler: RequestHandler, body: SamplingBody, requests: Sequence[Request]) -> None:
        self.handler, self.is_streamed, self._streams_usage = handler, body.stream, body.stream_options.include_usage
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self.answers = handler.submit(requests, body.n)

    def format_choice(self, index: int, delta: Delta) -> dict[str, Any]:
        """Returns an entry of `choices`."""
        raise NotImplementedError

    def response(self, is_disconnected: Callable[[], bool]) -> dict[str, Any]:
        """Waits until every choice has finished."""
        for _ in self._update_choices(is_disconnected):
            pass
        choices = [self.format_choice(index, choice.pop_delta()) for index, choice in enumerate(self.choices)]
        return self.completion(choices, has_usage=True)

    def chunks(self, is_disconnected: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        for index in self._update_choices(is_disconnected):
            if any(delta := self.choices[index].pop_delta()):
                yield self.completion([self.format_choice(index, delta)])
        if self._streams_usage:
            yield self.completion([], has_usage=True)

    def _update_choices(self, is_disconnected: Callable[[], bool]) -> Iterator[int]:
        """Updates the unfinished choices in turn until there is none, and yields the index of each."""
        while unfinished := [index for index, choice in enumerate(self.choices) if not choice.finish_reason]:
            for index in unfinished:
                with waiting_for_engine(is_disconnected):
                    self.choices[index].update(POLL_SECONDS if index == unfinished[0] else 0)
                yield index

    def completion(self, choices: list[Any], has_usage: bool = False) -> dict[str, Any]:
        prompt, completion = self._prompt_tokens, sum(each.completion_tokens for each in self.choices)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {
            "id": self._id,
            "object": self.chunk_object if self.is_streamed else self.response_object,
            "created": self._created,
            "model": self.handler.model_name,
            "choices": choices,
            "usage": usage if has_usage else None,
        }
