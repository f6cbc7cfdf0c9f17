"""OpenAI's POST /v1/completions, as one response or as a stream of chunks."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from msgspec import Meta, Struct, field

from megac.errors import InputError
from megac.generation import Answer, Request, Token
from megac.generation.detokenizer import OutputDetokenizer
from megac.generation.requests import MAX_POSITIONS
from megac.server.handler import MAX_PROMPTS, POLL_SECONDS, RequestHandler, convert_body, waiting_for_engine

_MAX_STOPS, _MAX_STOP_LENGTH, _MAX_LOGPROBS = 16, 256, 20
_StopString: TypeAlias = Annotated[str, Meta(min_length=1, max_length=_MAX_STOP_LENGTH)]
# These fields are not implemented, but clients send them with the values that turn them off.
_ONLY_VALUES = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "suffix": ""}
_MESSAGES = {
    "prompt": "prompt must be a string, a list of token ids, or a list of either",
    "stop": f"stop must be a string of 1 to {_MAX_STOP_LENGTH} characters, or a list of up to {_MAX_STOPS}",
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionBody(Struct):
    """The body of a request. Other fields, but for those in _ONLY_VALUES, are refused."""

    model: Any = None  # ignored
    user: Any = None  # ignored
    prompt: str | list[str | int | list[int]] = ""
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_POSITIONS)] = 16
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0  # -1 and 0 are off
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_PROMPTS)] = 1
    best_of: int = 1
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=_MAX_STOPS)] = field(default_factory=list)
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=_MAX_LOGPROBS)] | None = None
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)

    def __post_init__(self) -> None:
        if self.best_of not in (1, self.n):
            raise InputError(f"best_of is {self.best_of!r:.60}, but megac implements only a best_of equal to n")
        if not -(2**63) <= (self.seed or 0) < 2**64:  # msgspec's bounds end at 2^63
            raise InputError(f"seed is {self.seed!r:.60}, expected an integer of 64 bits")


def _read_body(fields: Mapping[str, Any]) -> CompletionBody:
    for name, value in fields.items():
        if name not in CompletionBody.__struct_fields__ and name not in _ONLY_VALUES:
            raise InputError(f"{name!r:.60} is not a field that megac implements")
        if name in _ONLY_VALUES and value != _ONLY_VALUES[name]:
            raise InputError(f"{name} is {value!r:.60}, but megac implements only {_ONLY_VALUES[name]!r}")
    return convert_body(fields, CompletionBody, _MESSAGES)


class _Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # None if the client sent ids, which may end inside a character
    num_prefix_ids: int = 0  # leading ids that are not in the text, such as BOS


def _read_prompts(given: str | list[Any], handler: RequestHandler) -> list[_Prompt]:
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"Maximum number of prompts is {MAX_PROMPTS}")
    if any(isinstance(prompt, int) for prompt in prompts):
        raise InputError(_MESSAGES["prompt"])
    return [_tokenize(prompt, handler) if isinstance(prompt, str) else _Prompt(prompt) for prompt in prompts]


def _tokenize(text: str, handler: RequestHandler) -> _Prompt:
    if (ids := handler.tokenize(text)) or handler.is_glm:
        return _Prompt(ids, text, len(handler.tokenizer.prefix_and_suffix[0]))
    bos = handler.generation_config.bos_ids
    return _Prompt(bos, text, len(bos))


class _Choice:
    """One choice of a completion: an answer's tokens as text in whole characters, up to a stop string.

    The result does not depend on how many tokens each `update` finds.
    """

    def __init__(self, handler: RequestHandler, body: CompletionBody, prompt: _Prompt, answer: Answer) -> None:
        self._handler, self._prompt, self._answer = handler, prompt, answer
        self._echo, self._has_logprobs = body.echo, body.logprobs is not None
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._detokenizer = OutputDetokenizer(handler.tokenizer, stops + handler.generation_config.stop_strings)
        self._tokens_seen, self._is_in_prompt = 0, True
        self._unsent_text = ""
        self._unsent_tokens: list[tuple[Token, int]] = []  # each with its text_offset
        self._prompt_offsets: list[int] = []  # only for a prompt that is echoed as the client sent it
        if prompt.text is not None and not handler.is_glm:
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
        if token.is_prompt != self._is_in_prompt and self._prompt.text is not None:
            self._append_text(self._detokenizer.finish(self._is_in_prompt))
        self._is_in_prompt, is_in_prompt_text = token.is_prompt, self._tokens_seen < len(self._prompt_offsets)
        if self._has_logprobs and (self._echo or not token.is_prompt):
            offset = self._prompt_offsets[self._tokens_seen] if is_in_prompt_text else self._detokenizer.length
            self._unsent_tokens.append((token, offset))
        self._tokens_seen += 1
        self.completion_tokens += not token.is_prompt
        if not is_in_prompt_text and (token.is_prompt or token.id not in self._handler.eos_ids):
            self._append_text(self._detokenizer.add(token.id, token.is_prompt))

    def _append_text(self, text: str) -> None:
        if self._echo or not self._is_in_prompt:
            self._unsent_text += text
        if self._detokenizer.has_stopped:
            self.finish_reason = "stop"
            self._answer.abort()

    def pop_delta(self, index: int) -> dict[str, Any] | None:
        """Returns what is new since the last call as an entry of `choices`, or None if nothing is."""
        text, tokens = self._unsent_text, self._unsent_tokens
        if not (text or tokens or self.finish_reason):
            return None
        self._unsent_text, self._unsent_tokens = "", []
        logprobs = self._logprobs(tokens) if self._has_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _logprobs(self, tokens: list[tuple[Token, int]]) -> dict[str, Any]:
        return {
            "tokens": [self._token_name(token.id) for token, _ in tokens],
            "token_logprobs": [token.logprob for token, _ in tokens],
            "top_logprobs": [self._top_logprobs(token) for token, _ in tokens],
            "text_offset": [offset for _, offset in tokens],
        }

    def _token_name(self, token: int) -> str:
        """A token that is part of a character is named by its id. As text, all of those would be U+FFFD."""
        text = self._handler.token_text(token)
        return f"token_id:{token}" if "\ufffd" in text else text

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        by_name: dict[str, float] = {}
        for each, logprob in (*token.top, (token.id, token.logprob)):
            by_name.setdefault(self._token_name(each), logprob)
        return by_name


class CompletionCall:
    """One call of POST /v1/completions. The constructor checks the body, and submits its prompts to the engine."""

    def __init__(self, fields: Mapping[str, Any], handler: RequestHandler) -> None:
        self.body = body = _read_body(fields)
        self._prompts = prompts = _read_prompts(body.prompt, handler)
        settings: dict[str, Any] = {
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": max(body.top_k, 0) if body.top_p else 1,  # in this API a top_p of 0 is greedy, not off
            "seed": None if body.seed is None else body.seed % 2**64,
            "stop_tokens": handler.eos_ids,
            "top_logprobs": body.logprobs or 0,
            "prompt_logprobs": body.echo and body.logprobs is not None,
        }
        requests = [
            Request(prompt.ids, body.max_tokens, **settings, **handler.generation_config.request_settings(prompt.ids))
            for prompt in prompts
        ]
        self.answers = handler.submit(requests, body.n)
        self._choices = [_Choice(handler, body, prompts[i // body.n], answer) for i, answer in enumerate(self.answers)]
        self._header: dict[str, Any] = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": handler.model_name,
        }

    def response(self, is_disconnected: Callable[[], bool]) -> dict[str, Any]:
        """Waits until every choice has finished."""
        for _ in self._update_choices(is_disconnected):
            pass
        return self._completion([choice.pop_delta(i) for i, choice in enumerate(self._choices)], has_usage=True)

    def chunks(self, is_disconnected: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        for index in self._update_choices(is_disconnected):
            if delta := self._choices[index].pop_delta(index):
                yield self._completion([delta], has_usage=False)
        if self.body.stream_options.include_usage:
            yield self._completion([], has_usage=True)

    def _update_choices(self, is_disconnected: Callable[[], bool]) -> Iterator[int]:
        """Updates the unfinished choices in turn until there is none, and yields the index of each."""
        while unfinished := [index for index, choice in enumerate(self._choices) if not choice.finish_reason]:
            for index in unfinished:
                with waiting_for_engine(is_disconnected):
                    self._choices[index].update(POLL_SECONDS if index == unfinished[0] else 0)
                yield index

    def _completion(self, choices: list[Any], has_usage: bool) -> dict[str, Any]:
        prompt = sum(len(each.ids) for each in self._prompts)
        completion = sum(each.completion_tokens for each in self._choices)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return self._header | {"choices": choices, "usage": usage if has_usage else None}
