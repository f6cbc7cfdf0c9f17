"""Loading a checkpoint into a job: resuming, fine-tuning, and errors that must leave the saved files intact."""

import shutil

import numpy as np
import pytest
from support.jobs import DATA, MEGATRON, RUN, TINY, curve, train, words

import megac
from megac import checkpoint, cli

SCHEDULE = "--lr-decay-iters 8"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model, history = train(SCHEDULE, "--bf16 --eval-iters 2 --save-interval 2 --save", folder)
    return folder, model.state_dict(), history


def test_a_missing_checkpoint_means_a_fresh_start_only_where_the_job_saves(tmp_path, capsys):
    """No job starts from random weights in silence."""
    typo, elsewhere = tmp_path / "typo", tmp_path / "elsewhere"
    for flags in ([], ["--finetune"], ["--save", elsewhere], ["--save", typo, "--finetune"]):
        with pytest.raises(megac.InputError, match=f"no checkpoint at {typo}"):
            train("--load", typo, flags)
    with pytest.raises(megac.InputError, match="no checkpoint at"):
        train("--exit-on-missing-checkpoint --load", typo, "--save", typo)
    assert list(tmp_path.iterdir()) == []
    train("--load", typo, "--save", f"{typo}/")
    assert "starts from random weights" in capsys.readouterr().out


@pytest.mark.parametrize("flags, first", [("--no-load-optim", 5), ("--finetune", 1)])
def test_a_fresh_optimizer_starts_from_the_loaded_weights(saved, flags, first):
    """The master weights are the checkpoint's, not the random ones."""
    folder, weights, _ = saved
    model, history = train(flags, "--bf16 --lr 1e-12 --train-iters 5 --load", folder)
    assert (history[0]["iteration"], history[0]["consumed samples"]) == (first, 4 * first)
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(np.float32(value), np.float32(weights[name]), rtol=0, atol=1e-10)


def test_a_pretrained_checkpoint_is_used_until_the_job_has_its_own(saved, tmp_path):
    flags = words("--pretrained-checkpoint", saved[0], "--load", tmp_path, "--save", tmp_path)
    halves = train(flags, "--exit-interval 2").history + train(flags).history
    assert curve(halves) == curve(train("--finetune --load", saved[0]).history)


def test_a_changed_lr_schedule_needs_a_flag_that_chooses_one(saved):
    def rate(*flags):
        return train(SCHEDULE, "--bf16 --train-iters 5 --load", saved[0], *flags).history[0]["learning rate"]

    assert rate() == rate("--lr 0.08 --use-checkpoint-opt_param-scheduler") == 0.01 * 3 / 8
    assert rate("--lr 0.08 --override-opt_param-scheduler") == 0.08 * 3 / 8
    with pytest.raises(megac.InputError, match=r"lr 0.01 \(not 0.08\); pass --override-opt_param-scheduler"):
        rate("--lr 0.08")


@pytest.mark.parametrize(
    "flags, has_changed",
    [
        ("--train-iters 5", False),
        ("--train-iters 5 --micro-batch-size 1", False),
        ("--train-iters 500 --exit-interval 1", True),
        ("--train-iters 5 --seq-length 24", True),
        (["--train-iters", 5, "--data-path", 1, DATA[1], 2, DATA[1]], True),
    ],
)
def test_resuming_says_when_the_order_of_the_data_has_changed(saved, flags, has_changed, capsys):
    train(SCHEDULE, flags, "--load", saved[0])
    assert ("the order of the training data has changed" in capsys.readouterr().out) == has_changed


def test_an_earlier_step_resumes_with_the_model_and_tokenizer_of_the_checkpoint(saved):
    folder, _, history = saved
    flags = words(DATA, RUN, SCHEDULE, "--device cpu --seq-length 16 --bf16")
    again = train("--use-checkpoint-args --ckpt-step 2 --load", folder, base=flags)
    assert curve(again.history) == curve(history)[2:]


def test_skip_train_evaluates_the_checkpoint(saved):
    folder, _, history = saved
    _, evaluated = train("--skip-train --bf16 --eval-iters 2 --load", folder)
    assert (evaluated, evaluated.evaluations) == ([], history.evaluations)


def test_checkpoints_are_saved_at_the_interval_and_the_end_and_old_ones_are_deleted(tmp_path):
    train("--train-iters 7 --save-interval 2 --save-retain-interval 4 --no-save-optim --save", tmp_path)
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000004", "iter_0000007"]
    assert not checkpoint.find(tmp_path).has_optimizer


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.fixture
def faults(saved, tmp_path):
    """The flags of each faulty job, and what its message must say."""
    for suffix in (".bin", ".idx"):
        shutil.copy(MEGATRON / f"corpus_text_document{suffix}", tmp_path / f"cut{suffix}")
    truncate(tmp_path / "cut.bin")
    shutil.copytree(saved[0], tmp_path / "damaged")
    truncate(next((tmp_path / "damaged").glob("iter_0000004/*/weights*")))
    (tmp_path / "v").write_text('{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}')
    (tmp_path / "m").write_text("a b")
    return {
        "flag": ("--num-layer 3", "--num-layer is not a flag"),
        "token": (["--vocab-file", tmp_path / "v", "--merge-file", tmp_path / "m"], "corpus_text_document"),
        "data": (["--data-path", tmp_path / "cut"], "cut.bin"),
        "load": (["--load", tmp_path / "typo"], "typo: no such folder"),
        "weights": (["--lr-decay-iters", 8, "--load", tmp_path / "damaged"], "truncated"),
        "model": (["--finetune", "--hidden-size", 64, "--load", saved[0]], "hidden_size 32 (not 64)"),
        "save": (["--save", tmp_path / "cut.bin" / "below"], "below"),
        "empty": (["--save", ""], "--save: the path is empty"),
        "board": (["--tensorboard-dir", tmp_path / "cut.bin" / "board"], "cut.bin/board: Not a directory"),
        "split": ("--split 998,1,1 --eval-iters 1", "valid split"),
        "memory": ("--hidden-size 2048", "memory"),
    }


@pytest.mark.parametrize(
    "fault", ["flag", "token", "data", "load", "weights", "model", "save", "empty", "board", "split", "memory"]
)
def test_bad_input_ends_with_one_message_and_leaves_earlier_files_intact(fault, faults, saved, tmp_path):
    (metrics := tmp_path / "metrics").write_text('{"iteration": 1}\n')
    files = {path: path.read_bytes() for path in (metrics, *saved[0].rglob("*")) if path.is_file()}
    flags, cause = faults[fault]
    megac.set_memory_limit(megac.memory_stats()["reserved"] + (16 << 20))
    try:
        with pytest.raises(SystemExit) as end:
            cli.main(
                ["pretrain", "gpt", *words(TINY, "--overwrite --save", saved[0], "--metrics-file", metrics, flags)]
            )
    finally:
        megac.set_memory_limit(0)
    assert end.value.code.startswith("megac: error: ") and cause in end.value.code and "\n" not in end.value.code
    assert {path: path.read_bytes() for path in files} == files
