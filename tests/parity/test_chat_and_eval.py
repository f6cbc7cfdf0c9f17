"""A published chat model's answers and perplexity, beside those of transformers. This downloads 270 MB."""

import io
import json
import math
import sys

import pytest
import torch
from support.checkpoints import run
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a notebook.\n"
    "In winter the ferry stayed away for weeks, and the notebook filled with recipes \N{SNOWMAN} and naïve verse.",
    "def area(r):\n    return 3.14 * r ** 2\n",
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The flags that load the import, and transformers' model and tokenizer."""
    run("import", NAME, folder := tmp_path_factory.mktemp("chat") / "model")
    peer = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return ("--load", folder, "--device=cpu", "--fp32"), peer, AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize(
    "system, questions",
    [(None, ["What is the capital of France?", "And of Japan?"]), ("Answer in one word.", ["What color is snow?"])],
)
def test_the_greedy_answers_are_transformers(published, system, questions, capsys, monkeypatch):
    flags, peer, tokenizer = published
    messages, expected = [{"role": "system", "content": system}] * bool(system), ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = peer.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
        expected += messages[-1]["content"] + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(questions)))
    capsys.readouterr()
    run("generate", *flags, "--chat", "--tokens-to-generate=12", *[f"--system={system}"] * bool(system))
    assert capsys.readouterr().out == expected
    assert system or expected.startswith("The capital of France is Paris.\n")


@pytest.mark.parametrize("length, stride", [(2048, 2048), (32, 16)])
def test_the_perplexity_is_transformers(published, length, stride, tmp_path, capsys):
    flags, peer, tokenizer = published
    nll = tokens = 0
    for text in TEXTS:
        ids, done = [tokenizer.bos_token_id, *tokenizer.encode(text)], 0
        for end in (*range(length, len(ids) - 1, stride), len(ids) - 1):
            window = torch.tensor([ids[max(end - length, 0) : end + 1]])
            labels = window.clone()
            labels[0, : done - end] = -100
            with torch.no_grad():
                nll += peer(window, labels=labels).loss.item() * (end - done)
            done = end
        tokens += done
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    capsys.readouterr()
    run("eval", *flags, "--input", tmp_path / "texts.jsonl", "--seq-length", length, "--stride", stride)
    found = json.loads(capsys.readouterr().out)
    assert found["tokens"] == tokens
    assert found["perplexity"] == pytest.approx(math.exp(nll / tokens), rel=2e-5)
    assert found["bits_per_byte"] == pytest.approx(nll / math.log(2) / len("".join(TEXTS).encode()), rel=2e-5)
