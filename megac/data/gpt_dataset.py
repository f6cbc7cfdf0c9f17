"""Builds the training, validation and test datasets of a GPT run."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from megac.data.blending import SPLITS, Blend, BlendedDataset, get_blend_from_list, normalize, split_shares
from megac.data.gpt_config import DEFAULT_SPLIT, GPTDatasetConfig, config_from_args, item_settings
from megac.data.gpt_samples import GPTDataset, MockGPTDataset, samples_in_an_epoch
from megac.data.indexed_dataset import IndexedDataset
from megac.data.progress import logged
from megac.data.tokenizer_checks import check_tokenizer
from megac.errors import InputError
from megac.global_vars import current_args

__all__ = [
    "BlendedMegatronDatasetBuilder",
    "GPTDataset",
    "GPTDatasetConfig",
    "MockGPTDataset",
    "build_train_valid_test_datasets",
    "config_from_args",
    "get_blend_from_list",
]

_Part: TypeAlias = tuple[IndexedDataset, range]


class BlendedMegatronDatasetBuilder:
    """Takes (cls, sizes, is_built_on_rank, config) or (cls, sizes, config). `sizes` are the samples wanted of each
    split. Building needs no other rank."""

    def __init__(self, cls: Any, sizes: Sequence[int | None], is_built_on_rank: Any = None, config: Any = None) -> None:
        if config is None:
            config, is_built_on_rank = is_built_on_rank, None
        self.cls, self.sizes, self.config = cls, sizes, config
        self.is_built_on_rank = is_built_on_rank or config.is_built_on_rank

    def build(self) -> list[Any]:
        """Three datasets, with None for a split that has no data."""
        config = self.config
        if self.is_built_on_rank and not self.is_built_on_rank():
            return [None] * len(SPLITS)
        if config.mock or issubclass(self.cls, MockGPTDataset):
            return [
                MockGPTDataset(split, size, config) if size else None
                for split, size in zip(SPLITS, self.sizes, strict=True)
            ]
        if config.blend is None and config.blend_per_split is None:
            raise InputError("there is no data: give --data-path, --train-data-path or --mock-data")
        blends = config.blend_per_split or [config.blend] * len(SPLITS)
        shares = split_shares(config.split or DEFAULT_SPLIT) if config.blend else [(0.0, 1.0)] * len(SPLITS)
        prefixes = list(dict.fromkeys(prefix for blend in blends if blend for prefix in blend.prefixes))
        files = {prefix: IndexedDataset(prefix) for prefix in logged(prefixes, "opening token files")}
        check_tokenizer(list(files.values()), config.tokenizer, config.needs_eod)
        # Every split is checked before any is built, which can take minutes.
        parts = [
            self._parts([files[prefix] for prefix in blend.prefixes], share, split, size) if blend and share else []
            for blend, share, split, size in zip(blends, shares, SPLITS, self.sizes, strict=True)
        ]
        return list(map(self._dataset, parts, blends, self.sizes))

    def _parts(
        self, files: list[IndexedDataset], share: tuple[float, float], split: str, size: int | None
    ) -> list[_Part]:
        parts = [(file, range(round(share[0] * len(file)), round(share[1] * len(file)))) for file in files]
        for file, sequences in parts:
            if not file.sequence_lengths[sequences.start : sequences.stop].any():
                if size == 0:
                    return []
                remedy = f"; change --split {self.config.split or DEFAULT_SPLIT!r}" if len(file.tokens) else ""
                raise InputError(
                    f"the {split} split of {file.path_prefix} has no tokens: it gets {len(sequences)} of the file's "
                    f"{len(file)} sequences{remedy}"
                )
        return parts

    def _dataset(self, parts: list[_Part], blend: Blend, size: int | None) -> Any:
        config = self.config
        if len(parts) == 1 and (blend.weights is None or config.blend_per_split):
            return self.cls(*parts[0], size, config)
        if not parts or size == 0:
            return None
        weights: Sequence[float]
        wanted: Sequence[int | None]
        if blend.weights is None:
            lengths = [self._epoch_length(part) for part in parts]
            if not all(lengths):
                raise InputError(f"a split of {blend.prefixes[lengths.index(0)]} is shorter than one sample")
            weights, wanted, size = lengths, [None] * len(parts), min(size or 2**63, sum(lengths))
        elif size is None:
            raise InputError("a blend with weights needs a number of samples for each split")
        else:
            weights = normalize(blend.weights)
            counts, margin = [math.ceil(size * weight) for weight in weights], 1 + config.mid_level_dataset_surplus
            wanted, size = [math.ceil(count * margin) for count in counts], sum(counts)
        blended = BlendedDataset([], weights, size, config.cache_folder(blend.prefixes[0], size))
        building = logged(parts, "building the sample indices of the blend's members")
        blended.datasets += map(self._member, building, wanted, blended.taken.tolist())
        return blended

    def _epoch_length(self, part: _Part) -> int:
        if self.cls is GPTDataset:
            return samples_in_an_epoch(*part, self.config.sequence_length)
        return len(self.cls(*part, None, self.config))

    def _member(self, part: _Part, wanted: int | None, taken: int) -> Any:
        member = self.cls(*part, wanted, self.config)
        if taken > len(member):  # rounding up every member's count can outgrow the margin
            member = self.cls(*part, taken, self.config)
        if self.cls is GPTDataset:
            member.keep_first(taken)
        return member


def build_train_valid_test_datasets(
    data_prefix: Sequence[Any],
    splits_string: str | None,
    train_valid_test_num_samples: Sequence[int | None],
    seq_length: int,
    seed: int,
    *,
    data_impl: str = "mmap",
    skip_warmup: bool = True,
) -> tuple[Any, Any, Any]:
    """`data_prefix` is the words of --data-path. Inside `pretrain`, the run's tokenizer, cache and mask flags apply."""
    if data_impl not in ("mmap", "infer"):
        raise InputError(f"--data-impl {data_impl} is another file format, expected mmap")
    settings = item_settings(args) if (args := current_args()) else {}
    config = GPTDatasetConfig(seed, seq_length, blend=data_prefix, split=splits_string, **settings)
    train, valid, test = BlendedMegatronDatasetBuilder(GPTDataset, train_valid_test_num_samples, config).build()
    return train, valid, test
