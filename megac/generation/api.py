"""Generating from a script. Every rank that holds a part of the model makes the same call, and gets the result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megac import mpu
from megac.core.functional import rand
from megac.errors import InputError
from megac.generation.engine import Engine, check, length_of
from megac.generation.requests import Answer, Request, Token, seeded
from megac.model import LanguageModel


def _draw_seed() -> int:
    high, low = (int(part * 2**24) for part in rand(2).tolist())
    return mpu.get_model_parallel_group().broadcast_object(high << 24 | low)


def _start(model: LanguageModel, requests: Sequence[Request], max_sequences: int) -> tuple[Engine, list[Answer]]:
    for request in requests:
        check(request, model)
    sizes = sorted((length_of(each, model) for each in requests for _ in range(each.sequences)), reverse=True)
    sequences = min(len(sizes), max(max_sequences, *(request.sequences for request in requests)))
    engine = Engine(model, sequences, sum(sizes[:sequences]))
    answers = [Answer(request) for request in seeded(requests, _draw_seed)]
    for answer in answers:
        engine.add(answer)
    return engine, answers


def complete(model: LanguageModel, requests: Iterable[Request], max_sequences: int = 64) -> list[Answer]:
    """The whole answers. The cache holds `max_sequences` at a time, which changes no answer."""
    if not (requests := list(requests)):
        return []
    engine, answers = _start(model, requests, max_sequences)
    while engine.is_busy:
        engine.step()
    for answer in answers:
        answer.wait()
    return answers


def stream(model: LanguageModel, request: Request) -> Iterator[Token]:
    """The answer's tokens, the prompt's included. Each is computed when it is asked for."""
    engine, (answer,) = _start(model, [request], 1)

    def tokens() -> Iterator[Token]:
        done = 0
        while engine.is_busy:
            engine.step()
            yield from answer.tokens[done:]
            done = len(answer.tokens)
        answer.wait()

    return tokens()


def request_of(prompt: Sequence[int], tokens_to_generate: int, top_k: int | None = None, **settings: Any) -> Request:
    """Greedy, unless `top_k`, `temperature` or `top_p` is given."""
    if top_k is None:
        top_k = 0 if settings.keys() & {"temperature", "top_p"} else 1
    return Request(prompt, tokens_to_generate, top_k=top_k, **settings)


def generate(
    model: LanguageModel,
    prompts: Iterable[Sequence[int]],
    tokens_to_generate: int,
    top_k: int | None = None,
    **settings: Any,
) -> list[list[int]]:
    """Each prompt's ids with their continuation, or for GLM with the blanks filled. The settings are a Request's, but
    `top_k` is 1, which is greedy, unless `temperature` or `top_p` is given."""
    if isinstance(prompts, str):
        raise InputError("prompts is a string, expected lists of token ids")
    requests = (request_of(prompt, tokens_to_generate, top_k, **settings) for prompt in prompts)
    return [answer.ids for answer in complete(model, requests)]
