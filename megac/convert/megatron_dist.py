"""Reads a Megatron checkpoint in the `torch_dist` format: the model, and the state of the run that trained it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megac.checkpoint import data_flags
from megac.checkpoint.metadata import EMBEDDING, OUTPUT_LAYER
from megac.convert import megatron_optimizer
from megac.convert.architecture import ConfigReader
from megac.convert.megatron_args import checked_content, config_from_args
from megac.convert.megatron_buckets import UnreadableStateError
from megac.convert.megatron_keys import by_name, lazy_tensors
from megac.convert.megatron_names import hybrid_pattern, is_ignored
from megac.convert.torch_dist import Index
from megac.convert.torch_file import reporting_damage
from megac.convert.weights import Run, Weights, describe_parameters
from megac.core.typed_json import Count
from megac.errors import InputError
from megac.optim.schedules import LRSchedule

# What is not imported, by a word in the keys of its objects.
_OBJECTS = {
    "rng_state": "the RNG states; dropout continues with megac's own masks, from --seed and the step",
    "rerun_state_machine": "the state of Megatron's rerun engine",
}


def _schedule(args: ConfigReader, saved: ConfigReader) -> LRSchedule:
    """The scheduler's own values come first, since a run may have taken them from an earlier checkpoint."""

    def samples(name: str) -> int:
        steps = args.get(f"{name}_iters", Count, 0)
        return int(args.get(f"{name}_samples", Count, 0) or steps * args.get("global_batch_size", Count))

    def value(key: str, arg: str, expected: type, default: Any) -> Any:
        return saved.get(key, expected, args.get(arg, expected, default))

    decay = saved.get("lr_decay_steps", Count, samples("lr_decay") or samples("train"))
    fraction, weight_decay = args.get("lr_warmup_fraction", float, None), args.get("weight_decay", float, 0.0)
    incr_style = value("wd_incr_style", "weight_decay_incr_style", str, "constant")
    decoupled_lr = args.get("decoupled_lr", float, None)
    return LRSchedule(
        lr=value("max_lr", "lr", float, 0.0),
        min_lr=value("min_lr", "min_lr", float, 0.0),
        lr_warmup_init=args.get("lr_warmup_init", float, 0.0),
        lr_warmup_samples=saved.get("lr_warmup_steps", float, fraction * decay if fraction else samples("lr_warmup")),
        lr_decay_samples=decay,
        lr_decay_style=value("lr_decay_style", "lr_decay_style", str, "linear"),
        lr_wsd_decay_samples=samples("lr_wsd_decay"),
        lr_wsd_decay_style=args.get("lr_wsd_decay_style", str, "exponential"),
        start_weight_decay=value("start_wd", "start_weight_decay", float, weight_decay),
        end_weight_decay=value("end_wd", "end_weight_decay", float, weight_decay),
        weight_decay_incr_style=incr_style,
        weight_decay_samples=0 if incr_style == "constant" else saved.get("wd_incr_steps", Count, samples("train")),
        decoupled_lr=decoupled_lr,
        decoupled_min_lr=None if decoupled_lr is None else args.get("decoupled_min_lr", float, None),
    )


def _trainer_state(common: ConfigReader, args: ConfigReader) -> dict[str, Any]:
    """Has the keys of `megac.training.checkpointing.trainer_state`."""
    scheduler = ConfigReader(common.get("opt_param_scheduler", dict, {}), common.where)
    counters = {name: args.get(f"{name}_samples", Count, 0) for name in ("consumed_train", "consumed_valid")}
    numbers = {name: args.get(name, Count, 0) for name in ("train_samples", "train_iters", "global_batch_size")}
    return {f"{name}_samples": count for name, count in counters.items()} | {
        "skipped_train_samples": 0,  # Megatron counts those among the consumed samples
        "scheduled_samples": scheduler.get("num_steps", Count, counters["consumed_train"]),
        "schedule": asdict(_schedule(args, scheduler)),
        "data_flags": None if args.record.get("mock_data") else data_flags.describe({**args.record, **numbers}),
        "seq_length": args.get("seq_length", Count, None),
    }


def _other_state(index: Index, args: ConfigReader) -> list[str]:
    found = [text for word, text in _OBJECTS.items() if any(word in key for key in index.objects)]
    if args.record.get("fp8") and args.get("fp8_recipe", str, "delayed") == "delayed":
        found.append("FP8's delayed scales, which the first steps measure again")
    if args.get("dataloader_type", str, "single") == "external":
        found.append("the state of the script's own data loader")
    known = (*_OBJECTS, "_extra_state", "common_state", "optimizer.")
    if others := sorted({key.partition("/")[0] for key in index.objects if not any(word in key for word in known)}):
        found.append(f"the objects {', '.join(others):.200}")
    return found


def read(folder: Path, rope_scaling_factor: float | None, weights_only: bool) -> Weights:
    index = Index(folder)
    content, path = index.common()
    common = ConfigReader(checked_content(content, path), path)
    args = ConfigReader(vars(content["args"]), path)
    keys = [key for key in (*index.tensors, *index.other_dtypes) if not key.startswith(megatron_optimizer.PREFIXES)]
    keys = [key for key in keys if not is_ignored(key)]
    if other := next((key for key in keys if key in index.other_dtypes), None):
        raise InputError(f"{index.path}: {other} is of type {index.other_dtypes[other]}, expected fp32, bf16 or fp16")
    found = by_name({key: index.tensors[key] for key in keys})
    config = config_from_args(args, False, hybrid_pattern(list(found), args), rope_scaling_factor)
    if OUTPUT_LAYER not in (parameters := describe_parameters(config, len(found), folder)):
        found.pop(OUTPUT_LAYER, None)
    tensors = lazy_tensors(parameters, found, folder)
    weights = Weights(replace(config, params_dtype=tensors[EMBEDDING].spec.dtype), tensors)
    iteration = 0 if folder.name == "release" else common.get("iteration", Count | str, 0)
    if weights_only or not (isinstance(iteration, int) and iteration and args.get("consumed_train_samples", Count, 0)):
        return weights  # a converted or released model has no run
    state, left_behind = _trainer_state(common, args), _other_state(index, args)
    run = Run(iteration, state, None, {})
    try:
        if states := megatron_optimizer.read_states(index, args, parameters, found):
            with reporting_damage(path):
                steps, state["loss_scale"] = megatron_optimizer.read_counters(index, common)
            record = {"states": states.names, "steps": iteration if steps is None else steps}
            run = Run(iteration, state, record, states.tensors)
    except UnreadableStateError as reason:
        advice = (
            "Megatron can resume the run and save it with Adam's usual state, and --dist-ckpt-optim-fully-reshardable"
        )
        left_behind.insert(0, f"the optimizer state, since {reason}. {advice}")
    return replace(weights, run=run, left_behind=left_behind)
