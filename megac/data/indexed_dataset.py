"""Megatron's indexed dataset: reading and writing its token files.

PREFIX.bin holds the sequences back to back. PREFIX.idx holds a header, each sequence's length in tokens, each
sequence's offset in bytes, and each document's first sequence followed by the number of sequences.

PREFIX.origin is megac's addition: a small JSON file that says which tokenizer made the pair. It holds a checksum of
PREFIX.bin, so it is ignored if another program replaces the tokens.
"""

import json
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from megac.core.files import AtomicFile, delete_partial_files, lock_file, map_file
from megac.core.textfiles import FilePath, read_json_object
from megac.core.typed_json import get_field
from megac.data.index_cache import digest
from megac.errors import InputError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))
_TABLE_DTYPES = "<i4", "<i8", "<i8"
_BLOCK = 1 << 20  # table entries processed at once, which bounds the memory

ORIGIN_SUFFIX = ".origin"
_CHECKSUM_BLOCKS, _CHECKSUM_BYTES = 4, 4096


@dataclass(frozen=True)
class Origin:
    tokenizer: str | None = None  # its fingerprint; None if the input was ids already
    tokenizer_name: str = ""
    eod: int | None = None  # if it was appended
    merged_from: list[str] = field(default_factory=list)  # prefixes, relative to this file's folder

    def to_bytes(self, content: NDArray[np.uint8]) -> bytes:
        """`content` is the bytes of the .bin."""
        return json.dumps({"checksum": _checksum(content), **asdict(self)}, indent=1).encode() + b"\n"


def _checksum(content: NDArray[np.uint8]) -> str:
    """Hashes the size and a few blocks, since opening must not read terabytes. Another tokenizer changes them all."""
    last = max(len(content) - _CHECKSUM_BYTES, 0)
    return digest(
        len(content),
        *(content[last * k // (_CHECKSUM_BLOCKS - 1) :][:_CHECKSUM_BYTES] for k in range(_CHECKSUM_BLOCKS)),
    )


def _read_origin(prefix: str, content: NDArray[np.uint8]) -> Origin:
    """Returns an empty Origin if the file is missing, or was written for other tokens."""
    if not os.path.exists(path := prefix + ORIGIN_SUFFIX):
        return Origin()
    record = read_json_object(path)
    if record.get("checksum") != _checksum(content):
        print(f"megac: ignoring {path}, since {prefix}.bin has been replaced by another program", file=sys.stderr)
        return Origin()
    try:
        return Origin(**{each.name: get_field(record, each.name, each.type, path) for each in fields(Origin)})
    except InputError as error:
        raise InputError(f"{error}; the token files open without this damaged file") from None


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


class IndexedDataset:
    """The sequences of a pair of files. Opening checks that the two belong together."""

    def __init__(self, path_prefix: FilePath) -> None:
        self.path_prefix = prefix = os.fspath(path_prefix)
        for name in (f"{prefix}.idx", f"{prefix}.bin"):
            if not os.path.isfile(name):
                raise InputError(f"{name} does not exist{_prefix_hint(prefix)}")
        self._read_index(map_file(f"{prefix}.idx"))
        self._bytes = map_file(f"{prefix}.bin")
        self._check_tables()
        self.tokens: NDArray[Any] = self._bytes.view(self.dtype)

    @cached_property
    def origin(self) -> Origin:
        return _read_origin(self.path_prefix, self._bytes)

    def _damaged(self, problem: str) -> InputError:
        return InputError(f"{self.path_prefix}.idx {problem}")

    def _read_index(self, index: NDArray[np.uint8]) -> None:
        if len(index) < _HEADER.size or index[: len(_MAGIC)].tobytes() != _MAGIC:
            raise self._damaged("is not an index in the mmap format, or is truncated")
        _, version, code, sequences, documents = _HEADER.unpack_from(index.data)
        if version != 1 or code not in _DTYPES:
            raise self._damaged(f"has version {version} and token type {code}, expected version 1 and a type of 1 to 8")
        size = _HEADER.size + 12 * sequences + 8 * documents
        if len(index) not in (size, size + sequences):  # a multimodal index ends with a byte for each sequence
            raise self._damaged(
                f"has {len(index):,} bytes, but its header describes {size:,}: it is truncated or damaged"
            )
        self.dtype = _DTYPES[code]
        tables = np.split(index[_HEADER.size : size], [4 * sequences, 12 * sequences])
        self.sequence_lengths, self.sequence_pointers, self.document_indices = map(
            np.ndarray.view, tables, _TABLE_DTYPES
        )

    def _check_tables(self) -> None:
        width, end = self.dtype.itemsize, 0
        for block in _blocks(len(self)):
            lengths, pointers = self.sequence_lengths[block].astype(np.int64), self.sequence_pointers[block]
            starts, stops = pointers, pointers + lengths * width
            wrong = (starts < np.append(end, stops[:-1])) | (stops < starts) | (starts % width != 0)
            if wrong.any():
                raise self._damaged(f"is damaged: sequence {block.start + wrong.argmax()} has a wrong length or offset")
            end = int(stops[-1])
        if end != len(self._bytes):
            raise InputError(
                f"{self.path_prefix}.bin has {len(self._bytes):,} bytes, but its .idx describes {end:,}: "
                "it is truncated, or the two are not a pair"
            )
        firsts = self.document_indices
        is_sorted = all((firsts[:-1][block] <= firsts[1:][block]).all() for block in _blocks(len(firsts)))
        if not (len(firsts) and is_sorted and firsts[0] == 0 and firsts[-1] <= len(self)):
            raise self._damaged(f"is damaged: its documents do not run from sequence 0 to {len(self)}")

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __getitem__(self, index: int | slice) -> Any:
        return [self.get(i) for i in range(len(self))[index]] if isinstance(index, slice) else self.get(index)

    def start(self, index: int) -> int:
        """Where a sequence starts in `tokens`."""
        return self.sequence_pointers.item(index) // self.dtype.itemsize

    def get(self, index: int, offset: int = 0, length: int | None = None) -> NDArray[Any]:
        size = self.sequence_lengths.item(index)
        stop = size if length is None else offset + length
        if not 0 <= offset <= stop <= size:
            raise IndexError(f"tokens {offset} to {stop} are not within sequence {index}, which has {size}")
        start = self.start(index)
        return self.tokens[start + offset : start + stop]

    def check_ids(self, index: int, vocab_size: int) -> None:
        """Raises InputError, with the file and position, if the sequence has an id outside the vocabulary."""
        ids = self.get(index)
        if len(wrong := np.flatnonzero(~((ids >= 0) & (ids < np.int64(vocab_size))))):
            raise InputError(
                f"{self.path_prefix}.bin: token {self.start(index) + wrong[0]} (sequence {index}, position {wrong[0]})"
                f" has id {ids[wrong[0]]}, outside the vocabulary of {vocab_size}; was it made by another tokenizer?"
            )


def _prefix_hint(prefix: str) -> str:
    stem, suffix = os.path.splitext(prefix)
    for meant in (stem if suffix in (".bin", ".idx") else prefix, f"{prefix}_text_document"):
        if meant != prefix and os.path.isfile(f"{meant}.idx"):
            return f"; did you mean the prefix {meant}?"
    if re.fullmatch(r"[\d.,]*\d[%,]?", prefix):
        return f"; if {prefix} is a weight, write it as in 0.7, and give one before every prefix"
    return ""


class IndexedDatasetBuilder:
    """Writes a pair of files in constant memory. `finalize` renames them into place, and `close` discards them.
    Until then, a second builder with that prefix is refused."""

    def __init__(self, bin_path: FilePath, dtype: DTypeLike = np.int32, *, overwrite: bool = True) -> None:
        self.dtype, path = np.dtype(dtype), Path(bin_path)
        if self.dtype not in _DTYPES.values():
            raise ValueError(f"token files cannot hold {self.dtype}")
        self.sequences = self.documents = self.tokens = 0
        with ExitStack() as stack:
            # On a file system without locks, a later builder deletes this one's partial files, so `finalize` fails.
            busy_message = f"another job is writing {path}: wait for it, or choose another prefix"
            stack.enter_context(lock_file(path.with_name(f".{path.name}.lock"), busy_message))
            for name in (path, path.with_suffix(".idx"), path.with_suffix(ORIGIN_SUFFIX)):
                if name.is_dir():
                    raise InputError(f"{name} is a folder; choose another prefix")
                if not overwrite and name.suffix != ORIGIN_SUFFIX and os.path.lexists(name):
                    raise InputError(
                        f"{name} exists: choose another --output-prefix, or give --overwrite to replace it"
                    )
                delete_partial_files(name)
            self._bin = stack.enter_context(AtomicFile(path))
            self._tables = [
                stack.enter_context(tempfile.TemporaryFile(dir=self._bin.path.parent)) for _ in _TABLE_DTYPES
            ]
            self._append((), (), [0])
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def _append(self, *entries: ArrayLike) -> None:
        for table, dtype, values in zip(self._tables, _TABLE_DTYPES, entries, strict=True):
            table.write(np.asarray(values, dtype).tobytes())

    def add_many(self, tokens: ArrayLike, lengths: ArrayLike, document_sizes: ArrayLike) -> None:
        """Appends sequences of these lengths, given back to back. `document_sizes` counts each document's sequences."""
        given, lengths = np.asarray(tokens).ravel(), np.asarray(lengths, np.int64)
        stored, ends = given.astype(self.dtype, copy=False), np.cumsum(np.asarray(document_sizes, np.int64))
        if stored is not given and (stored != given).any():
            raise ValueError(f"token id {given[(stored != given).argmax()]} does not fit in {self.dtype}")
        if lengths.sum() != len(stored) or ((lengths < 0) | (lengths >= 2**31)).any():
            raise ValueError(f"the lengths must each be below 2^31 and add up to the {len(stored)} tokens")
        pointers = (self.tokens + np.cumsum(lengths) - lengths) * self.dtype.itemsize
        self._bin.file.write(stored.data)
        self._append(lengths, pointers, self.sequences + ends)
        self.tokens += len(stored)
        self.sequences += len(lengths)
        self.documents += len(ends)

    def add_item(self, tokens: ArrayLike) -> None:
        self.add_many(tokens, [np.asarray(tokens).size], ())

    def end_document(self) -> None:
        self.add_many((), (), [0])

    def add_document(self, tokens: ArrayLike, lengths: Sequence[int]) -> None:
        self.add_many(tokens, lengths, [len(lengths)])

    def add_index(self, path_prefix: FilePath) -> None:
        """Appends everything in another pair of files."""
        other = IndexedDataset(path_prefix)
        if other.dtype != self.dtype:
            raise InputError(f"{path_prefix}.bin holds {other.dtype} ids, but those before it hold {self.dtype}")
        shift, ends = self.tokens * self.dtype.itemsize, other.document_indices[1:]
        for block in _blocks(max(len(other), len(ends))):
            self._append(
                other.sequence_lengths[block], other.sequence_pointers[block] + shift, ends[block] + self.sequences
            )
        with open(f"{path_prefix}.bin", "rb") as source:
            shutil.copyfileobj(source, self._bin.file, _BLOCK)
        self.tokens += len(other.tokens)
        self.sequences += len(other)
        self.documents += len(ends)

    def finalize(self, idx_path: FilePath, origin: Origin | None = None) -> None:
        code = next(code for code, dtype in _DTYPES.items() if dtype == self.dtype)
        origin_path = self._bin.path.with_suffix(ORIGIN_SUFFIX)
        with self, AtomicFile(idx_path) as index, AtomicFile(origin_path) as record:
            index.file.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))
            for table in self._tables:
                table.seek(0)
                shutil.copyfileobj(table, index.file)
            index.sync()
            self._bin.sync()
            if not self._bin.temporary.exists():
                raise InputError(f"another job has started to write {self._bin.path}, and deleted our partial file")
            if origin:
                record.file.write(origin.to_bytes(map_file(self._bin.temporary)))
                record.sync()
            index.path.unlink(missing_ok=True)  # so that an old index is never paired with new tokens
            origin_path.unlink(missing_ok=True)
            self._bin.commit()
            if origin:
                record.commit()
            index.commit()
