"""Reads the --deepspeed_config file into the equivalent flags."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any

from msgspec import Meta

from megac.core.textfiles import parse_json, read_text
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.flags.types import flag_name
from megac.optim.schedules import ContinuousCurriculum, DiscreteCurriculum

# These keys only tune DeepSpeed's speed, memory or logs.
_IGNORED_KEYS = """
    steps_per_print wall_clock_breakdown dump_state memory_breakdown prescale_gradients gradient_predivide_factor
    zero_allow_untested_optimizer activation_checkpointing.* flops_profiler.* tensorboard.* wandb.* csv_monitor.*
    comms_logger.* zero_optimization.allgather_* zero_optimization.reduce_* zero_optimization.overlap_comm
    zero_optimization.contiguous_gradients zero_optimization.round_robin_gradients zero_optimization.stage3_*
    zero_optimization.sub_group_size"""
# A section that contains one of these entries is skipped.
_DISABLED = ({"enabled": False}, {"device": "none"})

PosInt = Annotated[int, Meta(gt=0, lt=2**31)]
PosFloat = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NonnegFloat = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


def apply_config(args: Namespace) -> None:
    """Sets the attributes that the file gives. A flag that is also on the command line must agree with the file."""
    text = read_text(path := args.deepspeed_config)
    parse_json(text, path)  # Reports a syntax error with its line and column.
    try:
        sections = json.loads(text, object_pairs_hook=_refuse_duplicates, parse_float=_int_if_whole)
        config = _Config(dict(_flatten(sections)), args)
        _apply_batch_sizes(config, args)
        _apply_precision(config, args)
        config.apply("gradient_clipping", NonnegFloat, "clip_grad")
        config.apply("zero_optimization.stage", Annotated[int, Meta(ge=0, le=3)], "zero_stage")
        if any(key.startswith("curriculum_learning.") for key in config.entries):
            schedule = _read_curriculum(config)
            args.curriculum_learning, args.curriculum_schedule = True, schedule
            args.curriculum_length = lambda step: min(schedule(step), args.seq_length)
        for key in config.entries:
            if not any(fnmatchcase(key, pattern) for pattern in _IGNORED_KEYS.split()):
                hint = "; give it as flags" if key.startswith(("optimizer.", "scheduler.")) else ""
                raise InputError(f"{key} is not a key that megac implements{hint}")
            args.ignored_flags.append(f"{key} (in --deepspeed_config)")
    except InputError as error:
        raise InputError(f"--deepspeed_config {path}: {error}") from None


def _int_if_whole(text: str) -> int | float:
    """Lets 1e3 or 4.0 stand for an integer."""
    return int(value) if (value := float(text)).is_integer() else value


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise InputError(f"the key {key} is repeated")
        entries[key] = value
    return entries


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values by dotted key. A value of "auto" is left to the flags."""
    for key, value in section.items():
        name = "bf16" if prefix + key == "bfloat16" else prefix + key
        if not isinstance(value, dict):
            yield from [] if value in ("auto", None) else [(name, value)]
        elif not any(disabled.items() <= value.items() for disabled in _DISABLED):
            yield from _flatten(value, f"{name}.")
        elif name in ("fp16", "bf16"):
            yield f"{name}.enabled", False


class _Config:
    """The flattened file. Each key is removed as it is read, so the keys that remain are not implemented."""

    def __init__(self, entries: dict[str, Any], args: Namespace) -> None:
        self.entries, self.args = entries, args

    def pop(self, key: str, expected: Any) -> Any:
        """Returns the value as the type `expected`, or None."""
        if key not in self.entries:
            return None
        return convert(self.entries.pop(key), expected, key)

    def set(self, attribute: str, value: Any, key: str) -> None:
        if attribute in self.args.given and (given := getattr(self.args, attribute)) != value:
            flag = flag_name(attribute) if given is True else f"{flag_name(attribute)} {given}"
            raise InputError(f"{key} gives {json.dumps(value)}, which disagrees with {flag}")
        setattr(self.args, attribute, value)

    def apply(self, key: str, expected: Any, attribute: str) -> None:
        if (value := self.pop(key, expected)) is not None:
            self.set(attribute, value, key)


def _apply_batch_sizes(config: _Config, args: Namespace) -> None:
    """Any two of the micro-batch size, the global batch size and the accumulation steps determine the third."""
    config.apply("train_micro_batch_size_per_gpu", PosInt, "micro_batch_size")
    config.apply("train_batch_size", PosInt, "global_batch_size")
    if (steps := config.pop("gradient_accumulation_steps", PosInt)) is None:
        return
    micro_batches = steps * args.data_parallel_size
    args.micro_batch_size = args.micro_batch_size or (args.global_batch_size or 0) // micro_batches or None
    global_batch_size = (args.micro_batch_size or 0) * micro_batches
    if args.global_batch_size not in (None, global_batch_size):
        raise InputError(
            f"gradient_accumulation_steps {steps} times {args.data_parallel_size} data-parallel ranks times the "
            f"micro-batch size is not the global batch size, {args.global_batch_size}"
        )
    args.global_batch_size = global_batch_size or None


def _apply_precision(config: _Config, args: Namespace) -> None:
    for name in ("fp16", "bf16"):
        config.apply(f"{name}.enabled", bool, name)
    if args.fp16 and args.bf16:
        raise InputError("fp16 and bf16 are both enabled, here or by the flags")
    config.apply("fp16.loss_scale", NonnegFloat, "loss_scale")
    args.loss_scale = args.loss_scale or None  # 0 means dynamic loss scaling.
    if (power := config.pop("fp16.initial_scale_power", Annotated[int, Meta(ge=0, le=64)])) is not None:
        config.set("initial_loss_scale", 2.0**power, "fp16.initial_scale_power")
    for name, expected in (("loss_scale_window", PosFloat), ("hysteresis", PosInt), ("min_loss_scale", PosFloat)):
        config.apply(f"fp16.{name}", expected, name)


def _read_curriculum(config: _Config) -> Callable[[int], int]:
    def required(name: str, expected: Any, *choices: str) -> Any:
        if (value := config.pop(key := f"curriculum_learning.{name}", expected)) is None:
            raise InputError(f"{key} is missing")
        if choices and value not in choices:
            raise InputError(f"{key} is {value!r:.80}, expected one of {', '.join(choices)}")
        return value

    required("enabled", bool)
    required("curriculum_type", str, "seqlen")
    shortest, longest = required("min_difficulty", PosInt), required("max_difficulty", PosInt)
    schedule_type = required("schedule_type", str, "fixed_linear", "fixed_root", "fixed_discrete")
    if schedule_type == "fixed_discrete":
        lengths = required("schedule_config.difficulty", tuple[PosInt, ...])
        last_steps = required("schedule_config.max_step", tuple[PosInt, ...])
        if len(lengths) != len(last_steps) + 1 or list(last_steps) != sorted(last_steps):
            raise InputError("curriculum_learning needs max_step in rising order, and one more difficulty than those")
        return DiscreteCurriculum(lengths, last_steps)
    steps = required("schedule_config.total_curriculum_step", PosInt)
    multiple = required("schedule_config.difficulty_step", PosInt)
    if not multiple <= shortest <= longest:
        raise InputError("curriculum_learning needs difficulty_step <= min_difficulty <= max_difficulty")
    root = required("schedule_config.root_degree", PosInt) if schedule_type == "fixed_root" else 1
    return ContinuousCurriculum(shortest, longest, steps, multiple, root)
