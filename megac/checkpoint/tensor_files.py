"""Writes and reads safetensors files, one tensor or one slice of a tensor at a time."""

import json
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from megac.core import dtypes
from megac.core.files import write_file
from megac.errors import InputError

Array: TypeAlias = NDArray[Any]

_DTYPES = {
    "F32": dtypes.float32,
    "BF16": dtypes.bfloat16,
    "F16": dtypes.float16,
    "I64": dtypes.int64,
    "I32": dtypes.int32,
    "BOOL": dtypes.bool_,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: dtypes.DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def file_in(folder: Path, name: str, where: object) -> Path:
    """Returns `folder / name`. The name comes from an index file, which must not reach outside its folder."""
    if not name.isprintable() or name in ("", ".", "..") or "/" in name:
        raise InputError(f"{where}: {name!r:.80} is not a plain file name")
    return folder / name


def _bytes_of(name: str, array: Array, spec: TensorSpec) -> Array:
    if (array.shape, array.dtype) != spec:
        raise ValueError(f"{name} is {array.dtype} {array.shape}, expected {spec.dtype} {spec.shape}")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_tensors(path: Path, specs: Mapping[str, TensorSpec], arrays: Iterable[Array | Iterator[Array]]) -> None:
    """Writes a safetensors file with one tensor in memory at a time, which the library cannot do.

    A tensor may also come as an iterator over its first axis.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, spec in specs.items():
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
        end += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[bytes | Array]:
        yield len(text).to_bytes(8, "little") + text
        for (name, spec), array in zip(specs.items(), arrays, strict=True):
            if isinstance(array, Iterator):
                for _, entry in zip(range(spec.shape[0]), array, strict=True):
                    yield _bytes_of(name, entry, TensorSpec(spec.shape[1:], spec.dtype))
            else:
                yield _bytes_of(name, array, spec)

    write_file(path, chunks())


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Indexing reads only that slice, and leaves no mapping of the file behind."""

    path: Path
    name: str
    shape: tuple[int, ...]
    code: str  # safetensors' name for the dtype
    offset: int  # of its first byte in the file

    @property
    def dtype(self) -> dtypes.DType:
        if self.code not in _DTYPES:
            raise InputError(f"{self.path}: {self.name} is of type {self.code}, expected F32, BF16 or F16")
        return _DTYPES[self.code]

    def __getitem__(self, key: Any) -> Array:
        dtype = self.dtype
        if 0 in self.shape:
            return np.empty(self.shape, dtype)[key]
        page_offset, size = self.offset % mmap.ALLOCATIONGRANULARITY, TensorSpec(self.shape, dtype).nbytes
        with self.path.open("rb", buffering=0) as file:  # the library would parse the whole header again each time
            try:
                mapped = mmap.mmap(
                    file.fileno(), page_offset + size, prot=mmap.PROT_READ, offset=self.offset - page_offset
                )
            except ValueError:
                raise InputError(f"{self.path} was truncated while it was being read") from None
        return np.array(np.frombuffer(mapped, dtype, offset=page_offset).reshape(self.shape)[key], order="C")


@dataclass(frozen=True)
class StoredParts(StoredTensor):
    """A tensor whose first axis is divided among several files. The other fields are those of the first part."""

    parts: tuple[StoredTensor, ...]

    @classmethod
    def of(cls, parts: list[StoredTensor]) -> "StoredParts":
        first = parts[0]
        for part in parts:
            if not part.shape or (part.shape[1:], part.code) != (first.shape[1:], first.code):
                raise InputError(f"{part.path}: its part of {part.name} does not fit that in {first.path.name}")
        shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
        return cls(first.path, first.name, shape, first.code, first.offset, tuple(parts))

    def __getitem__(self, key: Any) -> Array:
        """The first axis takes an integer or a rising slice, or comes under an ellipsis."""
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        wanted = range(self.shape[0]) if first is ... else range(self.shape[0])[first]
        if isinstance(wanted, int):
            return self[(slice(wanted, wanted + 1), *rest)][0]
        pieces, start, rest = [], 0, [..., *rest] if first is ... else rest
        for part in self.parts:
            inside = [row - start for row in wanted if 0 <= row - start < part.shape[0]]
            if inside:
                pieces.append(part[(slice(inside[0], inside[-1] + 1, wanted.step), *rest)])
            start += part.shape[0]
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0] if pieces else self.parts[0][(slice(0), *rest)]


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads the header. The library validates it, but does not give the tensors' offsets, so it is parsed again."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with safe_open(path, "np") as checked:  # type: ignore[no-untyped-call, unused-ignore]
            names = checked.keys()
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    records = ((name, header[name]) for name in names)
    return {
        name: StoredTensor(path, name, tuple(record["shape"]), record["dtype"], start + record["data_offsets"][0])
        for name, record in records
    }


def list_indexed_tensors(folder: Path, index: Mapping[str, str | list[str]], where: Path) -> dict[str, StoredTensor]:
    """`index` maps tensor names to file names, and comes from the file `where`. Each header is read once."""
    files: dict[Path, dict[str, StoredTensor]] = {}

    def find(name: str, file: str) -> StoredTensor:
        if (path := file_in(folder, file, where)) not in files:
            files[path] = list_tensors(path)
        if name not in files[path]:
            raise InputError(f"{path} lacks {name}, which {where.name} places there")
        return files[path][name]

    found = {}
    for name, place in index.items():
        if not place and isinstance(place, list):
            raise InputError(f"{where} lists no file for {name}")
        found[name] = find(name, place) if isinstance(place, str) else StoredParts.of([find(name, f) for f in place])
    return found
