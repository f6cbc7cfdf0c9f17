"""The globals behind `get_args`, `get_timers` and the other getters. `pretrain` sets them until it returns."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megac import mpu
from megac.errors import InputError

_globals: dict[str, Any] = {}


@contextmanager
def temporarily_set(**values: Any) -> Iterator[None]:
    """Sets what the getters return, such as `args` or `tensorboard_writer`, within a block."""
    previous = dict(_globals)
    _globals.update(values)
    try:
        yield
    finally:
        _globals.clear()
        _globals.update(previous)


def set_before_job(**values: Any) -> None:
    """Sets what a script prepares before it calls `pretrain`, which takes it back."""
    _globals.update(values)


def take(name: str) -> Any:
    return _globals.pop(name, None)


def _get(name: str) -> Any:
    if name not in _globals:
        raise RuntimeError(f"get_{name}() works only while pretrain runs; elsewhere, build a model from a config")
    return _globals[name]


def current_args() -> Namespace | None:
    return _globals.get("args")


def current_trainer() -> Any:
    """The Trainer of the running job, or None."""
    return _globals.get("trainer")


def current_step_callback() -> Any:
    """The StepCallback that `pretrain` gives its Trainer, or None."""
    return _globals.get("step_callback")


def get_args() -> Namespace:
    return _get("args")


def get_tokenizer() -> Any:
    if (tokenizer := _get("tokenizer")) is None:
        raise InputError("this job needs a tokenizer: give its files, or for bare ids --tokenizer-type NullTokenizer")
    return tokenizer


def get_timers() -> Any:
    return _get("timers")


def get_tensorboard_writer() -> Any:
    return _globals.get("tensorboard_writer")


def get_wandb_writer() -> Any:
    return _globals.get("wandb_writer")


def _get_trainer() -> Any:
    if (trainer := current_trainer()) is None:
        raise RuntimeError("the current batch size is known only while pretrain runs, once it has built the model")
    return trainer


def get_current_global_batch_size() -> int:
    return _get_trainer().global_batch_size


def get_num_microbatches() -> int:
    return _get_trainer().num_micro_batches


def print_rank_0(*message: object) -> None:
    if mpu.get_world_group().rank == 0:
        print(*message, flush=True)


def print_rank_last(*message: object) -> None:
    if mpu.get_world_group().is_last:
        print(*message, flush=True)
