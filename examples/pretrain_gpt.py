"""Pretrains a GPT or a Llama. It takes Megatron's flags; copy it to change the model, the data or the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import megac
from megac import Tensor, get_args, get_timers
from megac.data.gpt_dataset import BlendedMegatronDatasetBuilder, GPTDataset, config_from_args
from megac.data.sft_dataset import build_sft_datasets
from megac.model import GPTModelBuilder, LanguageModel, gpt_config_from_args
from megac.training import ModelType, parse_and_validate_args, pretrain, pretrain_cfg_container_from_args
from megac.utils import get_batch_on_this_tp_rank


def model_provider(pre_process: bool = True, post_process: bool = True) -> LanguageModel:
    """One pipeline stage of the model, with the embedding if `pre_process` and the output layer if `post_process`."""
    model_config = gpt_config_from_args(get_args())
    return GPTModelBuilder(model_config).build_model(pre_process=pre_process, post_process=post_process)


def get_batch(data_iterator: Iterator[Any] | None) -> tuple[Any, ...]:
    """Tokens, labels, loss mask, attention mask and position ids."""
    return tuple(get_batch_on_this_tp_rank(data_iterator).values())


def loss_func(loss_mask: Tensor, losses: Tensor) -> tuple[Any, ...]:
    """Returns one of Megatron's two forms. In both, the loss that is logged is the one that is optimized."""
    loss_mask = loss_mask[:, : losses.size(1)]  # under a curriculum the model truncates its inputs
    total, count = megac.sum(losses * loss_mask), loss_mask.sum()
    if get_args().calculate_per_token_loss:
        return total, count, {"lm loss": (total, count)}
    mean = total / count.clamp(min=1)
    return mean, {"lm loss": mean}


def forward_step(data_iterator: Iterator[Any] | None, model: LanguageModel) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """One micro-batch. The function that is returned runs on the last pipeline stage only."""
    with get_timers()("batch-generator", log_level=2):
        tokens, labels, loss_mask, attention_mask, position_ids = get_batch(data_iterator)
    return model(tokens, position_ids, attention_mask, labels=labels, loss_mask=loss_mask), partial(
        loss_func, loss_mask
    )


def train_valid_test_datasets_provider(train_val_test_num_samples: list[int]) -> list[Any]:
    if get_args().glm:
        raise megac.InputError("GLM's flags need GLM's objective: megac pretrain glm, or pretrain_glm.py")
    if get_args().sft:
        return build_sft_datasets(get_args(), train_val_test_num_samples)
    config = config_from_args(get_args())
    return BlendedMegatronDatasetBuilder(GPTDataset, train_val_test_num_samples, config).build()


if __name__ == "__main__":
    args = parse_and_validate_args(args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
    config = pretrain_cfg_container_from_args(args)
    pretrain(config, train_valid_test_datasets_provider, ModelType.encoder_or_decoder, forward_step, model_provider)
