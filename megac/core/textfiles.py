"""Reads users' text files: UTF-8 with or without a byte-order mark, any line ending, compressed or not."""

import io
import json
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

from megac.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]
MAX_CHARACTERS = 64 << 20  # of a line, or of a file that is read at once
_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".xz": "xz", ".bz2": "bz2"}


def _compression(path: FilePath) -> Any:
    return _COMPRESSIONS.get(os.path.splitext(path)[1].lower())


def uncompressed_name(name: str) -> str:
    return os.path.splitext(name)[0] if _compression(name) else name


class _CompressedFile(io.FileIO):
    """Records whether it was read to its end, since bz2 and lzma stop silently at a later stream that is damaged."""

    is_at_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.is_at_end = not data
        return data


@contextmanager
def _open_text(path: FilePath, newline: str | None) -> Iterator[IO[str]]:
    """Decodes invalid bytes as surrogates, so that `_checked` can report their line."""
    options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": newline}
    try:
        if not (compression := _compression(path)):
            with open(path, **options) as file:
                yield file
            return
        from xopen import xopen

        with _CompressedFile(path) as archive, xopen(archive, "rt", format=compression, threads=0, **options) as text:
            yield text
            if compression in ("xz", "bz2") and not archive.is_at_end:
                raise InputError(f"cannot read {path}: it has damage or padding between or after its streams")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _checked(text: str, path: FilePath, line: int) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}, line {line}: the text is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        advice = f"; if it is compressed or an archive, unpack it or end its name in one of {', '.join(_COMPRESSIONS)}"
        raise InputError(
            f"{path}, line {line}: the bytes are not UTF-8; save text as UTF-8{advice * (line == 1)}"
        ) from None
    return text


def read_text(path: FilePath, newline: str | None = None) -> str:
    """`newline` is as for `open`: with "", line endings stay as they are."""
    with _open_text(path, newline) as file:
        return _checked(file.read(MAX_CHARACTERS + 1), path, 1)


def numbered_lines(path: FilePath, keeps_cr: bool = False) -> Generator[tuple[int, str], None, None]:
    """Yields the lines that are not blank, with their numbers and without their endings.

    Unicode separators such as U+2028 do not end a line. With `keeps_cr`, neither does a lone carriage return.
    """
    with _open_text(path, "\n" if keeps_cr else None) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 2), ""), 1):
            if line.endswith("\n"):
                line = line[: -2 if line.endswith("\r\n") else -1]
            elif number == 1 and "\r" in line:
                raise InputError(
                    f"{path} has carriage returns and no line feed, so it is unclear where its lines end: "
                    "save it with LF or CRLF endings, or give --input-format whole"
                )
            if _checked(line, path, number) and not line.isspace():
                yield number, line


def parse_json(text: str, path: FilePath, line: int = 1, expected: str = "one object") -> dict[str, Any]:
    """Parses a JSON object. `path` and `line` say where `text` starts, for the error message."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        position = f"line {line + error.lineno - 1}, column {error.colno}"
        cause = f"{error.msg.removesuffix(' at')} near {text[max(error.pos - 20, 0) : error.pos + 20]!r}"
        raise InputError(f"{path}, {position}: not valid JSON ({cause}); expected {expected}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}, line {line}: found a JSON {type(value).__name__}, expected {expected}")
    return value


def parse_json_line(text: str, path: FilePath, line: int, advice: str = "") -> dict[str, Any]:
    """Parses a line of JSON Lines. Any line may start with a byte-order mark, if files were joined with `cat`."""
    return parse_json(text.removeprefix("\ufeff"), path, line, f"one object on each line{advice}")


def read_json_object(path: FilePath) -> dict[str, Any]:
    return parse_json(read_text(path), path)
