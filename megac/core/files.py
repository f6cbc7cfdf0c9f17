"""Binary files: memory mapping, durable and atomic writes, and the lock that keeps a second writer out."""

import errno
import fcntl
import glob
import os
import resource
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import FilePath
from megac.errors import InputError

Bytes: TypeAlias = bytes | NDArray[np.uint8]

TERMINATING_SIGNALS = signal.SIGTERM, signal.SIGHUP
STAGING_FOLDER = ".unfinished"
_SMALLEST_MAPPED = 1 << 16
_BYTES_PER_WRITE = 1 << 26  # Python handles Ctrl-C only between two writes
_held_locks: set[tuple[int, Path]] = set()  # with the process id, since a forked child inherits the set but no lock


def allow_many_open_files() -> None:
    """Raises the soft limit on open files, which is usually 1,024, to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def map_file(path: FilePath) -> NDArray[np.uint8]:
    """Returns the file's bytes as a read-only array, which is memory-mapped unless the file is small."""
    if os.path.getsize(path) < _SMALLEST_MAPPED:
        return np.frombuffer(Path(path).read_bytes(), np.uint8)
    allow_many_open_files()  # a mapping keeps its file open, and a blend may have thousands of datasets
    return np.memmap(path, np.uint8, "r").view(np.ndarray)


def fsync(path: Path) -> None:
    """Flushes a file's contents, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        fsync(path)


def make_folder(folder: Path) -> None:
    """Creates the folder and its missing parents, and flushes each new entry to the disk."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        fsync(folder.parent)


@contextmanager
def _errors_name(path: Path) -> Iterator[None]:
    """Adds the path to an error from a call that knew only the descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _write_chunks(descriptor: int, chunks: Iterable[Bytes]) -> None:
    for chunk in chunks:
        rest = memoryview(chunk)  # type: ignore[arg-type]
        while rest:
            rest = rest[os.write(descriptor, rest[:_BYTES_PER_WRITE]) :]
        del chunk, rest  # frees this chunk before the iterator makes the next


def write_file(path: Path, chunks: Iterable[Bytes]) -> None:
    """Writes a file in place and flushes it to the disk. This is for folders that no reader knows of yet."""
    with _errors_name(path), path.open("wb", buffering=0) as file:
        _write_chunks(file.fileno(), chunks)
        os.fsync(file.fileno())


def write_files(folder: Path, contents: Mapping[str, Bytes]) -> None:
    """Calls `write_file` for each entry. A name is relative to `folder`, and missing subfolders are created."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(folder / name, [content])


class AtomicFile:
    """A file that is written under a hidden name, and renamed to `path` by `commit`.

    Readers see the old file or the complete new one. Leaving the `with` block without a commit deletes what was
    written. Any number of processes may write the same path at once.
    """

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.temporary = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:12]}.partial")
        self.file = self.temporary.open("xb")
        self._is_committed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self._is_committed:
            self.temporary.unlink(missing_ok=True)
            self.file.close()

    def sync(self) -> None:
        """Flushes the file to the disk and closes it, still under its hidden name."""
        if not self.file.closed:
            with _errors_name(self.path):
                self.file.flush()
                os.fsync(self.file.fileno())
                self.file.close()

    def commit(self) -> None:
        """Renames the file. The new name survives a power cut only once the folder has had an `fsync` too."""
        self.sync()
        os.replace(self.temporary, self.path)
        self._is_committed = True


def write_atomically(path: Path, content: Bytes) -> None:
    with AtomicFile(path) as atomic, _errors_name(path):
        _write_chunks(atomic.file.fileno(), [content])
        atomic.commit()


def delete_partial_files(path: Path) -> None:
    """Deletes the hidden files of every uncommitted `AtomicFile(path)`, such as those that a killed job has left."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staging_folder(destination: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder to fill, and then moves its entries into `destination`. After an error nothing is left.

    The entry named `last` moves last, so it should be the one that readers look for. The caller must hold a lock.
    """
    staging, moved = destination / STAGING_FOLDER, []
    shutil.rmtree(staging, ignore_errors=True)  # a killed job may have left one
    try:
        make_folder(staging)
        yield staging
        fsync_tree(staging)
        for name in sorted(os.listdir(staging), key=lambda name: name == last):
            os.replace(staging / name, destination / name)
            moved.append(name)
        fsync(destination)
    except BaseException:
        for name in reversed(moved):
            os.replace(destination / name, staging / name)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, which deletes partial files. A second signal kills."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        sys.exit(128 + number)

    with ExitStack() as stack:
        for number in TERMINATING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def holds_lock(path: Path) -> bool:
    return (os.getpid(), path.parent.resolve() / path.name) in _held_locks


def _try_lock(descriptor: int, busy_message: str) -> bool:
    """Returns False on a file system without locks, as Lustre and NFS can be mounted."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return False
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(busy_message) from None
        raise
    return True


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def lock_file(path: Path, busy_message: str) -> Iterator[bool]:
    """Creates and locks the file `path`, and deletes it at the end. Yields whether the file system supports locks.

    If the lock is taken, raises an InputError with `busy_message` at once. It is a POSIX record lock, so the kernel
    releases it when its process ends, however that ends, and no child inherits it.
    """
    if holds_lock(path):  # the kernel would grant it to the same process twice
        raise InputError(busy_message)
    path = path.parent.resolve() / path.name  # the job may change its working directory
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            is_locked = _try_lock(file.fileno(), busy_message)
            if not _is_same_file(file.fileno(), path):
                continue  # its last holder deleted it between our open and our lock
            key = os.getpid(), path
            try:
                _held_locks.add(key)
                yield is_locked
            finally:
                _held_locks.discard(key)
                with suppress(OSError):
                    path.unlink()
            return
