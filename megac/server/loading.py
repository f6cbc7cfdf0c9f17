"""A model from Megatron's flags, which may hold a whole training job's."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence

from megac import checkpoint, mpu
from megac.checkpoint.metadata import build_model
from megac.core.dtypes import float32
from megac.core.random import manual_seed
from megac.errors import InputError
from megac.flags import parse_args
from megac.generation.loading import join_ranks, take_imported
from megac.global_vars import print_rank_0
from megac.model import LanguageModel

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
