"""Binary files: mapped for reading, and written so that no reader sees half of one."""

import os
import resource
import uuid
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megac.textfiles import FilePath

_SMALLEST_MAPPED = 1 << 16


def mapped(path: FilePath) -> NDArray[np.uint8]:
    """The file's bytes, read-only."""
    if os.path.getsize(path) < _SMALLEST_MAPPED:
        return np.frombuffer(Path(path).read_bytes(), np.uint8)
    # A mapping keeps its file open, and a blend may have more members than the usual soft limit of 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return np.memmap(path, np.uint8, "r").view(np.ndarray)


class Draft:
    """A file that takes its name only once it is whole and on the disk."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._temporary = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:12]}.partial")
        self.file = self._temporary.open("xb")

    def finish(self) -> None:
        if not self.file.closed:
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()

    def publish(self) -> None:
        self.finish()
        self._temporary.replace(self.path)

    def close(self) -> None:
        """Discards the file, unless it was published."""
        self._temporary.unlink(missing_ok=True)
        self.file.close()
