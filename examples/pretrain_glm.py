"""Pretrains GLM by blank infilling. docs/glm.md lists the flags."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import megac
from megac import Tensor, get_args, get_timers, mpu
from megac.glm import build_mask_matrix, build_train_valid_test_datasets, masked_loss
from megac.model import GPTModel
from megac.training import pretrain


def model_provider(pre_process: bool = True, post_process: bool = True) -> GPTModel:
    """GLM uses GPTModel. The flags select DeepNorm and the GLU, and each batch has its own attention mask."""
    return GPTModel(num_tokentypes=0, parallel_output=True, pre_process=pre_process, post_process=post_process)


def process_data(data: dict[str, Any] | None) -> tuple[Any, ...]:
    """Tokens, labels, loss mask, attention mask, position ids and task type, on every tensor-parallel rank.

    Data of your own may leave out `task_type`, and `slot_lengths`, without which padding is computed like any token.
    """
    keys = mpu.get_tensor_model_parallel_group().broadcast_object(list(data or ()))
    batch = mpu.broadcast_data(keys, data, megac.int64)
    tokens = batch["text"]
    mask = build_mask_matrix(batch["attention_mask"], tokens.size(0), tokens.size(1), batch.get("slot_lengths"))
    return tokens, batch["target"], batch["loss_mask"], mask, batch["position_id"], batch.get("task_type")


def get_batch(data_iterator: Iterator[Any] | None) -> tuple[Any, ...]:
    return process_data(None if data_iterator is None else next(data_iterator))


def loss_func(loss_mask: Tensor, losses: Tensor, task_type: Tensor | None = None) -> tuple[Any, ...]:
    """The mean over Part B's tokens, with a report for each task."""
    loss_mask = loss_mask[:, : losses.size(1)]  # under a curriculum the model truncates its inputs
    loss, report = masked_loss(losses, loss_mask, task_type)
    if get_args().calculate_per_token_loss:
        count = loss_mask.sum()
        return loss * count, count, report | {"lm loss": (loss * count, count)}
    return loss, report


def forward_step(data_iterator: Iterator[Any] | None, model: GPTModel) -> tuple[Tensor, Callable[[Tensor], Any]]:
    with get_timers()("batch-generator", log_level=2):
        tokens, labels, loss_mask, attention_mask, position_ids, task_type = get_batch(data_iterator)
    losses = model(tokens, position_ids, attention_mask, labels=labels)
    return losses, partial(loss_func, loss_mask, task_type=task_type)


def train_valid_test_datasets_provider(train_valid_test_num_samples: Sequence[int]) -> tuple[Any, ...]:
    args = get_args()
    return build_train_valid_test_datasets(
        data_prefix=args.data_path,
        splits_string=args.split,
        train_valid_test_num_samples=train_valid_test_num_samples,
        seq_length=args.seq_length,
        length_per_sample=args.length_per_sample,
        aggregated_samples_per_sequence=args.aggregated_samples_per_sequence,
        args=args,
    )


if __name__ == "__main__":
    defaults = {"glm": True, "tokenizer_type": "IceTokenizer"}
    pretrain(train_valid_test_datasets_provider, model_provider, forward_step, args_defaults=defaults)
