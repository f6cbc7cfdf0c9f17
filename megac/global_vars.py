"""What a training script reaches through `get_args` and its kin. `pretrain` fills it, and empties it on leaving."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megac import mpu
from megac.errors import InputError

_current: dict[str, Any] = {}


@contextmanager
def temporarily_set(**values: Any) -> Iterator[None]:
    """Sets `args`, `tokenizer`, `timers` and so on for the time being."""
    outside = dict(_current)
    _current.update(values)
    try:
        yield
    finally:
        _current.clear()
        _current.update(outside)


def _get(name: str) -> Any:
    if name not in _current:
        raise RuntimeError(f"get_{name}() works only while pretrain runs; elsewhere, build a model from a config")
    return _current[name]


def current_args() -> Namespace | None:
    return _current.get("args")


def get_args() -> Namespace:
    return _get("args")


def get_tokenizer() -> Any:
    if (tokenizer := _get("tokenizer")) is None:
        raise InputError("this job needs a tokenizer: give its files, or for bare ids --tokenizer-type NullTokenizer")
    return tokenizer


def get_timers() -> Any:
    return _get("timers")


def get_tensorboard_writer() -> Any:
    return _current.get("tensorboard_writer")


def get_current_global_batch_size() -> int:
    return get_args().current_global_batch_size


def get_num_microbatches() -> int:
    args = get_args()
    return args.current_global_batch_size // (args.micro_batch_size * args.data_parallel_size)


def print_rank_0(*message: object) -> None:
    if mpu.get_world_group().rank == 0:
        print(*message, flush=True)


def print_rank_last(*message: object) -> None:
    if mpu.get_world_group().is_last:
        print(*message, flush=True)
