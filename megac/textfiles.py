"""Reads users' text files: UTF-8 with or without a byte-order mark, any line ending, and gzip if the name says so."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

from megac.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]
MAX_CHARACTERS = 64 << 20  # of a line, or of a file that is read whole


@contextmanager
def _opened(path: FilePath) -> Iterator[IO[str]]:
    """Bad bytes are let through as surrogates, so that `_checked` can say on which line they stand."""
    opener: Any = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _checked(text: str, path: FilePath, line: int) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}, line {line}: the text is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise InputError(f"{path}, line {line}: the bytes are not UTF-8; save the file as UTF-8") from None
    return text


def read_text(path: FilePath) -> str:
    with _opened(path) as file:
        return _checked(file.read(MAX_CHARACTERS + 1), path, 1)


def numbered_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Streams the lines that are not blank, without their endings. U+2028 and its kin do not end a line."""
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if not _checked(line, path, number).isspace():
                yield number, line.removesuffix("\n")


def parse_json(text: str, path: FilePath, line: int = 1, expected: str = "one object") -> dict[str, Any]:
    """The object in `text`, which starts on that line of that file."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        cause = f"{error.msg.removesuffix(' at')} near {text[max(error.pos - 20, 0) : error.pos + 20]!r}"
        raise InputError(f"{path}, {place}: not valid JSON ({cause}); expected {expected}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {line}: found a JSON {type(value).__name__}, expected {expected}")
    return value


def parse_json_line(text: str, path: FilePath, line: int) -> dict[str, Any]:
    return parse_json(text, path, line, "one object on each line")


def read_json_object(path: FilePath) -> dict[str, Any]:
    return parse_json(read_text(path), path)
