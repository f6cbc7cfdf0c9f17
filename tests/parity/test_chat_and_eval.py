"""A published chat model's answers, perplexity and LoRA job, beside transformers and PEFT. This downloads 270 MB."""

import io
import json
import math
import sys

import numpy as np
import peft
import pytest
import torch
from support.chat import write_lines
from support.checkpoints import run
from support.jobs import train
from transformers import AutoModelForCausalLM, AutoTokenizer

import megac
from megac.model import add_lora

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


def test_a_lora_job_on_packed_conversations_has_the_losses_of_peft(published, tmp_path):
    """All the conversations fit one sample, so their order does not matter. PEFT reads them one at a time."""
    (_, base, *_), _, tokenizer = published
    system = {"role": "system", "content": "Rhyme."}
    pairs = ("A cat?", "It wears a hat."), ("What is in the café?", "A buffet, open all day, for those who pay.")
    talks = [[system, {"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    megac.checkpoint.save(tmp_path / "start", 1, add_lora(megac.load(base, dtype="float32"), 8, alpha=16))
    job = """--sft --use-checkpoint-args --device=cpu --seq-length 80 --micro-batch-size 1 --train-iters 5 --lr 2e-4
        --lr-decay-style constant --weight-decay 0 --clip-grad 1 --log-interval 1 --calculate-per-token-loss"""
    files = "--data-path", write_lines(tmp_path / "chat.jsonl", talks), "--save", tmp_path / "end"
    _, history = train(job, *files, "--pretrained-checkpoint", tmp_path / "start", base=[])

    def as_peft(name, **options):
        run("export", tmp_path / name, adapter := tmp_path / f"{name}-adapter", "--adapter", "--base-model", NAME)
        return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32", **options)

    batches = []
    for messages in talks:
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        batches.append((ids, torch.where(torch.arange(ids.shape[1]) < len(prompt), -100, ids)))
    peer, count = as_peft("start", is_trainable=True), sum((labels >= 0).sum() for _, labels in batches)
    trained = [each for each in peer.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, weight_decay=0)
    for record in history:
        optimizer.zero_grad()
        (loss := sum(peer(ids, labels=labels, num_items_in_batch=count).loss for ids, labels in batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        assert record["lm loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert len(history) == 5 and history[-1]["lm loss"] < history[0]["lm loss"] - 0.2
    with torch.no_grad():
        expected = as_peft("end")(ids).logits.numpy()
    found = megac.load(tmp_path / "end")(ids.numpy()).numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
