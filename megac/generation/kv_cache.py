"""What a stage's layers keep of the sequences being decoded: keys and values, and Mamba's states."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.model import LanguageModel
from megac.model.mamba import MambaMixer


@dataclass(eq=False, slots=True)
class CacheSlot:
    """A sequence's share: one slot of states, and `size` rows of keys and values from `first`, `length` in use."""

    slot: int
    first: int
    size: int
    length: int = 0


def _take_states(mixer: MambaMixer, sequences: int) -> tuple[_C.Tensor, _C.Tensor]:
    mixer.make_states(sequences)
    states, mixer.conv_states, mixer.scan_states = (mixer.conv_states, mixer.scan_states), None, None
    return cast(tuple[_C.Tensor, _C.Tensor], states)


class KVCache:
    """Its memory is taken once. The layers see it only during a pass, so the model can be put to other uses between."""

    def __init__(self, model: LanguageModel, sequences: int, tokens: int) -> None:
        self.sequences, self.tokens = sequences, tokens
        self._taken: list[CacheSlot] = []
        layers = list(model.decoder.modules())
        self._rows = [
            (layer, _C.full((tokens, layer.groups, 2, layer.head_size), 0, model.config.params_dtype, None))
            for layer in layers
            if isinstance(layer, _C.Attention)
        ]
        self._states = [(layer, _take_states(layer, sequences)) for layer in layers if isinstance(layer, MambaMixer)]

    def _gap(self, count: int, size: int, taken: Sequence[CacheSlot]) -> int | None:
        """The first row of the first gap that holds `count` sequences."""
        first = 0
        for place in sorted(taken, key=lambda place: place.first):
            if place.first - first >= count * size:
                break
            first = place.first + place.size
        return first if len(taken) + count <= self.sequences and first + count * size <= self.tokens else None

    def has_room(self, count: int, size: int, without: Sequence[CacheSlot] = ()) -> bool:
        return self._gap(count, size, [place for place in self._taken if place not in without]) is not None

    def reserve(self, count: int, size: int) -> list[CacheSlot]:
        """There must be room."""
        self._settle(places := [CacheSlot(0, 0, size) for _ in range(count)])
        return places

    def _settle(self, places: Sequence[CacheSlot]) -> None:
        slots = sorted(set(range(self.sequences)).difference(place.slot for place in self._taken))
        first = self._gap(len(places), places[0].size, self._taken)
        assert first is not None
        for number, place in enumerate(places):
            place.slot, place.first = slots[number], first + number * place.size
        self._taken += places

    def _parts(self, places: Sequence[CacheSlot]) -> Iterator[tuple[_C.Tensor, slice]]:
        for place in places:
            yield from ((rows, slice(place.first, place.first + place.length)) for _, rows in self._rows)
            yield from ((each, slice(place.slot, place.slot + 1)) for _, states in self._states for each in states)

    def swap_out(self, places: Sequence[CacheSlot]) -> list[NDArray[Any]]:
        """Copies what they hold to the host, and releases them."""
        contents = [tensor[part].numpy() for tensor, part in self._parts(places)]
        self.release(places)
        return contents

    def swap_in(self, places: Sequence[CacheSlot], contents: Sequence[NDArray[Any]]) -> None:
        """Moves the places to wherever there is room now, which there must be."""
        self._settle(places)
        for (tensor, part), content in zip(self._parts(places), contents, strict=True):
            tensor[part] = content

    def release(self, places: Sequence[CacheSlot]) -> None:
        self._taken = [place for place in self._taken if place not in places]

    def clear(self, place: CacheSlot) -> None:
        place.length = 0
        for _, states in self._states:
            for each in states:
                each[place.slot] = 0

    def copy(self, to: CacheSlot, source: CacheSlot, shared: int) -> None:
        """Makes `to` the same sequence as `source`. Their first `shared` tokens are the same already."""
        to.length = source.length
        for _, rows in self._rows:
            rows[to.first + shared : to.first + to.length] = rows[source.first + shared : source.first + to.length]
        for _, states in self._states:
            for each in states:
                each[to.slot] = each[source.slot]

    @contextmanager
    def attached(self, places: Sequence[CacheSlot]) -> Iterator[None]:
        """For one pass over a batch of these sequences."""
        slots = _C.Tensor(np.array([place.slot for place in places])) if self._states else None
        try:
            for attention, rows in self._rows:
                attention.cache = rows
            for mixer, states in self._states:
                mixer.conv_states, mixer.scan_states, mixer.slots = *states, slots
            yield
        finally:
            for attention, _ in self._rows:
                attention.cache = None
            for mixer, _ in self._states:
                mixer.conv_states = mixer.scan_states = mixer.slots = None
