"""Imports, trains and exports a published model. This downloads 350 MB."""

import numpy as np
import torch
from support.checkpoints import run
from support.models import train_step
from support.peers import open_peer
from transformers import AutoModelForCausalLM, AutoTokenizer

import megac

NAME = "distilbert/distilgpt2"
TEXT = "The café's owner counted 1,024 beans,\n\tone by one \N{SNOWMAN}  and then went home."


def assert_same_continuation(model, peer, tokens):
    with torch.no_grad():
        expected = peer(torch.tensor([tokens])).logits.log_softmax(-1).numpy()
    # Its logits reach -129, and there PyTorch's own fp32 lies 9e-5 from its fp64.
    np.testing.assert_allclose(megac.log_softmax(model([tokens]), -1).numpy(), expected, rtol=0, atol=5e-4)
    prompts = [tokens[:1], tokens[:6], tokens]
    theirs = [peer.generate(torch.tensor([each]), max_new_tokens=32, do_sample=False)[0].tolist() for each in prompts]
    assert megac.generate(model, prompts, 32, stop_tokens=[peer.config.eos_token_id]) == theirs


def test_distilgpt2_imports_continues_trains_and_exports(tmp_path):
    run("import", NAME, tmp_path / "ours")
    model, tokenizer = megac.load(tmp_path / "ours"), megac.checkpoint.find(tmp_path / "ours").tokenizer()
    tokens = tokenizer.tokenize(TEXT)
    assert tokens == AutoTokenizer.from_pretrained(NAME).encode(TEXT)
    assert_same_continuation(model, AutoModelForCausalLM.from_pretrained(NAME), tokens)

    optimizer = megac.optim.AdamW(model.train(), 1e-4)
    losses = [train_step(model, optimizer, np.array([tokens]), step)[0] for step in range(4)]
    assert losses[-1] < losses[0] - 1
    megac.checkpoint.save(tmp_path / "ours", 4, model, None, {}, tokenizer)
    run("export", tmp_path / "ours", tmp_path / "back")
    back = AutoTokenizer.from_pretrained(tmp_path / "back")
    assert (back.encode(TEXT), back.eos_token_id) == (tokens, tokenizer.eod)
    assert_same_continuation(model.eval(), open_peer(tmp_path / "back"), tokens)


def test_the_command_writes_distilgpt2s_text_as_transformers_does(tmp_path, capsys):
    run("import", NAME, tmp_path)
    tokenizer, peer = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    for beams, flags in ((1, []), (4, ["--beam-width=4"])):
        capsys.readouterr()
        run("generate", "--load", tmp_path, "--device=cpu", "--prompt", TEXT, "--tokens-to-generate=16", *flags)
        ids = peer.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=16, num_beams=beams)[0]
        assert capsys.readouterr().out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
