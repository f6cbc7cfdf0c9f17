"""AsyncEngine: requests are submitted and aborted while others run."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.decoding import prompts_of, small_model

import megac
from megac.generation import Request, complete
from megac.generation.async_engine import AsyncEngine, EngineUnavailable


@contextmanager
def running(engine):
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(engine.run)
        try:
            yield engine
        finally:
            engine.stop()
            ended.result(60)


def test_requests_that_overlap_get_the_answers_that_they_get_alone():
    model, prompts = small_model("hybrid"), prompts_of("hybrid", range(1, 25))
    requests = [Request(each, 30 - n, seed=n, beam_width=n % 5 // 3 * 2) for n, each in enumerate(prompts)]
    alone = [complete(model, [request])[0].tokens for request in requests]

    def ask(request):
        (aborted,), (answer,) = engine.submit([Request([1], 60)]), engine.submit([request])
        next(iter(aborted))
        aborted.abort()
        return list(answer)

    with running(AsyncEngine(model, 5, 130, 64)) as engine, ThreadPoolExecutor(6) as clients:
        assert list(clients.map(ask, requests)) == alone


def test_a_limit_refuses_a_whole_call_and_an_aborted_request_frees_its_cache_slot():
    engine = AsyncEngine(small_model("gpt"), 2, 256, 3)
    for request, message in (
        (Request([1], 1, beam_width=3), "the KV cache holds 2 sequences"),
        (Request([1], 200, beam_width=2), "needs 402 tokens, but the KV cache holds 256"),
    ):
        with pytest.raises(megac.InputError, match=message):
            engine.submit([Request([1], 1), request])
    long, waiting, short = engine.submit([Request([1], 255), Request([1], 255), Request([1], 2)])
    with pytest.raises(EngineUnavailable, match="3 requests are unanswered"):
        engine.submit([Request([1], 1)])
    long.abort()
    waiting.abort()
    with running(engine):
        assert short.wait(60)
    assert [(each.ending, len(each.tokens)) for each in (long, waiting, short)] == [("abort", 0)] * 2 + [("length", 3)]
    with pytest.raises(EngineUnavailable, match="stopping"):
        engine.submit([Request([1], 1)])


def test_stopping_fails_the_answers_that_are_unfinished():
    engine = AsyncEngine(small_model("gpt"), 2, 256, 3)
    (answer,) = engine.submit([Request([1], 9)])
    engine.stop()
    engine.run()
    with pytest.raises(EngineUnavailable, match="has stopped"):
        list(answer)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_a_request_that_overflows_harms_neither_its_batch_nor_the_next_user_of_its_cache_slot(device, dtype):
    """The request leaves NaN in its keys, values and states."""
    model = small_model("hybrid", params_dtype=dtype)
    table = model.embedding.word_embeddings.weight.gather()
    table[0] = np.nan
    model.embedding.word_embeddings.weight.assign(table)
    good, bad = [Request([n], 3, top_k=1, top_logprobs=2) for n in (1, 2)], Request([0] * 8, 1)
    alone = [complete(model, [request])[0].tokens for request in good]
    engine = AsyncEngine(model, 3, 13, 3)
    first, failed, second = engine.submit([good[0], bad, good[1]])
    with running(engine):
        assert [list(first), list(second)] == alone
    with pytest.raises(megac.InputError, match="not finite"):
        failed.wait()
