"""Saves and loads the buffers that modules register with `register_buffer`.

A buffer that is the same on all ranks is stored once, as `buffer/NAME`. One that differs is stored for each
coordinate along the parallel dimensions in which it differs, as in `buffer/NAME/tensor=1of2,data=0of4`.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from megac import mpu
from megac._C import Tensor
from megac.checkpoint.tensor_files import Array, StoredTensor
from megac.errors import InputError
from megac.nn import Module

_Coordinates: TypeAlias = tuple[str, ...]  # such as ("stage=0of1", "tensor=1of2", "data=0of4")
_PREFIX = "buffer/"


def _coordinates(chunk: int, chunks: int) -> _Coordinates:
    stages = mpu.get_pipeline_model_parallel_group()
    tensor, data = mpu.get_tensor_model_parallel_group(), mpu.get_data_parallel_group(with_context_parallel=True)
    stage = f"stage={chunk * stages.size + stages.rank}of{chunks * stages.size}"
    return stage, f"tensor={tensor.rank}of{tensor.size}", f"data={data.rank}of{data.size}"


def _buffers(chunks: list[Module]) -> Iterator[tuple[str, _Coordinates, Module, str]]:
    """Yields each buffer's name and coordinates, and the module and attribute that hold it."""
    for number, chunk in enumerate(chunks):
        for name, module, attribute in chunk._persistent_buffers():
            yield name, _coordinates(number, len(chunks)), module, attribute


def _key_to_save(name: str, coordinates: _Coordinates, digests: dict[_Coordinates, bytes]) -> str:
    def differs_along(axis: int) -> bool:
        by_other_axes: dict[_Coordinates, bytes] = {}
        return any(by_other_axes.setdefault(at[:axis] + at[axis + 1 :], own) != own for at, own in digests.items())

    axes = ",".join(word for axis, word in enumerate(coordinates) if differs_along(axis))
    return f"{_PREFIX}{name}/{axes}" if axes else _PREFIX + name


def buffers_to_save(chunks: list[Module]) -> dict[str, Array]:
    """Returns the buffers that this rank writes, by their keys. Every rank must call this."""
    values = (
        (name, coordinates, getattr(module, attribute)) for name, coordinates, module, attribute in _buffers(chunks)
    )
    arrays = {(name, coordinates): value.numpy() for name, coordinates, value in values if value is not None}
    own = {where: hashlib.blake2b(array.tobytes(), digest_size=16).digest() for where, array in arrays.items()}
    digests: dict[str, dict[_Coordinates, bytes]] = {}
    for rank_digests in mpu.get_world_group().all_gather_object(own):
        for (name, coordinates), digest in rank_digests.items():
            digests.setdefault(name, {})[coordinates] = digest
    keys = {(name, coordinates): _key_to_save(name, coordinates, digests[name]) for name, coordinates in arrays}
    # Of the ranks that have a key, the first writes it.
    writers: dict[str, tuple[str, _Coordinates]] = {}
    for rank_keys in mpu.get_world_group().all_gather_object(keys):
        writers = {key: where for where, key in rank_keys.items()} | writers
    return {key: arrays[where] for key, where in writers.items() if where in arrays}


def _key_to_load(name: str, coordinates: _Coordinates, saved: list[str]) -> str:
    """If the data-parallel size has changed, all ranks get the buffer of data-parallel rank 0, as in PyTorch."""

    def matches(word: str) -> bool:
        if word.startswith("data=0of") and word.partition("of")[2] != coordinates[-1].partition("of")[2]:
            return True
        return word in coordinates

    for key in saved:
        if all(map(matches, filter(None, key.removeprefix(_PREFIX + name)[1:].split(",")))):
            return key
    raise InputError(
        f"the buffer {name} was saved with different values on different ranks ({saved[0]}), so it needs that "
        "parallel layout; to leave it out, register it with persistent=False"
    )


def buffers_to_load(
    chunks: list[Module], keys: Collection[str], get_tensors: Callable[[list[str]], dict[str, StoredTensor]]
) -> list[tuple[Module, str, StoredTensor]]:
    """Returns the buffers that the checkpoint has, checked but not yet read. Other buffers keep their values."""
    saved: dict[str, list[str]] = {}
    for key in (key for key in keys if key.startswith(_PREFIX)):
        saved.setdefault(key.split("/")[1], []).append(key)
    wanted = [
        (module, attribute, _key_to_load(name, coordinates, saved[name]))
        for name, coordinates, module, attribute in _buffers(chunks)
        if name in saved
    ]
    sources = get_tensors([key for _, _, key in wanted])
    for module, attribute, key in wanted:
        if (value := getattr(module, attribute)) is not None and value.shape != sources[key].shape:
            raise InputError(
                f"{sources[key].path}: {key} is {list(sources[key].shape)}, but the model's is {list(value.shape)}; "
                "to leave it out, register it with persistent=False"
            )
    return [(module, attribute, sources[key]) for module, attribute, key in wanted]


def load_buffers(found: list[tuple[Module, str, StoredTensor]]) -> None:
    for module, attribute, source in found:
        module._set_buffer(attribute, Tensor(source[...]))
