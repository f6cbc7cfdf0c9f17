"""From a command's flags to a loaded model, on all the ranks that the launcher started."""

from argparse import ArgumentParser, Namespace

from megac import checkpoint, launch_env, mpu
from megac.core.devices import set_device
from megac.core.dtypes import bfloat16, float16, float32
from megac.errors import InputError
from megac.flags.types import pos_float
from megac.generation.defaults import Defaults, token_ids, without_settings
from megac.model import LanguageModel
from megac.tokenizer import NullTokenizer
from megac.tokenizer.base import GENERATION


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
        named = token_ids(self.imported[GENERATION], "eos_token_id", GENERATION)
        return [token for token in named if 0 <= token < self.vocab_size]


def take_imported(model: LanguageModel, source: checkpoint.Checkpoint, args: Namespace) -> None:
    """The generation settings go with the tokenizer."""
    if source.imported.get(GENERATION):
        model.tokenizer = model.tokenizer or _Ids(model.config.vocab_size)
        model.tokenizer.imported = source.imported
        if args.no_generation_config:
            without_settings(model.tokenizer)
        Defaults(model.tokenizer).settings(())  # so that every rank refuses a setting, and at once
