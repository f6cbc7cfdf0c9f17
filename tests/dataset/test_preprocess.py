"""`megac preprocess` on clean, ordinary and broken files."""

import bz2
import gzip
import json
import lzma
import os
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from support.datasets import pair, preprocess

from megac import InputError
from megac.cli import main
from megac.core import textfiles
from megac.data import preprocessing
from megac.data.indexed_dataset import IndexedDataset
from megac.data.preprocessing import Record
from megac.tokenizer import ByteTokenizer

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
INDEXED = json.loads((RECORDED / "indexed.json").read_text())
TEXTS = ["plain", "caf\u00e9 \u2028 one \x85 \x0c line", "last \U0001f600"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
SAVED_AS = {
    "clean": lambda content: content,
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "blank lines": lambda content: b"\n" + content.replace(b"\n", b"\n \n"),
    "no last newline": lambda content: content.rstrip(b"\n"),
}


@pytest.fixture(autouse=True)
def _small_chunks_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preprocessing, "_CHUNK_DOCUMENTS", 2)


def compressed(content, suffix):
    if suffix:
        pytest.importorskip("xopen")
    if suffix.lower().startswith(".zst"):
        return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd").compress(content)
    return {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}[suffix](content)


def sequences(prefix):
    return [ids.tolist() for ids in IndexedDataset(prefix)]


def as_bytes(texts):
    return [[*text.encode(), 256] for text in texts]


@pytest.mark.parametrize("workers", ["1", "3"])
@pytest.mark.parametrize("name", [name for name, case in INDEXED.items() if case["preprocess_flags"]])
def test_files_are_megatrons(name, workers):
    words = [str(RECORDED / word) if "." in word else word for word in INDEXED[name]["preprocess_flags"].split()]
    main(["preprocess", *words, "--workers", workers])
    assert pair(name) == pair(RECORDED / name)
    assert sorted(os.listdir()) == [f"{name}.bin", f"{name}.idx", f"{name}.origin"]


@pytest.mark.parametrize("workers", [1, 3])
def test_empty_documents_are_kept_and_counted(workers):
    """Lengths include the eod and add up to the .bin, with any number of workers."""
    Path("in.jsonl").write_text('{"text": ""}\n{"text": "ab"}\n{"text": "c"}\n')
    file = IndexedDataset(preprocess("in.jsonl", "--workers", workers))
    assert (file.document_indices.tolist(), file.sequence_lengths.tolist()) == ([0, 0, 1, 2], [3, 2])
    assert np.fromfile("out_text_document.bin", "<u2").tolist() == [97, 98, 256, 99, 256]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    "name, content", [("in.jsonl", CLEAN), ("in.txt", "\n".join([*TEXTS, ""]).encode())], ids=["jsonl", "txt"]
)
def test_a_corpus_as_people_save_it(name, content, form, suffix):
    Path(name + suffix).write_bytes(compressed(SAVED_AS[form](content), suffix))
    assert sequences(preprocess(name + suffix)) == as_bytes(TEXTS)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_vocabulary_as_people_save_it(form):
    for name in ("vocab.json", "merges.txt"):
        Path(name).write_bytes(SAVED_AS[form]((RECORDED / name).read_bytes()))
    flags = "--tokenizer-type", "GPT2BPETokenizer", "--vocab", "vocab.json", "--merge-file", "merges.txt"
    assert pair(preprocess(RECORDED / "corpus.jsonl", *flags)) == pair(RECORDED / "corpus_text_document")


def test_many_files_keep_their_order_and_may_be_whole_documents():
    for name in ("b", "a", "[z]"):
        Path(f"{name}.py").write_bytes(f"{name}\r\n\r\nend".encode())
    found = sequences(preprocess("[z].py", "?.py", "--input-format", "whole"))
    assert found == as_bytes(["[z]\r\n\r\nend", "a\r\n\r\nend", "b\r\n\r\nend"])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_text_is_stored_as_it_stands(suffix):
    text = " a\r\nb\rc\x00e\u0301\ufeff \n\r"
    Path(name := "in.txt" + suffix).write_bytes(compressed(text.encode(), suffix))
    assert sequences(preprocess(name, "--input-format", "whole")) == as_bytes([text])
    assert sequences(preprocess(name, prefix="lines")) == as_bytes([" a", "b\rc\x00e\u0301\ufeff "])


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".ZSTD"])
def test_a_compressed_corpus_is_read_whole_or_refused(suffix):
    """Parallel compressors and `cat` make files of several streams."""
    stream = compressed(CLEAN, suffix)
    Path(name := f"in.jsonl{suffix}").write_bytes(2 * stream)
    assert sequences(preprocess(name)) == as_bytes(2 * TEXTS)
    for broken in (stream + stream[:-9], stream[:12] + bytes(20) + stream[32:], CLEAN):
        Path(name).write_bytes(broken)
        with pytest.raises(SystemExit, match=f"cannot read {name}|{name}, line 1"):
            preprocess(name, prefix="broken")
    Path("misnamed.jsonl").write_bytes(stream)
    with pytest.raises(SystemExit, match=r"if it is compressed.*\.zst"):
        preprocess("misnamed.jsonl", prefix="broken")


def test_plain_files_need_no_decompressor(monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    Path("in.jsonl").write_bytes(CLEAN)
    assert sequences(preprocess("in.jsonl")) == as_bytes(TEXTS)


def test_json_lines_may_be_joined_files_and_end_in_cr_alone():
    Path("in.jsonl").write_bytes(SAVED_AS["bom"](CLEAN) + SAVED_AS["bom"](CLEAN).replace(b"\n", b"\r"))
    assert sequences(preprocess("in.jsonl")) == as_bytes(2 * TEXTS)


def test_a_null_is_an_empty_document_and_is_counted(capsys):
    Path("null.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": [null, "b"]}\n')
    Path("clean.jsonl").write_text('{"text": "a"}\n{"text": ""}\n{"text": "b"}\n')
    assert pair(preprocess("null.jsonl")) == pair(preprocess("clean.jsonl", prefix="clean"))
    assert "3 documents (1 null or empty), 4 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_line_may_be_as_long_as_the_limit(ending, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_CHARACTERS", 10)
    Path("in.txt").write_bytes(f"a\n0123456789{ending}".encode())
    assert sequences(preprocess("in.txt")) == as_bytes(["a", "0123456789"])
    Path("in.txt").write_bytes(f"a\n0123456789x{ending}".encode())
    with pytest.raises(SystemExit, match="line 2: the text is longer"):
        preprocess("in.txt", "--overwrite")


def test_the_text_that_waits_for_workers_is_bounded(monkeypatch):
    monkeypatch.setattr(preprocessing, "_CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(preprocessing, "_PENDING_CHARACTERS", 250)
    read = []
    records = (read.append(number) or Record("in", "lines", number, "x" * 100) for number in range(12))
    results = preprocessing.encode(records, preprocessing.Encoder(ByteTokenizer(), ["text"], False), workers=3)
    assert max(len(read) - done for done, _ in enumerate(results, 1)) == 2


def test_each_key_gets_its_files():
    Path("in.jsonl").write_text('{"text": "a", "title": ["b", "", "c"]}')
    preprocess("in.jsonl", "--json-keys", "text", "title")
    assert (sequences("out_text_document"), sequences("out_title_document")) == ([[97, 256]], [[98], [99, 256]])


def test_parquet(monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": TEXTS, "gaps": ["a", None, "b"]}), "in.parquet", 2)
    assert sequences(preprocess("in.parquet")) == as_bytes(TEXTS)
    preprocess("in.parquet", "--json-keys", "gaps")
    assert sequences("out_gaps_document") == as_bytes("ab")
    for key, message in (("body", "no column 'body'"), ("id", "in.parquet, row 1: 'id' holds 1")):
        with pytest.raises(SystemExit, match=message):
            preprocess("in.parquet", "--json-keys", key)
    os.truncate("in.parquet", 100)
    with pytest.raises(SystemExit, match=r"cannot read in\.parquet as Parquet"):
        preprocess("in.parquet", "--overwrite")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SystemExit, match=r"megac\[parquet\]"):
        preprocess("in.parquet", "--overwrite")


def test_sentences(monkeypatch):
    punkt = pytest.importorskip("nltk.tokenize.punkt")
    Path("in.jsonl").write_text('{"text": "One ends.\\n\\nTwo ends."}')
    with pytest.raises(SystemExit, match="its model for --lang nonesuch"):
        preprocess("in.jsonl", "--split-sentences", "--lang", "nonesuch")
    monkeypatch.setattr(punkt.PunktTokenizer, "load_lang", lambda self, language: None)  # untrained, it cuts at stops
    for flags, first in (([], b"One ends."), (["--keep-newlines"], b"One ends.\n\n")):
        preprocess("in.jsonl", "--split-sentences", "--overwrite", *flags)
        assert sequences("out_text_sentence") == [[*first], [*b"Two ends.", 256]]


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cut', "column 10: not valid JSON"),
        (b"[", r"near '\['\); expected one object on each line"),
        (b'{"body": "a"}', "no key 'text'"),
        (b'{"text": 1}', "holds 1"),
        (b'["a"]', "expected one object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half a surrogate pair"),
        (b"[" * 30_000, "not valid JSON"),
        (b" " * 50_000, "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_named_and_earlier_output_stays(line, message, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_CHARACTERS", 40_000)
    Path("in.jsonl").write_bytes(CLEAN)
    before = pair(preprocess("in.jsonl"))
    Path("bad.jsonl").write_bytes(CLEAN + b"\n" + line + b"\n" + CLEAN)
    with pytest.raises(SystemExit, match=rf"bad\.jsonl, line 5\b.*{message}"):
        preprocess("in.jsonl", "bad.jsonl", "--workers", 2, "--overwrite")
    assert pair("out_text_document") == before
    assert len(os.listdir()) == 5


@pytest.mark.parametrize(
    "flags, message",
    [
        (["nowhere.jsonl"], "matches no file"),
        (["."], "is a folder"),
        (["empty.jsonl"], "holds no text"),
        (["cut.jsonl.gz"], "cannot read cut.jsonl.gz"),
        (["table.csv"], "--input-format lines .* or whole .* CSV"),
        (["mac.txt"], "carriage returns and no line feed"),
        (["ids.txt", "--workers", 0], "--workers is 0"),
        (["ids.txt", "--tokenizer-type", "NullTokenizer"], "needs --vocab-size"),
        (["ids.txt", "--tokenizer-type", "NullTokenizer", "--vocab-size", 100], "line 2: token id 100 is outside"),
    ],
)
def test_bad_input_leaves_nothing(flags, message):
    inputs = {"empty.jsonl": b"\n", "cut.jsonl.gz": gzip.compress(CLEAN)[:-9], "ids.txt": b"1 2\n3 100\n"}
    inputs |= {"table.csv": b"id,text\n1,a\n", "mac.txt": b"a\rb\r"}
    for name, content in inputs.items():
        Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        preprocess(*flags)
    assert set(os.listdir()) == set(inputs)


def test_a_dead_worker_ends_the_run(monkeypatch):
    parent, call = os.getpid(), preprocessing.Encoder.__call__
    monkeypatch.setattr(
        preprocessing.Encoder, "__call__", lambda *args: call(*args) if os.getpid() == parent else os._exit(9)
    )
    with pytest.raises(SystemExit, match="a worker was killed"):
        preprocess(RECORDED / "corpus.jsonl", "--workers", 2)
    assert os.listdir() == []


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_a_damaged_second_stream_is_not_taken_for_the_end(tmp_path, suffix):
    first, second = (compressed(line, suffix) for line in (b"one\n", b"two\n"))
    (path := tmp_path / f"joined.txt{suffix}").write_bytes(first + second)
    assert list(textfiles.numbered_lines(path)) == [(1, "one"), (2, "two")]
    path.write_bytes(first + b"?" + second[1:])
    with pytest.raises(InputError, match="cannot read"):
        list(textfiles.numbered_lines(path))
