"""The work of `megac preprocess`: streams a corpus's documents, and tokenizes them in order on many processes."""

import glob
import multiprocessing
import os
import signal
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from megac.core.files import TERMINATING_SIGNALS
from megac.core.textfiles import numbered_lines, parse_json_line, read_text, uncompressed_name
from megac.errors import InputError
from megac.tokenizer import Tokenizer

T = TypeVar("T")

FORMATS = "jsonl", "lines", "whole", "parquet"
_PARQUET_ROWS = 64
_OTHER_FORMATS = (
    ". For plain text give --input-format lines (a document a line) or whole (a document a file); "
    "convert a CSV or TSV table to JSON Lines or Parquet"
)
_CHUNK_CHARACTERS, _CHUNK_DOCUMENTS = 1 << 17, 2048
_PENDING_CHARACTERS = 1 << 27  # in flight over all workers, so that long documents do not multiply the memory


class Record(NamedTuple):
    """One document, not yet parsed: that is left to the workers."""

    path: str
    format: str
    number: int
    content: Any

    @property
    def location(self) -> str:
        return f"{self.path}, {'row' if self.format == 'parquet' else 'line'} {self.number}"

    @property
    def characters(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        values = (value if isinstance(value, list) else [value] for value in self.content.values())
        return sum(len(text) for texts in values for text in texts if isinstance(text, str))

    def texts(self, keys: Sequence[str]) -> list[list[str]]:
        """Returns the document's sequences for each key. A null has none."""
        if self.format in ("lines", "whole"):
            return [[self.content] for _ in keys]
        fields = self.content
        if self.format == "jsonl":
            fields = parse_json_line(fields, self.path, self.number, "" if fields[0] == "{" else _OTHER_FORMATS)
        return [self._strings(fields, key) for key in keys]

    def _strings(self, fields: dict[str, Any], key: str) -> list[str]:
        if key not in fields:
            raise InputError(f"{self.location}: there is no key {key!r} among {list(fields)[:20]}; see --json-keys")
        values = fields[key] if isinstance(fields[key], list) else [fields[key]]
        texts = [value for value in values if value is not None]
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"{self.location}: {key!r} holds {text!r:.40}, expected a string or a list of strings")
            try:
                text.isascii() or text.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"{self.location}: {key!r} has half a surrogate pair, {text[error.start]!a}") from None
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


def read_records(paths: Sequence[str], keys: Sequence[str], input_format: str | None = None) -> Iterator[Record]:
    """Without `input_format`, each file's suffix decides its format."""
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


@dataclass
class Encoded:
    """Some documents of one key: their tokens, each sequence's length, and each document's number of sequences."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    lengths: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)


@dataclass
class Encoder:
    tokenizer: Tokenizer
    keys: Sequence[str]
    append_eod: bool
    split_sentences: Callable[[str], list[str]] | None = None

    def _add_document(self, texts: list[str], result: Encoded) -> None:
        if self.split_sentences:
            texts = [sentence for text in texts for sentence in self.split_sentences(text)]
        first = len(result.lengths)
        # An empty text stays empty, even if the tokenizer would put a special token in front.
        for text in filter(None, texts):
            start = len(result.tokens)
            for ids in self.tokenizer.tokenize_in_chunks(text):
                result.tokens.fromlist(ids)
            if len(result.tokens) > start:
                result.lengths.append(len(result.tokens) - start)
        result.sizes.append(len(result.lengths) - first)
        if result.sizes[-1] and self.append_eod:
            result.tokens.append(self.tokenizer.eod)
            result.lengths[-1] += 1

    def __call__(self, chunk: list[Record]) -> list[Encoded]:
        results = [Encoded() for _ in self.keys]
        for record in chunk:
            for result, texts in zip(results, record.texts(self.keys), strict=True):
                try:
                    self._add_document(texts, result)
                except InputError as error:
                    raise InputError(f"{record.location}: {error}") from None
        return results


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, characters = [], 0
    for record in records:
        chunk.append(record)
        characters += record.characters
        if characters >= _CHUNK_CHARACTERS or len(chunk) == _CHUNK_DOCUMENTS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


_worker_encoder: Callable[[list[Record]], Any]


def _start_worker(encoder: Callable[[list[Record]], Any]) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _worker_encoder
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in TERMINATING_SIGNALS:
        if callable(signal.getsignal(number)):  # the parent's handler
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _encode_in_worker(chunk: list[Record]) -> Any:
    """Ctrl-C interrupts a chunk. Between chunks it is ignored, since it could truncate a message to the parent."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _worker_encoder(chunk)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def encode(records: Iterable[Record], encoder: Callable[[list[Record]], T], workers: int) -> Generator[T, None, None]:
    """Yields the encoder's result for each chunk of the input."""
    chunks = _chunks(records)
    # The first chunk runs here: a small corpus starts no process, and a wrong key or format is refused at once.
    yield from map(encoder, chunks if workers == 1 else islice(chunks, 1))
    if workers == 1:
        return
    # Forked workers share the tokenizer, and do not run the caller's script again. They start with the first task.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    pending: deque[Future[T]] = deque()
    sizes: deque[int] = deque()
    try:
        for chunk in chunks:
            sizes.append(sum(record.characters for record in chunk))
            while pending and (len(pending) > 2 * workers or sum(sizes) > _PENDING_CHARACTERS):
                sizes.popleft()
                yield pending.popleft().result()
            pending.append(pool.submit(_encode_in_worker, chunk))
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise MemoryError("a worker was killed, perhaps for lack of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)
