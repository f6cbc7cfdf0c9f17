"""POST /v1/completions, through OpenAI's own client."""

import json

import numpy as np
import pytest
from support.decoding import small_model
from support.jobs import MEGATRON
from support.serving import in_process, reciting, tokenizer_with_bos

import megac

openai = pytest.importorskip("openai", reason="the client comes with the [test] extra")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has deprecated this endpoint

SCORED = json.loads((MEGATRON / "api.json").read_text())[1]["body"]
GREEDY = {"model": "any", "temperature": 0}


def completed(client, **fields):
    """Returns the response, after checking that the streamed chunks add up to it."""
    with client.openai() as remote:
        whole = remote.completions.create(**GREEDY | fields)
        *chunks, last = remote.completions.create(
            **GREEDY | fields, stream=True, stream_options={"include_usage": True}
        )
    type(whole).model_validate(
        whole.model_dump() | {"choices": [c.model_dump(exclude={"logprobs"}) for c in whole.choices]}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key, values in choice.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, key)] == values
    return whole


def test_a_greedy_completion_is_megatrons_text(server):
    reply = completed(server, prompt="The green", max_tokens=10, frequency_penalty=0, logit_bias={}, user="u")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (" the lantern. The tall heron. The tall heron", "length")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens, choice.logprobs) == ("tiny", 2, 12, None)
    assert completed(server, prompt="The green", max_tokens=10, temperature=2, top_p=0).choices == reply.choices
    assert [model.id for model in server.openai().models.list()] == ["tiny"]


def test_echo_scores_the_prompt_as_megatron_does(server):
    (choice,) = completed(server, prompt="The small heron", max_tokens=10, echo=True, logprobs=3).choices
    scores, tokens = choice.logprobs, SCORED["segments"][0]
    assert (choice.text, scores.tokens) == (SCORED["text"][0], tokens)
    assert scores.text_offset == [len("".join(tokens[:count])) for count in range(len(tokens))]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], SCORED["logprobs"][0], rtol=0, atol=1e-5)
    for token, logprob, top in zip(tokens[6:], scores.token_logprobs[6:], scores.top_logprobs[6:], strict=True):
        assert len(top) == 3 and top[token] == logprob == max(top.values())
    (alone,) = completed(server, prompt="The small heron", max_tokens=0, echo=True, logprobs=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == ("The small heron", scores.token_logprobs[:6])


def test_prompts_come_as_texts_or_ids_and_each_gets_n_samples(server):
    texts, sampling = ["The green", "The tall otter"], {"temperature": 1.5, "seed": -7}
    ids = list(map(server.engine.model.tokenizer.tokenize, texts))
    found = [choice.text for choice in completed(server, prompt=texts, n=2, **sampling).choices]
    assert len(set(found)) == 4
    assert [choice.text for choice in completed(server, prompt=ids, **sampling).choices] == found[::2]
    assert completed(server, prompt=ids[1], **sampling).choices[0].text == found[2]


def test_the_penalties_and_the_logit_bias_reach_the_sampler(server):
    def text(**fields):
        return completed(server, prompt="The green", max_tokens=12, **fields).choices[0].text

    model = server.engine.model
    prompt, plain = model.tokenizer.tokenize("The green"), text()
    for name, value in {"presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 3}.items():
        (ids,) = megac.generate(model, [prompt], 12, **{name: value})
        assert text(extra_body={name: value}) == model.tokenizer.detokenize(ids[2:]) != plain
    assert text(logit_bias={str(prompt[1]): 100}) == " green" * 12


def test_an_empty_prompt_starts_a_document(server):
    assert completed(server, prompt="", max_tokens=3, echo=True).choices[0].text == "The tall heron"


@pytest.mark.parametrize(
    "stop, text, reason, tokens",
    [
        (".", " the lantern", "stop", 3),
        (["heron", "tern. Th"], " the lan", "stop", 4),
        (" the", "", "stop", 1),
        (["green", "heron. A"], " the lantern. The tall heron", "length", 6),
    ],
)
def test_a_stop_string_may_span_tokens_and_is_left_out(server, stop, text, reason, tokens):
    reply = completed(server, prompt="The green", max_tokens=6, stop=stop)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        text,
        reason,
        tokens,
    )


def test_a_stream_never_splits_a_character():
    """The limit falls in, and then after, an emoji of four tokens."""
    with in_process(reciting([*"a🙂!".encode(), 256])) as client:
        for count, text, reason in ((2, "\ufffd", "length"), (4, "🙂", "length"), (9, "🙂!", "stop")):
            (choice,) = completed(client, prompt="a", max_tokens=count, logprobs=2).choices
            assert (choice.text, choice.finish_reason) == (text, reason)
        assert choice.logprobs.tokens[3:] == ["token_id:130", "!", "<|endoftext|>"]
        assert completed(client, prompt=list("a🙂".encode()[:3]), max_tokens=3).choices[0].text == "🙂!"
        assert completed(client, prompt="\ufffd", max_tokens=1).choices[0].text == "\0"


def test_a_tokenizer_that_adds_bos_and_drops_the_first_space(tmp_path):
    model = small_model("llama", vocab_size=330)
    model.tokenizer = tokenizer_with_bos(tmp_path)
    with in_process(model) as client:
        (text,) = client.api(prompts=["the tall heron"], tokens_to_generate=16, top_k=1)["text"]
        (echoed,) = completed(client, prompt="the tall heron", echo=True, logprobs=0).choices
        assert echoed.text == text == "the tall heron" + completed(client, prompt="the tall heron").choices[0].text
        assert "".join(echoed.logprobs.tokens).startswith(" the tall heron")


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"n": 2, "best_of": 3}, "best_of equal to n"),
        ({"prompt": [[]]}, "prompt is empty"),
        ({"prompt": [330]}, "token id 330 is outside"),
        ({"prompt": ["a", 1]}, "prompt must be"),
        ({"prompt": ["a"] * 65, "n": 2}, "Maximum number of prompts is 128"),
        ({"max_tokens": 32}, "32 positions"),
        ({"temperature": -1}, "temperature is -1"),
        ({"stop": [""]}, "stop must be"),
        ({"seed": 2**64}, "seed is 18446744073709551616"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options is .*include_usage"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"presence_penalty": 2.5}, "presence_penalty is 2.5"),
        ({"logit_bias": {"a": 1}}, "logit_bias must be"),
        ({"logit_bias": {"330": 1}}, "token id 330 is outside"),
        ({"suffix": "a"}, "suffix is .*implements only"),
        ({"extra_body": {"min_p": 0.1}}, "min_p.* is not a field"),
    ],
)
def test_a_bad_field_makes_the_client_raise_with_the_cause(server, fields, message):
    with server.openai() as remote, pytest.raises(openai.BadRequestError, match=message):
        remote.completions.create(**GREEDY | {"prompt": "a"} | fields)


def test_a_null_prompt_a_best_of_equal_to_n_and_model_lookups_are_answered(server):
    def texts(**fields):
        return [choice.text for choice in client.completions.create(model="any", seed=1, n=2, **fields).choices]

    client = server.openai()
    assert texts(prompt=None, best_of=2) == texts(prompt="")
    assert client.models.retrieve("tiny") == client.models.list().data[0]
    status, reply = server.ask("GET", "/v1/models/other")
    assert status == 404 and "has 'tiny'" in reply["message"]
