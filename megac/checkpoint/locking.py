"""One writer for each checkpoint directory. Readers take no lock.

The lock is a POSIX record lock, which the kernel drops when its process ends and which no child inherits.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megac.checkpoint import files
from megac.errors import InputError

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
def locked(directory: Path) -> Iterator[None]:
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
