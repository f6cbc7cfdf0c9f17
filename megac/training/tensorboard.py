"""A tensorboardX SummaryWriter that writes synchronously.

The library writes on a background thread. If a write fails, that thread dies and its full queue blocks the job forever.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter, SummaryWriter
from tensorboardX.proto.event_pb2 import Event


class _EventFile:
    """Has the interface of the library's EventFileWriter. It keeps the first write error instead of raising it."""

    def __init__(self, path: Path) -> None:
        self._folder, self._file = str(path.parent), RecordWriter(str(path))
        # Only the arguments of the OSError are kept. The library holds this object until the process exits, and a
        # traceback would keep the job's tensors alive.
        self.error: tuple[int | None, str | None, str] | None = None
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def _try(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.error = self.error or (error.errno, error.strerror, self._folder)

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any) -> None:
        self._try(self._file.write, event.SerializeToString())

    def flush(self) -> None:
        self._try(self._file.flush)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class TensorBoardWriter(SummaryWriter):  # type: ignore[misc]
    def __init__(self, folder: str) -> None:
        # Without a suffix, two jobs that start within a second would get the same file name.
        suffix = f".{uuid.uuid4().hex[:8]}"
        super().__init__(folder, filename_suffix=suffix)
        with suppress(OSError):  # A full disk is reported at the first log line.
            self.file_writer.event_writer.close()
        (path,) = Path(folder).glob(f"*{suffix}")
        self.file_writer.event_writer = self._events = _EventFile(path)

    def raise_if_failed(self) -> None:
        if self._events.error:
            raise OSError(*self._events.error)
