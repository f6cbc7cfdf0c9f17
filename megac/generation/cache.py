"""What a stage's layers keep of the sequences being decoded: keys and values, and Mamba's states."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np

from megac import _C
from megac.model import LanguageModel
from megac.model.mixer import MambaMixer


@dataclass(eq=False, slots=True)
class Place:
    """A sequence's share: one slot of states, and `size` rows of keys and values from `first`, `length` in use."""

    slot: int
    first: int
    size: int
    length: int = 0


def _take_states(mixer: MambaMixer, sequences: int) -> tuple[_C.Tensor, _C.Tensor]:
    mixer.make_states(sequences)
    states, mixer.conv_states, mixer.scan_states = (mixer.conv_states, mixer.scan_states), None, None
    return cast(tuple[_C.Tensor, _C.Tensor], states)


class Cache:
    """Its memory is taken once. The layers see it only during a pass, so the model can be put to other uses between."""

    def __init__(self, model: LanguageModel, sequences: int, tokens: int) -> None:
        self.sequences, self.tokens = sequences, tokens
        self._taken: list[Place] = []
        layers = list(model.decoder.modules())
        self._rows = [
            (layer, _C.full((tokens, layer.groups, 2, layer.head_size), 0, layer.linear_qkv.weight.stored_dtype, None))
            for layer in layers
            if isinstance(layer, _C.Attention)
        ]
        self._states = [(layer, _take_states(layer, sequences)) for layer in layers if isinstance(layer, MambaMixer)]

    def reserve(self, count: int, size: int) -> list[Place]:
        """The first gap that holds them all; or none of them."""
        slots, first = sorted(set(range(self.sequences)).difference(place.slot for place in self._taken)), 0
        for place in sorted(self._taken, key=lambda place: place.first):
            if place.first - first >= count * size:
                break
            first = place.first + place.size
        if len(slots) < count or first + count * size > self.tokens:
            return []
        places = [Place(slots[number], first + number * size, size) for number in range(count)]
        self._taken += places
        return places

    def release(self, places: Sequence[Place]) -> None:
        self._taken = [place for place in self._taken if place not in places]

    def clear(self, place: Place) -> None:
        place.length = 0
        for _, states in self._states:
            for each in states:
                each[place.slot] = 0

    def copy(self, to: Place, source: Place, shared: int) -> None:
        """Makes `to` the same sequence as `source`. Their first `shared` tokens are the same already."""
        to.length = source.length
        for _, rows in self._rows:
            rows[to.first + shared : to.first + to.length] = rows[source.first + shared : source.first + to.length]
        for _, states in self._states:
            for each in states:
                each[to.slot] = each[source.slot]

    @contextmanager
    def lent(self, places: Sequence[Place]) -> Iterator[None]:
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
