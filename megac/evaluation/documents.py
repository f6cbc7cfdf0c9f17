"""Streams the documents to evaluate as token ids, from texts, lists of ids or files, and counts their bytes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import read_text, uncompressed_name
from megac.data.indexed_dataset import IndexedDataset
from megac.data.preprocessing import find_files, read_records
from megac.data.tokenizer_checks import check_tokenizer
from megac.errors import InputError
from megac.tokenizer import Tokenizer

Document: TypeAlias = Iterator[NDArray[np.int64]]  # its ids, in chunks

_CHUNK_TOKENS = 1 << 16
_CONTEXT_TOKENS = 8  # a token's text may depend on those before it


class DocumentReader:
    """Leaves out the tokenizer's prefix, such as BOS, which is context and is not scored. Each document must be read to
    its end before the next is asked for."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, append_eod: bool) -> None:
        self._tokenizer, self._vocab_size, self._append_eod = tokenizer, vocab_size, append_eod
        self._prefix, self._suffix = tokenizer.prefix_and_suffix
        self.bytes = 0  # of the UTF-8 text that has been read

    def read(self, documents: Iterable[Any]) -> Iterator[Document]:
        """Each document is a text or a list of ids."""
        for number, document in enumerate(documents):
            where = f"document {number}"
            if isinstance(document, str):
                yield self._from_texts([document], where)
                continue
            ids = np.asarray(document)
            if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
                raise InputError(f"{where} is {document!r:.60}, expected a text or a list of token ids")
            yield self._from_ids([ids], where)

    def read_files(self, names: Sequence[str], key: str, input_format: str | None) -> Iterator[Document]:
        """Checks at once that every file exists."""
        readers = []
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix in (".bin", ".idx") or (os.path.isfile(f"{name}.idx") and not os.path.isfile(name)):
                file = IndexedDataset(stem if suffix in (".bin", ".idx") else name)
                check_tokenizer([file], self._tokenizer)
                readers.append(self._read_token_file(file))
            else:
                readers += [self._read_text_file(path, key, input_format) for path in find_files([name])]
        return chain.from_iterable(readers)

    def _read_token_file(self, file: IndexedDataset) -> Iterator[Document]:
        for number, (first, end) in enumerate(pairwise(chain(file.document_indices, [len(file)]))):
            yield self._from_ids(map(file.get, range(first, end)), f"{file.path_prefix}.bin, document {number}")

    def _read_text_file(self, path: str, key: str, input_format: str | None) -> Iterator[Document]:
        if input_format == "whole" or (input_format is None and uncompressed_name(path.lower()).endswith(".txt")):
            yield self._from_texts([read_text(path)], path)
            return
        for record in read_records([path], [key], input_format):
            yield self._from_texts(record.texts([key])[0], record.location)

    def _from_texts(self, texts: Sequence[str], where: str) -> Document:
        try:
            for text in filter(None, texts):
                self.bytes += len(text.encode())
                to_skip = len(self._prefix)
                for ids in self._tokenizer.tokenize_in_chunks(text):
                    yield self._checked(np.array(ids[to_skip:], np.int64))
                    to_skip = max(to_skip - len(ids), 0)
        except (InputError, UnicodeEncodeError) as error:
            raise InputError(f"{where}: {error}") from None
        if self._append_eod and any(texts):
            yield self._checked(np.array([self._tokenizer.eod]))

    def _from_ids(self, sequences: Iterable[NDArray[Any]], where: str) -> Document:
        eod, last = self._tokenizer.eod, None
        for ids in sequences:
            ids = ids[len(self._prefix) :] if ids[: len(self._prefix)].tolist() == self._prefix else ids
            text_end = len(ids)
            for ending in ([eod], self._suffix):  # these are scored, but have no bytes
                if ids[max(text_end - len(ending), 0) : text_end].tolist() == ending:
                    text_end -= len(ending)
            for start in range(0, len(ids), _CHUNK_TOKENS):
                try:
                    chunk = self._checked(ids[start : start + _CHUNK_TOKENS].astype(np.int64))
                except InputError as error:
                    raise InputError(f"{where}: {error}") from None
                self._count_bytes(ids[:text_end], start)
                last = chunk[-1]
                yield chunk
        if self._append_eod and last not in (None, eod):
            yield self._checked(np.array([eod]))

    def _count_bytes(self, ids: NDArray[Any], start: int) -> None:
        """Counts what one chunk adds to the text before it, which may end inside a character."""
        if self._tokenizer.has_text:
            first, decode = max(start - _CONTEXT_TOKENS, 0), self._tokenizer.detokenize
            before, after = (decode(ids[first:end].tolist()).encode() for end in (start, start + _CHUNK_TOKENS))
            self.bytes += len(after) - len(before)

    def _checked(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if len(wrong := ids[(ids < 0) | (ids >= self._vocab_size)]):
            raise InputError(f"token id {wrong[0]} is outside the model's vocabulary of {self._vocab_size}")
        return ids
