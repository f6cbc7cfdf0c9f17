"""The folders of a checkpoint directory, and the order of steps that makes a save atomic.

A save writes a data folder that nothing names yet. Replacing the manifest, and then the tracker, makes it current.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from megac.checkpoint import files
from megac.core.textfiles import read_text
from megac.errors import InputError

FORMAT = 1
TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "checkpoint.json"
TOKENIZER = "tokenizer"


def folder_of(directory: Path, iteration: int | None) -> Path:
    """None stands for the release: weights that came from elsewhere."""
    return directory / ("release" if iteration is None else f"iter_{iteration:07d}")


def _numbered(parent: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(prefix + r"([0-9]{1,18})", path.name), path) for path in parent.glob(prefix + "*"))
    return {int(match[1]): path for match, path in matches if match}


def whole_iterations(directory: Path) -> list[int | None]:
    """Oldest first."""
    iterations = [None, *sorted(_numbered(directory, "iter_"))]
    return [iteration for iteration in iterations if (folder_of(directory, iteration) / MANIFEST).exists()]


def whole_folders(directory: Path) -> list[Path]:
    return [folder_of(directory, iteration) for iteration in whole_iterations(directory)]


def tracked_iteration(directory: Path) -> int | None:
    text = read_text(directory / TRACKER).strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise InputError(f"{directory / TRACKER} holds {text[:40]!r}, expected an iteration or the word release")
    return None if text == "release" else int(text)


def begin(directory: Path, iteration: int | None) -> Path:
    """Makes a new data folder. An earlier save of the same iteration stays whole beside it."""
    folder = folder_of(directory, iteration)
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
        remove(folder_of(directory, previous))


def _track(directory: Path, iteration: int | None) -> None:
    files.replace_file(directory / TRACKER, "release" if iteration is None else str(iteration))


def roll_back(directory: Path, iteration: int | None, later: list[int | None]) -> Path:
    """Makes an iteration current, and moves the `later` ones into a new folder, which is returned."""
    _track(directory, iteration)
    aside = directory / f"rolled-back-{max(_numbered(directory, 'rolled-back-'), default=0) + 1}"
    files.make_folder(aside)
    for number in later:
        folder_of(directory, number).rename(folder_of(aside, number))
    files.sync(aside)
    files.sync(directory)
    return aside


def remove(folder: Path) -> None:
    """Leaves alone a link, and whatever a save did not write."""
    with suppress(OSError):
        if not folder.is_symlink():
            (folder / MANIFEST).unlink()
            for data in _numbered(folder, "data-").values():
                abandon(data)
