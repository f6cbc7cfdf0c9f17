"""The training loop, and what a script reaches while it runs."""

from megac.global_vars import (
    get_args,
    get_current_global_batch_size,
    get_num_microbatches,
    get_tensorboard_writer,
    get_timers,
    get_tokenizer,
    get_wandb_writer,
    print_rank_0,
    print_rank_last,
)
from megac.training.config import (
    PretrainConfigContainer,
    parse_and_validate_args,
    pretrain_cfg_container_from_args,
    set_startup_timestamps,
)
from megac.training.pretraining import ModelType, Result, pretrain
from megac.training.progress import History
from megac.training.trainer import get_model

__all__ = [
    "History",
    "ModelType",
    "PretrainConfigContainer",
    "Result",
    "get_args",
    "get_current_global_batch_size",
    "get_model",
    "get_num_microbatches",
    "get_tensorboard_writer",
    "get_timers",
    "get_tokenizer",
    "get_wandb_writer",
    "parse_and_validate_args",
    "pretrain",
    "pretrain_cfg_container_from_args",
    "print_rank_0",
    "print_rank_last",
    "set_startup_timestamps",
]
