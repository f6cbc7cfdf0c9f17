"""Pretrains a GPT, or given a layer pattern a hybrid, in the form of Megatron's scripts of 2026 and with their imports.

A model configuration names the class that builds the model, and `pretrain` gets it in a config container. This script's
builder can freeze the first layers. Copy it to change the model in another way.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from megac.megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megac.megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megac.megatron.core.enums import ModelType
from megac.megatron.core.packed_seq_params import PackedSeqParams
from megac.megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megac.megatron.core.utils import (
    flatten_batch_for_packed_sequences,
    get_batch_on_this_cp_rank,
    get_batch_on_this_tp_rank,
)
from megac.megatron.training import get_args, get_tokenizer, pretrain
from megac.megatron.training.argument_utils import pretrain_cfg_container_from_args
from megac.megatron.training.arguments import core_transformer_config_from_args, parse_and_validate_args
from megac.megatron.training.datasets.sft_dataset import SFTDataset
from megac.megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

import megac as torch
from megac.model import GPTModelBuilder, GPTModelConfig, HybridModelBuilder, HybridModelConfig


class FreezingGPTBuilder(GPTModelBuilder):
    def build_model(self, *args: Any, **stage: Any) -> Any:
        return freeze(super().build_model(*args, **stage), self._model_config.frozen_layers)


class FreezingHybridBuilder(HybridModelBuilder):
    def build_model(self, *args: Any, **stage: Any) -> Any:
        return freeze(super().build_model(*args, **stage), self._model_config.frozen_layers)


@dataclass(kw_only=True)
class FreezingGPTConfig(GPTModelConfig):
    builder = f"{__name__}.FreezingGPTBuilder"
    frozen_layers: int = 0


@dataclass(kw_only=True)
class FreezingHybridConfig(HybridModelConfig):
    builder = f"{__name__}.FreezingHybridBuilder"
    frozen_layers: int = 0


def freeze(model: Any, count: int) -> Any:
    """Freezes those of the whole model's first `count` layers that this pipeline stage has."""
    for number, layer in enumerate(model.decoder.layers, model.decoder.layers.first):
        if number < count:
            layer.requires_grad_(False)
    return model


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--frozen-layers", type=int, default=0, help="how many of the first layers do not train")


def reads_data(vp_stage: int | None = None) -> bool:
    """The other stages get what they need of the batch with their hidden states."""
    return is_first_or_last_pipeline_stage(vp_stage) or mtp_on_this_rank(ignore_virtual=False, vp_stage=vp_stage)


def get_batch(data_iterator: Iterator[Any] | None, vp_stage: int | None) -> dict[str, Any]:
    """Returns this rank's part of a micro-batch. If a dataset gives `cu_seqlens`, the samples become one row."""
    if not reads_data(vp_stage):
        return {}
    batch = get_batch_on_this_tp_rank({} if data_iterator is None else next(data_iterator))
    return get_batch_on_this_cp_rank(flatten_batch_for_packed_sequences(batch))


def loss_func(loss_mask: Any, losses: torch.Tensor) -> tuple[Any, ...]:
    total, tokens = torch.sum(losses * loss_mask), loss_mask.sum()
    return total, tokens, {"lm loss": (total, tokens)}


def forward_step(data_iterator: Iterator[Any] | None, model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch, packing = get_batch(data_iterator, model.vp_stage), None
    if (edges := batch.get("cu_seqlens")) is not None:
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=edges[0], cu_seqlens_kv=edges[0])
    inputs = {key: batch.get(key) for key in ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")}
    return model(**inputs, packed_seq_params=packing), partial(loss_func, batch.get("loss_mask"))


def train_valid_test_datasets_provider(sample_counts: list[int]) -> list[Any]:
    args = get_args()
    if args.fim_data or args.glm:
        raise torch.InputError("this script has neither fill-in-the-middle nor GLM's objective: use megac pretrain")
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=get_tokenizer(),
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        mid_level_dataset_surplus=args.mid_level_dataset_surplus,
        path_to_cache=args.data_cache_path,
        eod_mask_loss=args.eod_mask_loss,
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        inter_document_masking=args.dataloader_inter_document_masking,
    )
    dataset = SFTDataset if args.sft else MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset, sample_counts, reads_data, config).build()


def main(argv: Sequence[str] | None = None) -> Any:
    args = parse_and_validate_args(add_flags, args_defaults={"tokenizer_type": "GPT2BPETokenizer"}, argv=argv)
    transformer = core_transformer_config_from_args(args)
    config_class = FreezingHybridConfig if transformer.hybrid_layer_pattern else FreezingGPTConfig
    model_config = config_class(transformer=transformer, frozen_layers=args.frozen_layers)
    container = pretrain_cfg_container_from_args(args, model_config)
    return pretrain(container, train_valid_test_datasets_provider, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
