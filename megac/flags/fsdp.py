"""The flags of Megatron-FSDP and of PyTorch's FSDP2. Each is a spelling of a ZeRO stage."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive

_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # by ZeRO stage


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Devices and parallelism")
    add.switch("--use-megatron-fsdp --use-custom-fsdp", "ZeRO at the stage of --data-parallel-sharding-strategy")
    add.value("--data-parallel-sharding-strategy", _STRATEGIES, _STRATEGIES[3], "ZeRO stage 0, 1, 2 or 3")
    add.switch("--use-torch-fsdp2", "the same as --zero-stage 3")
    keeps_weights = "with --use-torch-fsdp2, do not shard the weights: --zero-stage 2"
    add.switch("--torch-fsdp2-no-reshard-after-forward", keeps_weights, "torch_fsdp2_reshard_after_forward")


def resolve_aliases(args: Namespace) -> None:
    """Sets args.zero_stage, as if that flag had been given."""
    mutually_exclusive(args, "use_megatron_fsdp", "use_torch_fsdp2")
    if args.use_megatron_fsdp:
        flag, stage = "--use-megatron-fsdp", _STRATEGIES.index(args.data_parallel_sharding_strategy)
    elif args.use_torch_fsdp2:
        flag, stage = "--use-torch-fsdp2", 3 if args.torch_fsdp2_reshard_after_forward else 2
    else:
        return
    if args.zero_stage not in (None, stage):
        raise InputError(f"{flag} asks for ZeRO stage {stage}, which contradicts --zero-stage {args.zero_stage}")
    args.zero_stage = stage
    args.given |= {"zero_stage"}
