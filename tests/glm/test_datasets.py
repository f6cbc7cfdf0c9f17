import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.datasets import preprocess
from support.glm import IDS, assert_sample_is, by_name, recorded
from support.jobs import MEGATRON, TOKENIZER, words

from megac import InputError
from megac.data.indexed_dataset import IndexedDatasetBuilder
from megac.data.loader import batches
from megac.flags import parse_args
from megac.glm import build_train_valid_test_datasets
from megac.glm.datasets import split_rows
from megac.glm.multitask import fade_schedule
from megac.global_vars import temporarily_set

MODEL = "--glm --num-layers 1 --hidden-size 8 --num-attention-heads 1 --micro-batch-size 1"
IDS_ALONE = f"--tokenizer-type NullTokenizer --vocab-size 96 --glm-special-ids {' '.join(map(str, IDS))}"
SHAPE = "--seq-length 28 --length-per-sample 20 --position-embedding-type rotary"
TOKENS = (10 + np.arange(20 * 400) % 77).astype(np.int32)


def flags_of(*words, tokenizer=IDS_ALONE):
    return parse_args(" ".join(map(str, (MODEL, SHAPE, tokenizer, *words))).split())


def datasets(*words, wanted=(10, 1, 1), **options):
    args = flags_of(*words, **options)
    sizes = args.seq_length, args.length_per_sample, args.aggregated_samples_per_sequence
    return build_train_valid_test_datasets(args.data_path, args.split, wanted, *sizes, args)


def write_pairs(path, pairs):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in pairs))
    return path


def first_samples(dataset):
    return [{key: value.tolist() for key, value in dataset[index].items()} for index in range(20)]


@pytest.fixture
def raw(tmp_path):
    TOKENS.tofile(tmp_path / "raw.bin")
    return tmp_path / "raw"


@pytest.mark.parametrize("case", recorded("dataset")["cases"], ids=by_name)
def test_lengths_and_samples_are_the_recorded_ones(tmp_path, case):
    for number, rows in enumerate(recorded("dataset")["files"]["rows"]):
        i = np.arange(rows * 20 + 3, dtype=np.int32)
        (10 + ((i * 31 + number * 17) % 1009 + i // 20) % 80).tofile(tmp_path / f"{number}.bin")
    for name, pairs in recorded("dataset")["multitask"].items():
        write_pairs(tmp_path / "pairs" / (f"{name}/part.jsonl" if name == "a_train" else f"{name}.jsonl"), pairs)
    multitask = f"--multitask-data-path {tmp_path}/pairs" * case["use_multitask"]
    built = datasets(
        case["flags"], multitask, f"--data-path {tmp_path}/0 {tmp_path}/1", wanted=(case["train_samples"], 1, 1)
    )
    assert list(map(len, built)) == case["lengths"]
    for dataset, name in zip(built, ("train", "valid", "test"), strict=True):
        for index, expected in enumerate(case[name]):
            assert_sample_is(dataset[index], expected)


def test_splits_divide_the_recorded_permutation():
    order = recorded("split_permutation")["permutation"]
    for split, ends in {"949,50,1": (9490, 9990), "1,1,1": (3333, 6666), "1000000,1,1": (9998, 9999)}.items():
        expected = [sorted(part) for part in np.split(order, ends)]
        assert [rows.offsets.tolist() for rows in split_rows([], split)] == expected


def test_a_weight_of_0_gives_no_split_and_an_empty_split_is_refused(raw):
    train, valid, test = datasets(f"--data-path {raw} --split 9,0,1")
    assert valid is None
    assert len(train.text) + len(test.text) == 400
    with pytest.raises(InputError, match="gives the test split none of the data's 400 rows"):
        datasets(f"--data-path {raw} --split 9000,999,1")
    assert datasets(f"--data-path {raw} --split 9000,999,1", wanted=(10, 0, 0))[2] is None


def test_an_indexed_file_gives_the_samples_of_the_raw_one(tmp_path, raw):
    builder = IndexedDatasetBuilder(tmp_path / "indexed.bin", np.uint16)
    builder.add_many(TOKENS, [33, 0, len(TOKENS) - 33], [2, 1])
    builder.finalize(tmp_path / "indexed.idx")
    indexed, expected = (datasets(f"--data-path {prefix} --split 1")[0] for prefix in (tmp_path / "indexed", raw))
    assert first_samples(indexed) == first_samples(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOKENS.astype(np.uint16), "token 0 has id 720906, outside .* read as int32. Is it uint16"),
        (TOKENS[:21].astype(np.uint16), "42 bytes are no whole number of tokens.* Is it uint16"),
        (-TOKENS, "token 0 has id -10"),
        (TOKENS[:19], "19 tokens, fewer than --length-per-sample 20"),
        (TOKENS[:0], "0 tokens"),
    ],
)
def test_a_wrong_token_file_is_named(tmp_path, content, message):
    content.tofile(tmp_path / "text.bin")
    with pytest.raises(InputError, match=f"text.bin.*{message}"):
        datasets(f"--data-path {tmp_path}/text")


def test_a_wrong_id_deep_in_a_file_is_refused_when_it_is_read(tmp_path):
    np.append(np.tile(TOKENS, 10), np.full(20, 96, np.int32)).tofile(tmp_path / "text.bin")
    with pytest.raises(InputError, match="token 80000 has id 96"):
        datasets(f"--data-path {tmp_path}/text --split 1")[0].text[4000]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data-path 0.5 {raw}", "without weights"),
        ("--data-path {raw}.bin", "did you mean the prefix"),
        ("--data-path {raw}x", "rawx.* does not exist"),
        ("--data-path {raw} --sent-prob 0.5", "needs --sentence-end-ids"),
        ("--multitask-data-path {raw}", "does not exist"),
        ("--multitask-data-path {raw.parent}", "has no training pairs"),
        ("", "there is no data"),
    ],
)
def test_wrong_data_flags_are_named(raw, words, message):
    with pytest.raises(InputError, match=message):
        datasets(words.format(raw=raw))


def test_the_loader_batches_any_mix_of_tasks(tmp_path, raw):
    pairs = write_pairs(tmp_path / "pairs.jsonl", [([11, 12], [13]), ([14], [15, 16, 17])])
    mix = "--gpt-prob 0.3 --sent-prob 0.3 --sentence-end-ids 12 30 50 70 --multitask-ratio 0.3"
    packing = "--aggregated-samples-per-sequence 2 --greedily-aggregate-multitask"
    train, _, _ = datasets(f"--data-path {raw} --split 1 --multitask-data-path {pairs}", mix, packing)
    batch = next(batches(train, micro_batch_size=32))
    assert set(batch["task_type"].flat) == {0, 1, 2, 3}
    assert batch["attention_mask"][:, 1].sum(axis=1).tolist() == [28] * 32


def test_pairs_alone_serve_all_three_splits_as_text_or_ids_however_the_file_is_saved(tmp_path):
    pytest.importorskip("xopen")

    def built(path):
        return datasets(
            f"--multitask-data-path {path} --unified-multitask-encoding", tokenizer="--tokenizer-type ByteTokenizer"
        )

    as_ids = write_pairs(tmp_path / "ids.jsonl", [([97, 257, 98], [195, 169]), ([63], [])])
    text = '\ufeff{"prompt": "a[MASK]b", "answer": "é"}\r\n\r\n{"answer": "", "prompt": "?", "source": 1}'.encode()
    (tmp_path / "text.jsonl.gz").write_bytes(gzip.compress(text))
    expected = first_samples(built(as_ids)[0])
    assert [first_samples(split) for split in built(tmp_path / "text.jsonl.gz")] == [expected] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": [1], "answer": [2]', "not valid JSON"),
        ('{"prompt": [1]}', '"answer" is text or a list of ids'),
        ("[[1], [2]]", "found a JSON list, expected one object on each line"),
        ('{"prompt": [1.5], "answer": [true]}', "list of ids"),
        ('{"prompt": [1], "answer": [96]}', "id 96, outside the vocabulary of 96"),
        ('{"prompt": "\\ud800", "answer": ""}', "surrogate"),
        ('{"prompt": [90], "answer": [2]}', "needs --unified-multitask-encoding"),
    ],
)
def test_a_wrong_pair_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "pairs.jsonl").write_text(f'{{"prompt": [1], "answer": [2]}}\n{line}\n')
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2.*{message}"):
        datasets(f"--multitask-data-path {tmp_path}")


def test_every_multitask_file_is_used_as_its_name_says_and_logged(tmp_path, capsys):
    training = ["deep/er/part.jsonl", "more.ndjson", "retrieval.jsonl"]
    validation = ["a-eval/part.json", "eval.jsonl", "task/b_eval.jsonl"]
    for token, name in enumerate(training + validation, 10):
        write_pairs(tmp_path / name, [([token], [20])])
    (tmp_path / "README.md").write_text("Notes")
    train, valid, _ = datasets(f"--multitask-data-path {tmp_path}")
    assert [{split[index]["text"][0] for index in range(60)} for split in (train, valid)] == [
        {10, 11, 12},
        {13, 14, 15},
    ]
    log = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    for use, names in (("training", training), ("validation", validation), ("skipped", ["README.md"])):
        assert f"{use}: {', '.join(names)}\n" in log
    write_pairs(tmp_path / "pairs.txt", [([10], [20])])
    with pytest.raises(InputError, match=r"pairs\.txt holds pairs, but is not named \*\.jsonl"):
        datasets(f"--multitask-data-path {tmp_path}")


def test_rows_that_another_tokenizer_made_are_refused(tmp_path):
    prefix = preprocess(MEGATRON / "corpus.jsonl", prefix=str(tmp_path / "bytes"))
    with pytest.raises(InputError, match="made by another tokenizer, ByteTokenizer"):
        datasets(f"--data-path {prefix} --split 1", tokenizer=" ".join(words(TOKENIZER)))


def test_lmdb_is_refused_with_the_way_to_convert_it(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task" / "data.mdb").touch()
    for folder in (tmp_path, tmp_path / "task"):
        with pytest.raises(InputError, match=r"task is an LMDB database.*Convert it to JSON Lines"):
            datasets(f"--multitask-data-path {folder}")


def test_training_fades_from_one_folder_to_the_other_and_validation_uses_the_second(tmp_path):
    old, new = (write_pairs(tmp_path / f"{token}.jsonl", [([token], [20])]) for token in (11, 12))
    fade = "--multitask-data-transform-steps 2 4 --global-batch-size 400 --train-iters 7"
    train, valid, _ = datasets(f"--multitask-data-path {old} {new}", fade, wanted=(2800, 1, 1))
    shares = np.reshape([train[index]["text"][0] == 12 for index in range(2800)], (7, 400)).mean(axis=1)
    assert shares[[0, 1, 5, 6]].tolist() == [0, 0, 1, 1]
    assert shares[2:5] == pytest.approx([0.25, 0.5, 0.75], abs=0.08)
    assert {valid[index]["text"][0] for index in range(20)} == {12}


def test_the_fade_follows_the_true_step_through_ramp_up_skips_and_a_resumption():
    fade = "--multitask-data-path a b --multitask-data-transform-steps 0 10 --skip-train-iteration-range 3-4"
    args = flags_of(fade, "--rampup-batch-size 1 1 2 --global-batch-size 2 --train-samples 100")
    probability = fade_schedule(args)
    assert [round(10 * probability(index)) for index in (0, 1, 6, 7, 8, 9, 10)] == [1, 2, 3, 3, 4, 4, 5]
    resumed = SimpleNamespace(iteration=5, train_iters=50, consumed_train_samples=500, skipped_train_samples=7)
    with temporarily_set(trainer=resumed):
        assert [round(10 * fade_schedule(args)(index)) for index in (507, 508, 509)] == [6, 6, 7]
