"""Splits, blends, the index cache and the loader, on the cases where they tend to fail."""

import gc
import json
import os
import resource
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import megac
from megac import _C, InputError
from megac.data.gpt_dataset import (
    BlendedMegatronDatasetBuilder,
    GPTDataset,
    build_train_valid_test_datasets,
    config_from_args,
)
from megac.data.indexed_dataset import IndexedDatasetBuilder
from megac.data.loader import batches
from megac.global_vars import temporarily_set
from megac.tokenizer import NullTokenizer
from megac.utils import average_losses_across_data_parallel_group, get_batch_on_this_tp_rank, see_memory_usage


@pytest.fixture(autouse=True)
def _ten_documents_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ten", [range(first, first + 9) for first in range(0, 90, 9)])


def write(prefix, documents):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for ids in documents:
        builder.add_document(list(ids), [len(ids)])
    builder.finalize(f"{prefix}.idx")


def build(sizes=(20, 0, 0), tokenizer=None, **flags):
    args = Namespace(**{"seed": 1, "seq_length": 4, "split": "1", "data_path": ["ten"], **flags})
    config = config_from_args(args, tokenizer or NullTokenizer(100))
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, config).build()


def texts(dataset):
    return [item["text"].tolist() for item in dataset]


@pytest.mark.parametrize("bad", [100, -1])
def test_a_bad_id_is_named_by_file_and_position(bad):
    """The id is never clamped into the vocabulary."""
    write("bad", [[1, 2, 3]] * 20 + [[4, bad, 6, 7]] + [[1, 2, 3]] * 20)
    with temporarily_set(args=Namespace(), tokenizer=NullTokenizer(100)):
        train, _, _ = build_train_valid_test_datasets(["bad"], "1", [40, 0, 0], 4, 1)
    with pytest.raises(InputError, match=rf"bad\.bin: token 61 \(sequence 20, position 1\) has id {bad}, outside"):
        list(batches(train, micro_batch_size=1))


def test_an_empty_split_is_refused_unless_nothing_reads_it():
    """Ten documents under --split 998,1,1."""
    with pytest.raises(InputError, match=r"the valid split of ten has no tokens.*--split '998,1,1'"):
        build((20, 2, 2), split="998,1,1", data_cache_path="cache")
    assert not os.path.exists("cache")
    assert build(split="998,1,1")[1:] == [None, None]


@pytest.mark.parametrize("weights", [[0.001, 0.999], [0.9] + [0.0001] * 60], ids=["lopsided", "many small"])
def test_a_blend_follows_its_weights_and_reads_past_the_end_of_no_dataset(weights):
    """With many small datasets, their rounded counts add up to more than the large one's surplus."""
    train = build((1000, 0, 0), data_path=[word for weight in weights for word in (str(weight), "ten")])[0]
    counts = np.bincount([item["dataset_id"] for item in train], minlength=len(weights))
    assert counts.sum() == len(train) >= 1000
    shares = len(train) * np.array(weights) / sum(weights)
    assert (abs(counts - shares) < 1 + 0.01 * shares).all()


@pytest.mark.parametrize(
    "flags, message",
    [
        *(({"split": split}, "--split is") for split in ("0,0", "all", "1,1,1,1", "1.2.3", "9,-1", "1,1e-3")),
        *(({"data_path": [weight, "ten", "1", "ten"]}, "weights are") for weight in ("0", "-1", "nan", "inf")),
        *(({"data_path": words.split()}, "is a weight") for words in ("0,7 ten", "70% ten", "0.7 ten ten")),
        ({"data_path": None}, "got none"),
        ({"mock_data": True}, "got --mock-data and --data-path"),
        ({"valid_data_path": ["ten"]}, "got --data-path and --valid-data-path"),
        ({"data_path": None, "data_args_path": "nowhere"}, "cannot read nowhere"),
        ({"data_path": ["ten", "ten"], "seq_length": 90}, "shorter than one sample"),
    ],
)
def test_bad_data_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        build(**flags)


def test_a_blend_may_have_more_datasets_than_the_soft_limit_of_open_files(monkeypatch):
    monkeypatch.setattr("megac.core.files._SMALLEST_MAPPED", 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    spellings = ["./" * count + "ten" for count in range(40)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        assert {item["dataset_id"] for item in build((40, 0, 0), data_path=spellings)[0]} == set(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_data_lists_as_people_save_them():
    expected = texts(build(data_path=["1", "ten", "2", "ten"])[0])
    Path("list.txt").write_bytes(b"\xef\xbb\xbf# 3 old\r\n1 ten \\\r\n\r\n2\tten  # the web's")
    assert texts(build(data_path=None, data_args_path="list.txt")[0]) == expected
    Path("list.json").write_text(json.dumps({"train": "1 ten 2 ten", "valid": [1, "ten"]}), "utf-8-sig")
    train, valid, test = build((20, 5, 5), data_path=None, per_split_data_args_path="list.json")
    assert (texts(train), len(valid), test) == (expected, 22, None)


@pytest.mark.parametrize(
    "line, message",
    [
        ("0,7 ten", "the weight '0,7' is not a plain number"),
        ("70% ten", "the weight '70%' is not a plain number"),
        ("ten", "ten has no weight"),
        ("1", "1 is out of place"),
        ("1 2 ten", "2 is out of place"),
    ],
)
def test_a_wrong_weight_in_a_data_list_is_named_by_its_line(line, message):
    Path("list.txt").write_text(f"1 ten\n\n{line}\n")
    with pytest.raises(InputError, match=f"list.txt, line 3: {message}"):
        build(data_path=None, data_args_path="list.txt")


def test_a_dataset_named_by_a_number_is_never_taken_for_a_weight():
    for year in (2023, 2024):
        write(year, [[year % 100] * 41])
    with pytest.raises(InputError, match=r"write \./2023 for the dataset, or \+2023 for the weight"):
        build(data_path=["2023", "2024"])
    for words, ids in (("./2023 2024", [23, 24]), ("+2023 2024", [24]), ("1 2023 1 2024", [23, 24])):
        assert np.unique(texts(build(data_path=words.split())[0])).tolist() == ids


def test_the_index_cache_is_used_but_never_stale_or_truncated(monkeypatch):
    """Files rewritten under the same name, and a truncated index."""
    first = build(data_cache_path="cache")[0]
    with monkeypatch.context() as patch:
        patch.delattr(_C, "build_sample_index")
        assert texts(build(data_cache_path="cache")[0]) == texts(first)
    os.truncate(next(Path("cache").iterdir()), 40)
    assert texts(build(data_cache_path="cache")[0]) == texts(first)
    write("ten", [range(length) for length in [8, 10] * 5])
    assert texts(build(data_cache_path="cache")[0]) == texts(build()[0]) != texts(first)


def test_racing_builders_all_get_a_whole_index():
    """Eight builders run at once, in two folders."""
    with ThreadPoolExecutor(8) as pool:
        built = list(pool.map(lambda rank: build((70_000, 0, 0), data_cache_path=f"node{rank % 2}")[0], range(8)))
    expected = texts(islice(build((70_000, 0, 0))[0], 50))
    assert all(texts(islice(dataset, 50)) == expected for dataset in built)
    assert len(os.listdir("node0")) == len(os.listdir("node1")) == 1


def test_a_killed_jobs_partial_file_is_deleted_from_the_index_cache():
    build(data_cache_path="cache")
    (index,) = Path("cache").iterdir()
    index.rename(index.with_name(f".{index.name}.0123456789ab.partial"))
    build(data_cache_path="cache")
    assert list(Path("cache").iterdir()) == [index]


def test_an_unwritable_index_cache_falls_back_to_memory(capsys):
    assert texts(build(data_cache_path="ten.bin/cache")[0]) == texts(build()[0])
    assert "--data-cache-path" in capsys.readouterr().err


def test_the_fingerprint_changes_only_with_the_order_of_samples():
    """A resumed run compares this fingerprint with the saved one."""
    same = [build(), build((21, 0, 0)), build(data_cache_path="cache")]
    others = [build((200, 0, 0)), build(seq_length=5), build(seed=2)]
    others += [build(data_path=[weight, "ten", "1", "ten"]) for weight in ("1", "1.001")]
    write("ten", [range(9)] * 10)
    assert len({splits[0].fingerprint for splits in same}) == 1
    assert len({splits[0].fingerprint for splits in [*same, *others, build()]}) == 7


def test_attention_and_positions_restart_at_each_sequence_without_an_eod():
    train = build(seq_length=20, dataloader_inter_document_masking=True)[0]
    batch = get_batch_on_this_tp_rank(batches(train, micro_batch_size=4))
    positions = np.minimum(batch["tokens"].numpy() % 9, np.arange(20))
    assert (batch["position_ids"].numpy() == positions).all()
    assert ((~batch["attention_mask"].numpy()[:, 0]).sum(axis=2) == positions + 1).all()


def test_pad_labels_are_masked_from_the_loss():
    tokenizer = NullTokenizer(100)
    tokenizer.pad = 5
    write("padded", [[1, 2, 5, 5, 3]])
    item = build((1, 0, 0), tokenizer, data_path=["padded"])[0][0]
    assert [item[key].tolist() for key in ("tokens", "labels", "loss_mask")] == [
        [1, 2, 0, 0],
        [2, 0, 0, 3],
        [1, 0, 0, 1],
    ]


def test_mock_data_repeats_and_stays_in_the_vocabulary():
    train, valid, test = build((30, 30, 0), data_path=None, mock_data=True)
    assert texts(train) == texts(build((30, 0, 0), data_path=None, mock_data=True)[0]) != texts(valid)
    assert (np.shape(texts(train)), np.max(texts(train)), test) == ((30, 5), 99, None)


@pytest.mark.parametrize("sharding", [True, False])
def test_cyclic_ranks_stay_in_step_over_epochs(sharding):
    """Eleven items: without sharding, the shuffle covers more than divide among the ranks."""
    for rank in range(2):
        settings = {"kind": "cyclic", "micro_batch_size": 2, "data_rank": rank, "data_size": 2, "sharding": sharding}
        whole = [batch.tolist() for batch in islice(batches(range(11), **settings), 9)]
        resumed = [batch.tolist() for batch in islice(batches(range(11), consumed_samples=20, **settings), 4)]
        assert resumed == whole[5:]
    with pytest.raises(InputError, match="fewer than a micro-batch"):
        next(batches(range(3), **settings))


def test_the_loader_prefetches_and_leaves_no_thread():
    class Watched(list):
        second_was_read = threading.Event()

        def __getitem__(self, index):
            if index == 1:
                self.second_was_read.set()
            return {"index": index}

    gc.collect()
    before, stream = set(threading.enumerate()), batches(Watched([0] * 5), micro_batch_size=1)
    assert next(stream)["index"].tolist() == [0]
    assert Watched.second_was_read.wait(30)
    del stream
    assert set(threading.enumerate()) <= before


def test_a_loader_may_be_closed_on_its_own_prefetching_thread():
    class Closing(list):
        may_close, was_closed = threading.Event(), threading.Event()

        def __getitem__(self, index):
            if index == 1 and self.may_close.wait(30):
                stream.close()  # as the garbage collector may
                self.was_closed.set()
            return index

    stream = batches(Closing([0] * 5), micro_batch_size=1)
    next(stream)
    Closing.may_close.set()
    assert Closing.was_closed.wait(30)


def test_losses_are_averaged_outside_the_graph():
    loss = megac.tensor(2.0, requires_grad=True) * 2
    averaged = average_losses_across_data_parallel_group([loss, megac.tensor([1.5])])
    assert (averaged.tolist(), averaged.requires_grad) == ([4, 1.5], False)


def test_memory_is_reported_only_when_forced(capsys):
    megac.zeros(1 << 20)
    see_memory_usage("silent")
    see_memory_usage("after", force=True)
    assert capsys.readouterr().out.startswith("after\nMA ")
    assert megac.memory_stats()["max_allocated"] == megac.memory_stats()["allocated"]
