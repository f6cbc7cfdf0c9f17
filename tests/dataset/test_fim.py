"""Fill-in-the-middle: its two formats, what it must not lose, and its place in a job."""

import re

import numpy as np
import pytest
from support.jobs import curve, train, words

from megac import InputError
from megac.data.fim import FillInTheMiddle
from megac.data.gpt_dataset import GPTDataset, GPTDatasetConfig
from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megac.tokenizer import ByteTokenizer, NullTokenizer

P, M, S, PAD, FILE, EOD = 1, 2, 3, 4, 5, 256
TEXT = list("def café(): return '漢字 \U0001f600'".encode())
TOKENS = words("--fim-prefix-token A --fim-middle-token B --fim-suffix-token C --fim-pad-token D")


def fim(tokenizer=None, **settings):
    return FillInTheMiddle(tokenizer or ByteTokenizer(), P, M, S, PAD, {EOD}, **{"rate": 1} | settings)


def restored(ids):
    """Both formats read as a prefix, a suffix and a middle. In SPM the first is empty."""
    start, suffix, middle = map(ids.index, (P, S, M))
    return ids[:start] + ids[start + 1 : suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]


@pytest.mark.parametrize("spm_rate", [0, 1])
def test_no_token_is_lost_even_if_the_sample_cuts_a_character(rng, spm_rate):
    results = set()
    for _ in range(200):
        ids = TEXT[rng.integers(12) : len(TEXT) - rng.integers(6)]
        found = fim(spm_rate=spm_rate)(ids, rng)
        assert restored(found) == ids
        results.add(found.index(S))
    assert (results == {1}) == bool(spm_rate)


def test_cuts_fall_between_characters_and_outside_special_tokens(rng):
    for _ in range(100):
        for part in re.split(b"[\1\2\3]", bytes(fim()(TEXT + list(b"<|endoftext|>"), rng))):
            assert part.decode().count("<|") == part.decode().count("|>") == part.count(b"endoftext")


def test_documents_and_files_are_rearranged_apart_at_their_rates(rng):
    found = fim(rate=0.25)([*TEXT, EOD, EOD] * 400, rng)
    assert found.count(EOD) == 800 and 70 < found.count(P) < 130
    found = fim(split_sample=FILE, fragment_rate=0.75)([*TEXT, FILE] * 400, rng)
    assert found.count(FILE) == 400 and 270 < found.count(P) < 330
    assert fim(no_prefix="def c")(TEXT, rng) == TEXT != fim(no_prefix="café")(TEXT, rng)


def test_samples_keep_their_length_and_boundaries_in_any_order_of_reading(tmp_path):
    with IndexedDatasetBuilder(tmp_path / "data.bin", np.uint16) as builder:
        for document in range(10, 30):
            builder.add_document(np.full(7, document), [7])
        builder.finalize(tmp_path / "data.idx")
    tokenizer = NullTokenizer(257)
    config = GPTDatasetConfig(1, 24, tokenizer=tokenizer, inter_document_masking=True, fim=fim(tokenizer))
    dataset = GPTDataset(IndexedDataset(tmp_path / "data"), range(20), None, config)
    samples = [dataset[index] for index in range(len(dataset))]
    for index, sample in reversed(list(enumerate(samples))):
        tokens, starts = sample["tokens"], sample["document_starts"]
        assert dataset[index]["text"].tolist() == sample["text"].tolist() and len(tokens) == 24
        assert np.flatnonzero(tokens == P).tolist() == sorted(set(starts))
        assert all(len(set(tokens[starts == start]) - {P, M, S}) <= 1 for start in starts)


def test_a_job_trains_on_other_samples_and_resumes_with_the_same(tmp_path):
    _, history = train("--fim-data", TOKENS, "--save-interval 2 --save", tmp_path)
    _, resumed = train("--fim-data", TOKENS, "--ckpt-step 2 --load", tmp_path)
    plain = curve(train()[1])
    assert curve(resumed) == curve(history)[2:] != plain[2:]
    assert curve(train("--fim-data --fim-rate 0", TOKENS)[1]) == plain
    with pytest.raises(InputError, match="lacks --fim-prefix-token '<fim_prefix>', --fim-middle-token"):
        train("--fim-data")
