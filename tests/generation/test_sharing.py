"""Callers share the cache: none waits for another to finish, and preemption changes no answer."""

import pytest
from support.decoding import prompts_of, small_model

from megac.generation import Answer, Request, complete, engine
from megac.generation.requests import seeded

SLICE = 3


@pytest.fixture(autouse=True)
def _a_short_time_slice(monkeypatch):
    monkeypatch.setattr(engine, "TIME_SLICE", SLICE)


def hand_in(shared, caller, *requests):
    answers = [Answer(request) for request in seeded(requests, int)]
    for answer in answers:
        shared.add(answer, caller)
    return answers


def steps_until_done(shared, answers):
    steps = 0
    while not all(answer.ending for answer in answers):
        shared.step()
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
    shared = engine.Engine(small_model("llama"), 4, 200)
    large = hand_in(shared, 0, *requests)
    shared.step()
    assert steps_until_done(shared, hand_in(shared, 1, Request([2], 3))) <= 2 * SLICE + 3
    assert not large[-1].ending


def test_short_requests_do_not_starve_one_that_needs_the_whole_cache():
    shared = engine.Engine(small_model("llama"), 4, 30)
    (large,) = hand_in(shared, 0, Request([1], 29))
    for caller in range(1, 30):
        steps_until_done(shared, hand_in(shared, caller, Request([2], 1), Request([3], 2)))
    assert large.ending == "length"


def test_callers_take_turns_at_prefill_and_decoding_goes_on_meanwhile():
    shared = engine.Engine(small_model("llama"), 16, 200)
    (decoding,) = hand_in(shared, 0, Request([1], 50))
    shared.step()
    many, few = (hand_in(shared, caller, *[Request([1], 1)] * count) for caller, count in ((1, 10), (2, 2)))
    assert steps_until_done(shared, few) == 4 and len(decoding.tokens) == 2 + 4
    assert sum(bool(answer.ending) for answer in many) == 2


@pytest.mark.parametrize(
    "family, device",
    [*((name, "cpu") for name in ("gpt", "window", "mamba", "glm")), ("hybrid", "cuda")],
    indirect=["device"],
)
def test_preemption_changes_no_bit_and_its_memory_is_bounded(family, device, monkeypatch):
    swaps, swap_in = [], engine.KVCache.swap_in
    monkeypatch.setattr(engine.KVCache, "swap_in", lambda *args: swaps.append(swap_in(*args)))
    model = small_model(family)
    requests = [
        Request(prompt, 12, seed=number, top_logprobs=2, beam_width=2 * (number % 3 == 0))
        for number, prompt in enumerate(prompts_of(family, [3, 9, 20, 5, 2, 30, 7, 11]))
    ]
    shared = engine.Engine(model, 3, 50)
    answers = [each for number, request in enumerate(requests) for each in hand_in(shared, number % 6, request)]
    while shared.is_busy:
        shared.step()
        held = [place.length for task in shared._swapped for place in task.places]
        assert len(held) <= 2 * 3 and sum(held) <= 2 * 50
        if shared._swapped and len(swaps) == 4 and not any(each.ending == "closed" for each in answers):
            shared.end(answers[min(answers.index(task.answer) for task in shared._swapped)], "closed")
    kept = [answer for answer in answers if answer.ending != "closed"]
    assert len(swaps) > 4 and len(kept) == 7
    for answer, alone in zip(kept, complete(model, [requests[answers.index(each)] for each in kept], 1), strict=True):
        assert (answer.tokens, answer.beams) == (alone.tokens, alone.beams)
