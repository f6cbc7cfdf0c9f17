"""Blends and splits: which datasets a run reads, which part of each goes to each split, and how they are mixed."""

import math
import os
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.core.textfiles import FilePath, numbered_lines
from megac.data.index_cache import digest, load_or_build
from megac.data.progress import with_progress
from megac.errors import InputError

SPLITS = "train", "valid", "test"
DEFAULT_SPLIT = "969, 30, 1"
_SAMPLES_PER_CALL = 1 << 20  # into C, where Ctrl-C has to wait


class Blend(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None


def _is_dataset(word: Any) -> bool:
    return isinstance(word, str) and os.path.isfile(f"{word}.idx")


def get_blend_from_list(words: Any) -> Blend | None:
    """Parses the values of --data-path: prefixes, or a weight before each. It takes a (prefixes, weights) pair too."""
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
        if weights and (word := next(filter(_is_dataset, dict.fromkeys(words[::2])), None)):
            raise InputError(
                f"in the data's paths, {word} could be a weight or the dataset {word}.idx: "
                f"write ./{word} for the dataset, or +{word} for the weight"
            )
    if weights is not None and (len(weights) != len(prefixes) or not all(0 < w < math.inf for w in weights)):
        raise InputError(f"the data's weights are {list(weights)}, expected one positive number for each prefix")
    return Blend([os.fspath(prefix).strip() for prefix in prefixes], weights and list(weights))


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word) is not None


def read_data_list(path: FilePath) -> list[str]:
    """Reads the values of --data-path from a file. Like a shell script, it may have comments and continued lines."""
    found = [
        (number, word)
        for number, line in numbered_lines(path)
        for word in re.sub(r"(^|\s)#.*", "", line).rstrip().removesuffix("\\").split()
    ]
    if not found:
        raise InputError(f"{path} names no data")
    has_weights = _is_number(found[0][1]) and not _is_dataset(found[0][1])
    for index, (number, word) in enumerate(found):
        if _is_dataset(word):
            if has_weights and index % 2 == 0 and not _is_number(word):
                raise InputError(f"{path}, line {number}: {word} has no weight before it, but the first prefix has")
        elif not _is_number(word):
            if re.fullmatch(r"[\d.,%;:]+", word):
                raise InputError(f"{path}, line {number}: the weight {word!r} is not a plain number such as 0.7 or 70")
        elif not has_weights or index % 2 or index == len(found) - 1:
            raise InputError(f"{path}, line {number}: {word} is out of place; give one weight before every prefix")
    return [word for _, word in found]


def parse_split(split: str) -> list[tuple[float, float] | None]:
    """Returns each split's interval of [0, 1], or None where its weight is 0: Megatron's split matrix."""
    try:
        weights = [float(word) for word in re.findall(r"[.0-9]+", split)]
    except ValueError:
        weights = []
    if not 0 < sum(weights) < math.inf or len(weights) > len(SPLITS) or re.search(r"(^|[, /])-|\de", split):
        raise InputError(f"--split is {split!r}, expected one to three weights, such as 969,30,1")
    edges = accumulate(normalize(weights + [0.0] * (len(SPLITS) - len(weights))), initial=0.0)
    return [(lo, hi) if lo < hi else None for lo, hi in pairwise(edges)]


def normalize(weights: Sequence[float]) -> list[float]:
    """Sums with NumPy, as Megatron does: the rounding decides ties in a blend."""
    array = np.array(weights, np.float64)
    return (array / array.sum()).tolist()


class BlendedDataset:
    """Interleaves datasets so that, at every point, the samples taken from each follow the weights.

    Sample i is sample `dataset_sample_index[i]` of dataset `dataset_index[i]`.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], size: int, cache: Path | None = None) -> None:
        self.datasets, self.weights = list(datasets), np.array(normalize(weights))
        specs = [(np.int64, len(weights)), (np.int64, size), (np.int32, size)]
        self.sample_counts, self.dataset_sample_index, self.dataset_index = load_or_build(
            cache, digest("blend", self.weights), specs, self._build_indices
        )

    def _build_indices(self, counts: NDArray[Any], sample_index: NDArray[Any], dataset_index: NDArray[Any]) -> None:
        for first in with_progress(range(0, len(dataset_index), _SAMPLES_PER_CALL), "blending"):
            block = slice(first, first + _SAMPLES_PER_CALL)
            _C.build_blending_indices(self.weights, counts, dataset_index[block], sample_index[block])

    @property
    def fingerprint(self) -> str:
        return digest(self.weights, *(dataset.fingerprint for dataset in self.datasets))

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, index: int) -> dict[str, Any]:
        dataset_id = self.dataset_index.item(index)
        return {"dataset_id": dataset_id, **self.datasets[dataset_id][self.dataset_sample_index.item(index)]}
