"""Binary files: mapped for reading, and written so that no reader sees half of one."""

import errno
import fcntl
import glob
import os
import resource
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import FilePath
from megac.errors import InputError

TERMINATING_SIGNALS = signal.SIGTERM, signal.SIGHUP
_SMALLEST_MAPPED = 1 << 16


def allow_many_open_files() -> None:
    """Raises the soft limit, which is usually 1,024, to the hard one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def map_file(path: FilePath) -> NDArray[np.uint8]:
    """The file's bytes, read-only."""
    if os.path.getsize(path) < _SMALLEST_MAPPED:
        return np.frombuffer(Path(path).read_bytes(), np.uint8)
    allow_many_open_files()  # a mapping keeps its file open, and a blend may have thousands of members
    return np.memmap(path, np.uint8, "r").view(np.ndarray)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that no draft stays. A second signal kills."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        sys.exit(128 + number)

    with ExitStack() as stack:
        for number in TERMINATING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Refuses at once if another writer has `path`. The kernel releases the lock of a writer that was killed."""
    lock = path.with_name(f".{path.name}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another job is writing {path}: wait for it, or choose another prefix") from None
            except OSError as error:
                # Lustre or NFS without locks. There the later writer deletes the earlier one's drafts, which ends it.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            try:
                if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    continue
            except FileNotFoundError:  # its last holder has just deleted it
                continue
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def delete_partial_files(path: Path) -> None:
    """Those of `path` that killed writers have left."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError):
            draft.unlink()


class AtomicFile:
    """A file that takes its name only once it is whole and on the disk."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.temporary = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:12]}.partial")
        self.file = self.temporary.open("xb")

    def sync(self) -> None:
        if not self.file.closed:
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()

    def commit(self) -> None:
        self.sync()
        self.temporary.replace(self.path)

    def close(self) -> None:
        """Discards the file, unless it was published."""
        self.temporary.unlink(missing_ok=True)
        self.file.close()
