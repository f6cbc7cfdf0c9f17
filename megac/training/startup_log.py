"""Which of a model's layers miss the GPU's fastest kernels. The back end knows; a job says so before its first step.

What a job says about itself before its first step.
"""

from argparse import Namespace
from collections.abc import Sequence
from datetime import datetime

from megac import _C, mpu
from megac.checkpoint.description import config_of
from megac.core.devices import why_no_cuda
from megac.global_vars import print_rank_0
from megac.model import ModelConfig
from megac.model.patterns import ATTENTION, MAMBA
from megac.nn import Module


def slow_kernels(config: ModelConfig) -> list[str]:
    """One sentence for each kind of layer that is slow on the default device, with the cause and the cure."""
    kinds, dtype = config.hybrid_layer_pattern or ATTENTION, config.params_dtype
    reasons = [
        ATTENTION in kinds and _C.why_slow_attention(dtype, config.head_size),
        MAMBA in kinds and _C.why_slow_scan(dtype, config.mamba_head_dim, config.mamba_state_dim),
    ]
    return [reason for reason in reasons if reason]


_UNSHOWN = "given", "recipe", "model_config", "tokenizer"


def print_datetime(phase: str) -> None:
    print_rank_0(f"[{phase}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S} ")


def announce_job(args: Namespace, with_flags: bool) -> None:
    if with_flags:
        shown = (item for item in sorted(vars(args).items()) if item[0] not in _UNSHOWN)
        lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in shown if not callable(value)]
        print_rank_0("\n".join([" arguments ".center(59, "-"), *lines, " end of arguments ".center(59, "-")]))
    if args.ignored_flags:
        print_rank_0(f"> these flags have no effect in megac: {', '.join(args.ignored_flags)}")
    if not (args.save or args.skip_train):
        print_rank_0("> no checkpoint is saved, as there is no --save")
    print_rank_0(f"> device: {_C.get_device()} ({_C.describe_device()}), {args.params_dtype.name}")
    if args.device == "auto" and _C.get_device() == "cpu":
        print_rank_0(f"> no GPU is used: {why_no_cuda()}")
    print_rank_0(
        f"> ranks: {args.world_size} ({args.tensor_model_parallel_size} tensor x {args.pipeline_model_parallel_size} "
        f"pipeline x {args.data_parallel_size} data), ZeRO stage {args.zero_stage}"
    )
    rule = "token" if args.calculate_per_token_loss else "micro-batch (--calculate-per-token-loss weighs tokens)"
    print_rank_0(f"> the loss gives the same weight to each {rule}")
    if padding := args.padded_vocab_size - args.model_config.classes:
        print_rank_0(f"> {padding} padding rows stay out of the softmax (Megatron's is --padded-vocab-in-softmax)")


def announce_model(chunks: Sequence[Module]) -> None:
    place = mpu.get_tensor_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank()
    count = sum(parameter.local_size for chunk in chunks for parameter in chunk.parameters())
    for place_of_rank, count_of_rank in mpu.get_model_parallel_group().gather_objects((place, count)):
        print_rank_0(
            f" > number of parameters on (tensor, pipeline) model parallel rank {place_of_rank}: {count_of_rank}"
        )
    for sentence in slow_kernels(config) if (config := config_of(list(chunks))) else ():
        print_rank_0(f"WARNING: {sentence}")
