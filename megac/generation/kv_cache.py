"""The KV cache: what one stage's layers keep of the sequences that are being decoded.

Each layer gives the shapes of its tensors. Keys and values have a row for each token, and recurrent states, such as
Mamba's, a row for each sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.core.functional import as_tensor
from megac.model import CachedLayer, LanguageModel


@dataclass(eq=False, slots=True)
class CacheSlot:
    """One sequence's part of the cache."""

    slot: int  # its row in the tensors that have one for each sequence
    first: int  # its first row in the tensors that have one for each token
    size: int  # how many of those rows are reserved for it
    length: int = 0  # and how many are in use


class KVCache:
    """Allocates its memory once. The layers hold it only during a pass, so the model may train between passes."""

    def __init__(self, model: LanguageModel, sequences: int, tokens: int) -> None:
        self.sequences, self.tokens = sequences, tokens
        self._reserved: list[CacheSlot] = []
        self._attributes: list[tuple[CachedLayer, str, Tensor]] = []
        self._per_token: list[Tensor] = []
        self._per_sequence: list[Tensor] = []
        self._recurrent_layers: list[CachedLayer] = []
        for layer in model.decoder.modules():
            if isinstance(layer, CachedLayer):
                self._allocate(layer, model.config.params_dtype)

    def _allocate(self, layer: CachedLayer, dtype: Any) -> None:
        specs = layer.cache_specs(dtype)
        for name, spec in specs.items():
            tensor = _C.full((self.tokens if spec.per_token else self.sequences, *spec.row_shape), 0, spec.dtype, None)
            (self._per_token if spec.per_token else self._per_sequence).append(tensor)
            self._attributes.append((layer, name, tensor))
        if not all(spec.per_token for spec in specs.values()):
            self._recurrent_layers.append(layer)

    @contextmanager
    def attached(self, slots: Sequence[int] | Tensor) -> Iterator[None]:
        """Gives the layers their tensors for one pass over a batch of the sequences that have these slots."""
        rows = as_tensor(slots) if self._recurrent_layers else None
        attributes = [*self._attributes, *((layer, "slots", rows) for layer in self._recurrent_layers)]
        try:
            for layer, name, value in attributes:
                setattr(layer, name, value)
            yield
        finally:
            for layer, name, _ in attributes:
                setattr(layer, name, None)

    def has_room(self, count: int, size: int, without: Sequence[CacheSlot] = ()) -> bool:
        """Says whether `count` sequences of `size` tokens fit, once the slots in `without` are released."""
        return self._first_fit(count, size, [slot for slot in self._reserved if slot not in without]) is not None

    def reserve(self, count: int, size: int) -> list[CacheSlot]:
        """Reserves `count` slots of `size` tokens. The caller has checked `has_room`."""
        self._assign_rows(slots := [CacheSlot(0, 0, size) for _ in range(count)])
        return slots

    def release(self, slots: Sequence[CacheSlot]) -> None:
        self._reserved = [slot for slot in self._reserved if slot not in slots]

    def clear(self, slot: CacheSlot) -> None:
        slot.length = 0
        for states in self._per_sequence:
            states[slot.slot] = 0

    def copy(self, to: CacheSlot, source: CacheSlot, shared: int) -> None:
        """Makes `to` the same sequence as `source`. Their first `shared` tokens are the same already."""
        to.length = source.length
        for rows in self._per_token:
            rows[to.first + shared : to.first + to.length] = rows[source.first + shared : source.first + to.length]
        for states in self._per_sequence:
            states[to.slot] = states[source.slot]

    def swap_out(self, slots: Sequence[CacheSlot]) -> list[NDArray[Any]]:
        """Copies the slots' contents to the host, and releases the slots."""
        contents = [tensor[rows].numpy() for tensor, rows in self._rows_in_use(slots)]
        self.release(slots)
        return contents

    def swap_in(self, slots: Sequence[CacheSlot], contents: Sequence[NDArray[Any]]) -> None:
        """Reserves the slots again, perhaps at other rows, and fills them. The caller has checked `has_room`."""
        self._assign_rows(slots)
        for (tensor, rows), content in zip(self._rows_in_use(slots), contents, strict=True):
            tensor[rows] = content

    def _first_fit(self, count: int, size: int, reserved: Sequence[CacheSlot]) -> int | None:
        """Returns the first row of the first gap that holds `count` sequences of `size` tokens."""
        first = 0
        for slot in sorted(reserved, key=lambda slot: slot.first):
            if slot.first - first >= count * size:
                break
            first = slot.first + slot.size
        return first if len(reserved) + count <= self.sequences and first + count * size <= self.tokens else None

    def _assign_rows(self, slots: Sequence[CacheSlot]) -> None:
        free = sorted(set(range(self.sequences)).difference(slot.slot for slot in self._reserved))
        first = self._first_fit(len(slots), slots[0].size, self._reserved)
        assert first is not None
        for number, slot in enumerate(slots):
            slot.slot, slot.first = free[number], first + number * slot.size
        self._reserved += slots

    def _rows_in_use(self, slots: Sequence[CacheSlot]) -> Iterator[tuple[Tensor, slice]]:
        for slot in slots:
            yield from ((rows, slice(slot.first, slot.first + slot.length)) for rows in self._per_token)
            yield from ((states, slice(slot.slot, slot.slot + 1)) for states in self._per_sequence)
