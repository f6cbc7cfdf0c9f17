"""Finds each parameter's state in the flat buckets of Megatron's distributed optimizer (`dp_reshardable`).

A buffer is a list of buckets, with one model-parallel rank's shards of its parameters, from the last parameter to the
first. Each shard starts at a multiple of 64 elements. The files do not name them, and their order depends on the layer
spec and on the pipeline's layout. But a master weight rounds to the saved weight, so a shard is found by its values.
Only shards with equal values, such as norm weights that are still all 1 in bf16, are told apart by their order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megac.checkpoint.tensor_files import Array
from megac.convert.chunks import Chunk, Chunked, Flat
from megac.convert.megatron_names import fused_parts
from megac.convert.torch_dist import Index, StoredChunk
from megac.core.dtypes import DType
from megac.nn import Parameter

_ALIGNMENT = 64
_KEY = re.compile(r"(.*optimizer\.distributed\..*)\.bucket_idx_([0-9]{1,9})\.(\w+)")
# The parameters that start as ones, in the order in which every layer spec of Megatron's registers them.
_ONES = (
    *("enorm", "hnorm", "mixer.D", "norm", "mixer.norm", "input_layernorm", "self_attention.q_layernorm"),
    *("self_attention.k_layernorm", "self_attention.kv_layernorm", "pre_mlp_layernorm", "final_layernorm"),
)
_MODULE = re.compile(r"(.*\.(?:local_experts|layers)\.[0-9]+\.(?:mtp_model_layer\.)?|\w+\.)(.*?)(?:\.weight)?")


class UnreadableStateError(Exception):
    """The optimizer's state is not damaged, but cannot be imported. The message completes "since ..."."""


@dataclass(frozen=True, eq=False)
class _Shard:
    """One tensor-parallel rank's part of a weight. It has a chunk of each part that the weight fuses."""

    name: str
    rank: int | None  # None if the weight is whole
    dtype: DType
    chunks: list[Chunk]

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def module(self) -> str:
        """Its layer or expert, or else the decoder or the embedding."""
        return self._split_name()[0]

    def _split_name(self) -> tuple[str, str]:
        match = _MODULE.fullmatch(self.name)
        return (match[1], match[2]) if match else ("", self.name)

    def position(self) -> tuple[int, ...] | None:
        """Sorts the parameters that start as ones by their order in the model. It is None for any other."""
        module, rest = self._split_name()
        if rest not in _ONES:
            return None
        block = 2 if module.startswith("mtp.") else module == "decoder."
        numbers = [int(number) for number in re.findall("[0-9]+", module)]
        if block == 2:  # a depth has its first norms, its layers, and a last norm
            inner = -1 if rest in _ONES[:2] else 2**31 if rest == _ONES[-1] else numbers[-1]
            numbers = [numbers[0], inner]
        return block, *numbers, _ONES.index(rest)

    def equals(self, masters: Array) -> bool:
        weight = np.concatenate([chunk.read().ravel() for chunk in self.chunks])
        return masters.astype(self.dtype).tobytes() == weight.tobytes()


class _Bucket:
    def __init__(self, tensors: dict[str, Chunked]) -> None:
        if "param" not in tensors or any(len(each.shape) != 1 or not each.chunks for each in tensors.values()):
            raise UnreadableStateError("its buckets are not flat, or have no master weights")
        self.states = {state: Flat(tensor.name, tensor.chunks) for state, tensor in tensors.items()}
        self.dtypes = {state: tensor.dtype for state, tensor in tensors.items()}
        self.masters, self.size = self.states["param"], tensors["param"].shape[0]
        chunks = self.masters.chunks
        self._ends = {chunk.offsets[0] + chunk.size for chunk in chunks}
        # A chunk ends with its parameter, or else with its data-parallel rank's share of the bucket.
        self._sure_ends = [after.offsets[0] for before, after in pairwise(chunks) if _writer(before) == _writer(after)]

    def fit(self, start: int, size: int) -> tuple[bool, bool, int]:
        """Is highest for the size that the chunks suggest for the parameter at `start`."""
        return not any(start < end < start + size for end in self._sure_ends), start + size in self._ends, size


def _writer(chunk: Chunk) -> str:
    """The files are named __RANK_THREAD.distcp."""
    return chunk.source.blob.path.name.rpartition("_")[0] if isinstance(chunk.source, StoredChunk) else ""


class _Slot(NamedTuple):
    """A parameter's place in a bucket, and the shards that have its values."""

    bucket: _Bucket
    start: int
    shards: tuple[_Shard, ...]


def _shards(name: str, parameter: Parameter, weight: Chunked) -> Iterator[_Shard]:
    chunks, parts = sorted(weight.chunks, key=lambda chunk: chunk.offsets), len(fused_parts(parameter)) or 1
    ranks = 1 if len(chunks) % parts else len(chunks) // parts
    for rank in range(ranks):
        yield _Shard(name, rank if ranks > 1 else None, weight.dtype, chunks[rank::ranks])


class _Finder:
    """Looks shards up by their first elements."""

    def __init__(self, shards: list[_Shard]) -> None:
        self._by_head: dict[tuple[DType, int], dict[bytes, list[_Shard]]] = defaultdict(lambda: defaultdict(list))
        for shard in shards:
            first = shard.chunks[0]
            head = first.source.read(first.start, min(first.size, _ALIGNMENT))
            self._by_head[shard.dtype, head.size][head.tobytes()].append(shard)

    def _at(self, bucket: _Bucket, start: int) -> tuple[_Shard, ...]:
        head = bucket.masters.peek(start, min(_ALIGNMENT, bucket.size - start))
        found = [
            shard
            for (dtype, size), shards in self._by_head.items()
            for shard in shards.get(head[:size].astype(dtype).tobytes(), ())
            if start + shard.size <= bucket.size
        ]
        if len(found) == 1:
            return tuple(found)
        for size in sorted({shard.size for shard in found}, key=lambda size: bucket.fit(start, size), reverse=True):
            masters = bucket.masters.read(start, size)
            if equal := tuple(shard for shard in found if shard.size == size and shard.equals(masters)):
                return equal
        raise UnreadableStateError("its master weights do not round to the weights, as with --fp8-param-gather")

    def slots(self, bucket: _Bucket) -> Iterator[_Slot]:
        start = 0
        while start < bucket.size:
            with np.errstate(all="ignore"):  # padding is not initialized
                shards = self._at(bucket, start)
            yield _Slot(bucket, start, shards)
            start += -(-shards[0].size // _ALIGNMENT) * _ALIGNMENT


def _has_no_gradient_yet(slot: _Slot) -> bool:
    states = [flat for state, flat in slot.bucket.states.items() if state != "param"]
    return not any(flat.read(slot.start, slot.shards[0].size).any() for flat in states)


def _resolved(slots: list[_Slot]) -> Iterator[tuple[_Shard, _Slot]]:
    """Decides among equal shards. Those that are unique show which layers, experts and ranks the buffer holds."""
    by_value: dict[tuple[_Shard, ...], list[_Slot]] = defaultdict(list)
    for slot in slots:
        by_value[slot.shards].append(slot)
    held = {
        (each.module, rank) for shards in by_value if len(shards) == 1 for each in shards for rank in (each.rank, None)
    }
    for shards, places in by_value.items():
        own = [shard for shard in shards if len(shards) == 1 or (shard.module, shard.rank) in held]
        if len(own) < len(places):
            own += [shard for shard in shards if shard.module == "decoder." and shard not in own]
        is_ordered = len(own) == 1 or all(shard.position() for shard in own)
        if len(own) != len(places) or not (is_ordered or all(map(_has_no_gradient_yet, places))):
            raise UnreadableStateError(f"its buckets name no parameters, and {shards[0].name} equals {shards[-1].name}")
        yield from zip(sorted(own, key=lambda shard: shard.position() or (), reverse=True), places, strict=True)


def _buffers(index: Index) -> Iterator[list[_Bucket]]:
    found: dict[str, dict[int, dict[str, Chunked]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_KEY.fullmatch, index.tensors)):
        found[match[1]][int(match[2])][match[3]] = index.tensors[match[0]]
    return ([_Bucket(buckets[number]) for number in sorted(buckets)] for _, buckets in sorted(found.items()))


def read_buckets(
    index: Index, parameters: dict[str, Parameter], weights: dict[str, Chunked]
) -> dict[str, dict[str, Chunked]]:
    """Returns each state's tensors by name. Of a parameter that several ranks hold, the first copy is taken."""
    if not (buffers := list(_buffers(index))):
        return {}
    shards = [shard for name, parameter in parameters.items() for shard in _shards(name, parameter, weights[name])]
    finder, places = _Finder(shards), dict[_Shard, _Slot]()
    for buckets in buffers:
        for shard, slot in _resolved([slot for bucket in buckets for slot in finder.slots(bucket)]):
            places.setdefault(shard, slot)
    found: dict[str, dict[str, Chunked]] = defaultdict(dict)
    for shard in shards:
        if shard not in places:
            raise UnreadableStateError(f"there is none for {shard.name}")
        bucket, start, _ = places[shard]
        for chunk in shard.chunks:
            for state, flat in bucket.states.items():
                so_far = found[state].get(shard.name) or replace(
                    weights[shard.name], dtype=bucket.dtypes[state], chunks=[]
                )
                found[state][shard.name] = replace(
                    so_far, chunks=[*so_far.chunks, chunk._replace(source=flat, start=start)]
                )
            start += chunk.size
    return {state: {name: each.checked() for name, each in tensors.items()} for state, tensors in found.items()}
