"""Conversations from Python and from `megac generate --chat`, and the penalties on generated tokens."""

import io
import os
import pty
import subprocess
import sys
import time

import numpy as np
import pytest
from support.checkpoints import run
from support.decoding import full_pass, small_model
from support.ranks import launch_command, needs_mpi
from support.serving import reciting

import megac
from megac import InputError
from megac.generation import Conversation, Request, complete
from megac.tokenizer import ByteTokenizer, read_chat_template


def chat_model(model=None):
    model = model or small_model("hybrid", vocab_size=257, max_position_embeddings=128)
    model.tokenizer = ByteTokenizer()
    model.tokenizer.set_chat_template(read_chat_template("basic"))
    return model


def greeter():
    return chat_model(reciting([*"\nHi🙂!".encode(), 256]))


def expected_answer(model, turns, count):
    """`turns` alternate between a role's name and its text."""
    pairs = zip(turns[::2], turns[1::2], strict=True)
    prompt = [token for role, text in pairs for token in (*f"{role}:\n{text}".encode(), 256)] + list(b"Assistant:\n")
    (ids,) = megac.generate(model, [prompt], count, stop_tokens=[256])
    return model.tokenizer.detokenize(token for token in ids[len(prompt) :] if token != 256)


def test_each_turn_sees_the_system_prompt_and_the_earlier_turns():
    model = chat_model()
    conversation, turns = Conversation(model, "Be brief.", 4), ["System", "Be brief."]
    for text in ("One?", "Two?"):
        turns += ["User", text]
        turns += ["Assistant", expected_answer(model, turns, 4)]
        assert conversation.ask(text) == turns[-1]
    assert [message["content"] for message in conversation.messages] == turns[1::2]
    assert (conversation.ending, conversation.dropped_turns) == ("length", 0)


def test_the_oldest_turns_make_room_and_the_system_prompt_stays():
    model = chat_model()
    conversation = Conversation(model, "S", 4)
    answers = [conversation.ask(text * 20) for text in "abc"]
    turns = ["System", "S", "User", "b" * 20, "Assistant", answers[1], "User", "c" * 20]
    assert [message["content"] for message in conversation.messages] == [*turns[1::2], answers[2]]
    assert (answers[2], conversation.dropped_turns) == (expected_answer(model, turns, 4), 1)
    before = list(conversation.messages)
    with pytest.raises(InputError, match="has 128 tokens, which leaves no room"):
        conversation.ask("d" * 100)
    assert (conversation.messages, conversation.dropped_turns) == (before, 1)
    assert conversation.ask("d" * 99) == expected_answer(model, ["System", "S", "User", "d" * 99], 1)


def test_an_answer_ends_with_its_turn_and_an_interrupted_one_is_kept():
    conversation = Conversation(greeter())
    assert (list(conversation.stream("a")), conversation.ending) == (["H", "i", "🙂", "!"], "stop")
    answer = conversation.stream("b")
    assert next(answer) == "H"
    answer.close()
    assert [message["content"] for message in conversation.messages] == ["a", "Hi🙂!", "b", "H"]


@pytest.mark.parametrize("presence, frequency, bias", [(1.5, 0, {}), (0, -0.5, {}), (0.3, 0.7, {3: 2.5, 8: -100})])
def test_the_penalties_count_generated_tokens_only_and_leave_the_logprobs(presence, frequency, bias):
    model, prompt = small_model("llama"), list(range(20))
    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    (answer,) = complete(model, [Request(prompt, 24, top_k=1, **settings)])
    new = answer.ids[len(prompt) :]
    assert answer.ids != megac.generate(model, [prompt], 24)[0]
    for step, logprobs in enumerate(full_pass(model, prompt, new)[:-1]):
        counts = np.bincount(new[:step], minlength=len(logprobs))
        changed = logprobs - presence * (counts > 0) - frequency * counts
        changed[list(bias)] += list(bias.values())
        assert new[step] == changed.argmax()
        assert answer.tokens[len(prompt) + step].logprob == pytest.approx(logprobs[new[step]], abs=2e-5)


def save(folder, model):
    megac.checkpoint.save(folder, 1, model, tokenizer=model.tokenizer)
    return "generate", "--load", str(folder), "--device=cpu"


def test_the_command_prints_the_answers_alone(tmp_path, capsys, monkeypatch):
    command = save(tmp_path, model := chat_model())
    conversation = Conversation(model, "S", 3)
    answers = [conversation.ask(text) for text in ("One?", "Two?")]
    capsys.readouterr()
    run(*command, "--chat", "--system=S", "--tokens-to-generate=3", "--prompt=One?")
    printed = capsys.readouterr()
    assert printed.out == answers[0] + "\n" and "was cut off" in printed.err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfOne?\r\n\nTwo?"), "utf-8"))
    run(*command, "--chat", "--system=S", "--tokens-to-generate=3")
    assert capsys.readouterr().out == "".join(answer + "\n" for answer in answers)


def test_rope_without_a_limit_chats_as_far_as_it_was_trained(tmp_path, capsys, monkeypatch):
    model = chat_model(small_model("llama", vocab_size=257, max_position_embeddings=None))
    megac.checkpoint.save(tmp_path, 1, model, None, {"seq_length": 32}, model.tokenizer)
    for flags, drops in (([], True), (["--context-length=64"], False)):
        monkeypatch.setattr(sys, "stdin", io.StringIO("a\nb"))
        run("generate", "--load", tmp_path, "--device=cpu", "--chat", "--tokens-to-generate=2", *flags)
        assert ("the oldest turn was dropped" in capsys.readouterr().err) == drops


def test_a_template_and_its_variables_can_be_given_and_plain_text_gets_a_hint(tmp_path, capsys):
    command = save(tmp_path / "model", greeter())
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}{{ start }}")
    capsys.readouterr()
    run(
        *command,
        "--chat",
        "--prompt=a",
        f"--chat-template={tmp_path}/own.jinja",
        '--chat-template-kwargs={"start": "i"}',
    )
    assert capsys.readouterr() == ("🙂!\n", "")
    run(*command, "--prompt=Hello!")
    assert "try --chat" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--chat"], "has no chat template"),
        (["--chat", "--context-length=5000"], "expected 1 to the model's 4096 positions"),
        (["--system=a"], "--system needs --chat"),
        (["--chat", "--ignore-eod"], "--ignore-eod is refused"),
        (["--chat", "--chat-template=basic", "--top-p=2"], "top_p is 2.0"),
        (["--chat", "--chat-template-kwargs=[]"], "--chat-template-kwargs.*found a JSON list"),
        (["--beam-width=2", "--presence-penalty=1"], "a beam search takes no presence_penalty"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, message):
    with pytest.raises((InputError, SystemExit), match=message):
        run(*save(tmp_path, reciting([1, 2])), *flags)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_mpi)])
def test_on_a_terminal_a_refused_line_and_a_long_wait_end_nothing(tmp_path, ranks):
    command = [*save(tmp_path, greeter()), "--chat", "--distributed-timeout-minutes=0.1", "--chat-template"]
    refusing = "{% if messages[-1].content == 'no' %}{{ raise_exception('not that') }}{% endif %}{{ '\\n' }}"
    (tmp_path / "own.jinja").write_text(refusing)
    start = [sys.executable] if ranks == 1 else launch_command(ranks)
    keyboard, terminal = pty.openpty()
    words = [*start, "-m", "megac", *command, tmp_path / "own.jinja"]
    with subprocess.Popen(words, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "Ctrl-D" in process.stderr.readline()
        time.sleep(8 * (ranks > 1))
        os.write(keyboard, b"no\nyes\n\x04")
        printed, notes = process.communicate(timeout=120)
    os.close(keyboard), os.close(terminal)
    assert (process.returncode, printed) == (0, "> > Hi🙂!\n> \n") and "not that" in notes
