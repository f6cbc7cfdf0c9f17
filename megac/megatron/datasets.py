"""The dataset configs and the builder with the arguments that Megatron's scripts give them."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from megac.data import gpt_dataset
from megac.data.fim import FillInTheMiddle
from megac.data.sft_dataset import SFTDataset, build_sft_datasets
from megac.errors import InputError
from megac.global_vars import get_args


@dataclass
class GPTDatasetConfig(gpt_dataset.GPTDatasetConfig):
    # `pretrain` takes these from the flags.
    full_validation: bool | None = None
    context_parallel_size: int = 1
    data_parallel_size: int = 1
    sequence_parallel_size: int = 0
    # These tune how Megatron opens its files.
    fast_cache_load: bool | None = None
    sequences_per_dataset: Any = None
    defer_npy_index_mmap: bool | None = None
    object_storage_cache_path: str | None = None
    s3_cache_path: str | None = None
    # These must be off.
    multiple_validation_sets: bool | None = None
    allow_ambiguous_pad_tokens: bool | None = None
    hybrid_context_parallel: bool | None = None

    def __post_init__(self) -> None:
        for name in ("multiple_validation_sets", "allow_ambiguous_pad_tokens", "hybrid_context_parallel"):
            if getattr(self, name):
                raise InputError(f"megac's datasets do not implement {name}")
        if self.full_validation and not get_args().full_validation:
            raise InputError("full_validation in a dataset's config needs --full-validation")
        super().__post_init__()


@dataclass
class GPTFIMDatasetConfig(GPTDatasetConfig):
    fim_rate: float = 0.5
    fim_spm_rate: float = 0.5
    fim_extra_tokens: Any = None  # the text of prefix, middle, suffix, pad and eod
    fim_split_sample: str | None = None
    fim_fragment_rate: float = 1.0
    fim_no_prefix: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        tokens = {f"fim_{part}_token": text for part, text in (self.fim_extra_tokens or {}).items()}
        self.fim = FillInTheMiddle.from_args(Namespace(**vars(get_args()) | vars(self) | tokens), self.tokenizer)


class BlendedMegatronDatasetBuilder(gpt_dataset.BlendedMegatronDatasetBuilder):
    """Builds conversations too, if the class is SFTDataset."""

    def build(self) -> list[Any]:
        if not issubclass(self.cls, SFTDataset) or (self.is_built_on_rank and not self.is_built_on_rank()):
            return super().build()
        if self.cls is not SFTDataset:
            raise TypeError(f"the builder cannot make {self.cls.__name__}: wrap the datasets that it returns instead")
        return build_sft_datasets(get_args(), self.sizes, self.config)


def get_blend_and_blend_per_split(args: Namespace) -> tuple[Any, Any]:
    config = gpt_dataset.config_from_args(args, args.tokenizer)
    return config.blend, config.blend_per_split


def build_tokenizer(args: Namespace) -> Any:
    """Returns the tokenizer that was built when the flags were parsed."""
    return args.tokenizer
