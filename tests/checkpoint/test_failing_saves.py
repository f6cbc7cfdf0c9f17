"""Wherever a save stops, the old checkpoint or the new one loads completely."""

import itertools
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
from support.checkpoints import everything, resumed, trained
from support.faults import at_operation, before_each_file_operation, full_disk

from megac import checkpoint
from megac.tokenizer.huggingface import GPT2BPETokenizer

TESTS = Path(__file__).parents[1]
SMALL = {"num_layers": 1, "add_bias_linear": False, "normalization": "RMSNorm"}
# The iteration that the directory holds, and the one that is saved.
CASES = {"first": (None, 2), "next": (1, 2), "over the latest": (2, 2)}
cases = pytest.mark.parametrize("old, new", CASES.values(), ids=CASES)
TOKENIZER = GPT2BPETokenizer(TESTS / "data/megatron/vocab.json", TESTS / "data/megatron/merges.txt")


def save(directory, iteration, run, **options):
    checkpoint.save(directory, iteration, *run, {"steps": run[1].steps}, TOKENIZER, retain_interval=10, **options)
    checkpoint.finish_saving()


@pytest.fixture
def runs():
    """Two trained models with their optimizers, by their number of steps."""
    return {steps: trained(steps, **SMALL) for steps in (1, 2)}


def prepared(directory, old, runs):
    if old is not None:
        save(directory, old, runs[1])
    return directory


def surviving_run(directory, runs):
    """Returns which run the directory holds, having checked that all of it loads."""
    if not checkpoint.exists(directory):
        return None
    saved = checkpoint.find(directory)
    assert everything(*resumed(directory, **SMALL)) == everything(*runs[saved.state["steps"]])
    assert saved.tokenizer().vocab_size == TOKENIZER.vocab_size
    return saved.state["steps"]


def assert_old_then_new(outcomes, old):
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [None if old is None else 1, 2]


@cases
def test_the_directory_loads_at_every_moment_of_a_save(tmp_path, runs, old, new):
    outcomes, directory = [], prepared(tmp_path / "run", old, runs)
    with before_each_file_operation(lambda *_: outcomes.append(surviving_run(directory, runs))):
        save(directory, new, runs[2])
    assert_old_then_new(outcomes, old)


def test_everything_is_durable_before_each_rename_and_before_any_deletion(tmp_path, runs):
    directory, synced, seen = prepared(tmp_path / "run", 1, runs), set(), []
    folder = directory / "iter_0000002"

    def watch(call, first, *rest):
        if call == "fsync":
            synced.add(os.fstat(first).st_ino)
        elif call == "replace":
            needed = {Path(first), directory, folder, *folder.rglob("*")}
            assert [path for path in needed if path.stat().st_ino not in synced] == []
            synced.remove(Path(first).parent.stat().st_ino)
            seen.append(Path(rest[0]).name)
        elif call == "unlink":
            assert directory.stat().st_ino in synced
            seen.append(call)

    with before_each_file_operation(watch):
        save(directory, 2, runs[2])
    assert seen[:3] == ["checkpoint.json", "latest_checkpointed_iteration.txt", "unlink"]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_is_reported_and_its_files_are_removed(tmp_path, runs, capsys, in_background):
    before = sorted(prepared(tmp_path, 1, runs).rglob("*"))
    capsys.readouterr()
    with before_each_file_operation(at_operation(20, full_disk)), pytest.raises(OSError, match=r"weights-.*: No space"):
        save(tmp_path, 2, runs[2], in_background=in_background)
    assert sorted(tmp_path.rglob("*")) == before and "success" not in capsys.readouterr().out


@pytest.mark.long
@cases
@pytest.mark.parametrize("in_background", [False, True])
def test_a_checkpoint_survives_the_failure_of_any_file_operation(tmp_path, runs, old, new, in_background, tally):
    """A save tolerates some failures, such as in deleting old files or creating a folder that exists."""
    reported, tolerated, open_files = [], 0, len(os.listdir("/proc/self/fd"))
    for number in itertools.count(1):
        directory, fault = prepared(tmp_path / str(number), old, runs), at_operation(number, full_disk)
        try:
            with before_each_file_operation(fault):
                save(directory, new, runs[2], in_background=in_background)
            assert surviving_run(directory, runs) == 2
            tolerated += fault.count >= number
        except OSError as error:
            assert "No space" in str(error)
            reported.append(surviving_run(directory, runs))
        save(directory, new, runs[2])
        assert surviving_run(directory, runs) == 2
        if fault.count < number:
            break
    assert_old_then_new(reported, old)
    assert len(os.listdir("/proc/self/fd")) <= open_files
    tally(Counter(reported) + Counter(tolerated=tolerated))


@pytest.mark.long
@cases
def test_a_checkpoint_survives_a_kill_at_any_file_operation(tmp_path, runs, old, new, tally):
    def killed_save(directory, number):
        with before_each_file_operation(at_operation(number, lambda: signal.raise_signal(signal.SIGKILL))):
            save(directory, new, runs[2])

    outcomes = []
    for number in itertools.count(1):
        directory = prepared(tmp_path / "run", old, runs)
        child = multiprocessing.get_context("fork").Process(target=killed_save, args=(directory, number), daemon=True)
        child.start()
        child.join(120)
        outcomes.append(surviving_run(directory, runs))
        save(directory, new, runs[2])
        assert surviving_run(directory, runs) == 2 and len(list(directory.glob("iter_0000002/*"))) == 2
        assert not list(directory.rglob(".*"))
        shutil.rmtree(directory)
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0
    assert_old_then_new(outcomes, old)
    tally(Counter(outcomes[:-1]))
