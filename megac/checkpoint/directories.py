"""The folders of a checkpoint directory, and the order of steps that makes a save atomic.

A save writes a data folder that nothing names yet. Replacing the manifest, and then the tracker, makes it current.

One writer for each checkpoint directory. Readers take no lock.

The lock is a POSIX record lock, which the kernel drops when its process ends and which no child inherits.
"""

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megac.checkpoint import files
from megac.core.textfiles import read_text
from megac.errors import InputError

FORMAT = 1
TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "checkpoint.json"
TOKENIZER = "tokenizer"


def iteration_folder(directory: Path, iteration: int | None) -> Path:
    """None stands for the release: weights that came from elsewhere."""
    return directory / ("release" if iteration is None else f"iter_{iteration:07d}")


def _numbered(parent: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(prefix + r"([0-9]{1,18})", path.name), path) for path in parent.glob(prefix + "*"))
    return {int(match[1]): path for match, path in matches if match}


def complete_iterations(directory: Path) -> list[int | None]:
    """Oldest first."""
    iterations = [None, *sorted(_numbered(directory, "iter_"))]
    return [iteration for iteration in iterations if (iteration_folder(directory, iteration) / MANIFEST).exists()]


def complete_folders(directory: Path) -> list[Path]:
    return [iteration_folder(directory, iteration) for iteration in complete_iterations(directory)]


def tracked_iteration(directory: Path) -> int | None:
    text = read_text(directory / TRACKER).strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise InputError(f"{directory / TRACKER} holds {text[:40]!r}, expected an iteration or the word release")
    return None if text == "release" else int(text)


def begin(directory: Path, iteration: int | None) -> Path:
    """Makes a new data folder. An earlier save of the same iteration stays whole beside it."""
    folder = iteration_folder(directory, iteration)
    data = folder / f"data-{max(_numbered(folder, 'data-'), default=0) + 1}"
    files.make_folder(data)
    return data


def abandon(data: Path) -> None:
    shutil.rmtree(data, ignore_errors=True)
    with suppress(OSError):
        data.parent.rmdir()


def commit(data: Path, iteration: int | None, manifest: dict[str, Any], retain_interval: int | None = None) -> None:
    """Every tensor file in `data` must be durable already."""
    folder, directory, previous = data.parent, data.parent.parent, None
    with suppress(InputError):
        previous = tracked_iteration(directory)
    files.sync(data)
    head = {"format": FORMAT, "iteration": iteration or 0, "data": data.name}
    files.replace_file(folder / MANIFEST, json.dumps(head | manifest, indent=1) + "\n")
    _track(directory, iteration)
    for other in _numbered(folder, "data-").values():
        if other != data:
            shutil.rmtree(other, ignore_errors=True)
    if retain_interval and previous and previous < (iteration or 0) and previous % retain_interval:
        remove_checkpoint(iteration_folder(directory, previous))


def _track(directory: Path, iteration: int | None) -> None:
    files.replace_file(directory / TRACKER, "release" if iteration is None else str(iteration))


def roll_back(directory: Path, iteration: int | None, later: list[int | None]) -> Path:
    """Makes an iteration current, and moves the `later` ones into a new folder, which is returned."""
    _track(directory, iteration)
    aside = directory / f"rolled-back-{max(_numbered(directory, 'rolled-back-'), default=0) + 1}"
    files.make_folder(aside)
    for number in later:
        iteration_folder(directory, number).rename(iteration_folder(aside, number))
    files.sync(aside)
    files.sync(directory)
    return aside


def remove_checkpoint(folder: Path) -> None:
    """Leaves alone a link, and whatever a save did not write."""
    with suppress(OSError):
        if not folder.is_symlink():
            (folder / MANIFEST).unlink()
            for data in _numbered(folder, "data-").values():
                abandon(data)


LOCK = ".lock"
_held: set[Path] = set()


def _take(path: Path) -> int:
    while True:
        files.make_folder(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Lustre or NFS, mounted without locks
                print(f"WARNING: {path.parent} is on a file system without locks, so a second job would go unnoticed")
                return descriptor
            os.close(descriptor)
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            raise InputError(f"another job is saving to {path.parent}: wait for it, or save elsewhere") from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # its last holder has just deleted it


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Refuses at once if another process has the directory. Makes the directory, and removes it if it stays empty."""
    if (key := directory.resolve()) in _held:
        yield
        return
    is_new, descriptor = not key.exists(), _take(directory / LOCK)
    try:
        _held.add(key)
        yield
    finally:
        _held.discard(key)
        with suppress(OSError):
            (key / LOCK).unlink()
            if is_new:
                key.rmdir()
        os.close(descriptor)
