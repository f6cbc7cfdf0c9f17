"""The index cache: sample indices on disk, so that they are built once and the ranks of a node share their memory.

A file is named by a hash of everything that its arrays are computed from, and is written atomically. So it is never
stale or incomplete, and any number of ranks or jobs may build it at once, with no lock and no barrier.
"""

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megac.core.files import delete_partial_files, exit_on_signals, map_file, write_atomically

ArraySpecs: TypeAlias = Sequence[tuple[DTypeLike, int]]  # each array's dtype and length; widest first, for alignment


def digest(*parts: Any) -> str:
    """Hashes arrays by their bytes, and other values by their repr. Checkpoints store such digests."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.data if isinstance(part, np.ndarray) else repr(part).encode()).digest())
    return hashed.hexdigest()[:32]


def _size_of(specs: ArraySpecs) -> int:
    return sum(np.dtype(dtype).itemsize * count for dtype, count in specs)


def _arrays(content: NDArray[np.uint8], specs: ArraySpecs) -> list[NDArray[Any]]:
    return [content[_size_of(specs[:i]) : _size_of(specs[: i + 1])].view(specs[i][0]) for i in range(len(specs))]


def load_or_build(folder: Path | None, key: str, specs: ArraySpecs, build: Callable[..., None]) -> list[NDArray[Any]]:
    """Returns the arrays that `build(*arrays)` fills: mapped from the cache, or in memory without a writable folder."""
    path = folder and folder / f"{digest(key, [(np.dtype(dtype).str, count) for dtype, count in specs])}.index"
    with suppress(OSError):
        if path and len(content := map_file(path)) == _size_of(specs):
            return _arrays(content, specs)
    try:
        content = np.zeros(_size_of(specs), np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(
            f"out of memory: the order of samples takes {_size_of(specs) / 2**30:,.0f} GiB; it grows with "
            "--global-batch-size times --train-iters or --eval-iters"
        ) from None
    build(*_arrays(content, specs))
    if path:
        try:
            # The first writer to finish deletes all other partial files, so that those of a killed job do not stay.
            with exit_on_signals(), suppress(FileNotFoundError):
                write_atomically(path, content)
            delete_partial_files(path)
            content = map_file(path)
        except OSError as error:
            print(f"megac: keeping the sample index in memory; see --data-cache-path ({error})", file=sys.stderr)
    return _arrays(content, specs)
