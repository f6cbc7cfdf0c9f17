"""Pretrains Mamba-2, or a hybrid of Mamba, attention and MLP layers. docs/mamba.md lists the flags."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import megac
from megac import Tensor, get_args, get_timers
from megac.data import gpt_dataset, sft_dataset
from megac.model import HybridModelBuilder, LanguageModel, hybrid_config_from_args
from megac.training import ModelType, parse_and_validate_args, pretrain, pretrain_cfg_container_from_args
from megac.utils import get_batch_on_this_tp_rank


def model_provider(pre_process: bool = True, post_process: bool = True) -> LanguageModel:
    """This pipeline stage's part of the pattern. Without a pattern or ratios, every layer is a Mamba layer."""
    model_config = hybrid_config_from_args(get_args())
    return HybridModelBuilder(model_config).build_model(pre_process=pre_process, post_process=post_process)


def get_batch(data_iterator: Iterator[Any] | None) -> tuple[Any, ...]:
    """Tokens, labels, loss mask, attention mask and position ids. The mask also says where the SSM state resets."""
    with get_timers()("batch-generator", log_level=2):
        return tuple(get_batch_on_this_tp_rank(data_iterator).values())


def loss_func(loss_mask: Tensor, output_tensor: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The sum of the tokens' losses and their number, by which the trainer divides it."""
    weights = loss_mask[:, : output_tensor.size(1)]  # under a curriculum the model truncates its inputs
    loss, num_tokens = megac.sum(output_tensor * weights), weights.sum()
    return loss, num_tokens, {"lm loss": (loss, num_tokens)}


def forward_step(data_iterator: Iterator[Any] | None, model: LanguageModel) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The last stage's output is each token's loss; that of the others is hidden states."""
    tokens, labels, loss_mask, attention_mask, position_ids = get_batch(data_iterator)
    output_tensor = model(tokens, position_ids, attention_mask, labels=labels, loss_mask=loss_mask)
    return output_tensor, partial(loss_func, loss_mask)


def train_valid_test_datasets_provider(sample_counts: list[int]) -> list[Any]:
    """Builds the same datasets as pretrain_gpt.py."""
    if get_args().glm:
        raise megac.InputError("GLM's flags need GLM's objective: megac pretrain glm, or pretrain_glm.py")
    if get_args().sft:
        return sft_dataset.build_sft_datasets(get_args(), sample_counts)
    config = gpt_dataset.config_from_args(get_args())
    return gpt_dataset.BlendedMegatronDatasetBuilder(gpt_dataset.GPTDataset, sample_counts, config).build()


if __name__ == "__main__":
    args = parse_and_validate_args(args_defaults={"tokenizer_type": "GPT2BPETokenizer", "hybrid_stack": True})
    config = pretrain_cfg_container_from_args(args)
    pretrain(config, train_valid_test_datasets_provider, ModelType.encoder_or_decoder, forward_step, model_provider)
