"""Finding the right iteration in a directory that has been edited, moved or damaged."""

import math
import os
import shutil
from pathlib import Path

import pytest
from support.checkpoints import edit_json, resumed, trained

import megac
from megac import InputError, checkpoint

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def saves(tmp_path):
    run = trained(1)
    for iteration in (10, 20):
        checkpoint.save(tmp_path, iteration, *run)
    return tmp_path


@pytest.mark.parametrize("text", [b"10", b"10\n", b"\xef\xbb\xbf10\r\n", b"\n 0000010 \n\n"])
def test_editing_the_tracker_rolls_back(saves, text):
    (saves / TRACKER).write_bytes(text)
    assert checkpoint.find(saves).iteration == 10


@pytest.mark.parametrize("text", [b"", b"iter_0000010", b"-10", b"10 20", b"1e1", b"9" * 5000])
def test_a_tracker_that_names_no_iteration_is_refused(saves, text):
    (saves / TRACKER).write_bytes(text)
    with pytest.raises(InputError, match="expected an iteration or the word release"):
        checkpoint.find(saves)


def test_a_missing_iteration_is_refused_with_those_that_are_there(saves):
    (saves / TRACKER).write_text("15")
    with pytest.raises(InputError, match=r"iter_0000015, which latest.* holds iter_0000010, iter_0000020"):
        checkpoint.find(saves)


def test_an_iteration_is_chosen_by_number_or_by_folder(saves):
    assert checkpoint.find(saves).iteration == 20
    assert checkpoint.find(saves, 10).iteration == checkpoint.find(saves / "iter_0000010").iteration == 10
    with pytest.raises(InputError, match="iter_0000011"):
        checkpoint.find(saves, 11)


def test_without_a_tracker_the_newest_complete_iteration_is_taken(saves):
    (saves / TRACKER).unlink()
    (saves / "iter_0000030" / "data-1").mkdir(parents=True)
    assert checkpoint.exists(saves) and checkpoint.find(saves).iteration == 20


def test_a_mistyped_or_empty_folder_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "typo"):
        assert not checkpoint.exists(folder)
        with pytest.raises(InputError, match=f"no checkpoint at {folder}"):
            megac.load(folder)


def test_megatrons_own_checkpoint_points_to_import():
    folder = Path(__file__).parents[1] / "data" / "megatron" / "tiny_llama_ckpt"
    assert checkpoint.exists(folder)
    with pytest.raises(InputError, match="megac import"):
        checkpoint.find(folder)


@pytest.mark.parametrize("name", ["checkpoint.json", "weights-00000.safetensors", "optimizer-00000.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.999])
def test_a_truncated_file_is_named(saves, name, kept):
    (path,) = (saves / "iter_0000020").rglob(name)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(InputError, match=name):
        resumed(saves)


def test_the_weights_load_after_the_optimizers_files_are_deleted(saves):
    next(saves.glob("iter_0000020/*/optimizer-*")).unlink()
    assert megac.load(saves).config.num_layers == 2
    with pytest.raises(InputError, match=r"optimizer-00000\.safetensors is missing"):
        resumed(saves)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 2}, "in format 2"),
        ({"data": "../iter_0000010/data-1"}, "not a plain file name"),
        ({"tensors": {"a": 1}}, r"checkpoint.json: Expected `str \| array`, got `int` - at `\$.tensors"),
        ({"imported": {"config.json": 3}}, r"checkpoint.json: Expected `object`, got `int` - at `\$.imported"),
        ({"config": {"experts": 8}}, "setting experts"),
        ({"config": {"num_layers": "2"}}, "num_layers is '2' \\(Expected `int`"),
    ],
)
def test_a_manifest_that_cannot_be_honored_is_refused(saves, change, message):
    edit_json(saves / "iter_0000020" / "checkpoint.json", **change)
    with pytest.raises(InputError, match=message):
        megac.load(saves)


def test_a_manifest_may_have_unknown_keys_and_any_number_in_its_state(saves):
    state = {"loss": math.inf, "nan": math.nan, "seed": 2**127}
    edit_json(path := saves / "iter_0000020" / "checkpoint.json", note="mine", state=state)
    path.write_text("\ufeff" + path.read_text())
    assert repr(checkpoint.find(saves).state) == repr(state)


def test_a_moved_directory_still_loads(saves, tmp_path_factory):
    moved = shutil.move(saves, tmp_path_factory.mktemp("other") / "a [name] with späces*")
    assert checkpoint.exists(moved) and resumed(moved)[1].steps == 1


def test_the_retain_interval_keeps_the_multiples_the_latest_and_the_users_files(tmp_path):
    run = trained(0)
    for iteration in (5, 10, 15, 20, 25, 25):
        checkpoint.save(tmp_path, iteration, *run, retain_interval=10)
        if iteration == 15:
            (tmp_path / "iter_0000015" / "notes.txt").touch()
    kept = {folder.name[-2:]: sorted(os.listdir(folder)) for folder in tmp_path.glob("iter_*")}
    complete = ["checkpoint.json", "data-1"]
    assert kept == {"10": complete, "15": ["notes.txt"], "20": complete, "25": ["checkpoint.json", "data-2"]}


def test_loading_reads_each_files_header_once(saves, monkeypatch):
    """A header grows with the number of tensors, so reading it once per tensor would make loading quadratic."""
    opened, library = [], checkpoint.tensor_files.safe_open
    monkeypatch.setattr(
        checkpoint.tensor_files, "safe_open", lambda path, kind: opened.append(path) or library(path, kind)
    )
    megac.load(saves)
    assert len(opened) == 1


def test_weights_that_cannot_fit_are_refused_before_any_is_read(saves, monkeypatch):
    monkeypatch.delattr(checkpoint.tensor_files.StoredTensor, "__getitem__")
    megac.set_memory_limit(1)
    try:
        with pytest.raises(MemoryError, match=r"the weights of .*iter_0000020 need"):
            megac.load(saves)
    finally:
        megac.set_memory_limit(0)
