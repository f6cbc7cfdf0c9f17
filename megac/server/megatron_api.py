"""Megatron's PUT /api, with the fields and the error messages of its text generation server of 2024."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from megac.errors import InputError
from megac.generation import Answer, Request
from megac.generation.engine import max_length_of, max_model_length
from megac.generation.requests import MAX_POSITIONS
from megac.server.handler import MAX_PROMPTS, POLL_SECONDS, RequestHandler, convert_body, waiting_for_engine

_REPLACED_FIELDS = {"max_len": "tokens_to_generate", "sentences": "prompts"}
_TOP_P_FIELDS = "top_p", "top_p_decay", "top_p_bound"
_NEWLINE_FIELDS = "stop_on_eol", "stop_on_double_eol", "prevent_newline_after_colon"
_TOO_LONG = "Length of prompt + tokens_to_generate longer than allowed"
_MESSAGES = {
    "prompts": "prompts is not a list of strings",
    "tokens_to_generate": "tokens_to_generate must be an integer greater than or equal to 0",
    "temperature": "temperature must be a positive number less than or equal to 100.0",
    "top_k": "top_k must be equal to or greater than 0 and less than or equal to 1000",
    "random_seed": "random_seed must be a positive integer",
    "beam_width": "beam_width must be an integer > 1",
    "stop_token": "stop_token must be an integer",
    **{name: f"{name} must be a positive float less than or equal to 1.0" for name in _TOP_P_FIELDS},
    **{name: f"{name} must be a boolean value" for name in ("no_log", "add_BOS", "logprobs", *_NEWLINE_FIELDS)},
}


class GenerateBody(Struct):
    """The body of a request. Other fields are ignored."""

    prompts: list[str]
    no_log: bool = False
    add_BOS: bool = False
    tokens_to_generate: Annotated[int, Meta(ge=0)] = 64
    logprobs: bool = False
    temperature: Annotated[float, Meta(gt=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=0, le=1000)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    top_p_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    top_p_bound: Annotated[float, Meta(ge=0, le=1)] = 0.0
    random_seed: int | None = None
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    prevent_newline_after_colon: bool = False
    beam_width: Annotated[int, Meta(ge=1)] = 0  # 0, which a client cannot send, is no beam search
    stop_token: int | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0

    def __post_init__(self) -> None:
        if not self.prompts:
            raise InputError("prompts is empty")
        if len(self.prompts) > MAX_PROMPTS:
            raise InputError(f"Maximum number of prompts is {MAX_PROMPTS}")
        if not (self.add_BOS or all(self.prompts)):
            raise InputError("Empty prompts require add_BOS=true")
        if not (self.tokens_to_generate or self.logprobs):
            raise InputError("tokens_to_generate=0 implies logprobs should be True")
        for name in _TOP_P_FIELDS:
            if isinstance(getattr(self, name), int):  # Megatron takes 1.0, and not 1
                raise InputError(_MESSAGES[name])
        if not 0 <= (self.random_seed or 0) < 2**64:  # msgspec's bounds end at 2^63
            raise InputError(_MESSAGES["random_seed"])
        if self.top_k and self.top_p:
            raise InputError("cannot set both top-k and top-p samplings.")
        for name in ("top_p_decay", "top_p_bound"):
            if getattr(self, name) and not self.top_p:
                raise InputError(f"{name} cannot be set without top_p")
        if self.top_p_bound > self.top_p:
            raise InputError("top_p_bound must be greater than 0 and less than top_p")
        if self.beam_width and len(self.prompts) > 1:
            raise InputError("When doing beam_search, batch size must be 1")


def _read_body(fields: Mapping[str, Any]) -> GenerateBody:
    if "prompts" not in fields:
        raise InputError("prompts argument required")
    for old, new in _REPLACED_FIELDS.items():
        if old in fields:
            raise InputError(f"{old} is no longer used.  Replace with {new}")
    return convert_body(fields, GenerateBody, _MESSAGES)


def _stop_settings(body: GenerateBody, handler: RequestHandler) -> dict[str, Any]:
    """Megatron hard-codes GPT-2's ids of the line break and the colon. Here they are found in any vocabulary."""
    settings: dict[str, Any] = {"stop_tokens": handler.eos_ids}
    if not (enabled := [name for name in _NEWLINE_FIELDS if getattr(body, name)]):
        return settings
    texts = handler.newline_and_colon_tokens
    if not (newlines := [token for token, text in texts.items() if text == "\n"]):
        raise InputError(f"{enabled[0]} needs a vocabulary with a token for a line break")
    line_ends = [token for token, text in texts.items() if text != ":"]
    if body.stop_on_double_eol:
        settings["stop_tokens"] = [token for token in line_ends if texts[token].endswith("\n\n")]
        settings["stop_sequences"] = [(token, newline) for token in line_ends for newline in newlines]
    elif body.stop_on_eol:
        settings["stop_tokens"] = line_ends
    if body.prevent_newline_after_colon:
        settings["banned_after"] = {token: newlines[0] for token, text in texts.items() if text == ":"}
    return settings


class GenerateCall:
    """One call of PUT /api. The constructor checks the body, and submits its prompts to the engine."""

    def __init__(self, fields: Mapping[str, Any], handler: RequestHandler) -> None:
        self._handler, self._body = handler, (body := _read_body(fields))
        bos = [handler.tokenizer.eod] if body.add_BOS else []
        prompts = [bos + handler.tokenize(text) for text in body.prompts]
        requests = [self._beam_request(prompts[0])] if body.beam_width else self._sampling_requests(prompts)
        self.answers = handler.submit(requests)

    def _sampling_requests(self, prompts: list[list[int]]) -> list[Request]:
        """As in Megatron's padded batch, every sequence runs to the longest prompt's length + tokens_to_generate."""
        body, handler = self._body, self._handler
        settings = {name: getattr(body, name) for name in ("temperature", "top_k", *_TOP_P_FIELDS)}
        settings |= {"seed": body.random_seed, "prompt_logprobs": body.logprobs, **_stop_settings(body, handler)}
        requests = [Request(ids, 0, **settings, **handler.generation_config.request_settings(ids)) for ids in prompts]
        lengths = [max_length_of(request, handler.model) for request in requests]
        if (end := max(lengths) + body.tokens_to_generate) > max_model_length(handler.model):
            raise InputError(_TOO_LONG)
        counts = [end - length if body.tokens_to_generate else 0 for length in lengths]
        return [replace(request, tokens_to_generate=count) for request, count in zip(requests, counts, strict=True)]

    def _beam_request(self, prompt: list[int]) -> Request:
        """As in Megatron, a beam search that would pass the model's last position is shortened, and not refused."""
        body, handler = self._body, self._handler
        request = Request(
            prompt,
            0,
            beam_width=body.beam_width,
            stop_tokens=handler.eos_ids if body.stop_token is None else [body.stop_token],
            length_penalty=body.length_penalty,
            **handler.generation_config.request_settings(prompt),
        )
        if (free := max_model_length(handler.model) - max_length_of(request, handler.model)) < 1:
            raise InputError(_TOO_LONG)
        return replace(request, tokens_to_generate=min(body.tokens_to_generate, free, MAX_POSITIONS))

    def response(self, is_disconnected: Callable[[], bool]) -> dict[str, Any]:
        """Waits for every answer."""
        for answer in self.answers:
            _wait(answer, is_disconnected)
        if beams := (first := self.answers[0]).beams:
            length = len(first.request.prompt) + first.request.tokens_to_generate
            padding = [] if self._handler.is_glm else self._handler.eos_ids[:1]
            sequences = [beam.ids + padding * (length - len(beam.ids)) for beam in beams]
            return self._texts(sequences) | {"scores": [beam.score for beam in beams]}
        logprobs = [[token.logprob for token in answer.tokens[1:]] for answer in self.answers]
        sequences = [answer.ids for answer in self.answers]
        return self._texts(sequences) | {"logprobs": logprobs if self._body.logprobs else None}

    def _texts(self, sequences: list[list[int]]) -> dict[str, Any]:
        segments = [list(map(self._handler.token_text, ids)) for ids in sequences]
        return {"text": list(map(self._handler.tokenizer.detokenize, sequences)), "segments": segments}


def _wait(answer: Answer, is_disconnected: Callable[[], bool]) -> None:
    while True:
        with waiting_for_engine(is_disconnected):
            if answer.wait(POLL_SECONDS):
                return
