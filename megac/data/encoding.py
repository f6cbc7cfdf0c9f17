"""Tokenizes a stream of documents on many processes, in order and in bounded memory."""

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

from megac.core.files import TERMINATING_SIGNALS
from megac.data.corpus import Record
from megac.errors import InputError
from megac.tokenizer import Tokenizer

_CHUNK_CHARACTERS, _CHUNK_DOCUMENTS = 1 << 17, 2048
_PENDING_CHARACTERS = 1 << 27  # with all the workers together, so that long documents do not multiply the memory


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
            for ids in self.tokenizer.tokenize_in_parts(text):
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
                    raise InputError(f"{record.place}: {error}") from None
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


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _worker_encoder
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in TERMINATING_SIGNALS:
        if callable(signal.getsignal(number)):  # the parent's handler
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()


def _encode_in_worker(chunk: list[Record]) -> list[Encoded]:
    """Ctrl-C ends a long document. Between chunks it is ignored, since it could cut a message to the parent."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _worker_encoder(chunk)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def encode(records: Iterable[Record], encoder: Encoder, workers: int) -> Generator[list[Encoded], None, None]:
    """For each chunk of the input, one result a key."""
    chunks = _chunks(records)
    # The first chunk runs here: a small corpus starts no process, and a wrong key or format is refused at once.
    yield from map(encoder, chunks if workers == 1 else islice(chunks, 1))
    if workers == 1:
        return
    # Forked workers share the tokenizer, and do not run the caller's script again. They start with the first task.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    pending: deque[Future[list[Encoded]]] = deque()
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
        raise MemoryError("a worker was killed, perhaps for want of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)
