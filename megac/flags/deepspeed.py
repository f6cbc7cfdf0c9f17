"""The --deepspeed_config file, read into the flags that mean the same."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from megac.core.textfiles import parse_json, read_text
from megac.errors import InputError
from megac.flags.types import flag_name, nonneg_float, nonneg_int, pos_float, pos_int
from megac.optim.schedules import GrowingLength, SteppedLength

# These tune DeepSpeed's speed, memory or logs.
_WITHOUT_EFFECT = """
    steps_per_print wall_clock_breakdown dump_state memory_breakdown prescale_gradients gradient_predivide_factor
    zero_allow_untested_optimizer activation_checkpointing.* flops_profiler.* tensorboard.* wandb.* csv_monitor.*
    comms_logger.* zero_optimization.allgather_* zero_optimization.reduce_* zero_optimization.overlap_comm
    zero_optimization.contiguous_gradients zero_optimization.round_robin_gradients zero_optimization.stage3_*
    zero_optimization.sub_group_size"""
# A section that says this is left out whole.
_SWITCHED_OFF = ({"enabled": False}, {"device": "none"})
_LOSS_SCALING = {"loss_scale_window": pos_float, "hysteresis": pos_int, "min_loss_scale": pos_float}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise InputError(f"the key {key} is repeated")
        entries[key] = value
    return entries


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Values by dotted key. "auto" leaves a value to the flags."""
    for key, value in section.items():
        name = "bf16" if prefix + key == "bfloat16" else prefix + key
        if not isinstance(value, dict):
            yield from [] if value in ("auto", None) else [(name, value)]
        elif not any(off.items() <= value.items() for off in _SWITCHED_OFF):
            yield from _flattened(value, f"{name}.")
        elif name in ("fp16", "bf16"):
            yield f"{name}.enabled", False


def _switch(text: str) -> bool:
    if text not in ("true", "false"):
        raise ArgumentTypeError(f"got {text}, expected true or false")
    return text == "true"


def _one_of(*choices: object) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if (value := json.loads(text)) not in choices:
            raise ArgumentTypeError(f"got {text}, expected one of {', '.join(map(json.dumps, choices))}")
        return value

    return read


def _sizes(text: str) -> tuple[int, ...]:
    if not isinstance(values := json.loads(text), list):
        raise ArgumentTypeError(f"got {text}, expected a list")
    return tuple(pos_int(json.dumps(value)) for value in values)


class _File:
    """Each key is taken out as it is understood, so those that remain are not implemented."""

    def __init__(self, entries: dict[str, Any], args: Namespace) -> None:
        self.entries, self.args = entries, args

    def take(self, key: str, kind: Callable[[str], Any]) -> Any:
        if key not in self.entries:
            return None
        value = self.entries.pop(key)
        try:
            return kind(json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value))
        except ArgumentTypeError as error:
            raise InputError(f"{key}: {error}") from None

    def need(self, key: str, kind: Callable[[str], Any]) -> Any:
        if (value := self.take(key, kind)) is None:
            raise InputError(f"{key} is missing")
        return value

    def settle(self, attribute: str, value: Any, key: str) -> None:
        if value is None:
            return
        if attribute in self.args.given and (typed := getattr(self.args, attribute)) != value:
            said = flag_name(attribute) if typed is True else f"{flag_name(attribute)} {typed}"
            raise InputError(f"{key} gives {json.dumps(value)}, which disagrees with {said}")
        setattr(self.args, attribute, value)

    def copy(self, key: str, kind: Callable[[str], Any], attribute: str) -> None:
        self.settle(attribute, self.take(key, kind), key)


def _batches(file: _File, args: Namespace) -> None:
    """Any two of the three sizes give the third."""
    file.copy("train_micro_batch_size_per_gpu", pos_int, "micro_batch_size")
    file.copy("train_batch_size", pos_int, "global_batch_size")
    if (steps := file.take("gradient_accumulation_steps", pos_int)) is None:
        return
    micro_batches = steps * args.data_parallel_size
    args.micro_batch_size = args.micro_batch_size or (args.global_batch_size or 0) // micro_batches or None
    product = (args.micro_batch_size or 0) * micro_batches
    if args.global_batch_size not in (None, product):
        raise InputError(
            f"gradient_accumulation_steps {steps} times {args.data_parallel_size} data-parallel ranks times the "
            f"micro-batch size is not the global batch size, {args.global_batch_size}"
        )
    args.global_batch_size = product or None


def _precision(file: _File, args: Namespace) -> None:
    for name in ("fp16", "bf16"):
        file.copy(f"{name}.enabled", _switch, name)
    if args.fp16 and args.bf16:
        raise InputError("fp16 and bf16 are both enabled, here or by the flags")
    file.copy("fp16.loss_scale", nonneg_float, "loss_scale")
    args.loss_scale = args.loss_scale or None
    if (power := file.take("fp16.initial_scale_power", nonneg_int)) is not None:
        if power > 64:
            raise InputError(f"fp16.initial_scale_power is {power}, expected at most 64")
        file.settle("initial_loss_scale", 2.0**power, "fp16.initial_scale_power")
    for name, kind in _LOSS_SCALING.items():
        file.copy(f"fp16.{name}", kind, name)


def _curriculum(file: _File) -> Callable[[int], int]:
    def need(key: str, kind: Callable[[str], Any]) -> Any:
        return file.need(f"curriculum_learning.{key}", kind)

    need("enabled", _switch)
    need("curriculum_type", _one_of("seqlen"))
    shortest, longest = need("min_difficulty", pos_int), need("max_difficulty", pos_int)
    shape = need("schedule_type", _one_of("fixed_linear", "fixed_root", "fixed_discrete"))
    if shape == "fixed_discrete":
        lengths, ends = need("schedule_config.difficulty", _sizes), need("schedule_config.max_step", _sizes)
        if len(lengths) != len(ends) + 1 or list(ends) != sorted(ends):
            raise InputError("curriculum_learning needs max_step in rising order, and one more difficulty than those")
        return SteppedLength(lengths, ends)
    steps, unit = (
        need("schedule_config.total_curriculum_step", pos_int),
        need("schedule_config.difficulty_step", pos_int),
    )
    if not unit <= shortest <= longest:
        raise InputError("curriculum_learning needs difficulty_step <= min_difficulty <= max_difficulty")
    root = need("schedule_config.root_degree", pos_int) if shape == "fixed_root" else 1
    return GrowingLength(shortest, longest, steps, unit, root)


def _apply(file: _File, args: Namespace) -> None:
    _batches(file, args)
    _precision(file, args)
    file.copy("gradient_clipping", nonneg_float, "clip_grad")
    file.copy("zero_optimization.stage", _one_of(0, 1, 2, 3), "zero_stage")
    if any(key.startswith("curriculum_learning.") for key in file.entries):
        schedule = _curriculum(file)
        args.curriculum_learning, args.curriculum_schedule = True, schedule
        args.curriculum_length = lambda step: min(schedule(step), args.seq_length)
    for key in file.entries:
        if not any(fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT.split()):
            hint = "; give it as flags" if key.startswith(("optimizer.", "scheduler.")) else ""
            raise InputError(f"{key} is not a key that megac implements{hint}")
        args.ignored_flags.append(f"{key} (in --deepspeed_config)")


def apply_config(args: Namespace) -> None:
    """A flag that is typed must agree with the file. One that the file leaves out keeps its meaning."""
    text = read_text(path := args.deepspeed_config)
    parse_json(text, path)  # for its messages
    try:
        _apply(_File(dict(_flattened(json.loads(text, object_pairs_hook=_without_repeats))), args), args)
    except InputError as error:
        raise InputError(f"--deepspeed_config {path}: {error}") from None
