"""tensorboardX's writer, without its thread. When a write fails that thread dies, and its full queue stalls the job."""

import os
import uuid
from contextlib import suppress
from typing import Any

from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.event_file_writer import EventsWriter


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
