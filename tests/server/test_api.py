"""PUT /api, against the responses that Megatron's server gave."""

import json

import numpy as np
import pytest
from support.decoding import small_model
from support.jobs import MEGATRON
from support.serving import in_process, reciting, recorded_model

from megac.generation import generate
from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer

CASES = json.loads((MEGATRON / "api.json").read_text())
SAMPLED = {"prompts": ["The"], "tokens_to_generate": 20, "random_seed": 5}


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_megatrons_responses_are_reproduced(server, case):
    status, reply = server.ask("PUT", "/api", case["request"])
    if isinstance(case["body"], str):
        assert (status, reply["message"]) == (400, case["body"])
        return
    assert status == 200 and reply.keys() == case["body"].keys()
    for key, expected in case["body"].items():
        if key in ("logprobs", "scores") and expected:
            for found, row in zip(reply[key], expected, strict=True):
                np.testing.assert_allclose(found, row, rtol=0, atol=1e-5)
        else:
            assert reply[key] == expected


def test_a_seed_repeats_a_sample_and_without_one_samples_differ(server):
    first = server.api(**SAMPLED)
    assert first == server.api(**SAMPLED, unknown_field=1, top_k=None) != server.api(**SAMPLED | {"random_seed": 6})
    unseeded = SAMPLED | {"random_seed": None, "temperature": 100}
    assert server.api(**unseeded) != server.api(**unseeded)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 3},
        {"top_k": 4},
        {"top_p": 0.5},
        {"top_p": 1.0, "top_p_decay": 0.3},
        {"top_p": 1.0, "top_p_decay": 0.3, "top_p_bound": 0.7},
    ],
)
def test_each_sampling_field_reaches_the_model(server, settings):
    model = recorded_model()
    prompt, stops = model.tokenizer.tokenize("The"), [model.tokenizer.eod]
    (expected,) = generate(model, [prompt], 20, **{"top_k": 0} | settings, seed=5, stop_tokens=stops)
    assert server.api(**SAMPLED, **settings)["text"] == [model.tokenizer.detokenize(expected)]


def test_a_beam_search_is_shortened_to_the_models_positions(server):
    reply = server.api(prompts=["The green"], tokens_to_generate=500, beam_width=2)
    assert list(map(len, reply["segments"])) == [32, 32]


@pytest.mark.parametrize(
    "switches, expected",
    [
        ([], "ab:\n\n\n\n"),
        (["stop_on_eol"], "ab:\n"),
        (["stop_on_double_eol"], "ab:\n\n"),
        (["stop_on_eol", "stop_on_double_eol"], "ab:\n\n"),
        (["prevent_newline_after_colon"], "ab:\0\0\0\0"),
    ],
)
def test_line_breaks_are_found_in_any_vocabulary(switches, expected):
    with in_process(reciting(b"ab:\n\n")) as client:
        reply = client.api(prompts=["a"], tokens_to_generate=6, top_k=1, **dict.fromkeys(switches, True))
    assert reply["text"] == [expected]


def test_a_text_stops_at_eod_and_includes_it():
    with in_process(reciting([*b"abc", 256, *b"x"])) as client:
        reply = client.api(prompts=["a", "xx"], tokens_to_generate=4, top_k=1)
    assert reply["text"] == ["abc<|endoftext|>", "xx\0\0\0\0"]


def test_a_limit_inside_a_character_still_gives_valid_text():
    with in_process(reciting("a🙂!".encode())) as client:
        texts = [client.api(prompts=["a"], tokens_to_generate=count, top_k=1)["text"] for count in (2, 5)]
    assert texts == [["a\ufffd"], ["a🙂!"]]


def test_without_a_tokenizer_texts_are_ids():
    model = small_model("hybrid")
    (expected,) = generate(model, [[3, 4]], 5)
    with in_process(model) as client:
        reply = client.api(prompts=["3 4"], tokens_to_generate=5, top_k=1)
        assert (reply["text"], reply["segments"]) == ([" ".join(map(str, expected))], [list(map(str, expected))])
        assert "integers" in client.ask("PUT", "/api", {"prompts": ["words"]})[1]["message"]
        assert "line break" in client.ask("PUT", "/api", {"prompts": ["3"], "stop_on_eol": True})[1]["message"]


def test_glm_fills_its_blanks():
    model = small_model("glm", vocab_size=262)
    model.tokenizer = tokenizer = GLMTokenizer(ByteTokenizer())
    (ids,) = generate(model, [tokenizer.tokenize("a [MASK] z")], 4)
    with in_process(model) as client:
        assert client.api(prompts=["a [MASK] z"], tokens_to_generate=4, top_k=1)["text"] == [tokenizer.detokenize(ids)]
        beams = client.api(prompts=["a [MASK] z"], tokens_to_generate=4, beam_width=2)["text"]
        assert len(beams) == 2 and all(text.startswith("a ") and text.endswith(" z") for text in beams)
        for echo, part in ((True, ids), (False, ids[2:-2])):
            fields = {"prompt": "a [MASK] z", "max_tokens": 4, "temperature": 0, "echo": echo}
            assert client.ask("POST", "/v1/completions", fields)[1]["choices"][0]["text"] == tokenizer.detokenize(part)
