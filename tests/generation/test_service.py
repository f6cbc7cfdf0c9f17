"""Requests that come and go while others run."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.decoding import prompts_of, small_model

import megac
from megac.generation import Request, complete
from megac.generation.async_engine import AsyncEngine, Busy


@contextmanager
def running(service):
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(service.run)
        try:
            yield service
        finally:
            service.stop()
            ended.result(60)


def test_requests_that_overlap_get_the_answers_that_they_get_alone():
    model, prompts = small_model("hybrid"), prompts_of("hybrid", range(1, 25))
    requests = [Request(each, 30 - n, seed=n, beam_width=n % 5 // 3 * 2) for n, each in enumerate(prompts)]
    alone = [complete(model, [request])[0].tokens for request in requests]

    def ask(request):
        (leaving,), (answer,) = service.submit([Request([1], 60)]), service.submit([request])
        next(iter(leaving))
        leaving.close()
        return list(answer)

    with running(AsyncEngine(model, 5, 130, 64)) as service, ThreadPoolExecutor(6) as clients:
        assert list(clients.map(ask, requests)) == alone


def test_limits_refuse_all_of_a_call_and_a_closed_answer_gives_up_its_room():
    service = AsyncEngine(small_model("gpt"), 2, 256, 3)
    for request, message in (
        (Request([1], 1, beam_width=3), "the cache holds 2 sequences"),
        (Request([1], 200, beam_width=2), "comes to 402 tokens, but the cache holds 256"),
    ):
        with pytest.raises(megac.InputError, match=message):
            service.submit([Request([1], 1), request])
    long, waiting, short = service.submit([Request([1], 255), Request([1], 255), Request([1], 2)])
    with pytest.raises(Busy, match="3 requests are unanswered"):
        service.submit([Request([1], 1)])
    long.close()
    waiting.close()
    with running(service):
        assert short.wait(60)
    assert [(each.ending, len(each.tokens)) for each in (long, waiting, short)] == [("closed", 0)] * 2 + [("length", 3)]
    with pytest.raises(Busy, match="stopping"):
        service.submit([Request([1], 1)])


def test_stopping_fails_the_answers_that_are_unfinished():
    service = AsyncEngine(small_model("gpt"), 2, 256, 3)
    (answer,) = service.submit([Request([1], 9)])
    service.stop()
    service.run()
    with pytest.raises(Busy, match="has stopped"):
        list(answer)


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_a_request_that_overflows_harms_neither_its_neighbours_nor_its_heirs(device, dtype):
    """Pitfall 33: it leaves NaN in its keys, values and states."""
    model = small_model("hybrid", params_dtype=dtype)
    table = model.embedding.word_embeddings.weight.gather()
    table[0] = np.nan
    model.embedding.word_embeddings.weight.assign(table)
    good, bad = [Request([n], 3, top_k=1, top_logprobs=2) for n in (1, 2)], Request([0] * 8, 1)
    alone = [complete(model, [request])[0].tokens for request in good]
    service = AsyncEngine(model, 3, 13, 3)
    first, failed, second = service.submit([good[0], bad, good[1]])
    with running(service):
        assert [list(first), list(second)] == alone
    with pytest.raises(megac.InputError, match="not finite"):
        failed.wait()
