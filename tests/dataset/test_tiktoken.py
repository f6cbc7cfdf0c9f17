"""TikTokenizer, against BPE by its definition and against its export."""

import base64
import json
import re
from collections import Counter
from itertools import pairwise

import pytest
from support.jobs import MODEL, RUN, train, words
from support.tokenizers import text_of

import megac
from megac.convert.tokenizer_files import export_files
from megac.core.files import write_files
from megac.tokenizer import load_tokenizer
from megac.tokenizer.huggingface import HuggingFaceTokenizer
from megac.tokenizer.tiktoken import SPECIAL_TOKENS, TikTokenizer

pytest.importorskip("tiktoken")
SMALL = {"vocab_size": 310, "num_special_tokens": 10}


def merged(parts, pair):
    at = list(pairwise(parts)).index(pair)
    return [*parts[:at], b"".join(pair), *parts[at + 2 :]]


def learned_tokens(count):
    tokens = [bytes([byte]) for byte in range(256)]
    corpus = [[bytes([byte]) for byte in word.encode()] for word in re.findall(r" ?\S+", text_of(0, 300))]
    while len(tokens) < count:
        pair = Counter(pair for word in corpus for pair in pairwise(word)).most_common(1)[0][0]
        corpus = [merged(word, pair) if pair in pairwise(word) else word for word in corpus]
        tokens += [b"".join(pair)] * (b"".join(pair) not in tokens)
    return tokens


TOKENS = learned_tokens(320)


def write(path, tokens=TOKENS):
    entries = [
        {"rank": n, "token_bytes": base64.b64encode(t).decode(), "token_str": None} for n, t in enumerate(tokens)
    ]
    path.write_text(json.dumps(entries))
    return path


def by_definition(word):
    parts, known = [bytes([byte]) for byte in word.encode()], TOKENS[:300]
    while pairs := [pair for pair in pairwise(parts) if b"".join(pair) in known]:
        parts = merged(parts, min(pairs, key=lambda pair: known.index(b"".join(pair))))
    return [10 + known.index(part) for part in parts]


@pytest.mark.parametrize("pattern, cut", [("v1", [" tallThe"]), ("v2", [" tall", "The"])])
def test_ids_follow_the_special_tokens_and_stop_at_the_vocabulary_size(tmp_path, pattern, cut):
    tokenizer = TikTokenizer(write(tmp_path / "t.json"), pattern, **SMALL)
    pieces = ["heron", *cut, " café", " ", "2", "0", "...\n"]
    expected = [token for piece in pieces for token in by_definition(piece)]
    assert tokenizer.tokenize("".join(pieces) + "</s><SPECIAL_9>") == [*expected, 2, 9]
    assert (tokenizer.eod, tokenizer.pad, len(tokenizer.vocab)) == (2, 4, 310)


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_a_checkpoint_an_export_and_chunks_give_the_same_ids(tmp_path, pattern):
    tokenizer = TikTokenizer(write(tmp_path / "t.json"), pattern, **SMALL)
    (saved := tmp_path / "saved").mkdir()
    (exported := tmp_path / "exported").mkdir()
    loaded = load_tokenizer(saved, json.loads(json.dumps(tokenizer.save(saved))))
    write_files(exported, export_files(tokenizer))
    text, other = text_of(1, 30_000), HuggingFaceTokenizer(exported)
    ids = tokenizer.tokenize(text)
    assert tokenizer.detokenize(ids) == text and loaded.fingerprint == tokenizer.fingerprint
    assert other.tokenize(text) == ids == [token for chunk in loaded.tokenize_in_chunks(text) for token in chunk]
    assert other.extends(tokenizer) and (other.eod, other.pad) == (2, 4)
    assert tokenizer.tokenize_with_offsets(text[:300]) == other.tokenize_with_offsets(text[:300])


@pytest.mark.parametrize(
    "tokens, settings, message",
    [
        (TOKENS, {"vocab_size": 331}, "--vocab-size is 331, expected 266 to 330"),
        (TOKENS[1:], {}, "does not start with the 256 single bytes"),
        ([*TOKENS, TOKENS[-1]], {}, "listed twice"),
        (TOKENS, {"special_tokens": SPECIAL_TOKENS[:-1]}, "must include <sep>"),
        (TOKENS, {"special_tokens": [*SPECIAL_TOKENS, "<SPECIAL_9>"]}, "listed twice"),
        (TOKENS, {"num_special_tokens": 3}, "7 special tokens are named"),
    ],
)
def test_a_bad_file_or_setting_is_refused(tmp_path, tokens, settings, message):
    with pytest.raises(megac.InputError, match=message):
        TikTokenizer(write(tmp_path / "t.json", tokens), **SMALL | settings)


def test_a_job_takes_it_from_the_flags_and_its_checkpoint_keeps_it(tmp_path):
    flags = words("--tokenizer-type TikTokenizer --tokenizer-model", write(tmp_path / "t.json"), "--vocab-size 310")
    flags += words("--tiktoken-num-special-tokens 10 --tokenizer-special-tokens <go>", list(SPECIAL_TOKENS))
    train(flags, "--mock-data --train-iters 1 --device cpu --save", tmp_path / "run", base=words(MODEL, RUN))
    assert megac.load(tmp_path / "run").tokenizer.tokenize("<go></s>") == [0, 3]
