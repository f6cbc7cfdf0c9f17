"""Token files that another tokenizer made are refused, in training and in `megac merge`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.datasets import merge, preprocess

from megac import InputError
from megac.data.gpt_dataset import BlendedMegatronDatasetBuilder, GPTDataset, GPTDatasetConfig
from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer, NullTokenizer
from megac.tokenizer.huggingface import GPT2BPETokenizer

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
VOCAB = json.loads((RECORDED / "vocab.json").read_text())
BPE = "--tokenizer-type", "GPT2BPETokenizer", "--merge-file", RECORDED / "merges.txt", "--vocab-file"


@pytest.fixture(autouse=True)
def _a_corpus_and_vocabularies_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("".join(f"Boat {number} lies by the old mill, and waits.\n" for number in range(20)))
    last = max(VOCAB, key=VOCAB.get)
    assert last == "<|endoftext|>"
    changes = {
        "bpe": {},
        "swapped": {"a": VOCAB["b"], "b": VOCAB["a"]},
        "longer": {"<note>": len(VOCAB)},
        "other_eod": {"word": VOCAB[last], last: len(VOCAB)},
    }
    for name, change in changes.items():
        Path(f"{name}.json").write_text(json.dumps(VOCAB | change))


def bpe(name="bpe"):
    return GPT2BPETokenizer(f"{name}.json", RECORDED / "merges.txt")


def made_by(name, prefix=None, has_origin=True):
    prefix = preprocess("in.txt", *(() if name == "bytes" else (*BPE, f"{name}.json")), prefix=prefix or name)
    has_origin or os.remove(f"{prefix}.origin")
    return prefix


def samples(tokenizer, *prefixes, **settings):
    config = GPTDatasetConfig(1, 8, blend=list(prefixes), split="1", tokenizer=tokenizer, **settings)
    return len(BlendedMegatronDatasetBuilder(GPTDataset, [4, 0, 0], config).build()[0])


def test_the_tokenizer_that_made_the_data_may_have_grown_or_be_left_out():
    prefix = made_by("bpe")
    for tokenizer in (bpe(), bpe("longer"), GLMTokenizer(bpe()), NullTokenizer(1000), None):
        assert samples(tokenizer, prefix) >= 4


@pytest.mark.parametrize("name", ["bytes", "swapped"])
def test_another_tokenizer_is_refused_though_its_ids_fit(name):
    ours, theirs = made_by("bpe"), made_by(name, "parts/theirs")
    for prefix in (theirs, merge("parts", "merged")):
        with pytest.raises(InputError, match=f"{prefix}.bin was made by another tokenizer"):
            samples(bpe(), ours, prefix)
    with pytest.raises(InputError, match="made by different tokenizers"):
        samples(NullTokenizer(1000), ours, theirs)
    made_by("bpe", "parts/ours")
    with pytest.raises(SystemExit, match="made by different tokenizers"):
        merge("parts", "mixed")


def test_another_eod_is_refused_where_a_flag_looks_for_it():
    prefix = made_by("bytes")
    assert samples(NullTokenizer(300), prefix) and samples(NullTokenizer(257), prefix, eod_mask_loss=True)
    with pytest.raises(InputError, match=r"end in id 256, but the flags .* look for 299"):
        samples(NullTokenizer(300), prefix, eod_mask_loss=True)


@pytest.mark.parametrize(
    "maker, reader, message",
    [
        ("bytes", "bpe", "holds ByteTokenizer's ids"),
        ("bpe", "other_eod", "end in id 329, which .* reads as 'word'"),
        ("bpe", "bytes", "outside the vocabulary of 257"),
    ],
)
def test_without_an_origin_the_ids_reveal_another_tokenizer(maker, reader, message):
    prefix = made_by(maker, has_origin=False)
    own, other = (ByteTokenizer() if name == "bytes" else bpe(name) for name in (maker, reader))
    assert samples(own, prefix) >= 4
    with pytest.raises(InputError, match=message):
        samples(other, prefix)


@pytest.mark.parametrize("has_origin", [False, True])
def test_merge_compares_how_documents_end(has_origin):
    made_by("bytes", "parts/a", has_origin=False)
    made_by("bpe", "parts/b", has_origin)
    with pytest.raises(SystemExit, match=r"documents end differently.*id 256.*id 329"):
        merge("parts", "mixed")


def test_an_origin_is_ignored_once_the_tokens_are_replaced(capsys):
    ours, theirs = made_by("bpe"), made_by("swapped")
    assert os.path.getsize(f"{ours}.bin") == os.path.getsize(f"{theirs}.bin")
    shutil.copy(f"{ours}.bin", f"{theirs}.bin")
    assert samples(bpe(), theirs) and f"ignoring {theirs}.origin" in capsys.readouterr().err
    IndexedDatasetBuilder(f"{ours}.bin").finalize(f"{ours}.idx")
    assert not os.path.exists(f"{ours}.origin")


def test_a_damaged_origin_is_named():
    path = Path(f"{made_by('bytes')}.origin")
    for damaged in ("", path.read_text().replace("256,", "[],")):
        path.write_text(damaged)
        with pytest.raises(InputError, match=path.name):
            IndexedDataset(path.stem).origin  # noqa: B018
