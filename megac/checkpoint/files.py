"""Files that survive a crash, and the JSON and safetensors that checkpoints are made of."""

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
    """A tensor, but for its values."""

    shape: tuple[int, ...]
    dtype: dtypes.DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def file_in(folder: Path, name: object, where: object) -> Path:
    """An index may name only what lies in its own folder."""
    if not isinstance(name, str) or not name.isprintable() or name in ("", ".", "..") or "/" in name:
        raise InputError(f"{where}: {name!r:.80} is not a plain file name")
    return folder / name


def write_tensors(path: Path, forms: Mapping[str, TensorSpec], arrays: Iterable[Array]) -> None:
    """Writes a safetensors file with one tensor in memory at a time, which the library cannot do."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, form in forms.items():
        header[name] = {"dtype": _CODES[form.dtype], "shape": form.shape, "data_offsets": (end, end + form.nbytes)}
        end += form.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[bytes | Array]:
        yield len(text).to_bytes(8, "little") + text
        for (name, form), array in zip(forms.items(), arrays, strict=True):
            if (array.shape, array.dtype) != form:
                raise ValueError(f"{name} is {array.dtype} {array.shape}, expected {form.dtype} {form.shape}")
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    write_file(path, pieces())


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Indexing reads that part alone, and leaves none of the file mapped."""

    path: Path
    name: str
    shape: tuple[int, ...]
    code: str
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
        skipped, size = self.offset % mmap.ALLOCATIONGRANULARITY, TensorSpec(self.shape, dtype).nbytes
        with self.path.open("rb", buffering=0) as file:  # the library would parse the whole header again each time
            try:
                mapped = mmap.mmap(file.fileno(), skipped + size, prot=mmap.PROT_READ, offset=self.offset - skipped)
            except ValueError:
                raise InputError(f"{self.path} was cut short while it was being read") from None
        return np.array(np.frombuffer(mapped, dtype, offset=skipped).reshape(self.shape)[key], order="C")


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """The library checks the header against the file's size, but does not tell where a tensor lies."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with safe_open(path, "np") as checked:  # type: ignore[no-untyped-call, unused-ignore]
            names = checked.keys()
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged: {error}") from None
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    records = ((name, header[name]) for name in names)
    return {
        name: StoredTensor(path, name, tuple(record["shape"]), record["dtype"], start + record["data_offsets"][0])
        for name, record in records
    }


def list_indexed(folder: Path, index: Mapping[str, Any], where: Path) -> dict[str, StoredTensor]:
    """The tensors of an index from their names to their files."""
    files: dict[Path, dict[str, StoredTensor]] = {}
    found = {}
    for name, file in index.items():
        if (path := file_in(folder, file, where)) not in files:
            files[path] = list_tensors(path)
        if name not in files[path]:
            raise InputError(f"{path} lacks {name}, which {where.name} places there")
        found[name] = files[path][name]
    return found
