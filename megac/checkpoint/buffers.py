"""Saving and loading modules' buffers.

A buffer that is the same on all ranks is stored once, as `buffer/NAME`. One that differs is stored for each place along
the axes on which it does, as in `buffer/NAME/tensor=1of2,data=0of4`.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from megac import mpu
from megac._C import Tensor
from megac.checkpoint.files import Array, StoredTensor
from megac.errors import InputError
from megac.nn import Module

_Place: TypeAlias = tuple[str, ...]
_PREFIX = "buffer/"


def _place(chunk: int, chunks: int) -> _Place:
    stages = mpu.get_pipeline_model_parallel_group()
    tensor, data = mpu.get_tensor_model_parallel_group(), mpu.get_data_parallel_group()
    stage = f"stage={chunk * stages.size + stages.rank}of{chunks * stages.size}"
    return stage, f"tensor={tensor.rank}of{tensor.size}", f"data={data.rank}of{data.size}"


def _buffers(chunks: list[Module]) -> Iterator[tuple[str, _Place, Module, str]]:
    """Each one's name and place, and the module and attribute that hold it."""
    for number, chunk in enumerate(chunks):
        for name, module, attribute in chunk._persistent_buffers():
            yield name, _place(number, len(chunks)), module, attribute


def _key(name: str, place: _Place, digests: dict[_Place, bytes]) -> str:
    def differs_along(axis: int) -> bool:
        lines: dict[_Place, bytes] = {}
        return any(lines.setdefault(at[:axis] + at[axis + 1 :], own) != own for at, own in digests.items())

    axes = ",".join(word for axis, word in enumerate(place) if differs_along(axis))
    return f"{_PREFIX}{name}/{axes}" if axes else _PREFIX + name


def to_save(chunks: list[Module]) -> dict[str, Array]:
    """What this rank writes. Every rank must call."""
    values = ((name, place, getattr(module, attribute)) for name, place, module, attribute in _buffers(chunks))
    arrays = {(name, place): value.numpy() for name, place, value in values if value is not None}
    own = {where: hashlib.blake2b(array.tobytes(), digest_size=16).digest() for where, array in arrays.items()}
    digests: dict[str, dict[_Place, bytes]] = {}
    for share in mpu.get_world_group().all_gather_object(own):
        for (name, place), digest in share.items():
            digests.setdefault(name, {})[place] = digest
    keys = {(name, place): _key(name, place, digests[name]) for name, place in arrays}
    writers: dict[str, tuple[str, _Place]] = {}
    for theirs in mpu.get_world_group().all_gather_object(keys):
        writers = {key: where for where, key in theirs.items()} | writers
    return {key: arrays[where] for key, where in writers.items() if where in arrays}


def _fitting_key(name: str, place: _Place, saved: list[str]) -> str:
    """Among another number of data ranks, all take the first one's, as they would in PyTorch."""

    def fits(word: str) -> bool:
        return word in place or (word.startswith("data=0of") and word.split("of")[1] != place[-1].split("of")[1])

    for key in saved:
        if all(map(fits, filter(None, key.removeprefix(_PREFIX + name)[1:].split(",")))):
            return key
    raise InputError(
        f"the buffer {name} was saved with other values on each rank ({saved[0]}), so it needs that layout; "
        "to leave it out, register it with persistent=False"
    )


def to_load(
    chunks: list[Module], keys: Collection[str], open_all: Callable[[list[str]], dict[str, StoredTensor]]
) -> list[tuple[Module, str, StoredTensor]]:
    """Each buffer that the checkpoint has, checked but not yet read. The others keep their values."""
    saved: dict[str, list[str]] = {}
    for key in (key for key in keys if key.startswith(_PREFIX)):
        saved.setdefault(key.split("/")[1], []).append(key)
    wanted = [
        (module, attribute, _fitting_key(name, place, saved[name]))
        for name, place, module, attribute in _buffers(chunks)
        if name in saved
    ]
    sources = open_all([key for _, _, key in wanted])
    for module, attribute, key in wanted:
        if (value := getattr(module, attribute)) is not None and value.shape != sources[key].shape:
            raise InputError(
                f"{sources[key].path}: {key} is {list(sources[key].shape)}, but the model's is {list(value.shape)}; "
                "to leave it out, register it with persistent=False"
            )
    return [(module, attribute, sources[key]) for module, attribute, key in wanted]


def load(found: list[tuple[Module, str, StoredTensor]]) -> None:
    for module, attribute, source in found:
        module._set_buffer(attribute, Tensor(source[...]))
