"""The settings of a GPT dataset, and how flags give them."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megac.core.textfiles import FilePath, read_json_object
from megac.data.blending import SPLITS, get_blend_from_list, read_data_list
from megac.errors import InputError
from megac.global_vars import get_tokenizer

DEFAULT_SPLIT = "969, 30, 1"
_SMALLEST_CACHED = 1 << 20  # entries; fewer are built faster than a file is written and synced


@dataclass
class GPTDatasetConfig:
    """`blend`, and each of the three in `blend_per_split`, is the words of --data-path or (prefixes, weights)."""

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
        return Path(prefix, "cache", "GPTDataset_indices") if entries >= _SMALLEST_CACHED else None


def item_settings(args: Namespace, tokenizer: Any = None) -> dict[str, Any]:
    """The fields that leave the choice and order of samples alone."""
    flags = vars(args)
    switches = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"
    return {
        **{name: flags.get(name, False) for name in switches},
        "inter_document_masking": flags.get("dataloader_inter_document_masking", False),
        "path_to_cache": flags.get("data_cache_path"),
        "tokenizer": tokenizer or get_tokenizer(),
    }


def _read_per_split(path: FilePath) -> list[Any]:
    lists = read_json_object(path)
    if set(lists) - set(SPLITS) or not all(isinstance(words, str | list | None) for words in lists.values()):
        raise InputError(f"{path}: expected the keys train, valid and test, each with the words of --data-path")
    return [
        words.split() if isinstance(words, str) else list(map(str, words or ())) for words in map(lists.get, SPLITS)
    ]


def config_from_args(args: Namespace, tokenizer: Any = None) -> GPTDatasetConfig:
    """Inside `pretrain` the tokenizer is the run's."""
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
        **item_settings(args, tokenizer),
    )
