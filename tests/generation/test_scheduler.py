"""The scheduler: no client waits for another to finish, and preemption changes no answer."""

import pytest
from support.decoding import prompts_of, small_model

from megac.generation import Answer, Request, complete
from megac.generation.engine import Engine
from megac.generation.kv_cache import KVCache
from megac.generation.requests import assign_seeds

SLICE = 3


@pytest.fixture(autouse=True)
def _a_short_time_slice(monkeypatch):
    monkeypatch.setattr("megac.generation.engine.TIME_SLICE", SLICE)


def submit(engine, client, *requests):
    answers = [Answer(request) for request in assign_seeds(requests, int)]
    for answer in answers:
        engine.add_request(answer, client)
    return answers


def steps_until_done(engine, answers):
    steps = 0
    while not all(answer.ending for answer in answers):
        engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize(
    "requests",
    [
        [Request([1], 199)],
        [Request([1], 49)] * 4,
        [Request([1], 49, beam_width=4)],
        [Request([1, 2], 0, prompt_logprobs=True)] * 100,
    ],
    ids=["all the tokens", "all the sequences", "beams", "many prompts"],
)
def test_a_short_request_waits_one_time_slice_for_a_large_one(requests):
    engine = Engine(small_model("llama"), 4, 200)
    large = submit(engine, 0, *requests)
    engine.step()
    assert steps_until_done(engine, submit(engine, 1, Request([2], 3))) <= 2 * SLICE + 3
    assert not large[-1].ending


def test_short_requests_do_not_starve_one_that_needs_the_whole_kv_cache():
    engine = Engine(small_model("llama"), 4, 30)
    (large,) = submit(engine, 0, Request([1], 29))
    for client in range(1, 30):
        steps_until_done(engine, submit(engine, client, Request([2], 1), Request([3], 2)))
    assert large.ending == "length"


def test_prefill_is_round_robin_among_clients_and_decode_goes_on_meanwhile():
    engine = Engine(small_model("llama"), 16, 200)
    (decoding,) = submit(engine, 0, Request([1], 50))
    engine.step()
    many, few = (submit(engine, client, *[Request([1], 1)] * count) for client, count in ((1, 10), (2, 2)))
    assert steps_until_done(engine, few) == 4 and len(decoding.tokens) == 2 + 4
    assert sum(bool(answer.ending) for answer in many) == 2


@pytest.mark.parametrize(
    "family, device",
    [*((name, "cpu") for name in ("gpt", "window", "mamba", "glm")), ("hybrid", "cuda")],
    indirect=["device"],
)
def test_preemption_changes_no_bit_and_its_memory_is_bounded(family, device, monkeypatch):
    swaps, swap_in = [], KVCache.swap_in
    monkeypatch.setattr(KVCache, "swap_in", lambda *args: swaps.append(swap_in(*args)))
    model = small_model(family)
    requests = [
        Request(prompt, 12, seed=number, top_logprobs=2, beam_width=2 * (number % 3 == 0))
        for number, prompt in enumerate(prompts_of(family, [3, 9, 20, 5, 2, 30, 7, 11]))
    ]
    engine = Engine(model, 3, 50)
    answers = [each for number, request in enumerate(requests) for each in submit(engine, number % 6, request)]
    while engine.has_unfinished_requests:
        engine.step()
        held = [slot.length for state in engine.scheduler.swapped for slot in state.slots]
        assert len(held) <= 2 * 3 and sum(held) <= 2 * 50
        if engine.scheduler.swapped and len(swaps) == 4 and not any(each.ending == "abort" for each in answers):
            engine.finish_request(
                answers[min(answers.index(state.answer) for state in engine.scheduler.swapped)], "abort"
            )
    kept = [answer for answer in answers if answer.ending != "abort"]
    assert len(swaps) > 4 and len(kept) == 7
    for answer, alone in zip(kept, complete(model, [requests[answers.index(each)] for each in kept], 1), strict=True):
        assert (answer.tokens, answer.beams) == (alone.tokens, alone.beams)
