"""--metrics-file: one JSON object a line. A job only adds to it, unless it is told to overwrite.

tensorboardX's writer, without its thread. When a write fails that thread dies, and its full queue stalls the job.
"""

import json
import math
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.event_file_writer import EventsWriter

from megac.errors import InputError

_START = b'{"iteration": '


def prepare(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_fifo():  # opening it would wait for its reader, and closing it would end that
        return
    path.open("a").close()
    if not path.is_file() or _is_standard_output(path):
        return
    with path.open("rb") as file:
        start = file.read(len(_START))
    if start and start != _START:
        raise InputError(f"--metrics-file {path} holds something other than a job's metrics; name another file")


def _is_standard_output(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/stderr")


def append(path: Path, record: Mapping[str, Any], *, overwrite: bool = False) -> None:
    """After a line that a crash has cut short, starts a new one."""
    finite = {key: value if value is None or math.isfinite(value) else None for key, value in record.items()}
    is_ours = path.is_file() and not _is_standard_output(path)
    try:
        with path.open("wb" if overwrite and is_ours else "a+b" if is_ours else "ab") as file:
            is_cut = is_ours and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * bool(is_cut) + json.dumps(finite).encode() + b"\n")
    except OSError as error:
        error.filename = str(path)
        raise


class _Events:
    """Keeps the first error, for the job to report once it has saved."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self.folder = folder
        self.error: OSError | None = None
        # The library's name is the same for two jobs that start within a second.
        self._file = EventsWriter(os.path.join(folder, "events"), f".{uuid.uuid4().hex[:8]}")

    def _attempt(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            error.filename = self.folder
            self.error = self.error or error

    def get_logdir(self) -> str:
        return self.folder

    def add_event(self, event: Any) -> None:
        self._attempt(self._file.write_event, event)

    def flush(self) -> None:
        self._attempt(self._file.flush)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class _FileWriter(FileWriter):  # type: ignore[misc]
    def __init__(self, events: _Events) -> None:
        self.event_writer = events
        self._default_metadata: dict[str, Any] = {}


class Writer(SummaryWriter):  # type: ignore[misc]
    events: _Events

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:  # type: ignore[has-type]
            self.events = _Events(self.logdir)
            self.file_writer = _FileWriter(self.events)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer
