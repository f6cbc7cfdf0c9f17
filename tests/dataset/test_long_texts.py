"""A long text is tokenized in chunks, to the same ids."""

from itertools import chain

import pytest
from support.checkpoints import run
from support.tokenizers import RECORDED, TOKENIZERS, text_of

from megac.data.indexed_dataset import IndexedDataset
from megac.tokenizer import NullTokenizer, base


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    for name, value in {"CHUNK_MARGIN": 60, "CHUNK_LENGTH": 240, "MAX_CHUNK_LENGTH": 3000}.items():
        monkeypatch.setattr(f"megac.tokenizer.chunks.{name}", value)
    monkeypatch.setattr(base, "CHUNK_LENGTH", 240)


def assert_same_in_chunks(tokenizer, text):
    chunks = list(tokenizer.tokenize_in_chunks(text))
    assert list(chain(*chunks)) == tokenizer.tokenize(text)
    return chunks


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_chunks_join_to_the_ids_of_the_whole_text(tmp_path, name):
    tokenizer = TOKENIZERS[name](tmp_path)
    assert len(assert_same_in_chunks(tokenizer, text_of(0, 2000))) > 20
    for repeated in ("a", "0", " ", " \n", ".", "the", "漢", "<|endoftext|>", "e\u0301"):
        assert_same_in_chunks(tokenizer, text_of(1, 50) + repeated * (701 // len(repeated)) + text_of(2, 100))


def test_ids_are_cut_between_numbers():
    assert len(assert_same_in_chunks(NullTokenizer(10**6), " ".join(str(n * 997) for n in range(1000)))) > 20


@pytest.mark.parametrize("name", ["gpt2", "hf llama", "Llama2Tokenizer bpe"])
def test_bpe_is_cut_inside_an_endless_word(tmp_path, name):
    assert len(assert_same_in_chunks(TOKENIZERS[name](tmp_path), "the " + "a" * 4001)) > 10


def test_preprocess_stores_the_same_ids_or_names_the_text_that_cannot_be_cut(tmp_path):
    text, files = (
        text_of(3, 2000).replace("\r", ""),
        RECORDED / "vocab.json",
    )
    flags = ["--tokenizer-type=GPT2BPETokenizer", "--vocab-file", files, "--merge-file", RECORDED / "merges.txt"]
    flags += ["--input", tmp_path / "in.txt", "--input-format=whole", "--append-eod", "--output-prefix"]
    (tmp_path / "in.txt").write_text(text)
    run("preprocess", *flags, tmp_path / "out")
    tokenizer = TOKENIZERS["gpt2"](tmp_path)
    assert IndexedDataset(tmp_path / "out_text_document")[0].tolist() == [*tokenizer.tokenize(text), tokenizer.eod]
    (tmp_path / "in.txt").write_text(" " * 4000 + "a")
    with pytest.raises(SystemExit, match=r"in\.txt.*no place within 3,000 characters"):
        run("preprocess", *flags, tmp_path / "other")
