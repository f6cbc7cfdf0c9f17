"""What `megac preprocess` and `megac merge` write, replace and leave behind."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from support.datasets import merge, pair, preprocess

from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
OUTPUT = ["out_text_document.bin", "out_text_document.idx", "out_text_document.origin"]


@pytest.fixture(autouse=True)
def _two_texts_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("one\ntwo\n")
    Path("b.txt").write_text("three\n")


def written():
    return sorted(set(os.listdir()) - {"a.txt", "b.txt"})


def parts():
    return [preprocess(f"{name}.txt", prefix=f"parts/{name}") for name in "ab"]


@pytest.mark.parametrize("suffix", ["bin", "idx"])
@pytest.mark.parametrize("command", ["preprocess", "merge"])
def test_a_file_is_replaced_only_on_request(command, suffix):
    def run(*flags):
        return merge("parts", "out_text_document", *flags) if command == "merge" else preprocess("?.txt", *flags)

    parts()
    (old := Path(f"out_text_document.{suffix}")).write_text("precious")
    with pytest.raises(SystemExit, match=f"{old} exists.*--overwrite"):
        run()
    assert (old.read_text(), written()) == ("precious", [old.name, "parts"])
    assert pair(run("--overwrite")) == pair(preprocess("?.txt", prefix="expected"))


def test_an_input_that_is_also_an_output_is_refused():
    preprocess("a.txt")
    with pytest.raises(SystemExit, match=r"includes out_text_document\.bin, which is an output"):
        preprocess("*", "--input-format", "whole", "--overwrite")


def test_a_second_writer_is_refused_and_disturbs_nothing():
    parts()
    with IndexedDatasetBuilder("out_text_document.bin") as first:
        first.add_document([1, 2], [2])
        for second in (lambda: preprocess("a.txt", "--overwrite"), lambda: merge("parts", "./out_text_document")):
            with pytest.raises(SystemExit, match="another job is writing out_text_document"):
                second()
        first.finalize("out_text_document.idx")
    assert pair("out_text_document")[0] == b"\1\0\0\0\2\0\0\0" and written() == [*OUTPUT[:2], "parts"]


def test_without_locks_the_earlier_writer_fails_and_the_later_ones_files_stay(monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.lockf", lockf)
    monkeypatch.setattr("megac.core.files.holds_lock", lambda _: False)  # as for two processes
    with IndexedDatasetBuilder("out_text_document.bin") as first:
        expected = pair(preprocess("a.txt"))
        with pytest.raises(ValueError, match="another job has started"):
            first.finalize("out_text_document.idx")
    assert (pair("out_text_document"), written()) == (expected, OUTPUT)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_worker_and_the_next_run_deletes_its_files(number):
    flags = "--input /dev/stdin --input-format lines --output-prefix out --tokenizer-type ByteTokenizer --workers 2"
    command = [sys.executable, "-m", "megac", "preprocess", *flags.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write((b"x" * 999 + b"\n") * 600)  # returns once the workers have had some of it
        process.stdin.flush()
        process.send_signal(number)
        assert process.stdout.read() == b""  # which ends when the last worker does
    assert bool(written()) == (number == signal.SIGKILL)
    preprocess("a.txt")
    assert written() == OUTPUT


def test_merging_equals_preprocessing_the_joined_input():
    """The document table must be equal too."""
    inputs = [RECORDED / f"{name}.jsonl" for name in ("corpus", "ids_b", "ids_u16")]
    for path in reversed(inputs):
        preprocess(path, prefix=f"parts/v1.{path.stem}")
    assert pair(merge("parts", "merged")) == pair(preprocess(*inputs))


def test_merge_holds_only_a_few_pairs_open(monkeypatch):
    alive, counts, open_pair = weakref.WeakSet(), [], IndexedDataset.__init__
    for number in range(10):
        Path("a.txt").write_text(str(number))
        preprocess("a.txt", prefix=f"parts/{number}")

    def counting(self, prefix):
        alive.add(self)
        counts.append(len(alive))
        open_pair(self, prefix)

    monkeypatch.setattr(IndexedDataset, "__init__", counting)
    assert len(IndexedDataset(merge("parts", "all"))) == 10 and max(counts) <= 3


def test_merges_of_different_parts_can_be_merged():
    for name in "ab":
        preprocess(f"{name}.txt", prefix=f"{name}/part")
        merge(name, f"merged/{name}")
    expected = pair(preprocess("?.txt"))
    assert pair(merge("merged", "all")) == pair(merge("a", "both", "--input", "b")) == expected


@pytest.mark.parametrize("since", ["nothing", "new parts", "no origin", "moved in"])
def test_merge_refuses_its_earlier_result_as_an_input(since):
    parts()
    merge("parts", "all" if since == "moved in" else "parts/all")
    if since == "new parts":
        Path("c.txt").write_text("other\n")
        for name in "ab":
            preprocess("c.txt", "--overwrite", prefix=f"parts/{name}")
    elif since == "no origin":
        os.remove("parts/all.origin")
    elif since == "moved in":
        for path in list(Path().glob("all.*")):
            shutil.move(path, "parts")
    with pytest.raises(SystemExit, match=r"parts/all\.bin already includes parts/a_text_document\.bin"):
        merge("parts", "again")


def test_merge_refuses_what_would_lose_or_mix_data():
    def refused(message, output="merged", *flags):
        with pytest.raises(SystemExit, match=message):
            merge("parts", output, *flags)
        assert set(written()) <= {"parts"}

    refused("not a folder")
    for name, size in (("a", 1000), ("b", 70000)):
        preprocess(
            RECORDED / "ids_b.jsonl", "--tokenizer-type", "NullTokenizer", "--vocab-size", size, prefix=f"parts/{name}"
        )
    refused("b_text_document.bin holds int32 ids, but those before it hold uint16")
    refused("one of the inputs", "parts/a_text_document", "--overwrite")
    refused("no name for the files", "out/")
    os.remove("parts/b_text_document.idx")
    refused("b_text_document.idx does not exist")
