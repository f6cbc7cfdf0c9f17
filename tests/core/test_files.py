"""The atomic writer and the lock that checkpoints, datasets and exports share."""

import errno
import os
import stat

import pytest
from support.faults import at_operation, before_each_file_operation, full_disk

from megac import InputError
from megac.checkpoint.directories import lock_directory
from megac.core import files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failure_at_any_step_of_a_write_leaves_only_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BYTES_PER_WRITE", 2)
    (path := tmp_path / "file").write_bytes(b"old")
    calls = []
    with before_each_file_operation(lambda name, *_: calls.append(name)):
        files.write_atomically(path, b"older")
    assert calls == ["mkdir", "write", "write", "write", "fsync", "replace"]
    for number in range(2, len(calls) + 1):
        with before_each_file_operation(at_operation(number, full_disk)), pytest.raises(OSError) as caught:
            files.write_atomically(path, b"newer")
        assert (caught.value.filename, contents(tmp_path)) == (str(path), {"file": b"older"})


def test_a_new_file_gets_its_permissions_from_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        files.write_atomically(tmp_path / "atomic", b"")
        files.write_file(tmp_path / "plain", [])
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o640] * 2


def test_a_failure_while_staged_files_are_moved_takes_back_those_that_have_moved(tmp_path):
    def fail_on_the_last(name, *paths):
        if name == "replace" and paths[1] == tmp_path / "b":
            assert {"a", "c"} < set(os.listdir(tmp_path))
            full_disk()

    with (
        before_each_file_operation(fail_on_the_last),
        pytest.raises(OSError),
        files.staging_folder(tmp_path, "b") as staging,
    ):
        for name in "abc":
            (staging / name).touch()
    assert not os.listdir(tmp_path)


def test_a_lock_refuses_its_own_process_under_any_spelling_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (link := tmp_path / "link").symlink_to(".")
    with files.lock_file(link.relative_to(tmp_path) / "lock", "busy") as is_locked:
        monkeypatch.chdir(tmp_path.parent)
        with pytest.raises(InputError, match="busy"), files.lock_file(tmp_path / "lock", "busy"):
            pass
        assert is_locked and (tmp_path / "lock").exists()
    assert os.listdir(tmp_path) == ["link"]


def test_without_locks_a_checkpoint_directory_warns_once(tmp_path, monkeypatch, capsys):
    def lockf(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("fcntl.lockf", lockf)
    with lock_directory(tmp_path / "run"), lock_directory(tmp_path / "run"):
        pass
    assert capsys.readouterr().out.count("without locks") == 1 and not os.listdir(tmp_path)
