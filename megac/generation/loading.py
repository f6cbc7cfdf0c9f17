"""Loads the model of `megac generate`, `serve` or `eval` on all ranks: from a checkpoint, or from Megatron's flags."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence

from megac import checkpoint, launch_env, mpu
from megac.core.devices import set_device
from megac.core.dtypes import bfloat16, float16, float32
from megac.core.random import manual_seed
from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.flags import parse_args
from megac.flags.types import pos_float
from megac.generation.generation_config import GenerationConfig, keep_only_special_tokens, token_ids
from megac.global_vars import print_rank_0
from megac.model import LanguageModel, merge_lora
from megac.model.models import build_model
from megac.tokenizer import NullTokenizer, read_chat_template
from megac.tokenizer.base import GENERATION_CONFIG_FILE

# Megatron's scripts pass these to its server. They have no effect here, where each request has its own sampling params.
_IGNORED_FLAGS = (
    *("temperature", "top_p", "top_k", "out-seq-length"),
    *("inference-batch-times-seqlen-threshold", "inference-max-seq-length"),
)
_FLAG_DEFAULTS = {"tokenizer_type": "GPT2BPETokenizer", "seq_length": 1, "micro_batch_size": 1}


def add_model_flags(parser: ArgumentParser, needs_checkpoint: bool = True, generates: bool = True) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--load", required=needs_checkpoint, metavar="DIR", help="a checkpoint")
    add("--ckpt-step", type=int, metavar="N", help="the iteration to load, if not the latest")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes a GPU if there is one")
    tensor = "default: the world size / the pipeline size" if generates else "further ranks share the data; default: 1"
    add("--tensor-model-parallel-size", type=int, metavar="N", help=tensor)
    add("--pipeline-model-parallel-size", type=int, default=1, metavar="N", help="the number of pipeline stages")
    add("--distributed-timeout-minutes", type=pos_float, default=10, metavar="X", help="the timeout of collectives")
    if generates:
        no_config = "of an imported model's generation_config.json, use only the tokens that start and end a text"
        add("--no-generation-config", action="store_true", help=no_config)
        impls = ["none", "local", "transformer_engine", "full_iteration"]
        add("--cuda-graph-impl", choices=impls, default="local", help="none: a GPU decodes without CUDA graphs")
        add("--chat-template", metavar="FILE", help="a Jinja file, or the word basic, in place of the tokenizer's own")
    else:
        parser.set_defaults(no_generation_config=True, chat_template=None)
    precision = group.add_mutually_exclusive_group()
    for flag, dtype in {"--fp32": float32, "--bf16": bfloat16, "--fp16": float16}.items():
        precision.add_argument(
            flag, dest="dtype", action="store_const", const=dtype, help="instead of the checkpoint's dtype"
        )


def _initialize_parallel(args: Namespace, generates: bool = True) -> None:
    """To generate, all ranks together hold one copy of the model. Evaluation has data parallelism too."""
    ranks, stages, tensor = launch_env.size(), args.pipeline_model_parallel_size, args.tensor_model_parallel_size
    if tensor is None:
        tensor = max(ranks // max(stages, 1), 1) if generates else 1
    if min(stages, tensor) < 1 or ranks % (tensor * stages) or (generates and tensor * stages != ranks):
        raise InputError(
            f"--tensor-model-parallel-size {tensor} times --pipeline-model-parallel-size {stages} must "
            f"{'be' if generates else 'divide'} the number of ranks, which is {ranks}; start more with `megac launch`"
        )
    set_device(args.device)
    mpu.initialize_model_parallel(tensor, stages, timeout_minutes=args.distributed_timeout_minutes)


def load_model(args: Namespace, generates: bool = True) -> LanguageModel:
    """Loads this rank's part of the checkpoint that --load names. Every rank must call."""
    _initialize_parallel(args, generates)
    model = merge_lora(checkpoint.load(args.load, args.ckpt_step, dtype=args.dtype))
    _apply_generation_config(model, checkpoint.find(args.load, args.ckpt_step), args)
    _apply_chat_template(model, args)
    return model


def trained_length(model: LanguageModel, args: Namespace) -> int | None:
    """The --seq-length that a model was trained with, if it has RoPE and no --max-position-embeddings. It runs on
    longer texts, but predicts them badly."""
    if not model.config.has_rope or model.config.max_position_embeddings:
        return None
    source = checkpoint.find(args.load, args.ckpt_step)
    return get_field(source.state, "seq_length", int, source.folder, None)


class _ImportedIdsTokenizer(NullTokenizer):
    """Stands in for the tokenizer of an imported model that has none. Only its eos_token_id ends a text."""

    @property
    def end_tokens(self) -> list[int]:
        named = token_ids(self.imported[GENERATION_CONFIG_FILE], "eos_token_id", GENERATION_CONFIG_FILE)
        return [token for token in named if 0 <= token < self.vocab_size]


def _apply_generation_config(model: LanguageModel, source: checkpoint.Checkpoint, args: Namespace) -> None:
    """Attaches an imported model's generation_config.json to the tokenizer, where GenerationConfig finds it."""
    if source.imported.get(GENERATION_CONFIG_FILE):
        model.tokenizer = model.tokenizer or _ImportedIdsTokenizer(model.config.vocab_size)
        model.tokenizer.imported = source.imported
        if args.no_generation_config:
            keep_only_special_tokens(model.tokenizer)
        GenerationConfig(model.tokenizer).request_settings(())  # raises for a bad setting now, and on every rank


def _apply_chat_template(model: LanguageModel, args: Namespace) -> None:
    if args.chat_template is not None:
        if model.tokenizer is None:
            raise InputError("--chat-template needs a model with a tokenizer")
        model.tokenizer.set_chat_template(read_chat_template(args.chat_template))
        model.tokenizer.chat_template()  # refuses a tokenizer that cannot use one


def _add_ignored_flags(parser: ArgumentParser) -> None:
    for name in _IGNORED_FLAGS:
        parser.add_argument(f"--{name}", help=SUPPRESS)


def _parse_megatron_flags(args: Namespace, flags: Sequence[str]) -> Namespace:
    """Without --hidden-size among the flags, the architecture is the checkpoint's."""
    argv = [*flags, "--tensor-model-parallel-size", mpu.get_tensor_model_parallel_world_size()]
    argv += ["--pipeline-model-parallel-size", args.pipeline_model_parallel_size]
    argv += ["--load", args.load] * (args.load is not None)
    argv += ["--ckpt-step", args.ckpt_step] * (args.ckpt_step is not None)
    has_size = any(flag.partition("=")[0] == "--hidden-size" for flag in flags)
    if args.load is None and not has_size:
        raise InputError("--load must be given, or else Megatron's flags for a model with random weights")
    return parse_args(argv + ["--use-checkpoint-args"] * (not has_size), _add_ignored_flags, _FLAG_DEFAULTS)


def model_from_flags(args: Namespace, flags: Sequence[str]) -> LanguageModel:
    """Builds the model that Megatron's `flags` describe, which may be a whole training job's. `args` holds the flags
    of `add_model_flags`. Every rank must call."""
    _initialize_parallel(args)
    source = None if args.load is None else checkpoint.find(args.load, args.ckpt_step)
    if source:
        source.built_in_config()  # refuses a model with layers of the user's own
    megatron_args = _parse_megatron_flags(args, flags)
    unused = [f"--{name}" for name in _IGNORED_FLAGS if getattr(megatron_args, name.replace("-", "_")) is not None]
    if ignored := [*megatron_args.ignored_flags, *unused]:
        print_rank_0(f"> these flags have no effect in megac: {', '.join(ignored)}")
    manual_seed(megatron_args.seed)
    dtype = args.dtype or (source.model_config().params_dtype if source else float32)
    model = build_model(
        megatron_args.model_config, mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage(), params_dtype=dtype
    )
    model.tokenizer = megatron_args.tokenizer or (source.tokenizer() if source else None)
    if source:
        source.load_weights(model, finetune=megatron_args.finetune)
        _apply_generation_config(model, source, args)
    else:
        print_rank_0("WARNING: without --load, the weights are random")
    _apply_chat_template(model, args)
    return merge_lora(model).eval()
