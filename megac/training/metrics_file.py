"""--metrics-file: one JSON object a line. A job only adds to it, unless it is told to overwrite."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
