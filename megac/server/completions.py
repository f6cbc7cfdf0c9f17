"""OpenAI's POST /v1/completions."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from megac.errors import InputError
from megac.generation import Token
from megac.generation.requests import MAX_POSITIONS
from megac.server.handler import MAX_PROMPTS, RequestHandler
from megac.server.openai_api import MESSAGES, Choice, Delta, OpenAICall, Prompt, SamplingBody, TopLogprobs, read_body


class CompletionBody(SamplingBody):
    prompt: str | list[str | int | list[int]] = ""
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_POSITIONS)] = 16
    best_of: int = 1
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def __post_init__(self) -> None:
        if self.best_of not in (1, self.n):
            raise InputError(f"best_of is {self.best_of!r:.60}, but megac implements only a best_of equal to n")


def _read_prompts(given: str | list[Any], handler: RequestHandler) -> list[Prompt]:
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"Maximum number of prompts is {MAX_PROMPTS}")
    if any(isinstance(prompt, int) for prompt in prompts):
        raise InputError(MESSAGES["prompt"])
    return [_tokenize(prompt, handler) if isinstance(prompt, str) else Prompt(prompt) for prompt in prompts]


def _tokenize(text: str, handler: RequestHandler) -> Prompt:
    if (ids := handler.tokenize(text)) or handler.is_glm:
        return Prompt(ids, text, len(handler.tokenizer.prefix_and_suffix[0]))
    bos = handler.generation_config.bos_ids
    return Prompt(bos, text, len(bos))


class CompletionCall(OpenAICall):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, fields: Mapping[str, Any], handler: RequestHandler) -> None:
        body = read_body(fields, CompletionBody, {"suffix": [""]})
        prompts, self._has_logprobs = _read_prompts(body.prompt, handler), body.logprobs is not None
        settings = {
            "stop_tokens": handler.eos_ids,
            "top_logprobs": body.logprobs or 0,
            "prompt_logprobs": body.echo and self._has_logprobs,
        }
        requests = [body.make_request(handler, prompt.ids, body.max_tokens, **settings) for prompt in prompts]
        super().__init__(handler, body, requests)
        self.choices = [
            Choice(handler, body, answer, self._has_logprobs, prompts[index // body.n], body.echo)
            for index, answer in enumerate(self.answers)
        ]

    def format_choice(self, index: int, delta: Delta) -> dict[str, Any]:
        logprobs = self._logprobs(delta.tokens) if self._has_logprobs else None
        return {"index": index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, tokens: list[tuple[Token, int]]) -> dict[str, Any]:
        return {
            "tokens": [self.handler.token_name(token.id) for token, _ in tokens],
            "token_logprobs": [token.logprob for token, _ in tokens],
            "top_logprobs": [self._top_logprobs(token) for token, _ in tokens],
            "text_offset": [offset for _, offset in tokens],
        }

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        by_name: dict[str, float] = {}
        for each, logprob in (*token.top, (token.id, token.logprob)):
            by_name.setdefault(self.handler.token_name(each), logprob)
        return by_name
