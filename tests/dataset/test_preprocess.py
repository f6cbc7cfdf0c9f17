"""`megac preprocess` and `megac merge`, on clean, ordinary and broken files."""

import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from megac import textfiles
from megac.cli import main
from megac.data import encoding
from megac.data.indexed_dataset import IndexedDataset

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
    monkeypatch.setattr(encoding, "_CHUNK_DOCUMENTS", 2)


def preprocess(*flags, prefix="out"):
    defaults = "--tokenizer-type", "ByteTokenizer", "--append-eod", "--workers", "1"
    main(["preprocess", *defaults, "--output-prefix", prefix, "--input", *map(str, flags)])
    return f"{prefix}_text_document"


def pair(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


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
    assert sorted(os.listdir()) == [f"{name}.bin", f"{name}.idx"]


@pytest.mark.parametrize("workers", [1, 3])
def test_empty_documents_are_kept_and_counted(workers):
    """Pitfall 17: lengths include the eod and add up to the .bin, with any number of workers."""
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
    Path(name + suffix).write_bytes((gzip.compress if suffix else bytes)(SAVED_AS[form](content)))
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
    assert found == as_bytes(["[z]\n\nend", "a\n\nend", "b\n\nend"])


def test_each_key_gets_its_files():
    Path("in.jsonl").write_text('{"text": "a", "title": ["b", "", "c"]}')
    preprocess("in.jsonl", "--json-keys", "text", "title")
    assert (sequences("out_text_document"), sequences("out_title_document")) == ([[97, 256]], [[98], [99, 256]])


def test_parquet(monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": TEXTS, "gaps": ["a", None, "b"]}), "in.parquet", 2)
    assert sequences(preprocess("in.parquet")) == as_bytes(TEXTS)
    for key, message in (("body", "no column 'body'"), ("gaps", "in.parquet, row 2: 'gaps' holds None")):
        with pytest.raises(SystemExit, match=message):
            preprocess("in.parquet", "--json-keys", key)
    os.truncate("in.parquet", 100)
    with pytest.raises(SystemExit, match=r"cannot read in\.parquet as Parquet"):
        preprocess("in.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SystemExit, match=r"megac\[parquet\]"):
        preprocess("in.parquet")


def test_sentences(monkeypatch):
    punkt = pytest.importorskip("nltk.tokenize.punkt")
    Path("in.jsonl").write_text('{"text": "One ends.\\n\\nTwo ends."}')
    with pytest.raises(SystemExit, match="its model for --lang nonesuch"):
        preprocess("in.jsonl", "--split-sentences", "--lang", "nonesuch")
    monkeypatch.setattr(punkt.PunktTokenizer, "load_lang", lambda self, language: None)  # untrained, it cuts at stops
    for flags, first in (([], b"One ends."), (["--keep-newlines"], b"One ends.\n\n")):
        preprocess("in.jsonl", "--split-sentences", *flags)
        assert sequences("out_text_sentence") == [[*first], [*b"Two ends.", 256]]


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"text": "cut', "column 10: not valid JSON"),
        (b"[", r"near '\['\); expected one object on each line"),
        (b'{"body": "a"}', "no key 'text'"),
        (b'{"text": null}', "holds None"),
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
        preprocess("in.jsonl", "bad.jsonl", "--workers", 2)
    assert pair("out_text_document") == before
    assert len(os.listdir()) == 4


@pytest.mark.parametrize(
    "flags, message",
    [
        (["nowhere.jsonl"], "matches no file"),
        (["."], "is a folder"),
        (["empty.jsonl"], "holds no text"),
        (["cut.jsonl.gz"], "cannot read cut.jsonl.gz"),
        (["ids.txt", "--workers", 0], "--workers is 0"),
        (["ids.txt", "--tokenizer-type", "NullTokenizer"], "needs --vocab-size"),
        (["ids.txt", "--tokenizer-type", "NullTokenizer", "--vocab-size", 100], "line 2: token id 100 is outside"),
    ],
)
def test_bad_input_leaves_nothing(flags, message):
    inputs = {"empty.jsonl": b"\n", "cut.jsonl.gz": gzip.compress(CLEAN)[:-9], "ids.txt": b"1 2\n3 100\n"}
    for name, content in inputs.items():
        Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        preprocess(*flags)
    assert set(os.listdir()) == set(inputs)


def test_a_dead_worker_ends_the_run(monkeypatch):
    parent, call = os.getpid(), encoding.Encoder.__call__
    monkeypatch.setattr(
        encoding.Encoder, "__call__", lambda *args: call(*args) if os.getpid() == parent else os._exit(9)
    )
    with pytest.raises(SystemExit, match="a worker was killed"):
        preprocess(RECORDED / "corpus.jsonl", "--workers", 2)
    assert os.listdir() == []


def test_merging_equals_preprocessing_the_joined_input():
    """Pitfall 18: the document table too."""
    inputs = [RECORDED / f"{name}.jsonl" for name in ("corpus", "ids_b", "ids_u16")]
    for path in reversed(inputs):
        preprocess(path, prefix=f"parts/v1.{path.stem}")
    main(["merge", "--input", "parts", "--output-prefix", "merged"])
    assert pair("merged") == pair(preprocess(*inputs))


def test_merge_refuses_what_would_lose_or_mix_data():
    def refused(message, output="merged"):
        with pytest.raises(SystemExit, match=message):
            main(["merge", "--input", "parts", "--output-prefix", output])
        assert set(os.listdir()) <= {"parts"}

    refused("not a folder")
    for name, size in (("a", 1000), ("b", 70000)):
        preprocess(
            RECORDED / "ids_b.jsonl", "--tokenizer-type", "NullTokenizer", "--vocab-size", size, prefix=f"parts/{name}"
        )
    refused("b_text_document.bin holds int32 ids, but those before it hold uint16")
    refused("one of the inputs", "parts/a_text_document")
    os.remove("parts/b_text_document.idx")
    refused("b_text_document.idx does not exist")
