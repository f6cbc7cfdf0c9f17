"""What a script prepares before it calls `pretrain`: the parsed flags and the config container."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeAlias

from megac import global_vars, mpu
from megac.errors import InputError, reported
from megac.flags import build_parser, parse_args
from megac.model import ModelConfig
from megac.model.builders import BuildConfig
from megac.model.layer_spec import mtp_symbols
from megac.model.placement import current_placement
from megac.nn import Module
from megac.training.trainer import ModelProvider, get_model

ExtraArgsProvider: TypeAlias = Callable[[ArgumentParser], ArgumentParser | None]
EmbeddingRanks: TypeAlias = Callable[[list[int]], Sequence[int]]

# Megatron's scripts read these attributes, of flags that megac does not have. Each feature is off.
_OFF = (
    *("allow_ambiguous_pad_tokens", "check_for_spiky_loss", "dataloader_defer_npy_index_mmap"),
    *("dataloader_fast_cache_load", "heterogeneous_layers_config_path", "hybrid_context_parallel", "logits_load_dir"),
    *("object_storage_cache_path", "per_dataset_sequences_path"),
)


def parse_job_args(
    argv: Sequence[Any] | str | None,
    extra_args_provider: ExtraArgsProvider | None,
    args_defaults: Mapping[str, Any] | None,
) -> Namespace:
    args = parse_args(argv, extra_args_provider, args_defaults)
    for name in _OFF:
        vars(args).setdefault(name, None)
    args.is_from_command_line = argv is None
    return args


def parse_and_validate_args(
    extra_args_provider: ExtraArgsProvider | None = None,
    ignore_unknown_args: bool = False,
    args_defaults: Mapping[str, Any] | None = None,
    *,
    argv: Sequence[Any] | str | None = None,
) -> Namespace:
    """Returns `args`, which `get_args` gives too from now until `pretrain` returns.

    Without `argv` the flags come from the command line, and bad input ends the process with one message.
    """
    if ignore_unknown_args:
        raise ValueError("megac does not ignore unknown flags: add the script's own with extra_args_provider")
    with reported() if argv is None else nullcontext():
        args = parse_job_args(argv, extra_args_provider, args_defaults)
    names = {flag.action.dest for flag in build_parser().flags.values()} | {"data_parallel_size", *_OFF}
    parsed = {name: copy(value) for name, value in vars(args).items() if name in names}
    global_vars.set_before_job(args=args, tokenizer=args.tokenizer, parsed_settings=parsed)
    return args


@dataclass(slots=True)
class PretrainConfigContainer:
    """The first argument of `pretrain`. Without a `model`, `pretrain` needs a model provider."""

    args: Namespace
    model: BuildConfig | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"megac's config container has no {name!r}: set its flags, or pass args_defaults")


def pretrain_cfg_container_from_args(args: Namespace, model_cfg: BuildConfig | None = None) -> PretrainConfigContainer:
    return PretrainConfigContainer(args, model_cfg)


def set_startup_timestamps(**timestamps: float | None) -> None:
    """Takes moments of the start-up, such as program_start=time.time(). `pretrain` logs the seconds since each."""
    global_vars.set_before_job(startup_timestamps={name: x for name, x in timestamps.items() if x is not None})


def print_startup_times() -> None:
    if timestamps := global_vars.take("startup_timestamps"):
        since = (f"{time.time() - moment:.1f} s since {name.replace('_', ' ')}" for name, moment in timestamps.items())
        global_vars.print_rank_0(f"> start-up: {', '.join(since)}")


def start_job(container: PretrainConfigContainer) -> Namespace:
    """Takes back what `parse_and_validate_args` set. Returns the args, with the config of the container's model."""
    args, parsed = container.args, global_vars.take("parsed_settings") or {}
    if parsed:
        global_vars.take("args")
        global_vars.take("tokenizer")
    if changed := [name for name, value in parsed.items() if getattr(args, name) != value]:
        raise InputError(
            f"the script changes args.{changed[0]} after the flags were checked and other settings derived from them; "
            "pass the flag or args_defaults, or change the model's configuration"
        )
    if container.model:
        args.model_config = container.model.model_config()
        args.padded_vocab_size = args.model_config.vocab_size_with_padding(args.tensor_model_parallel_size)
    return args


def build_chunks(config: BuildConfig | None, model_provider: ModelProvider | None) -> list[Module]:
    if model_provider and not config:
        return get_model(model_provider)
    if model_provider or not config:
        raise TypeError("pretrain needs either a model in its config container or a model_provider, and not both")
    chunks = get_model(partial(config.get_builder_cls()(config).build_model, None))
    for hook in (*config.pre_wrap_hooks, *config.post_wrap_hooks):
        chunks = hook(chunks) or chunks
    return chunks


def check_embedding_ranks(get_embedding_ranks: EmbeddingRanks, config: ModelConfig) -> None:
    """megac finds the copies of the embedding by itself. A script that expects others would train something else."""
    ranks = list(mpu.get_pipeline_model_parallel_group().ranks)
    holders = {ranks[0]} | (set() if config.untie_embeddings_and_output_weights else {ranks[-1]})
    holders |= {ranks[current_placement(config)[0].mtp_stage % len(ranks)]} if mtp_symbols(config) else set()
    if not holders <= set(given := get_embedding_ranks(ranks)) <= {*holders, ranks[-1]}:
        raise InputError(f"get_embedding_ranks returns {given}, but the embedding is on the ranks {sorted(holders)}")
