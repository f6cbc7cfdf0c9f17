"""The data loader: Megatron's two samplers, and a thread that prefetches a data-parallel rank's micro-batches."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac._C import Tensor
from megac.core.masks import AttentionMask
from megac.errors import InputError

_thread_state = threading.local()  # `is_prefetcher` is set on the prefetching threads


def _sequential_sampler(total: int, consumed: int, size: int, rank: int, ranks: int) -> Iterator[Sequence[int]]:
    for start in range(consumed, total - size * ranks + 1, size * ranks):
        yield range(start + rank * size, start + (rank + 1) * size)
    raise InputError(
        f"the dataset has run out after its {total} samples: give more data, weights in --data-path, "
        "or --dataloader-type cyclic"
    )


def _randperm(size: int, epoch: int) -> NDArray[np.int64]:
    """The permutation that torch.randperm gives with the epoch as its seed."""
    items = np.empty(size, np.int64)
    _C.randperm(np.random.RandomState(epoch).randint(2**32, size=size, dtype=np.uint32), items)
    return items


def _cyclic_sampler(
    total: int, consumed: int, size: int, rank: int, ranks: int, sharding: bool
) -> Iterator[Sequence[int]]:
    usable = total - total % (size * ranks)
    if usable == 0:
        raise InputError(
            f"the dataset has {total} samples, fewer than a micro-batch of {size} on {ranks} data-parallel ranks"
        )
    first_epoch, done = divmod(consumed, usable)
    for epoch in count(first_epoch):
        if sharding:
            items = _randperm(usable // ranks, epoch)[done // ranks :] + rank * (usable // ranks)
        else:
            items = _randperm(total - total % size, epoch)[done:usable][rank::ranks]
        for start in range(0, (usable - done) // (size * ranks) * size, size):
            yield items[start : start + size].tolist()
        done = 0


class HostArray(np.ndarray[Any, Any]):
    """An array of a batch. Megatron's `get_batch` calls `cuda` on each, to get a tensor on the job's device."""

    def cuda(self, non_blocking: bool = False) -> Tensor:
        return Tensor(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array or scalar."""
        return np.asarray(array)[()]


def collate(items: Sequence[Any]) -> Any:
    """Stacks arrays and numbers along a new first axis, inside any dicts and tuples. Strings become a list."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(collate, zip(*items, strict=True)))
    if isinstance(first, AttentionMask):
        return AttentionMask.stack(items)
    return list(items) if isinstance(first, str | None) else np.stack(items).view(HostArray)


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
    """Yields micro-batches of NumPy arrays. "single" reads in order, and running out is an error; "cyclic" reshuffles
    each epoch, and never ends. A thread prefetches one batch, and ends when the iterator is closed or dropped.

    A dataset whose items do not stack defines its own `collate(items)`.
    """
    if kind not in ("single", "cyclic"):
        raise InputError(f"--dataloader-type is {kind}, expected single or cyclic")
    sampler_args = len(dataset), consumed_samples, micro_batch_size, data_rank, data_size
    return _prefetch(
        dataset, _sequential_sampler(*sampler_args) if kind == "single" else _cyclic_sampler(*sampler_args, sharding)
    )


def _prefetch(dataset: Any, sampler: Iterator[Sequence[int]]) -> Generator[Any, None, None]:
    def read() -> Any:
        return getattr(dataset, "collate", collate)([dataset[index] for index in next(sampler)])

    prefetcher = ThreadPoolExecutor(1, initializer=setattr, initargs=(_thread_state, "is_prefetcher", True))
    try:
        next_batch = prefetcher.submit(read)
        while True:
            batch, next_batch = next_batch.result(), prefetcher.submit(read)
            yield batch
    finally:
        # The garbage collector may close this generator on a prefetching thread, which cannot wait for itself.
        prefetcher.shutdown(wait=not hasattr(_thread_state, "is_prefetcher"), cancel_futures=True)
