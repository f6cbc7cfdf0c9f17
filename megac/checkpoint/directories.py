"""The folders of a checkpoint directory, its lock, and the order of steps that makes a save atomic.

A save fills a data folder that no manifest names yet. Replacing the iteration's manifest, and then the tracker file,
makes it the latest checkpoint. One job at a time may save to a directory; readers take no lock.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megac.core import files
from megac.core.textfiles import read_text
from megac.errors import InputError

FORMAT = 1
TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "checkpoint.json"
TOKENIZER = "tokenizer"
LOCK = ".lock"


def iteration_folder(directory: Path, iteration: int | None) -> Path:
    """None stands for Megatron's `release`, which here holds imported weights."""
    return directory / ("release" if iteration is None else f"iter_{iteration:07d}")


def _numbered_entries(parent: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(prefix + r"([0-9]{1,18})", path.name), path) for path in parent.glob(prefix + "*"))
    return {int(match[1]): path for match, path in matches if match}


def _make_next_folder(parent: Path, prefix: str) -> Path:
    folder = parent / f"{prefix}{max(_numbered_entries(parent, prefix), default=0) + 1}"
    files.make_folder(folder)
    return folder


def complete_iterations(directory: Path) -> list[int | None]:
    """Returns the iterations that have a manifest, oldest first."""
    iterations = [None, *sorted(_numbered_entries(directory, "iter_"))]
    return [iteration for iteration in iterations if (iteration_folder(directory, iteration) / MANIFEST).exists()]


def complete_folders(directory: Path) -> list[Path]:
    return [iteration_folder(directory, iteration) for iteration in complete_iterations(directory)]


def read_tracker(directory: Path) -> int | None:
    text = read_text(directory / TRACKER).strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise InputError(f"{directory / TRACKER} holds {text[:40]!r}, expected an iteration or the word release")
    return None if text == "release" else int(text)


def _replace_durably(path: Path, text: str) -> None:
    files.delete_partial_files(path)
    files.write_atomically(path, text.encode())
    files.fsync(path.parent)


def _write_tracker(directory: Path, iteration: int | None) -> None:
    _replace_durably(directory / TRACKER, "release" if iteration is None else str(iteration))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Raises an InputError if another process is saving there. This process may take the lock again.

    Creates the directory if it is missing, and then removes it at the end if it is still empty.
    """
    if files.holds_lock(directory / LOCK):
        yield
        return
    absolute, is_new = directory.resolve(), not directory.exists()
    busy_message = f"another job is saving to {directory}: wait for it, or save elsewhere"
    try:
        files.make_folder(directory)
        with files.lock_file(directory / LOCK, busy_message) as is_locked:
            if not is_locked:
                print(f"WARNING: {directory} is on a file system without locks, so a second job would go unnoticed")
            yield
    finally:
        if is_new:
            with suppress(OSError):
                absolute.rmdir()


def make_data_folder(directory: Path, iteration: int | None) -> Path:
    """Starts a save. An earlier save of the same iteration keeps its own data folder until the commit."""
    return _make_next_folder(iteration_folder(directory, iteration), "data-")


def remove_data_folder(data: Path) -> None:
    """Also removes the iteration's folder if that leaves it empty."""
    shutil.rmtree(data, ignore_errors=True)
    with suppress(OSError):
        data.parent.rmdir()


def commit(data: Path, iteration: int | None, manifest: dict[str, Any], retain_interval: int | None = None) -> None:
    """Makes `data` the latest checkpoint, and only then deletes what it replaces. Its files must be on the disk."""
    folder, directory, previous = data.parent, data.parent.parent, None
    with suppress(InputError):
        previous = read_tracker(directory)
    files.fsync(data)
    header = {"format": FORMAT, "iteration": iteration or 0, "data": data.name}
    _replace_durably(folder / MANIFEST, json.dumps(header | manifest, indent=1) + "\n")
    _write_tracker(directory, iteration)
    for other in _numbered_entries(folder, "data-").values():
        if other != data:
            shutil.rmtree(other, ignore_errors=True)
    if retain_interval and previous and previous < (iteration or 0) and previous % retain_interval:
        remove_checkpoint(iteration_folder(directory, previous))


def roll_back(directory: Path, iteration: int | None, later: list[int | None]) -> Path:
    """Points the tracker at `iteration`, moves the `later` iterations into a new folder, and returns that folder."""
    _write_tracker(directory, iteration)
    backup = _make_next_folder(directory, "rolled-back-")
    for number in later:
        iteration_folder(directory, number).rename(iteration_folder(backup, number))
    files.fsync(backup)
    files.fsync(directory)
    return backup


def remove_checkpoint(folder: Path) -> None:
    """Deletes what a save wrote into an iteration's folder. Other files stay, and a symbolic link is not followed."""
    with suppress(OSError):
        if not folder.is_symlink():
            (folder / MANIFEST).unlink()
            for data in _numbered_entries(folder, "data-").values():
                remove_data_folder(data)
