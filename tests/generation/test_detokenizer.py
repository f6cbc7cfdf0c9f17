"""Incremental detokenization gives the same text as detokenizing all the ids at once."""

import random

import pytest
from support.tokenizers import TOKENIZERS, text_of

from megac.generation import Speller
from megac.generation.detokenizer import OutputDetokenizer

KINDS = [name for name in TOKENIZERS if "GPTSentence" not in name and name not in ("hf split", "hf llama bare")]


@pytest.mark.parametrize("name", KINDS)
def test_the_streamed_strings_add_up_to_the_text_of_any_ids(tmp_path, name):
    tokenizer, draw = TOKENIZERS[name](tmp_path), random.Random(0)
    written, spaces = tokenizer.tokenize(text_of(0, 400)), tokenizer.tokenize("a \u4e00")[-5:]
    for _ in range(40):
        ids = []
        for _ in range(8):
            start = draw.randrange(len(written))
            odd = draw.choice([tokenizer.eod, draw.randrange(tokenizer.vocab_size), *spaces])
            ids += written[start : start + draw.randrange(9)] + [odd] * draw.choice([0, 1, 2, 20])
        speller = Speller(tokenizer)
        assert "".join(map(speller.add, ids)) + speller.finish() == tokenizer.detokenize(ids)


@pytest.mark.parametrize("name", ["bytes", "gpt2", "Llama2Tokenizer bpe", "hf llama"])
def test_an_incomplete_character_corrupts_no_other(tmp_path, name):
    tokenizer = TOKENIZERS[name](tmp_path)
    text = tokenizer.detokenize(tokenizer.tokenize_without_special_tokens("a漢字\U0001f600")[:-1])
    assert text.rstrip("\ufffd") == "a漢字" != text


def test_invalid_bytes_do_not_grow_the_detokenized_context(tmp_path, monkeypatch):
    tokenizer, lengths = TOKENIZERS["bytes"](tmp_path), []
    detokenize, speller = tokenizer.detokenize, Speller(tokenizer)
    monkeypatch.setattr(tokenizer, "detokenize", lambda ids: lengths.append(len(ids)) or detokenize(ids))
    assert "".join(map(speller.add, [0xFF] * 500)) == "\ufffd" * 497
    assert max(lengths) <= 24


@pytest.mark.parametrize("name", ["gpt2", "hf llama", "Llama2Tokenizer bpe", "SentencePieceTokenizer unigram"])
@pytest.mark.parametrize("prompt", ["", "the", "the ", "the heron ", "the heron c"])
def test_the_prompt_as_typed_and_its_continuation_join(tmp_path, name, prompt):
    tokenizer, whole = TOKENIZERS[name](tmp_path), "the heron counts a net"
    ids = tokenizer.tokenize_without_special_tokens(prompt)
    rest = whole[len(tokenizer.detokenize(ids)) :]
    letters = {
        tokenizer.detokenize([*ids[:1], n])[len(tokenizer.detokenize(ids[:1])) :]: n
        for n in range(tokenizer.vocab_size)
    }
    following = [letters[letter] for letter in rest] if prompt else tokenizer.tokenize_without_special_tokens(whole)
    text = OutputDetokenizer(tokenizer, ["a n", "zz"])
    text.set_prompt(prompt, ids)
    assert prompt + "".join(map(text.add, following)) + text.finish() == "the heron counts "
    assert text.has_stopped
