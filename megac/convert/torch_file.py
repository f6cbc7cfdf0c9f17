"""Reads what `torch.save` wrote, without PyTorch and without running anything from the file.

Such a file is a zip of one pickle and the tensors' storages. Every name that the pickle asks for is looked up in the
tables here; nothing is imported.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
import zlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from megac.checkpoint.tensor_files import Array
from megac.core.dtypes import DType, bfloat16, float16, float32
from megac.errors import InputError

PICKLE_LIMIT = 64 << 20
INDEX_LIMIT = 1 << 30  # of a bare pickle, which lists every chunk of a distributed checkpoint

_STORAGES = {"FloatStorage": float32, "BFloat16Storage": bfloat16, "HalfStorage": float16}
# The names that Megatron's args, RNG states and optimizer state need. Each is unpickled as a `Placeholder`.
_PLACEHOLDER_NAMES = {
    "torch": "ByteStorage CharStorage ShortStorage IntStorage LongStorage DoubleStorage BoolStorage Size Tensor device "
    "float16 bfloat16 float32 float64 bool uint8 int8 int16 int32 int64 float8_e4m3fn float8_e5m2",
    "torch.serialization": "_get_layout",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "_codecs": "encode",
    "_io": "BytesIO",
    "__builtin__": "bytearray bytes frozenset list set slice",
    "builtins": "bytearray bytes frozenset list set slice",
    "collections": "defaultdict",
    "datetime": "timedelta",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "signal": "Signals",
}
_PLACEHOLDER_PACKAGES = ("megatron.", "torch.distributed.checkpoint.")


class Placeholder:
    """Stands in for an object of another package. It has the name of its class, and keeps its arguments and state."""

    args: Any = ()
    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, values: object) -> None:
        pass


class _Storage(NamedTuple):
    path: Path
    member: zipfile.ZipInfo
    dtype: DType
    start: int  # of the zip in the file


@dataclass(frozen=True)
class TorchTensor:
    """A floating-point tensor that has not been read yet. It may be a view of a much larger storage."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor has state")

    def read(self) -> Array:
        (path, member, dtype, start), item = self.storage, self.dtype.itemsize
        size = item * (1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)))
        damaged = InputError(f"{path} is truncated or damaged, in {member.filename}")
        if self.offset * item + size > member.file_size or math.prod(self.shape) * item > size:
            raise damaged
        if not 0 <= member.header_offset <= path.stat().st_size - start - member.file_size - 30:
            raise damaged
        with open(path, "rb") as file:  # ZipFile would read all that comes before the offset
            file.seek(start + member.header_offset)
            signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
            file.seek(name_length + extra_length + self.offset * item, io.SEEK_CUR)
            data = file.read(size)
        is_checked = size == member.file_size and member.CRC
        if signature != b"PK\3\4" or len(data) != size or (is_checked and zlib.crc32(data) != member.CRC):
            raise damaged
        return np.ndarray(self.shape, dtype, data, strides=[stride * item for stride in self.strides])


def _tensor(storage: object, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> object:
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**48 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has a wrong shape")
    return (
        TorchTensor(storage, offset, tuple(shape), tuple(strides)) if isinstance(storage, _Storage) else Placeholder()
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path, storages: dict[str, zipfile.ZipInfo], start: int = 0) -> None:
        for opcode, argument, _ in pickletools.genops(data):  # the unpickler would allocate by these numbers
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and not 0 <= (argument or 0) <= len(data):
                raise ValueError(f"{opcode.name} is out of range")
        super().__init__(io.BytesIO(data))
        self.path, self.storages, self.start = path, storages, start

    def find_class(self, module: str, name: str) -> Any:
        """Returns fresh classes and functions, since a pickle can set attributes on what it is given."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "argparse", "Namespace":
                return type(name, (Namespace,), {})
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        if name in _PLACEHOLDER_NAMES.get(module, "").split() or module.startswith(_PLACEHOLDER_PACKAGES):
            return type(name, (Placeholder,), {})
        raise InputError(f"{self.path} asks for {module}.{name}, which is not among the names that may be unpickled")

    def persistent_load(self, pid: Any) -> object:
        _, kind, key, _, _ = pid
        if kind not in _STORAGES:
            return Placeholder()
        if self.storages[key].compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was zipped again, with compression")
        return _Storage(self.path, self.storages[key], _STORAGES[kind], self.start)


class _Window(io.RawIOBase):
    """A range of a file's bytes, as a file of its own."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a position is out of range")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """A damaged pickle may raise anything, and so may the code that walks through what it held."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged: {type(error).__name__}: {error!s:.200}") from None


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} has a pickle of {size} bytes, above the limit of {limit}")


def _unpickle(path: Path, archive: zipfile.ZipFile, start: int) -> object:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "byteorder" in members and archive.open(members["byteorder"]).read(16) != b"little":
        raise InputError(f"{path} is not little-endian")
    _check_size(path, members["data.pkl"].file_size, PICKLE_LIMIT)
    storages = {name.removeprefix("data/"): member for name, member in members.items()}
    return _Unpickler(archive.read(members["data.pkl"]), path, storages, start).load()


def load(path: Path, start: int = 0, size: int | None = None) -> object:
    """Returns containers, numbers and strings as they were saved, and each floating-point tensor as a `TorchTensor`.

    `start` and `size` are for a file that holds several results of `torch.save`, end to end.
    """
    with open(path, "rb") as file, reporting_damage(path):
        if size is None and file.read(1) == pickle.PROTO:
            raise InputError(f"{path} is in the format of PyTorch before 1.6, which is not supported")
        return _unpickle(path, zipfile.ZipFile(file if size is None else _Window(file, start, size)), start)


def load_pickle(path: Path) -> object:
    """Reads a bare pickle, which can hold no tensors."""
    _check_size(path, path.stat().st_size, INDEX_LIMIT)
    data = path.read_bytes()
    with reporting_damage(path):
        return _Unpickler(data, path, {}).load()
