"""One choice of a completion: an answer's tokens as text in whole characters, up to a stop string.

OpenAI's POST /v1/completions, whole or as a stream.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from megac.errors import InputError
from megac.generation import Answer, Request, Token
from megac.generation.detokenizer import Continuation
from megac.generation.requests import MOST_TOKENS
from megac.server.handler import MOST_PROMPTS, PATIENCE_SECONDS, Fields, RequestHandler, decoding


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # None if it was given as ids, which may end inside a character
    unwritten: int = 0  # the first ids that stand for none of its text, such as one that begins every document


class Style(NamedTuple):
    echoes: bool
    is_scored: bool
    stops: Sequence[str]


class Choice:
    """What it gives does not depend on how many tokens had arrived at each `take`."""

    def __init__(self, handler: RequestHandler, answer: Answer, prompt: Prompt, style: Style) -> None:
        self._handler, self.answer, self._prompt, self._style = handler, answer, prompt, style
        self.finish_reason: str | None = None
        self.generated = 0
        self._text, self._is_in_prompt = Continuation(handler.tokenizer, style.stops), True
        self._taken, self._ready = 0, ""
        self._scored: list[tuple[Token, int]] = []
        self._offsets: list[int] = []  # of the tokens of a prompt that is echoed as it was typed
        if prompt.text is not None and not handler.fills_blanks:
            self._offsets = [0] * prompt.unwritten + self._text.follow(prompt.text, prompt.ids[prompt.unwritten :])
            self._put(prompt.text)

    def take(self, timeout: float) -> None:
        """Takes the tokens that have arrived, or waits for one."""
        ending = self.answer.ending
        for token in self.answer.tokens_from(self._taken, timeout):
            if not self.finish_reason:
                self._add(token)
        if ending and not self.finish_reason:
            self.answer.wait()
            self._put(self._text.finish(self._is_in_prompt))
            self.finish_reason = self.finish_reason or ending

    def _add(self, token: Token) -> None:
        if token.is_prompt != self._is_in_prompt and self._prompt.text is not None:
            self._put(self._text.finish(self._is_in_prompt))
        self._is_in_prompt, is_typed = token.is_prompt, self._taken < len(self._offsets)
        if self._style.is_scored and (self._style.echoes or not token.is_prompt):
            self._scored.append((token, self._offsets[self._taken] if is_typed else self._text.length))
        self._taken += 1
        self.generated += not token.is_prompt
        if not is_typed and (token.is_prompt or token.id not in self._handler.ends):
            self._put(self._text.add(token.id, token.is_prompt))

    def _put(self, text: str) -> None:
        if self._style.echoes or not self._is_in_prompt:
            self._ready += text
        if self._text.has_stopped:
            self.finish_reason = "stop"
            self.answer.close()

    def news(self, index: int) -> dict[str, Any] | None:
        """What has been taken since the last call, in OpenAI's form; None if that is nothing."""
        if not (self._ready or self._scored or self.finish_reason):
            return None
        logprobs = {
            "tokens": [self._name(token.id) for token, _ in self._scored],
            "token_logprobs": [token.logprob for token, _ in self._scored],
            "top_logprobs": [self._likeliest(token) for token, _ in self._scored],
            "text_offset": [offset for _, offset in self._scored],
        }
        text, self._ready, self._scored = self._ready, "", []
        scores = logprobs if self._style.is_scored else None
        return {"index": index, "text": text, "logprobs": scores, "finish_reason": self.finish_reason}

    def _name(self, token: int) -> str:
        """Parts of characters would all be U+FFFD, and so one key."""
        text = self._handler.segment(token)
        return f"token_id:{token}" if "\ufffd" in text else text

    def _likeliest(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        named: dict[str, float] = {}
        for each, logprob in (*token.top, (token.id, token.logprob)):
            named.setdefault(self._name(each), logprob)
        return named


MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS = 16, 256, 20
_KNOWN = (
    *("model", "prompt", "max_tokens", "temperature", "top_p", "top_k", "n", "seed", "stop", "echo", "logprobs"),
    *("stream", "stream_options", "user", "best_of"),
)
# Not implemented, but clients send them with the values that ask for nothing.
_IDLE = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "suffix": ""}


def _refuse_the_rest(fields: Fields) -> None:
    for name, value in fields.given.items():
        if name not in _KNOWN and name not in _IDLE:
            raise InputError(f"{name!r:.60} is not a field that megac implements")
        if name in _IDLE and value != _IDLE[name]:
            raise InputError(f"{name} is {value!r:.60}, but megac implements only {_IDLE[name]!r}")
    if (best_of := fields.given.get("best_of", 1)) not in (1, fields.given.get("n", 1)):
        raise InputError(f"best_of is {best_of!r:.60}, but megac implements only a best_of equal to n")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _prompt(given: Any, handler: RequestHandler) -> Prompt:
    if _is_ids(given):
        return Prompt(given)
    if not isinstance(given, str):
        raise InputError("prompt must be a string, a list of token ids, or a list of either")
    if not ((ids := handler.tokenize(given)) or handler.fills_blanks):
        return Prompt(handler.defaults.start, given, len(handler.defaults.start))
    return Prompt(ids, given, len(handler.tokenizer.prefix_and_suffix[0]))


def _prompts(fields: Fields, handler: RequestHandler) -> list[Prompt]:
    given = fields.given.get("prompt", "")
    several = given if isinstance(given, list) and not _is_ids(given) else [given]
    if len(several) > MOST_PROMPTS:
        raise InputError(f"Maximum number of prompts is {MOST_PROMPTS}")
    return [_prompt(each, handler) for each in several]


def _stops(fields: Fields) -> list[str]:
    given = fields.given.get("stop", [])
    stops = given if isinstance(given, list) else [given]
    if len(stops) > MOST_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops):
        raise InputError(f"stop must be a string of 1 to {LONGEST_STOP} characters, or a list of up to {MOST_STOPS}")
    return stops


def _sampling(fields: Fields) -> dict[str, Any]:
    top_p, seed = fields.number("top_p", 1, 0, 1), fields.integer("seed", None, -(2**63), 2**64 - 1)
    top_k = max(fields.integer("top_k", 0, -1, 2**31 - 1), 0)
    return {
        "temperature": fields.number("temperature", 1, 0, 100),
        "top_p": top_p,
        "top_k": top_k if top_p else 1,  # here a top_p of 0 leaves the likeliest token alone
        "seed": None if seed is None else seed % 2**64,
    }


class Completion:
    """Making one checks the request and hands it in."""

    def __init__(self, fields: Fields, handler: RequestHandler) -> None:
        _refuse_the_rest(fields)
        self.is_streamed, options = fields.switch("stream"), fields.given.get("stream_options", {})
        if not isinstance(options, dict):
            raise InputError("stream_options must be an object")
        self._ends_with_usage = options.get("include_usage") is True
        listed, copies = fields.integer("logprobs", None, 0, MOST_LOGPROBS), fields.integer("n", 1, 1, MOST_PROMPTS)
        style = Style(fields.switch("echo"), listed is not None, _stops(fields) + handler.defaults.stop_strings)
        count, settings = fields.integer("max_tokens", 16, 0, MOST_TOKENS), _sampling(fields)
        settings |= {"top_logprobs": listed or 0, "prompt_logprobs": style.echoes and style.is_scored}
        self._prompts = _prompts(fields, handler)
        requests = [
            Request(each.ids, count, stop_tokens=handler.ends, **settings, **handler.defaults.settings(each.ids))
            for each in self._prompts
        ]
        self.answers = handler.submit(requests, copies)
        self._choices = [
            Choice(handler, each, self._prompts[n // copies], style) for n, each in enumerate(self.answers)
        ]
        name, now = f"cmpl-{secrets.token_hex(12)}", int(time.time())
        self._head: dict[str, Any] = {"id": name, "object": "text_completion", "created": now, "model": handler.name}

    def _progress(self, has_left: Callable[[], bool]) -> Iterator[int]:
        """Takes tokens until every choice has finished. Yields the index of each that it has looked at."""
        while unfinished := [index for index, choice in enumerate(self._choices) if not choice.finish_reason]:
            for index in unfinished:
                with decoding(has_left):
                    self._choices[index].take(PATIENCE_SECONDS if index == unfinished[0] else 0)
                yield index

    def _with(self, choices: list[Any], has_usage: bool) -> dict[str, Any]:
        read, written = sum(len(each.ids) for each in self._prompts), sum(each.generated for each in self._choices)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return self._head | {"choices": choices, "usage": usage if has_usage else None}

    def reply(self, has_left: Callable[[], bool]) -> dict[str, Any]:
        for _ in self._progress(has_left):
            pass
        return self._with([choice.news(index) for index, choice in enumerate(self._choices)], has_usage=True)

    def chunks(self, has_left: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        for index in self._progress(has_left):
            if news := self._choices[index].news(index):
                yield self._with([news], has_usage=False)
        if self._ends_with_usage:
            yield self._with([], has_usage=True)
