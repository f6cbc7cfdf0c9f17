"""Reads the documents of a corpus as a stream."""

import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megac.core.textfiles import numbered_lines, parse_json_line, read_text, uncompressed_name
from megac.errors import InputError

FORMATS = "jsonl", "lines", "whole", "parquet"
_PARQUET_ROWS = 64
_OTHER_FORMATS = (
    ". For plain text give --input-format lines (a document a line) or whole (a document a file); "
    "convert a CSV or TSV table to JSON Lines or Parquet"
)


class Record(NamedTuple):
    """One document, not yet parsed: that is left to the workers."""

    path: str
    format: str
    number: int
    content: Any

    @property
    def place(self) -> str:
        return f"{self.path}, {'row' if self.format == 'parquet' else 'line'} {self.number}"

    @property
    def characters(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        values = (value if isinstance(value, list) else [value] for value in self.content.values())
        return sum(len(text) for texts in values for text in texts if isinstance(text, str))

    def texts(self, keys: Sequence[str]) -> list[list[str]]:
        """For each key, the document's sequences. A null holds none."""
        if self.format in ("lines", "whole"):
            return [[self.content] for _ in keys]
        fields = self.content
        if self.format == "jsonl":
            fields = parse_json_line(fields, self.path, self.number, "" if fields[0] == "{" else _OTHER_FORMATS)
        return [self._strings(fields, key) for key in keys]

    def _strings(self, fields: dict[str, Any], key: str) -> list[str]:
        if key not in fields:
            raise InputError(f"{self.place}: there is no key {key!r} among {list(fields)[:20]}; see --json-keys")
        values = fields[key] if isinstance(fields[key], list) else [fields[key]]
        texts = [value for value in values if value is not None]
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"{self.place}: {key!r} holds {text!r:.40}, expected a string or a list of strings")
            try:
                text.isascii() or text.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"{self.place}: {key!r} has half a surrogate pair, {text[error.start]!a}") from None
        return texts


def find_files(patterns: Sequence[str]) -> list[str]:
    """Names stay in the order given; a pattern's matches are sorted."""
    paths = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            raise InputError(
                f"--input {pattern} is a folder; name its files, as in '{os.path.join(pattern, '*.jsonl')}'"
            )
        found = [pattern] if os.path.exists(pattern) else filter(os.path.isfile, glob.glob(pattern, recursive=True))
        if not (matches := sorted(found)):
            raise InputError(f"--input {pattern} matches no file")
        paths += matches
    return paths


def _format_of(path: str) -> str:
    suffix = os.path.splitext(uncompressed_name(path.lower()))[1]
    return {".parquet": "parquet", ".txt": "lines"}.get(suffix, "jsonl")


def _parquet_rows(path: str, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow: pip install 'megac[parquet]'") from None
    try:
        with open(path, "rb") as source:  # given a name, the library might take it for a URL
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            if missing := [key for key in keys if key not in file.schema_arrow.names]:
                raise InputError(
                    f"{path} has no column {missing[0]!r} among {file.schema_arrow.names}; see --json-keys"
                )
            for batch in file.iter_batches(_PARQUET_ROWS, columns=list(keys), use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None


def records(paths: Sequence[str], keys: Sequence[str], input_format: str | None = None) -> Iterator[Record]:
    """Without a format, each file's name tells."""
    for path in paths:
        kind = input_format or _format_of(path)
        numbered: Any
        if kind == "parquet":
            numbered = enumerate(_parquet_rows(path, keys), 1)
        elif kind == "whole":
            numbered = [(1, read_text(path, newline=""))]
        else:
            numbered = numbered_lines(path, keeps_cr=kind == "lines")
        yield from (Record(path, kind, number, content) for number, content in numbered)
