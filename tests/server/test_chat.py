"""POST /v1/chat/completions, through OpenAI's own client."""

import json

import pytest
import tokenizers
from support.decoding import small_model
from support.faults import ODD_VALUES
from support.jobs import MEGATRON
from support.serving import in_process, reciting, recorded_model, tokenizer_with_bos

import megac
from megac.generation import Conversation
from megac.tokenizer import ByteTokenizer, read_chat_template
from megac.tokenizer.huggingface import GPT2BPETokenizer, HuggingFaceTokenizer

openai = pytest.importorskip("openai", reason="the client comes with the [test] extra")

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "any", "messages": HELLO, "temperature": 0}


def with_template(model, tokenizer):
    model.tokenizer = tokenizer
    tokenizer.set_chat_template(read_chat_template("basic"))
    return model


@pytest.fixture(scope="module")
def chat():
    megac.set_device("cpu")
    with in_process(with_template(small_model("hybrid", vocab_size=257), ByteTokenizer()), max_tokens=300) as client:
        yield client


def answered(client, **fields):
    """Returns the response, after checking it against OpenAI's schema, and that the streamed chunks add up to it."""
    with client.openai() as remote:
        whole = remote.chat.completions.create(**GREEDY | fields)
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = remote.chat.completions.create(**GREEDY | fields | streamed)
    for each in (whole, *chunks, last):
        type(each).model_validate(each.model_dump())
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        if choice.logprobs:
            assert [entry for part in parts[1:] for entry in part.logprobs.content] == choice.logprobs.content
    return whole


@pytest.mark.parametrize("settings", [{}, {"presence_penalty": -2, "frequency_penalty": -1}], ids=str)
def test_the_answers_are_those_of_a_conversation(chat, settings):
    conversation = Conversation(chat.engine.model, "Be brief.", 8, **settings)
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    for text in ("One?", "Two?"):
        messages.append({"role": "user", "content": text})
        (choice,) = answered(chat, messages=messages, max_completion_tokens=8, **settings).choices
        assert (choice.message.content, choice.finish_reason) == (conversation.ask(text), "length")
        messages.append(choice.message.model_dump())


def test_samples_biases_off_values_and_the_default_length(chat):
    sampled = answered(chat, temperature=2, n=2, seed=3, max_tokens=6)
    assert len({choice.message.content for choice in sampled.choices}) == 2
    assert (sampled.usage.prompt_tokens, sampled.usage.completion_tokens) == (23, 12)
    off = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "logit_bias": {"97": 100}}
    long = [{"role": "user", "content": "x" * 120}, {"role": "tool", "content": "", "tool_call_id": "1"}]
    assert answered(chat, messages=long, n=2, **off).choices[1].message.content == "a" * 5  # the KV cache is full
    long[0]["content"] = "x" * 227
    assert answered(chat, messages=long, **off).choices[0].message.content == "a" * 4  # the positions are


def test_an_answer_ends_with_its_turn_or_a_stop_string_and_has_logprobs():
    with in_process(with_template(reciting([*"\nHi🙂!".encode(), 256]), ByteTokenizer())) as client:
        (choice,) = answered(client, logprobs=True, top_logprobs=2).choices
        assert (choice.message.content, choice.finish_reason) == ("Hi🙂!", "stop")
        assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "Hi🙂!"
        for entry in choice.logprobs.content:
            best, second = entry.top_logprobs
            assert (best.token, best.logprob) == (entry.token, entry.logprob) and second.logprob < best.logprob
        (choice,) = answered(client, stop=["🙂", "Hello"]).choices
        assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("Hi", "stop", None)


def test_a_turns_end_token_stops_the_answer_though_it_is_not_eos(tmp_path):
    fast = GPT2BPETokenizer(MEGATRON / "vocab.json", MEGATRON / "merges.txt").fast
    fast.add_special_tokens([tokenizers.AddedToken("<|end|>")])
    fast.save(str(tmp_path / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    settings = {"eos_token": "<|endoftext|>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = small_model("llama", vocab_size=331)
    model.tokenizer = tokenizer = HuggingFaceTokenizer(tmp_path)
    assert Conversation(model, logit_bias={330: 100}).ask("Hello") == ""
    with in_process(model) as client:
        reply = answered(client, logit_bias={"330": 100})
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("", 1)
        lead = tokenizer.tokenize("é")[0]  # byte-level BPE's token for half a character
        (choice,) = answered(client, logit_bias={str(lead): 100}, logprobs=True, max_tokens=1).choices
        assert choice.logprobs.content[0].bytes == [0xC3]


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tmp_path, monkeypatch):
    model = with_template(small_model("llama", vocab_size=330), tokenizer := tokenizer_with_bos(tmp_path))
    prompts, check = [], megac.generation.engine.check_request
    for module in ("api", "async_engine"):
        spy = lambda request, model: prompts.append(request.prompt) or check(request, model)  # noqa: E731
        monkeypatch.setattr(f"megac.generation.{module}.check_request", spy)
    text = Conversation(model, tokens_to_generate=4).ask("Hello")
    with in_process(model) as client:
        assert answered(client, max_tokens=4).choices[0].message.content == text
    (bos,), _ = tokenizer.prefix_and_suffix
    assert len(prompts) == 3 and all(prompt[0] == bos and prompt.count(bos) == 1 for prompt in prompts)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"messages": []}, "the messages are"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "message 1 has the role .{1,2}robot"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "message 1 has the content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "message 1 has .{1,2}tool_calls"),
        ({"messages": [{"role": "user", "content": "x" * 260}]}, "do not fit the model.{1,2}s 256 positions"),
        ({"tools": [{"type": "function"}]}, "tools is .*implements only"),
        ({"tool_choice": "required"}, "tool_choice is"),
        ({"response_format": {"type": "json_object"}}, "response_format is"),
        ({"logprobs": 2}, "logprobs is 2"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"frequency_penalty": 3}, "frequency_penalty is 3"),
        ({"modalities": ["audio"]}, "modalities.* is not a field"),
    ],
)
def test_a_bad_field_makes_the_client_raise_with_the_cause(chat, fields, message):
    with chat.openai() as remote, pytest.raises(openai.BadRequestError, match=message):
        remote.chat.completions.create(**GREEDY | fields)


def test_any_value_in_a_chat_field_is_answered_or_refused(chat):
    for value in (*ODD_VALUES, "\ud800"):
        bodies = [{name: value} for name in ("messages", "top_logprobs", "tools", "chat_template_kwargs")]
        bodies += [{"messages": [HELLO[0] | {key: value}]} for key in ("role", "content", "name")]
        bodies += [{"chat_template_kwargs": {"bos_token": value}}]
        for body in bodies:
            status, reply = chat.ask("POST", "/v1/chat/completions", GREEDY | {"max_tokens": 1} | body)
            assert status == 200 or (status == 400 and reply["message"]), (body, reply)


def test_a_model_without_a_template_says_so():
    with in_process(recorded_model()) as client:
        status, reply = client.ask("POST", "/v1/chat/completions", GREEDY)
    assert status == 400 and "--chat-template" in reply["message"]
