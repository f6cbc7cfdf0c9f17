"""Seeding. The RNG is counter-based: a random number depends only on the seed and on where it is used."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from megac import _C

_unnamed = itertools.count()


def manual_seed(seed: int) -> None:
    """Makes what follows (initial weights, dropout, `randn`) the same as after any other call with this seed."""
    global _unnamed
    _unnamed = itertools.count()
    _C.set_random_state(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Applies `manual_seed` inside the block, and restores the RNG state after it."""
    global _unnamed
    outside = _unnamed, _C.get_random_state()
    try:
        manual_seed(seed)
        yield
    finally:
        _unnamed = outside[0]
        _C.set_random_state(*outside[1])


def initial_seed() -> int:
    return _C.get_random_state()[0]


def next_label() -> str:
    """A placeholder name for a parameter that has none yet: its creation index since the last `manual_seed`."""
    return f"#{next(_unnamed)}"


@contextmanager
def keyed_by(seed: int, name: str) -> Iterator[None]:
    """Random numbers drawn inside the block depend only on the seed and the name, and do not affect later ones."""
    outside = _C.get_random_state()
    _C.set_random_state(seed, int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little"))
    try:
        yield
    finally:
        _C.set_random_state(*outside)
