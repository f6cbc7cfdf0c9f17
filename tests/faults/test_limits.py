"""The rows of docs/limits.md: what lies past a limit is refused by name, before anything large is built or read."""

import gzip
import os
import tracemalloc

import pytest
from support.jobs import train

import megac
from megac.cli import main
from megac.core.textfiles import MAX_CHARACTERS

HYBRID = "--hybrid-override-pattern M* --mamba-num-groups 1 --mamba-head-dim 16"


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("gpt", "--num-layers 10001", "--num-layers is 10001, and the limit is 10000"),
        ("gpt", "--kv-channels 1025", "heads of size 1025, and the limit of each is 1024"),
        ("gpt", "--num-attention-heads 1025 --kv-channels 1", "--num-attention-heads 1025 gives 1025 query groups"),
        ("gpt", "--num-attention-heads 1025 --kv-channels 1 --group-query-attention", "1 query groups of 1025 heads"),
        ("gpt", f"--seq-length {2**24 + 1}", r"--seq-length is 16777217, and the limit is 2\^24"),
        ("gpt", f"--micro-batch-size {2**26 + 1} --global-batch-size {2**26 + 1}", r"limit of 2\^30 tokens"),
        ("gpt", f"--tokenizer-type NullTokenizer --vocab-size {2**31}", "--vocab-size is 2147483648"),
        ("gpt", f"--hidden-size {2**31}", r"--hidden-size: .* to 2\^31 - 1"),
        ("gpt", f"--seed {2**32}", r"--seed: .* to 2\^32 - 1"),
        ("mamba", f"{HYBRID} --mamba-state-dim 1025", "--mamba-state-dim is 1025, expected 1 to 1024"),
        ("mamba", f"{HYBRID} --mamba-head-dim 1025", "--mamba-head-dim is 1025, expected 1 to 1024"),
    ],
)
def test_a_job_past_a_limit_allocates_nothing(family, flags, message):
    megac.reset_peak_memory("cpu")
    before = megac.memory_stats("cpu")
    with pytest.raises(megac.InputError, match=message):
        train(flags, family=family)
    assert megac.memory_stats("cpu") == before


def test_a_sample_index_too_large_for_memory_names_its_flags():
    with pytest.raises((MemoryError, OSError), match=r"order of samples takes .* GiB.*--train-iters"):
        train(f"--train-iters {2**50}")


@pytest.mark.parametrize("form", ["jsonl", "whole", "gzip"])
def test_an_endless_line_is_read_no_further_than_the_limit(tmp_path, form):
    if form == "gzip":
        pytest.importorskip("xopen")
    path = tmp_path / ("in.gz" if form == "gzip" else "in")
    path.write_bytes(gzip.compress(bytes(1 << 20)) * 1024)
    if form != "gzip":
        os.truncate(path, 0)
        os.truncate(path, 1 << 40)
    flags = ["--input", str(path), "--input-format", form.replace("gzip", "lines"), "--tokenizer-type", "ByteTokenizer"]
    tracemalloc.start()
    try:
        with pytest.raises(SystemExit, match="line 1: the text is longer than the limit of 67,108,864"):
            main(["preprocess", *flags, "--output-prefix", str(tmp_path / "out")])
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_CHARACTERS
    finally:
        tracemalloc.stop()
    assert os.listdir(tmp_path) == [path.name]
