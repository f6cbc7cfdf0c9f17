"""Which files feed a run, which part of each belongs to which split, and how several are interleaved."""

import math
import os
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megac import _C
from megac.data.index_cache import cached, digest
from megac.errors import InputError
from megac.textfiles import FilePath, read_text

SPLITS = "train", "valid", "test"


class Blend(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None


def get_blend_from_list(words: Any) -> Blend | None:
    """Reads the words of --data-path: prefixes, or a weight before each. A (prefixes, weights) pair passes through."""
    if not words:
        return None
    if isinstance(words, str | os.PathLike):
        words = [words]
    if isinstance(words[0], list | tuple):
        prefixes, weights = words
    else:
        try:
            prefixes, weights = words[1::2], [float(word) for word, _ in zip(words[::2], words[1::2], strict=True)]
        except (ValueError, TypeError):
            prefixes, weights = words, None
    if weights is not None and (len(weights) != len(prefixes) or not all(0 < w < math.inf for w in weights)):
        raise InputError(f"the data's weights are {list(weights)}, expected one positive number for each prefix")
    return Blend([os.fspath(prefix).strip() for prefix in prefixes], weights and list(weights))


def read_data_list(path: FilePath) -> list[str]:
    """The words of --data-path, from a file."""
    if not (words := read_text(path).split()):
        raise InputError(f"{path} names no data")
    return words


def split_shares(split: str) -> list[tuple[float, float] | None]:
    """Each split's part of [0, 1], or None where its weight is 0."""
    try:
        weights = [float(word) for word in re.findall(r"[.0-9]+", split)]
    except ValueError:
        weights = []
    if not 0 < sum(weights) < math.inf or len(weights) > len(SPLITS) or re.search(r"(^|[, /])-|\de", split):
        raise InputError(f"--split is {split!r}, expected one to three weights, such as 969,30,1")
    edges = accumulate(normalize(weights + [0.0] * (len(SPLITS) - len(weights))), initial=0.0)
    return [(lo, hi) if lo < hi else None for lo, hi in pairwise(edges)]


def normalize(weights: Sequence[float]) -> list[float]:
    """NumPy's order of summing decides ties in a blend."""
    array = np.array(weights, np.float64)
    return (array / array.sum()).tolist()


class BlendedDataset:
    """Draws from each member in turn, so that the counts follow the weights at every point."""

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], size: int, cache: Path | None = None) -> None:
        self.datasets, self.weights = list(datasets), np.array(normalize(weights))
        layout = [(np.int64, len(datasets)), (np.int64, size), (np.int32, size)]
        self.taken, self.dataset_sample_index, self.dataset_index = cached(
            cache,
            digest("blend", self.weights),
            layout,
            lambda taken, item, member: _C.blend(self.weights, taken, member, item),
        )

    @property
    def fingerprint(self) -> str:
        return digest(self.weights, *(dataset.fingerprint for dataset in self.datasets))

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, index: int) -> dict[str, Any]:
        member = self.dataset_index.item(index)
        return {"dataset_id": member, **self.datasets[member][self.dataset_sample_index.item(index)]}
