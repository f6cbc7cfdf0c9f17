"""From a command's flags to a loaded model, on all the ranks that the launcher started.

A model from Megatron's flags, which may hold a whole training job's.
"""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence

from megac import checkpoint, launch_env, mpu
from megac.core.devices import set_device
from megac.core.dtypes import bfloat16, float16, float32
from megac.core.random import manual_seed
from megac.errors import InputError
from megac.flags import parse_args
from megac.flags.types import pos_float
from megac.generation.generation_config import GenerationConfig, token_ids, without_settings
from megac.global_vars import print_rank_0
from megac.model import LanguageModel
from megac.model.models import build_model
from megac.tokenizer import NullTokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE


def add_model_flags(parser: ArgumentParser, needs_checkpoint: bool = True) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--load", required=needs_checkpoint, metavar="DIR", help="a checkpoint")
    add("--ckpt-step", type=int, metavar="N", help="the iteration to load, if not the latest")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes the GPU if one opens")
    add("--tensor-model-parallel-size", type=int, metavar="N", help="by default, the ranks that the pipeline leaves")
    add("--pipeline-model-parallel-size", type=int, default=1, metavar="N", help="the number of stages")
    add("--distributed-timeout-minutes", type=pos_float, default=10, metavar="X", help="give up on a silent rank")
    plain = "of an imported model's generation_config.json, use only the tokens that start and end a text"
    add("--no-generation-config", action="store_true", help=plain)
    precision = group.add_mutually_exclusive_group()
    for flag, dtype in {"--fp32": float32, "--bf16": bfloat16, "--fp16": float16}.items():
        precision.add_argument(
            flag, dest="dtype", action="store_const", const=dtype, help="instead of the checkpoint's type"
        )


def join_ranks(args: Namespace) -> None:
    """Lays all the ranks out for one model."""
    ranks, stages, tensor = launch_env.size(), args.pipeline_model_parallel_size, args.tensor_model_parallel_size
    if tensor is None:
        tensor = max(ranks // max(stages, 1), 1)
    if stages < 1 or tensor * stages != ranks:
        raise InputError(
            f"--tensor-model-parallel-size {tensor} times --pipeline-model-parallel-size {stages} must be the number "
            f"of ranks, which is {ranks}; start more with `megac launch`"
        )
    set_device(args.device)
    mpu.initialize_model_parallel(tensor, stages, timeout_minutes=args.distributed_timeout_minutes)


def open_model(args: Namespace) -> LanguageModel:
    """Every rank must call, and holds a part of the one model."""
    join_ranks(args)
    model = checkpoint.load(args.load, args.ckpt_step, dtype=args.dtype)
    take_imported(model, checkpoint.find(args.load, args.ckpt_step), args)
    return model


class _Ids(NullTokenizer):
    """For an imported model without a tokenizer. Only the tokens that it names end a text."""

    @property
    def end_tokens(self) -> list[int]:
        named = token_ids(self.imported[GENERATION_CONFIG_FILE], "eos_token_id", GENERATION_CONFIG_FILE)
        return [token for token in named if 0 <= token < self.vocab_size]


def take_imported(model: LanguageModel, source: checkpoint.Checkpoint, args: Namespace) -> None:
    """The generation settings go with the tokenizer."""
    if source.imported.get(GENERATION_CONFIG_FILE):
        model.tokenizer = model.tokenizer or _Ids(model.config.vocab_size)
        model.tokenizer.imported = source.imported
        if args.no_generation_config:
            without_settings(model.tokenizer)
        GenerationConfig(model.tokenizer).settings(())  # so that every rank refuses a setting, and at once


# In Megatron's scripts for its server. Each request brings its own settings.
_IDLE = "temperature top_p top_k out-seq-length inference-batch-times-seqlen-threshold inference-max-seq-length"
_DEFAULTS = {"tokenizer_type": "GPT2BPETokenizer", "seq_length": 1, "micro_batch_size": 1}


def _add_idle_flags(parser: ArgumentParser) -> None:
    for name in _IDLE.split():
        parser.add_argument(f"--{name}", help=SUPPRESS)


def _job(args: Namespace, flags: Sequence[str]) -> Namespace:
    """Without a size among the flags, the model is the checkpoint's."""
    words = [*flags, "--tensor-model-parallel-size", mpu.get_tensor_model_parallel_world_size()]
    words += ["--pipeline-model-parallel-size", args.pipeline_model_parallel_size]
    words += ["--load", args.load] * (args.load is not None)
    words += ["--ckpt-step", args.ckpt_step] * (args.ckpt_step is not None)
    has_size = any(word.partition("=")[0] == "--hidden-size" for word in flags)
    if args.load is None and not has_size:
        raise InputError("--load must be given, or else Megatron's flags for a model with random weights")
    return parse_args(words + ["--use-checkpoint-args"] * (not has_size), _add_idle_flags, _DEFAULTS)


def model_from_flags(args: Namespace, flags: Sequence[str]) -> LanguageModel:
    """`args` has the flags that every command with a model takes. Every rank must call."""
    join_ranks(args)
    source = None if args.load is None else checkpoint.find(args.load, args.ckpt_step)
    if source:
        source.built_in_config()  # refuses a model with layers of the user's own
    job = _job(args, flags)
    idle = [f"--{name}" for name in _IDLE.split() if getattr(job, name.replace("-", "_")) is not None]
    if ignored := [*job.ignored_flags, *idle]:
        print_rank_0(f"> these flags have no effect in megac: {', '.join(ignored)}")
    manual_seed(job.seed)
    dtype = args.dtype or (source.model_config().params_dtype if source else float32)
    model = build_model(
        job.model_config, mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage(), params_dtype=dtype
    )
    model.tokenizer = job.tokenizer or (source.tokenizer() if source else None)
    if source:
        source.load_weights(model, finetune=job.finetune)
        take_imported(model, source, args)
    else:
        print_rank_0("WARNING: without --load, the weights are random")
    return model.eval()
