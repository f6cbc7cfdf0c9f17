"""Without --overwrite, a job never replaces or deletes files that it did not write, or the last good checkpoint."""

import errno
import gc
import json
import math
import os
import shutil
import subprocess
import sys

import pytest
from support.jobs import curve, example, train, words

import megac
from megac import InputError, checkpoint

GPT = example()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def iterations(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("iter_*/checkpoint.json"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    train("--save-interval 1 --save", folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def run(base, tmp_path):
    return shutil.copytree(base, tmp_path / "run")


@pytest.mark.parametrize(
    "flags",
    [
        "--save RUN",
        "--save RUN --hidden-size 16 --save-interval 3 --save-retain-interval 3",
        "--save RUN --load RUN --finetune",
        "--save RUN --load BASE",
        "--save RUN --pretrained-checkpoint BASE",
        "--save RUN/iter_0000002 --load RUN",
    ],
)
def test_a_folder_with_another_runs_checkpoints_is_refused(base, run, flags):
    before = contents(run)
    with pytest.raises(InputError, match="holds checkpoints that this job does not resume"):
        train([word.replace("RUN", str(run)).replace("BASE", str(base)) for word in flags.split()])
    assert contents(run) == before


@pytest.mark.parametrize("flags", ["", "--async-save"])
def test_overwriting_leaves_only_the_new_run_and_the_users_files(run, flags):
    linked = (run / "iter_0000003").rename(run.parent / "linked")
    (run / "iter_0000003").symlink_to(linked)
    (run / "notes.txt").touch()
    train(flags, "--hidden-size 16 --train-iters 3 --save-interval 2 --overwrite --save", run)
    assert iterations(run) == [2, 3] and (run / "notes.txt").exists()
    assert megac.load(run, 2).config.hidden_size == 16 and megac.load(linked).config.hidden_size == 32


@pytest.mark.parametrize(
    "start",
    ["--pretrained-checkpoint BASE --finetune --load OWN", "--finetune --load BASE", "--pretrained-checkpoint BASE"],
)
def test_a_requeued_fine_tune_resumes(base, tmp_path, start):
    flags = [word.replace("OWN", str(tmp_path)).replace("BASE", str(base)) for word in f"{start} --save OWN".split()]
    halves = train(flags, "--exit-interval 2").history + train(flags).history
    assert curve(halves) == curve(train("--finetune --load", base).history)
    if "OWN" not in start:
        with pytest.raises(InputError, match="does not resume"):
            train(flags, "--clip-grad 2")


def test_rolling_back_moves_the_later_checkpoints_aside(run):
    later = contents(run / "iter_0000003")
    train("--clip-grad 0.01 --ckpt-step 2 --exit-interval 3 --load", run, "--save", run)
    assert iterations(run) == [1, 2, 3] and checkpoint.find(run).iteration == 3
    assert iterations(aside := run / "rolled-back-1") == [3, 4] and checkpoint.find(aside).iteration == 4
    assert contents(aside / "iter_0000003") == later != contents(run / "iter_0000003")


HOLDER = """
import os, sys, pathlib
from megac.checkpoint.directories import lock_directory
with lock_directory(pathlib.Path(sys.argv[1])):
    if os.fork():
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_the_save_lock_refuses_a_second_writer_allows_readers_and_ends_with_its_process(run):
    """The holder's child, like a loader's worker, outlives it."""
    flags = words("--load", run, "--save", run)
    with subprocess.Popen([sys.executable, "-c", HOLDER, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        model = megac.load(run)
        train("--skip-train", flags)
        with pytest.raises(InputError, match="another job is saving"):
            train(flags, model_provider=None)
        with pytest.raises(InputError, match="another job is saving"):
            checkpoint.save(run, 5, model)
        holder.kill()
        holder.wait()
        train(flags)
    assert not (run / ".lock").exists()


def failing(when):
    def forward_step(iterator, model):
        losses, loss_func = GPT["forward_step"](iterator, model)
        return losses * (math.nan if when(megac.get_args().curr_iteration + 1, model.training) else 1), loss_func

    return forward_step


RETAIN = "--save-interval 1 --save-retain-interval 100"


@pytest.mark.parametrize(
    "flags",
    ["--lr 1e12 --lr-warmup-iters 2", "--lr 1e5 --lr-warmup-iters 2 --fp16 --initial-loss-scale 128 --async-save"],
)
def test_diverged_weights_do_not_replace_a_good_checkpoint(tmp_path, flags):
    with pytest.raises(InputError, match="training diverged"):
        train(flags, RETAIN, "--train-iters 9 --save", tmp_path)
    assert math.isfinite(megac.load(tmp_path)([[1, 2, 3]]).float().sum().item())


def test_a_run_that_ends_diverged_fails():
    with pytest.raises(InputError, match="weights after iteration 4 give a loss that is not finite"):
        train("--lr 1e5 --fp16 --initial-loss-scale 128")


def test_an_old_checkpoint_stays_until_the_new_one_has_given_a_finite_step(tmp_path):
    flags = words(RETAIN, "--train-iters 6 --load", tmp_path, "--save", tmp_path)
    with pytest.raises(InputError, match=r"rerun of the step gave the same. --ckpt-step 2 is the last"):
        train(flags, forward_step=failing(lambda step, training: training and step == 4))
    assert iterations(tmp_path) == [2, 3]
    train(flags)
    assert iterations(tmp_path) == [6]


def test_one_bad_batch_does_not_prevent_a_save(tmp_path):
    lenient = "--no-check-for-nan-in-loss-and-grad --save"
    train(RETAIN, lenient, tmp_path, forward_step=failing(lambda step, training: training and step in (2, 4)))
    assert iterations(tmp_path) == [4]


def test_metrics_are_appended_only_to_a_metrics_file(tmp_path):
    (path := tmp_path / "m").write_text(corpus := '{\n"text": "a"}\n')
    with pytest.raises(InputError, match="holds something other than a job's metrics"):
        train("--metrics-file", path)
    assert path.read_text() == corpus
    path.write_text('{"iteration": 1}\n{"itera')
    history = train("--metrics-file", path).history
    assert path.read_text().splitlines() == ['{"iteration": 1}', '{"itera', *map(json.dumps, history)]
    history = train("--overwrite --metrics-file", path).history
    assert path.read_text().splitlines() == list(map(json.dumps, history))


def test_a_job_that_cannot_write_its_metrics_saves_and_then_fails(tmp_path):
    with pytest.raises(OSError, match="/dev/full: No space left on device; the job has saved iteration 1"):
        train("--metrics-file /dev/full --save", tmp_path)
    assert iterations(tmp_path) == [1]


def allocated_bytes():
    gc.collect()
    return megac.memory_stats()["allocated"]


def test_a_failing_tensorboard_neither_stalls_the_job_nor_keeps_its_memory(tmp_path, monkeypatch):
    def full(self, data):
        if b"loss" in data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pytest.importorskip("tensorboardX.record_writer").RecordWriter, "write", full)
    before = allocated_bytes()
    with pytest.raises(OSError, match="board: No space left on device; the job has saved"):
        train("--tensorboard-dir", tmp_path / "board", "--save", tmp_path)
    assert allocated_bytes() == before


@pytest.mark.long
def test_two_jobs_keep_both_their_traces_and_event_files(tmp_path):
    pytest.importorskip("tensorboardX")
    for _ in range(2):
        train("--profile --profile-step-start 0 --profile-dir", tmp_path, "--tensorboard-dir", tmp_path / "board")
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["rank-0.1.json", "rank-0.json"]
    assert len(os.listdir(tmp_path / "board")) == 2


@pytest.mark.parametrize("flags", ["--save-interval 2", "--exit-signal-handler"])
def test_flags_that_ask_for_a_save_need_a_save_folder(flags):
    with pytest.raises(InputError, match="needs --save"):
        train(flags)
