"""Reads the files of Megatron's `torch_dist` format, which is PyTorch's distributed checkpoint.

`.metadata` lists each tensor's chunks, and where each is. A chunk is a whole `torch.save` zip inside a `.distcp` file.
"""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from megac.checkpoint.tensor_files import Array, file_in
from megac.convert import torch_file
from megac.convert.architecture import ConfigReader, Shape
from megac.convert.chunks import Chunk, Chunked
from megac.convert.torch_file import TorchTensor
from megac.core.dtypes import FLOATS, DType
from megac.core.textfiles import read_json_object
from megac.errors import InputError

INDEX, BACKEND, COMMON = ".metadata", "metadata.json", "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"  # replaces common.pt from Megatron Core 0.19
_MAX_AXES = 8


class Blob(NamedTuple):
    """The place of one chunk or object."""

    path: Path
    start: int
    size: int
    key: str

    def load(self) -> object:
        try:
            return torch_file.load(self.path, self.start, self.size)
        except InputError as error:
            raise InputError(f"{error}; it was read for {self.key}") from None


class StoredChunk(NamedTuple):
    blob: Blob
    shape: Shape
    dtype: DType

    def read(self, start: int, count: int) -> Array:
        tensor, (path, _, _, key) = self.blob.load(), self.blob
        if not isinstance(tensor, TorchTensor) or (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            raise InputError(f"{path}: a chunk of {key} is not {self.dtype} {list(self.shape)}, as {INDEX} says")
        if all(n == 1 or tensor.strides[i] == math.prod(self.shape[i + 1 :]) for i, n in enumerate(self.shape)):
            tensor, start = replace(tensor, offset=tensor.offset + start, shape=(count,), strides=(1,)), 0
        try:
            return tensor.read().ravel()[start : start + count]
        except InputError:
            raise InputError(f"{path} is truncated or damaged, in {key}") from None


def is_distributed(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (INDEX, BACKEND, "*.distcp"))


def _check_format(folder: Path) -> None:
    if not (folder / BACKEND).is_file():
        raise InputError(
            f"{folder / BACKEND} is missing: the save did not finish, or its format is not Megatron's torch_dist "
            "(torch_dcp, fsdp_dtensor and PyTorch's own distributed checkpoints are not read)"
        )
    backend = ConfigReader(read_json_object(folder / BACKEND), folder / BACKEND)
    backend.get("sharded_backend", str)
    backend.expect("sharded_backend", "torch_dist")
    backend.expect("sharded_backend_version", 1)
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder / INDEX} is missing: it is a hidden file, which a copy with * leaves out")


def _numbers(size: Any) -> Shape:
    """Takes a torch.Size, or a tuple."""
    numbers = tuple(size.args[0] if isinstance(size, torch_file.Placeholder) else size)
    if len(numbers) > _MAX_AXES or not all(type(n) is int and 0 <= n < 2**48 for n in numbers):
        raise ValueError("a size is not a short list of counts")
    return numbers


class Index:
    """The tensors and objects of a checkpoint. Opening it checks that each file is there, and long enough."""

    def __init__(self, folder: Path) -> None:
        _check_format(folder)
        self.folder, self.path = folder, folder / INDEX
        self.tensors: dict[str, Chunked] = {}  # not yet `checked`
        self.other_dtypes: dict[str, str] = {}  # of the tensors that are not fp32, bf16 or fp16
        self.objects: dict[str, Blob] = {}
        self._file = cache(self._open_file)
        root: Any = torch_file.load_pickle(self.path)
        with torch_file.reporting_damage(self.path):
            places = {}
            for index, place in root.state["storage_data"].items():
                offsets = index.state.get("offset")
                places[index.state["fqn"], None if offsets is None else _numbers(offsets)] = place.state
            for key, entry in root.state["state_dict_metadata"].items():
                self._add(key, entry.state, places)

    def _open_file(self, name: str) -> tuple[Path, int]:
        if not (path := file_in(self.folder, name, self.path)).is_file():
            raise InputError(f"{path} is missing")
        return path, path.stat().st_size

    def _blob(self, key: str, place: dict[str, Any] | None) -> Blob:
        if place is None:
            raise InputError(f"{self.path} does not say where a chunk of {key} is")
        if place.get("transform_descriptors"):
            raise InputError(f"{self.path}: {key} is compressed, which is not supported")
        (path, file_size), (start, size) = (
            self._file(place["relative_path"]),
            _numbers((place["offset"], place["length"])),
        )
        if start + size > file_size:
            raise InputError(f"{path} is truncated: it has {file_size} bytes, and {key} ends at {start + size}")
        return Blob(path, start, size, key)

    def _add(self, key: str, entry: dict[str, Any] | None, places: dict[tuple[str, Shape | None], Any]) -> None:
        if not key.isprintable():
            raise ValueError(f"a key is {key!r}")
        if not entry:
            self.objects[key] = self._blob(key, places.get((key, None)))
            return
        properties = entry["properties"].state
        if (name := properties["dtype" if isinstance(properties, dict) else 0].__name__) not in FLOATS:
            self.other_dtypes[key] = f"{name!r:.40}"
            return
        whole, dtype, chunks = _numbers(entry["size"]), FLOATS[name], []
        for chunk in entry["chunks"]:
            offsets, shape = _numbers(chunk.state["offsets"]), _numbers(chunk.state["sizes"])
            if 0 in shape:
                continue
            blob = self._blob(key, places.get((key, offsets)))
            if not len(offsets) == len(shape) == len(whole) or math.prod(shape) * dtype.itemsize > blob.size:
                raise ValueError(f"a chunk of {key} has a wrong shape")
            chunks.append(Chunk(offsets, shape, StoredChunk(blob, shape, dtype)))
        self.tensors[key] = Chunked(f"{self.path}: {key}", whole, dtype, chunks)

    def object(self, key: str) -> Any:
        saved = self.objects[key].load()
        if not isinstance(saved, list) or len(saved) != 1:
            raise InputError(f"{self.objects[key].path} is damaged: {key} is not a list of one object")
        return saved[0]

    def common(self) -> tuple[Any, Path]:
        """Returns what all ranks have in common, such as the args, and the file that it is in."""
        if (path := self.folder / COMMON).is_file():
            return torch_file.load(path), path
        if _COMMON_OBJECT not in self.objects:
            raise InputError(f"{path} is missing")
        return self.object(_COMMON_OBJECT), self.objects[_COMMON_OBJECT].path
