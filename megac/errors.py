"""The errors that a command reports in one line, without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megac import launch_env
from megac._C import DeviceError


class InputError(ValueError):
    """A flag, a setting or a file is wrong. The message names it, the value found and what was expected."""


def error_message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


@contextmanager
def reported() -> Iterator[None]:
    """Exits with a one-line message on an error of the input or the machine. A bug keeps its traceback."""
    try:
        yield
    except (InputError, DeviceError, MemoryError, OSError) as error:
        for hook in launch_env.failure_hooks:
            hook()
        where = f"rank {launch_env.rank()}: " if launch_env.size() > 1 else ""
        sys.exit(f"megac: error: {where}{error_message(error)}")
