"""Generation from a script. Every rank that holds a part of the model makes the same call, and gets the result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megac import mpu
from megac.core.functional import rand
from megac.errors import InputError
from megac.generation.engine import Engine, check_request, max_length_of
from megac.generation.requests import Answer, Request, Token, assign_seeds
from megac.model import LanguageModel


def _draw_seed() -> int:
    high, low = (int(part * 2**24) for part in rand(2).tolist())
    return mpu.get_model_parallel_group().broadcast_object(high << 24 | low)


def _start_engine(
    model: LanguageModel, requests: Sequence[Request], max_sequences: int, cuda_graphs: bool
) -> tuple[Engine, list[Answer]]:
    """The KV cache is sized for the `max_sequences` longest sequences, and for at least the widest beam search."""
    for request in requests:
        check_request(request, model)
    lengths = sorted((max_length_of(each, model) for each in requests for _ in range(each.num_sequences)), reverse=True)
    sequences = min(len(lengths), max(max_sequences, *(request.num_sequences for request in requests)))
    with model._own_process_groups():
        engine = Engine(model, sequences, sum(lengths[:sequences]), cuda_graphs)
        answers = [Answer(request) for request in assign_seeds(requests, _draw_seed)]
        for answer in answers:
            engine.add_request(answer)
    return engine, answers


def complete(
    model: LanguageModel, requests: Iterable[Request], max_sequences: int = 64, *, cuda_graphs: bool = True
) -> list[Answer]:
    """Returns the finished answers. At most `max_sequences` are decoded together, which changes no answer."""
    if not (requests := list(requests)):
        return []
    engine, answers = _start_engine(model, requests, max_sequences, cuda_graphs)
    with model._own_process_groups():
        while engine.has_unfinished_requests:
            engine.step()
    for answer in answers:
        answer.wait()
    return answers


def stream(model: LanguageModel, request: Request, *, cuda_graphs: bool = True) -> Iterator[Token]:
    """Yields the answer's tokens, the prompt's included. Each is computed when it is asked for."""
    engine, (answer,) = _start_engine(model, [request], 1, cuda_graphs)

    def tokens() -> Iterator[Token]:
        yielded = 0
        while engine.has_unfinished_requests:
            with model._own_process_groups():
                engine.step()
            yield from answer.tokens[yielded:]
            yielded = len(answer.tokens)
        answer.wait()

    return tokens()


def make_request(prompt: Sequence[int], tokens_to_generate: int, top_k: int | None = None, **settings: Any) -> Request:
    """The request is greedy, unless `top_k`, `temperature` or `top_p` is given."""
    if top_k is None:
        top_k = 0 if settings.keys() & {"temperature", "top_p"} else 1
    return Request(prompt, tokens_to_generate, top_k=top_k, **settings)


def generate(
    model: LanguageModel,
    prompts: Iterable[Sequence[int]],
    tokens_to_generate: int,
    top_k: int | None = None,
    *,
    cuda_graphs: bool = True,
    **settings: Any,
) -> list[list[int]]:
    """Returns each prompt's ids with their continuation, or for GLM with the blanks filled. The settings are those of
    a Request, but decoding is greedy unless `top_k`, `temperature` or `top_p` is given."""
    if isinstance(prompts, str):
        raise InputError("prompts is a string, expected lists of token ids")
    requests = (make_request(prompt, tokens_to_generate, top_k, **settings) for prompt in prompts)
    return [answer.ids for answer in complete(model, requests, cuda_graphs=cuda_graphs)]
