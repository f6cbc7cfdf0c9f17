"""Turns a dataset into one data rank's micro-batches."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.core.masks import AttentionMask
from megac.errors import InputError

_THREAD_NAME = "megac-loader"


def _single(total: int, consumed: int, size: int, rank: int, ranks: int) -> Iterator[Sequence[int]]:
    for start in range(consumed, total - size * ranks + 1, size * ranks):
        yield range(start + rank * size, start + (rank + 1) * size)
    raise InputError(
        f"the dataset has run out after its {total} samples: give more data, weights in --data-path, "
        "or --dataloader-type cyclic"
    )


def _permutation(size: int, epoch: int) -> NDArray[np.int64]:
    items = np.empty(size, np.int64)
    _C.randperm(np.random.RandomState(epoch).randint(2**32, size=size, dtype=np.uint32), items)
    return items


def _cyclic(total: int, consumed: int, size: int, rank: int, ranks: int, sharding: bool) -> Iterator[Sequence[int]]:
    used = total - total % (size * ranks)
    if used == 0:
        raise InputError(f"the dataset has {total} samples, fewer than a micro-batch of {size} on {ranks} data ranks")
    first_epoch, done = divmod(consumed, used)
    for epoch in count(first_epoch):
        if sharding:
            items = _permutation(used // ranks, epoch)[done // ranks :] + rank * (used // ranks)
        else:
            items = _permutation(total - total % size, epoch)[done:used][rank::ranks]
        for start in range(0, (used - done) // (size * ranks) * size, size):
            yield items[start : start + size].tolist()
        done = 0


def collate(items: Sequence[Any]) -> Any:
    """Stacks arrays and numbers along a new first axis, inside any dicts and tuples. Strings become a list."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(collate, zip(*items, strict=True)))
    if isinstance(first, AttentionMask):
        return AttentionMask.stack(items)
    return list(items) if isinstance(first, str | None) else np.stack(items)


def batches(
    dataset: Any,
    *,
    kind: str = "single",
    consumed_samples: int = 0,
    micro_batch_size: int,
    data_rank: int = 0,
    data_size: int = 1,
    sharding: bool = True,
) -> Generator[Any, None, None]:
    """Micro-batches of NumPy arrays. "single" reads in order, and running out is an error; "cyclic" reshuffles each
    epoch, for ever. A thread reads one batch ahead, and ends when the iterator is closed or dropped.

    A dataset whose items do not stack gives its own `collate(items)`.
    """
    if kind not in ("single", "cyclic"):
        raise InputError(f"--dataloader-type is {kind}, expected single or cyclic")
    place = len(dataset), consumed_samples, micro_batch_size, data_rank, data_size
    return _read_ahead(dataset, _single(*place) if kind == "single" else _cyclic(*place, sharding))


def _read_ahead(dataset: Any, sampler: Iterator[Sequence[int]]) -> Generator[Any, None, None]:
    def read() -> Any:
        return getattr(dataset, "collate", collate)([dataset[index] for index in next(sampler)])

    reader = ThreadPoolExecutor(1, _THREAD_NAME)
    try:
        coming = reader.submit(read)
        while True:
            batch, coming = coming.result(), reader.submit(read)
            yield batch
    finally:
        # The garbage collector may close this generator from a reader, which cannot wait for itself.
        reader.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)
