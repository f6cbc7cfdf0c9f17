"""Python's and NumPy's global generators, which a script may draw from. megac's own draws have no state to save."""

import random
from argparse import Namespace
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from megac import mpu
from megac.checkpoint import Checkpoint
from megac.checkpoint.files import entry
from megac.errors import InputError


def _packed(words: Any) -> str:
    return b64encode(np.asarray(words, "<u4").tobytes()).decode()


def _states() -> dict[str, Any]:
    (version, words, gauss), (kind, keys, *rest) = random.getstate(), np.random.get_state()
    return {"python": [version, _packed(words), gauss], "numpy": [kind, _packed(keys), *rest]}


def _restore(states: dict[str, Any]) -> None:
    (version, words, gauss), (kind, keys, place, has_gauss, cached) = states["python"], states["numpy"]
    random.setstate((version, tuple(np.frombuffer(b64decode(words), "<u4").tolist()), gauss))
    np.random.set_state((kind, np.frombuffer(b64decode(keys), "<u4"), place, has_gauss, cached))


class Generators:
    """Made just before the first step. The states are saved only if some rank has drawn since."""

    def __init__(self, args: Namespace, resumed: Checkpoint | None) -> None:
        self._args, self._at_start, rank = args, _states(), mpu.get_world_group().rank
        if resumed and not args.no_load_rng and (saved := entry(resumed.state, "rng", list | None, resumed.folder)):
            try:
                _restore(saved[rank % len(saved)])
            except (KeyError, IndexError, TypeError, ValueError, OverflowError):
                raise InputError(f"{resumed.folder}: the generators' states are damaged; pass --no-load-rng") from None

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Around a pass that a job without checkpoints would not run."""
        states = _states()
        yield
        _restore(states)

    def state(self) -> list[dict[str, Any]] | None:
        """One for each rank, or one for all if they are equal. Every rank must call."""
        world, own = mpu.get_world_group(), _states()
        if self._args.no_save_rng or not any(world.gather_objects(own != self._at_start)):
            return None
        states = world.gather_objects(own)
        return states[:1] if all(state == own for state in states) else states
