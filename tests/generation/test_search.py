"""Sampling params, beam search and GLM's blanks, against slow references made of full forward passes."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.decoding import TOKENIZER, VOCAB_SIZE, full_pass, prompts_of, small_model

import megac
from megac.generation import Request, Speller, complete, generate, stream
from megac.tokenizer import ByteTokenizer, NullTokenizer

IDS = TOKENIZER.ids


def answer_to(model, *words, **settings):
    return complete(model, [Request(*words, **settings)])[0]


def greedy(model, prompt, count, stops=()):
    new = []
    while len(new) < count and (token := full_pass(model, prompt, new)[-1].argmax().item()) not in stops:
        new.append(token)
    return new


def test_generate_is_greedy_unless_told_otherwise():
    model, prompts = small_model("llama"), prompts_of("llama", [3, 6])
    expected = [prompt + greedy(model, prompt, 8) for prompt in prompts]
    assert generate(model, prompts, 8) == generate(model, prompts, 8, temperature=0) == expected
    assert generate(model, prompts, 8, 1, temperature=5) == generate(model, prompts, 8, top_p=1e-9) == expected
    assert generate(model, prompts, 8, temperature=1e-40) == expected != generate(model, prompts, 8, temperature=1)
    assert generate(model, np.array(prompts[:1]), 8) == generate(model, megac.tensor(prompts[:1]), 8) == expected[:1]
    assert (generate(model, prompts, 0), generate(model, [], 8)) == (prompts, [])


def test_a_seed_repeats_a_sample_and_a_repeated_prompt_asks_for_another():
    model = small_model("gpt")

    def samples(**seed):
        return generate(model, [[1], [1]], 12, top_k=0, **seed)

    first, second = samples(seed=3)
    assert [first, second] == samples(seed=3) != samples(seed=4)
    assert first != second
    megac.manual_seed(9)
    unseeded = [samples(), samples()]
    megac.manual_seed(9)
    assert samples() == unseeded[0] != unseeded[1]


def test_stops_bans_and_a_decaying_top_p():
    model, request = small_model("gpt"), Request([1], 20, seed=2)
    free = complete(model, [request])[0].ids

    def changed(**settings):
        (answer,) = complete(model, [replace(request, **settings)])
        return answer.ids, answer.ending

    assert changed(stop_tokens=[free[6]]) == (free[: free.index(free[6], 1) + 1], "stop")
    assert changed(stop_sequences=[[VOCAB_SIZE], free[8:11]]) == (free[:11], "stop")
    assert changed(stop_sequences=[free[:2]]) == (free, "length"), "the prompt is no part of a stop sequence"
    banned, _ = changed(banned_after={1: free[1], free[4]: free[5]})
    assert {(1, free[1]), (free[4], free[5])}.isdisjoint(pairwise(banned))
    decayed, _ = changed(top_p=1.0, top_p_decay=1e-9)
    assert decayed == free[:2] + greedy(model, free[:2], 19)
    assert changed(top_p=1.0, top_p_decay=1e-9, top_p_bound=1.0) == (free, "length")


def beams_by_definition(model, prompt, count, width, stops, penalty):
    live, finished = [(0.0, [])], []
    for length in range(1, count + 1):
        longer = [(s + p, [*new, t]) for s, new in live for t, p in enumerate(full_pass(model, prompt, new)[-1])]
        longer.sort(reverse=True)
        finished += [(score / length**penalty, new[:-1]) for score, new in longer[:width] if new[-1] in stops]
        finished, live = sorted(finished, reverse=True)[:width], [x for x in longer if x[1][-1] not in stops][:width]
        if len(finished) == width and finished[-1][0] >= longer[0][0] / length**penalty:
            return finished
    return sorted(finished + [(score / count**penalty, new) for score, new in live], reverse=True)[:width]


@pytest.mark.parametrize("family", ["llama", "window", "hybrid", "glm 2-D rotary"])
@pytest.mark.parametrize(("width", "penalty", "stops"), [(1, 1, []), (4, 1, []), (3, 0.5, range(8)), (18, 2, [3, 4])])
def test_beams_match_their_definition(family, width, penalty, stops):
    model, (prompt,) = small_model(family), prompts_of(family, [5])
    answer = answer_to(model, prompt, 6, beam_width=width, length_penalty=penalty, stop_tokens=stops)
    stops = [*stops, IDS.eop, TOKENIZER.eod] if model.tokenizer else stops
    expected = beams_by_definition(model, prompt, 6, width, stops, penalty)
    assert [beam.ids for beam in answer.beams] == [prompt + new for _, new in expected]
    assert [beam.score for beam in answer.beams] == pytest.approx([score for score, _ in expected], abs=1e-4)
    assert answer.ids == answer.beams[0].ids


def test_beam_search_on_cuda_matches_the_cpu(cuda):
    found = answer_to(small_model("hybrid"), [1, 2], 4, beam_width=3).beams
    megac.set_device("cpu")
    expected = answer_to(small_model("hybrid"), [1, 2], 4, beam_width=3).beams
    assert found == [(beam.ids, pytest.approx(beam.score, abs=1e-5)) for beam in expected]


@pytest.mark.parametrize("family", ["glm", "glm 2-D learned"])
def test_blanks_are_filled_from_the_left_each_from_a_fresh_cache(family):
    """A third of the vocabulary ends a blank here, so that they have many lengths."""
    model, stops, lengths = small_model(family), range(1, 44, 3), set()
    model.output_layer.weight.assign(model.output_layer.weight.gather() * (np.arange(VOCAB_SIZE) != IDS.mask)[:, None])
    for first in range(12):
        prompt = text = [first, IDS.mask, 5, IDS.smask, IDS.mask, 6, IDS.mask, 7]
        left = 16
        while left and IDS.mask in text:
            at, new = text.index(IDS.mask), greedy(model, text, left, (IDS.eop, TOKENIZER.eod))
            new = next((new[: n + 1] for n, token in enumerate(new) if token in stops), new)
            text = text[:at] + new + text[at + 1 :]
            left = max(left - len(new) - (not new or new[-1] not in stops), 0)
            lengths.add(len(new))
        answer = answer_to(model, prompt, 16, top_k=1, stop_tokens=stops)
        assert answer.ids == text
        assert answer.ending == "stop" or not left
    assert len(lengths) > 3


def test_a_mask_that_the_model_writes_is_no_new_blank():
    model = small_model("glm")
    model.output_layer.weight.assign(np.eye(VOCAB_SIZE)[:, [IDS.mask] * 32])
    model.decoder.final_layernorm.bias.assign(np.ones(32))
    found = generate(model, [[1, IDS.mask, 2, IDS.mask, 3]], 20, stop_sequences=[[IDS.mask] * 2])
    assert found == [[1, IDS.mask, IDS.mask, 2, IDS.mask, IDS.mask, 3]]


def test_ids_beyond_the_tokenizers_vocabulary_are_never_sampled():
    model = small_model("gpt")
    model.tokenizer = NullTokenizer(3)
    assert set(generate(model, [[1]], 60, temperature=9)[0]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("prompts", "count", "settings", "message"),
    [
        ("text", 1, {}, "prompts is a string"),
        ([1, 2], 1, {}, "the prompt is 1, expected a list of token ids"),
        ([[1.5]], 1, {}, "expected a list of token ids"),
        ([[1], []], 1, {}, "the prompt is empty"),
        ([[1, 50]], 1, {}, "token id 50 is outside the model's vocabulary of 50"),
        ([[-1]], 1, {}, "token id -1 is outside"),
        ([[1] * 7], 250, {}, "a prompt of 7 tokens and 250 more to generate do not fit the model's 256 positions"),
        ([[1]], -1, {}, "tokens_to_generate is -1, expected a whole number from 0"),
        ([[1]], 1, {"temperature": float("nan")}, "temperature is nan"),
        ([[1]], 1, {"top_p": 1.5}, "top_p is 1.5, expected a number from 0 to 1"),
        ([[1]], 1, {"top_k": True}, "top_k is True"),
        ([[1]], 1, {"beam_width": 65}, "beam_width is 65"),
        ([[1]], 1, {"stop_sequences": [[]]}, "a stop sequence is empty"),
        ([[1]], 1, {"stop_sequences": 3}, "stop_sequences is 3"),
        ([[1]], 1, {"banned_after": [1, 2]}, r"banned_after is \[1, 2\]"),
    ],
)
def test_a_bad_request_is_refused(prompts, count, settings, message):
    with pytest.raises(megac.InputError, match=message):
        generate(small_model("gpt"), prompts, count, **settings)


def test_a_diverged_model_raises_a_clear_error():
    model = small_model("gpt")
    model.decoder.final_layernorm.bias.assign(np.full(32, np.nan))
    for settings in ({}, {"beam_width": 2}, {"prompt_logprobs": True}):
        with pytest.raises(megac.InputError, match="logits are not finite"):
            list(stream(model, Request([1, 2], 3, **settings)))


def test_text_arrives_in_whole_characters():
    tokenizer, speller = ByteTokenizer(), Speller(ByteTokenizer())
    texts = [speller.add(token) for token in tokenizer.tokenize("aé\N{ROCKET}\N{ROCKET}")[:-1]]
    assert texts == ["a", "", "é", "", "", "", "\N{ROCKET}", "", "", ""]
    assert speller.finish() == "\ufffd"


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16])
def test_a_penalty_changes_the_token_and_not_the_log_probability(device, dtype):
    model, prompt = small_model("llama", params_dtype=dtype), [1, 2, 3]
    plain = Request(prompt, 12, top_k=1, top_logprobs=model.config.vocab_size)
    other = Request(prompt, 12, seed=1)
    first = complete(model, [plain])[0].ids[3]
    strict = replace(plain, repetition_penalty=0.01, banned_tokens=[first])
    answer, beside = complete(model, [strict, other])
    assert beside.tokens == complete(model, [other])[0].tokens
    assert first not in answer.ids[3:]
    assert len(set(answer.ids)) < 8  # a penalty below 1 favors the tokens so far
    assert all(token.logprob == dict(token.top)[token.id] for token in answer.tokens[3:])
