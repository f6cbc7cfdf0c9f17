"""Megatron's PUT /api, with the fields and the wordings of 2024."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megac.errors import InputError
from megac.generation import Answer, Request
from megac.generation.engine import length_of, positions_of
from megac.generation.requests import MOST_TOKENS
from megac.server.handler import MOST_PROMPTS, PATIENCE_SECONDS, Fields, RequestHandler, decoding

_SUCCESSORS = {"max_len": "tokens_to_generate", "sentences": "prompts"}
_TOO_LONG = "Length of prompt + tokens_to_generate longer than allowed"
_ABOVE_ZERO = math.ulp(0)


def _prompts(fields: Fields, handler: RequestHandler) -> list[list[int]]:
    if (texts := fields.given.get("prompts")) is None:
        raise InputError("prompts argument required")
    for old, new in _SUCCESSORS.items():
        if old in fields.given:
            raise InputError(f"{old} is no longer used.  Replace with {new}")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InputError("prompts is not a list of strings")
    if not texts:
        raise InputError("prompts is empty")
    if len(texts) > MOST_PROMPTS:
        raise InputError(f"Maximum number of prompts is {MOST_PROMPTS}")
    start = [handler.tokenizer.eod] * fields.switch("add_BOS")
    if not (start or all(texts)):
        raise InputError("Empty prompts require add_BOS=true")
    return [start + handler.tokenize(text) for text in texts]


def _share(fields: Fields, name: str) -> float:
    value = fields.given.get(name, 0.0)
    if not isinstance(value, float) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a positive float less than or equal to 1.0")
    return value


def _sampling(fields: Fields) -> dict[str, Any]:
    hot = "temperature must be a positive number less than or equal to 100.0"
    wide = "top_k must be equal to or greater than 0 and less than or equal to 1000"
    settings = {
        "temperature": fields.number("temperature", 1.0, _ABOVE_ZERO, 100, hot),
        "top_k": fields.integer("top_k", 0, 0, 1000, wide),
        **{name: _share(fields, name) for name in ("top_p", "top_p_decay", "top_p_bound")},
        "seed": fields.integer("random_seed", None, 0, 2**64 - 1, "random_seed must be a positive integer"),
    }
    if settings["top_k"] and settings["top_p"]:
        raise InputError("cannot set both top-k and top-p samplings.")
    for name in ("top_p_decay", "top_p_bound"):
        if settings[name] and not settings["top_p"]:
            raise InputError(f"{name} cannot be set without top_p")
    if settings["top_p_bound"] > settings["top_p"]:
        raise InputError("top_p_bound must be greater than 0 and less than top_p")
    return settings


def _lines(fields: Fields, handler: RequestHandler) -> dict[str, Any]:
    """Megatron names GPT-2's ids for these. Here they are found by their text, so they hold for any vocabulary."""
    names = "stop_on_eol", "stop_on_double_eol", "prevent_newline_after_colon"
    once, twice, bans = switches = [fields.switch(name) for name in names]
    settings: dict[str, Any] = {"stop_tokens": handler.ends}
    if not any(switches):
        return settings
    if not (newlines := [token for token, text in handler.marks.items() if text == "\n"]):
        raise InputError(f"{names[switches.index(True)]} needs a vocabulary with a token for a line break")
    ends = [token for token, text in handler.marks.items() if text != ":"]
    if twice:
        settings["stop_tokens"] = [token for token in ends if handler.marks[token].endswith("\n\n")]
        settings["stop_sequences"] = [(token, newline) for token in ends for newline in newlines]
    elif once:
        settings["stop_tokens"] = ends
    if bans:
        settings["banned_after"] = {token: newlines[0] for token, text in handler.marks.items() if text == ":"}
    return settings


class Call:
    """Making one checks the request and hands it in."""

    def __init__(self, fields: Fields, handler: RequestHandler) -> None:
        self._handler, prompts = handler, _prompts(fields, handler)
        negative = "tokens_to_generate must be an integer greater than or equal to 0"
        self._count = min(fields.integer("tokens_to_generate", 64, 0, math.inf, negative), MOST_TOKENS)
        self._is_scored = fields.switch("logprobs")
        if not (self._count or self._is_scored):
            raise InputError("tokens_to_generate=0 implies logprobs should be True")
        settings = _sampling(fields) | _lines(fields, handler)
        width = fields.integer("beam_width", 0, 1, math.inf, "beam_width must be an integer > 1")
        stop = fields.integer("stop_token", None, -math.inf, math.inf, "stop_token must be an integer")
        penalty = fields.number("length_penalty", 1.0, -10, 10)
        if width and len(prompts) > 1:
            raise InputError("When doing beam_search, batch size must be 1")
        if width:
            stops = handler.ends if stop is None else [stop]
            settings = {"stop_tokens": stops, "length_penalty": penalty} | handler.defaults.settings(prompts[0])
            requests = [self._cut(Request(prompts[0], 0, beam_width=width, **settings))]
        else:
            settings["prompt_logprobs"] = self._is_scored
            requests = self._levelled(
                [Request(ids, 0, **settings, **handler.defaults.settings(ids)) for ids in prompts]
            )
        self.answers = handler.submit(requests)

    def _levelled(self, requests: list[Request]) -> list[Request]:
        """Every row runs to the length of the longest prompt and its new tokens."""
        lengths = [length_of(request, self._handler.model) for request in requests]
        if (end := max(lengths) + self._count) > positions_of(self._handler.model):
            raise InputError(_TOO_LONG)
        counts = [end - length if self._count else 0 for length in lengths]
        return [replace(request, tokens_to_generate=count) for request, count in zip(requests, counts, strict=True)]

    def _cut(self, request: Request) -> Request:
        """A beam search takes as many tokens as the positions allow."""
        if (room := positions_of(self._handler.model) - length_of(request, self._handler.model)) < 1:
            raise InputError(_TOO_LONG)
        return replace(request, tokens_to_generate=min(self._count, room))

    def reply(self, has_left: Callable[[], bool]) -> dict[str, Any]:
        for answer in self.answers:
            while not self._has_ended(answer, has_left):
                pass
        if beams := (first := self.answers[0]).beams:
            length = len(first.request.prompt) + first.request.tokens_to_generate
            filler = [] if self._handler.fills_blanks else self._handler.ends[:1]
            rows = [beam.ids + filler * (length - len(beam.ids)) for beam in beams]
            return self._texts(rows) | {"scores": [beam.score for beam in beams]}
        logprobs = [[token.logprob for token in answer.tokens[1:]] for answer in self.answers]
        return self._texts([answer.ids for answer in self.answers]) | {
            "logprobs": logprobs if self._is_scored else None
        }

    @staticmethod
    def _has_ended(answer: Answer, has_left: Callable[[], bool]) -> bool:
        with decoding(has_left):
            return answer.wait(PATIENCE_SECONDS)

    def _texts(self, rows: list[list[int]]) -> dict[str, Any]:
        segments = [list(map(self._handler.segment, row)) for row in rows]
        return {"text": list(map(self._handler.tokenizer.detokenize, rows)), "segments": segments}
