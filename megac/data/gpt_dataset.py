"""GPT's datasets, with Megatron's samples in Megatron's order: their config, the dataset, and the builder of blends.

A sample is seq_length + 1 consecutive tokens of a split's sequences, shuffled and concatenated. Three indices define
it: the document index is the order of the sequences, the sample index says where in that order each sample starts, and
the shuffle index is the order of the samples.
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.core.textfiles import FilePath, read_json_object
from megac.data.blending import (
    DEFAULT_SPLIT,
    SPLITS,
    Blend,
    BlendedDataset,
    get_blend_from_list,
    normalize,
    parse_split,
    read_data_list,
)
from megac.data.fim import FillInTheMiddle
from megac.data.index_cache import digest, load_or_build
from megac.data.indexed_dataset import IndexedDataset
from megac.data.progress import Progress, with_progress
from megac.data.tokenizer_checks import check_tokenizer
from megac.errors import InputError
from megac.global_vars import current_args, get_tokenizer

__all__ = [
    "BlendedMegatronDatasetBuilder",
    "GPTDataset",
    "GPTDatasetConfig",
    "MockGPTDataset",
    "build_train_valid_test_datasets",
    "config_from_args",
    "get_blend_from_list",
]

_MIN_CACHED_ENTRIES = 1 << 20  # a smaller index is built faster than a file is written and synced
_ITEMS_PER_CALL = 1 << 20  # into C, where Ctrl-C has to wait

_SplitPart: TypeAlias = tuple[IndexedDataset, range]  # a file, and those of its sequences that belong to a split


@dataclass
class GPTDatasetConfig:
    """`blend`, and each of the three in `blend_per_split`, is the values of --data-path or (prefixes, weights)."""

    random_seed: int
    sequence_length: int
    blend: Any = None
    blend_per_split: Any = None
    split: str | None = None
    path_to_cache: FilePath | None = None
    tokenizer: Any = None
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    inter_document_masking: bool = False
    mid_level_dataset_surplus: float = 0.005
    mock: bool = False
    is_built_on_rank: Any = None
    # Megatron scripts pass these. None changes a sample.
    mmap_bin_files: bool = True
    create_attention_mask: bool = True
    num_dataset_builder_threads: int = 1
    fim: FillInTheMiddle | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.blend = get_blend_from_list(self.blend)
        per_split = [get_blend_from_list(words) for words in self.blend_per_split or ()]
        self.blend_per_split = per_split if any(per_split) else None
        if self.blend_per_split and (self.blend or len(per_split) != len(SPLITS)):
            raise InputError("give either --data-path, or paths for train, valid and test, but not both")
        if not 0 < self.sequence_length < 2**31:
            raise InputError(f"--seq-length is {self.sequence_length}, expected a positive number")
        if not 0 <= self.random_seed < 2**32:
            raise InputError(f"--seed is {self.random_seed}, expected a number below 2^32")
        if self.tokenizer is None and self.needs_eod:
            raise InputError("resetting or masking at the end of a document needs a tokenizer, for its eod")

    @property
    def needs_eod(self) -> bool:
        return self.reset_position_ids or self.reset_attention_mask or self.eod_mask_loss

    def cache_folder(self, prefix: str, entries: int) -> Path | None:
        if self.path_to_cache is not None:
            return Path(self.path_to_cache)
        return Path(prefix, "cache", "GPTDataset_indices") if entries >= _MIN_CACHED_ENTRIES else None


def _sample_settings(args: Namespace, tokenizer: Any = None) -> dict[str, Any]:
    """The config's fields that do not change which samples there are, or their order."""
    flags, tokenizer = vars(args), tokenizer or get_tokenizer()
    names = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"
    return {
        **{name: flags.get(name, False) for name in names},
        "inter_document_masking": flags.get("dataloader_inter_document_masking", False),
        "path_to_cache": flags.get("data_cache_path"),
        "tokenizer": tokenizer,
        "fim": FillInTheMiddle.from_args(args, tokenizer) if flags.get("fim_data") else None,
    }


def _read_per_split(path: FilePath) -> list[Any]:
    lists = read_json_object(path)
    if set(lists) - set(SPLITS) or not all(isinstance(words, str | list | None) for words in lists.values()):
        raise InputError(f"{path}: expected the keys train, valid and test, each with the words of --data-path")
    return [
        words.split() if isinstance(words, str) else list(map(str, words or ())) for words in map(lists.get, SPLITS)
    ]


def config_from_args(args: Namespace, tokenizer: Any = None) -> GPTDatasetConfig:
    """Inside `pretrain`, `tokenizer` defaults to the run's."""
    flags = vars(args)
    per_split = [flags.get(f"{split}_data_path") for split in SPLITS]
    sources = ["mock_data", "data_path", "data_args_path", "per_split_data_args_path"]
    given = [f"--{name.replace('_', '-')}" for name in sources if flags.get(name)]
    given += [f"--{split}-data-path" for split, words in zip(SPLITS, per_split, strict=True) if words][:1]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise InputError(f"expected one source of data (--data-path, --train-data-path or --mock-data), got {found}")
    if flags.get("per_split_data_args_path"):
        per_split = _read_per_split(args.per_split_data_args_path)
    return GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=read_data_list(args.data_args_path) if flags.get("data_args_path") else flags.get("data_path"),
        blend_per_split=per_split,
        split=flags.get("split"),
        mid_level_dataset_surplus=flags.get("mid_level_dataset_surplus", GPTDatasetConfig.mid_level_dataset_surplus),
        mock=bool(flags.get("mock_data")),
        **_sample_settings(args, tokenizer),
    )


def _shuffle(items: NDArray[Any], random: np.random.RandomState, task: str) -> None:
    """Gives the result of `random.shuffle(items)`, but reports progress and can be interrupted."""
    if len(items) > 2**32:  # NumPy takes wider random words there
        return random.shuffle(items)
    remaining, progress = len(items), Progress(task, len(items))
    while remaining > 1:
        progress.report(len(items) - remaining)
        words = random.randint(2**32, size=min(remaining - 1, _ITEMS_PER_CALL), dtype=np.uint32)
        remaining = _C.shuffle(words, items[:remaining], items.itemsize)


def _make_sample(text: NDArray[np.int64], boundaries: Any, config: GPTDatasetConfig) -> dict[str, NDArray[Any]]:
    """`boundaries` are the columns at which a sequence of the file starts. If attention is reset at documents, the
    sample has `document_starts` in place of an [s, s] mask: the first column that each token attends to."""
    tokens, labels = text[:-1], text[1:]
    columns, loss_mask = np.arange(len(tokens)), np.ones(len(tokens), np.float32)

    def starts(at_eod: bool) -> NDArray[np.int64]:
        is_first = np.zeros(len(text), bool)
        is_first[1:] = at_eod and tokens == config.tokenizer.eod
        is_first[boundaries] |= config.inter_document_masking
        return np.maximum.accumulate(columns * is_first[:-1])

    item: dict[str, NDArray[Any]] = {"text": text, "tokens": tokens, "labels": labels}
    item |= {"loss_mask": loss_mask, "position_ids": columns}
    if config.reset_position_ids or config.inter_document_masking:
        item["position_ids"] = columns - starts(config.reset_position_ids)
    if config.reset_attention_mask or config.inter_document_masking:
        item["document_starts"] = starts(config.reset_attention_mask)
    if config.eod_mask_loss:
        loss_mask[tokens == config.tokenizer.eod] = 0
    if (pad := getattr(config.tokenizer, "pad", None)) is not None:
        loss_mask[labels == pad] = 0
        item["tokens"], item["labels"] = np.where(tokens == pad, 0, tokens), np.where(labels == pad, 0, labels)
    return item


def _make_fim_sample(
    runs: list[NDArray[Any]], random: np.random.Generator, fim: FillInTheMiddle, config: GPTDatasetConfig
) -> dict[str, NDArray[Any]]:
    """No token leaves its run. The sample keeps its length: it is cut, or padded with tokens that have no loss."""
    size, changed = config.sequence_length + 1, [fim(run.tolist(), random) for run in runs]
    ids, ends = [token for run in changed for token in run][:size], np.cumsum([len(run) for run in changed])[:-1]
    item = _make_sample(np.array(ids + [fim.pad] * (size - len(ids)), np.int64), ends[ends < size], config)
    item["loss_mask"][max(len(ids) - 1, 0) :] = 0
    return item


def _samples_per_epoch(file: IndexedDataset, sequences: range, sequence_length: int) -> int:
    return (int(file.sequence_lengths[sequences.start : sequences.stop].sum(dtype=np.int64)) - 1) // sequence_length


class GPTDataset:
    """At least `num_samples` samples from some of a file's sequences, in whole epochs. None is one epoch.

    `fingerprint` changes whenever the order of the samples does.
    """

    def __init__(
        self, file: IndexedDataset, sequences: range, num_samples: int | None, config: GPTDatasetConfig
    ) -> None:
        self.dataset, self.sequences, self.num_samples, self.config = file, sequences, num_samples, config
        lengths = file.sequence_lengths[sequences.start : sequences.stop]
        tokens, seq_length, wanted = int(lengths.sum(dtype=np.int64)), config.sequence_length, num_samples or 0
        if tokens == 0:
            raise InputError(f"{file.path_prefix} has no tokens in sequences {sequences.start} to {sequences.stop}")
        self.num_epochs = (wanted * seq_length + tokens) // tokens
        samples, documents = (self.num_epochs * tokens - 1) // seq_length, self.num_epochs * len(sequences)
        # A last epoch that training reads less than 80% of is shuffled separately, so that the others are read whole.
        earlier_samples = ((self.num_epochs - 1) * tokens - 1) // seq_length
        separate_last_epoch = self.num_epochs > 1 and wanted - earlier_samples < int(0.8 * ((tokens - 1) // seq_length))

        def build(starts: NDArray[Any], shuffle: NDArray[Any], offsets: NDArray[Any], order: NDArray[Any]) -> None:
            random = np.random.RandomState(config.random_seed)
            order.reshape(self.num_epochs, -1)[:] = np.arange(len(sequences), dtype=np.int32)
            for first in range(0, samples, _ITEMS_PER_CALL):
                shuffle[first:][:_ITEMS_PER_CALL] = np.arange(first, min(first + _ITEMS_PER_CALL, samples))
            indices = ("sequences", order, documents - len(sequences)), ("samples", shuffle, earlier_samples)
            for name, index, last_epoch in indices:
                for part in (index[:last_epoch], index[last_epoch:]) if separate_last_epoch else (index,):
                    _shuffle(part, random, f"shuffling the {name} of {file.path_prefix}")
            _C.build_sample_index(lengths.copy(), order, seq_length, starts, offsets)  # the copy is aligned

        key = digest("gpt", lengths, seq_length, config.random_seed, self.num_epochs, separate_last_epoch)
        specs = [(np.int64, samples + 1), (np.int64, samples), (np.int32, samples + 1), (np.int32, documents)]
        folder = config.cache_folder(file.path_prefix, samples + documents)
        # `_order` is the document index, counted from `sequences.start`. `_starts` and `_offsets` are the two columns
        # of the sample index: sample i begins at token _offsets[i] of the sequence _order[_starts[i]].
        self._starts, self.shuffle_index, self._offsets, self._order = load_or_build(folder, key, specs, build)
        self.fingerprint = digest(key, sequences, file.tokens[:4096], file.tokens[-4096:])

    def keep_first(self, count: int) -> None:
        """Frees the indices of all but the first `count` samples, if those are few and the indices are in memory. A
        blend may read only a few samples of a dataset, although they come from a shuffle of all."""
        if 4 * count > len(self) or not self._order.flags.writeable:
            return
        edges = (self.shuffle_index[:count, None] + [0, 1]).ravel()
        firsts, lasts = self._starts[edges].reshape(-1, 2).T
        sizes = lasts + 1 - firsts
        starts = sizes.cumsum() - sizes
        self._order = self._order[np.arange(sizes.sum()) + np.repeat(firsts - starts, sizes)]
        self._starts, self._offsets = np.stack([starts, starts + sizes - 1], 1).ravel(), self._offsets[edges]
        self.shuffle_index = np.arange(0, 2 * count, 2)

    @property
    def document_index(self) -> NDArray[np.int32]:
        return self._order + self.sequences.start

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        sample, file = self.shuffle_index.item(index), self.dataset
        sequences = (self._order[self._starts[sample] : self._starts[sample + 1] + 1] + self.sequences.start).tolist()
        parts = [file.get(sequence) for sequence in sequences]
        parts[-1] = parts[-1][: self._offsets.item(sample + 1) + 1]
        parts[0] = parts[0][self._offsets.item(sample) :]
        text = np.concatenate(parts).astype(np.int64)
        vocab_size = self.config.tokenizer.vocab_size if self.config.tokenizer else 2**31
        if text.min() < 0 or text.max() >= vocab_size:
            for sequence in sequences:
                file.check_ids(sequence, vocab_size)
        if fim := self.config.fim:
            random = np.random.default_rng([int(self.fingerprint, 16), index if index >= 0 else len(self) + index])
            return _make_fim_sample(parts if self.config.inter_document_masking else [text], random, fim, self.config)
        return _make_sample(text, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64), self.config)


class MockGPTDataset:
    """A dataset without files. Its documents count upward from a random id, so a model can learn them."""

    def __init__(self, split: str, num_samples: int, config: GPTDatasetConfig) -> None:
        if config.tokenizer is None:
            raise InputError("--mock-data needs a tokenizer, for the size of the vocabulary")
        self.num_samples, self.config = num_samples, config
        self.fingerprint = digest(
            "mock", split, config.random_seed, config.sequence_length, config.tokenizer.vocab_size
        )

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng([int(self.fingerprint, 16), range(len(self))[index]])
        tokenizer, length = self.config.tokenizer, self.config.sequence_length
        text = (random.integers(tokenizer.vocab_size) + np.arange(length + 1)) % tokenizer.vocab_size
        end = random.integers(length)
        text[end] = tokenizer.eod
        return _make_sample(text, [end + 1], self.config)


class BlendedMegatronDatasetBuilder:
    """Takes (cls, sizes, is_built_on_rank, config) or (cls, sizes, config). `sizes` are the samples wanted of each
    split. Building needs no other rank."""

    def __init__(self, cls: Any, sizes: Sequence[int | None], is_built_on_rank: Any = None, config: Any = None) -> None:
        if config is None:
            config, is_built_on_rank = is_built_on_rank, None
        self.cls, self.sizes, self.config = cls, sizes, config
        self.is_built_on_rank = is_built_on_rank or config.is_built_on_rank

    def build(self) -> list[Any]:
        """Returns the train, valid and test datasets, with None for a split that has no data."""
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
        if blends[1] and self.sizes[1] is None:  # each validation sample once, whatever its dataset's weight
            blends = [blends[0], blends[1]._replace(weights=None), blends[2]]
        intervals = parse_split(config.split or DEFAULT_SPLIT) if config.blend else [(0.0, 1.0)] * len(SPLITS)
        prefixes = list(dict.fromkeys(prefix for blend in blends if blend for prefix in blend.prefixes))
        files = {prefix: IndexedDataset(prefix) for prefix in with_progress(prefixes, "opening token files")}
        check_tokenizer(list(files.values()), config.tokenizer, config.needs_eod)
        # Every split is checked before any is built, which can take minutes.
        parts = [
            self._split_parts([files[prefix] for prefix in blend.prefixes], interval, split, size)
            if blend and interval
            else []
            for blend, interval, split, size in zip(blends, intervals, SPLITS, self.sizes, strict=True)
        ]
        return list(map(self._build_split, parts, blends, self.sizes))

    def _split_parts(
        self, files: list[IndexedDataset], interval: tuple[float, float], split: str, size: int | None
    ) -> list[_SplitPart]:
        parts = [(file, range(round(interval[0] * len(file)), round(interval[1] * len(file)))) for file in files]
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

    def _build_split(self, parts: list[_SplitPart], blend: Blend, size: int | None) -> Any:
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
            counts, surplus = [math.ceil(size * weight) for weight in weights], 1 + config.mid_level_dataset_surplus
            wanted, size = [math.ceil(count * surplus) for count in counts], sum(counts)
        blended = BlendedDataset([], weights, size, config.cache_folder(blend.prefixes[0], size))
        building = with_progress(parts, "building the sample indices of the blend's datasets")
        blended.datasets += map(self._build_for_blend, building, wanted, blended.sample_counts.tolist())
        return blended

    def _epoch_length(self, part: _SplitPart) -> int:
        if self.cls is GPTDataset:
            return _samples_per_epoch(*part, self.config.sequence_length)
        return len(self.cls(*part, None, self.config))

    def _build_for_blend(self, part: _SplitPart, wanted: int | None, needed: int) -> Any:
        dataset = self.cls(*part, wanted, self.config)
        if needed > len(dataset):  # every count is rounded up, which can add up to more than the surplus
            dataset = self.cls(*part, needed, self.config)
        if self.cls is GPTDataset:
            dataset.keep_first(needed)
        return dataset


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
    """`data_prefix` is as --data-path. Inside `pretrain`, the run's tokenizer, cache and mask flags apply."""
    if data_impl not in ("mmap", "infer"):
        raise InputError(f"--data-impl {data_impl} is another file format, expected mmap")
    settings = _sample_settings(args) if (args := current_args()) else {}
    config = GPTDatasetConfig(seed, seq_length, blend=data_prefix, split=splits_string, **settings)
    train, valid, test = BlendedMegatronDatasetBuilder(GPTDataset, train_valid_test_num_samples, config).build()
    return train, valid, test
