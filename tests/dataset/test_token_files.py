"""Reading and writing .bin and .idx."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from megac import InputError
from megac.data import indexed_dataset
from megac.data.gpt_dataset import build_train_valid_test_datasets
from megac.data.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
INDEXED = json.loads((RECORDED / "indexed.json").read_text())
TOKENS, INDEX = ((RECORDED / f"gaps.{suffix}").read_bytes() for suffix in ("bin", "idx"))


@pytest.fixture(autouse=True)
def _small_blocks_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(indexed_dataset, "_BLOCK", 7)


def opened(tokens, index):
    Path("data.bin").write_bytes(tokens)
    Path("data.idx").write_bytes(index)
    return IndexedDataset("data")


def patched(offset, form, value):
    return INDEX[:offset] + struct.pack(form, value) + INDEX[offset + struct.calcsize(form) :]


@pytest.mark.parametrize("name", INDEXED)
def test_megatrons_files_read_back(name):
    file, expected = IndexedDataset(RECORDED / name), INDEXED[name]
    assert file.dtype == expected["dtype"]
    for table in ("sequence_lengths", "sequence_pointers", "document_indices"):
        assert getattr(file, table).tolist() == expected[table]
    assert [ids.tolist() for ids in file[:10]] == expected["first_sequences"]


@pytest.mark.parametrize("way", ["items", "documents", "index"])
def test_the_builder_writes_megatrons_bytes(way):
    file, builder = IndexedDataset(RECORDED / "gaps"), IndexedDatasetBuilder("copy.bin", np.uint16)
    for first, stop in zip(file.document_indices[:-1], file.document_indices[1:], strict=True):
        if way == "documents":
            builder.add_document([int(i) for ids in file[first:stop] for i in ids], file.sequence_lengths[first:stop])
        elif way == "items":
            for ids in file[first:stop]:
                builder.add_item(ids)
            builder.end_document()
    if way == "index":
        builder.add_index(RECORDED / "gaps")
    builder.finalize("copy.idx")
    assert (Path("copy.bin").read_bytes(), Path("copy.idx").read_bytes()) == (TOKENS, INDEX)


def test_an_id_that_does_not_fit_is_never_wrapped():
    """The stored width covers the largest id."""
    with IndexedDatasetBuilder("data.bin", np.uint16) as builder, pytest.raises(ValueError, match="65536 does not fit"):
        builder.add_item([1, 65536])
    assert os.listdir() == []


def test_a_read_stays_inside_its_sequence():
    file = IndexedDataset(RECORDED / "gaps")
    assert file.get(1, 1, 2).tolist() == [358, 146]
    with pytest.raises(IndexError):
        file.get(1, 1, 5)


DAMAGED = {
    "truncated bin": (TOKENS[:-2], INDEX, r"data\.bin has .* it is truncated"),
    "longer bin": (TOKENS + b"\0\0", INDEX, "not a pair"),
    "truncated idx": (TOKENS, INDEX[:-8], r"data\.idx has .* truncated or damaged"),
    "empty idx": (TOKENS, b"", "not an index"),
    "swapped": (INDEX, TOKENS, "not an index"),
    "version": (TOKENS, patched(9, "<Q", 2), "version 2"),
    "type": (TOKENS, patched(17, "<B", 9), "token type 9"),
    "count": (TOKENS, patched(18, "<Q", 2**63), "truncated or damaged"),
    "negative length": (TOKENS, patched(34 + 4 * 8, "<i", -1), "sequence 8 has a wrong"),
    "wrapped offset": (TOKENS, patched(34 + 4 * 19 + 8 * 7, "<q", -(2**31)), "sequence 7 has a wrong"),
    "documents": (TOKENS, patched(len(INDEX) - 8, "<q", 20), "its documents"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damaged_files_are_refused_by_name(case):
    tokens, index, message = DAMAGED[case]
    with pytest.raises(InputError, match=message):
        opened(tokens, index)


@pytest.mark.parametrize("given", ["corpus", "corpus_text_document.bin"])
def test_a_near_miss_of_a_prefix_gets_a_hint(given):
    with pytest.raises(InputError, match=r"did you mean the prefix .*corpus_text_document\?"):
        IndexedDataset(RECORDED / given)


def test_offsets_beyond_32_bits():
    """A sparse .bin, with a document past 4 GiB and token 2^31."""
    lengths, last = np.array([2**30, 2**30, 3, 2**16]), [5, 6, 7, 8, 9]
    pointers = 2 * (np.cumsum(lengths) - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 4, 5)
    Path("big.idx").write_bytes(header + lengths.astype("<i4").tobytes() + pointers.tobytes() + np.arange(5).tobytes())
    with open("big.bin", "wb") as file:
        file.seek(pointers[-1])
        file.write(np.pad(np.array(last, "<u2"), (0, 2**16 - len(last))).tobytes())
    assert IndexedDataset("big").get(3, 0, 5).tolist() == last
    whole = build_train_valid_test_datasets(["big"], "1", [1, 0, 0], 2**15, 5)[0]
    order = whole.document_index.tolist()
    window, column = divmod(int(lengths[order[: order.index(3)]].sum()) - 1, 2**15)
    assert window >= 2**16 - 1, "this seed must put the last document after the long ones"
    whole.shuffle_index = np.array([window])
    assert whole[0]["text"][column : column + 6].tolist() == [0, *last]


def test_the_builder_writes_offsets_beyond_32_bits():
    """The builder's count of tokens is moved forward, so that 4 GiB need not be written."""
    with IndexedDatasetBuilder("small.bin", np.uint16) as builder:
        builder.add_document([1, 2, 3], [1, 2])
        builder.finalize("small.idx")
    with IndexedDatasetBuilder("big.bin", np.uint16) as builder:
        builder.tokens = 2**31 - 1
        builder.add_document([1, 2, 3], [1, 2])
        builder.add_index("small")
        builder.finalize("big.idx")
    pointers = np.fromfile("big.idx", "<i8", count=4, offset=struct.calcsize("<9sQBQQ4i"))
    assert (pointers - 2**32).tolist() == [-2, 0, 4, 6]


@pytest.mark.long
def test_a_mutated_index_is_refused_or_reads_within_its_files(rng):
    refused = 0
    for _ in range(10_000):
        index = bytearray(INDEX)
        for place in rng.integers(len(index), size=rng.integers(1, 4)):
            index[place] = rng.choice([0, 1, 127, 128, 255, rng.integers(256)])
        try:
            file = opened(TOKENS, index[: rng.integers(len(index))] if rng.random() < 0.1 else index)
        except InputError:
            refused += 1
            continue
        assert [len(ids) for ids in file] == file.sequence_lengths.tolist()
        dataset = build_train_valid_test_datasets(["data"], "1", [20, 0, 0], 4, 1)[0]
        assert {len(item["text"]) for item in dataset} == {5}
    assert 5_000 < refused < 10_000
