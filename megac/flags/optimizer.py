"""The flags that choose the optimizer, and the precision of what it stores."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, flag_name, fraction, pos_float
from megac.optim.precision import DTYPE_CHOICES

_STORED = {
    "main_grads": "in which gradients are accumulated and reduced",
    "main_params": "of the master weights",
    "exp_avg": "of the first moment, or the momentum",
    "exp_avg_sq": "of Adam's second moment",
}


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Optimizer")
    add.value("--optimizer", ("adam", "sgd"), "adam", "the optimizer; adam is AdamW")
    add.value("--adam-beta1", fraction, 0.9, "decay rate of Adam's first moment")
    add.value("--adam-beta2", fraction, 0.999, "decay rate of Adam's second moment")
    add.value("--adam-eps", pos_float, 1e-8, "epsilon in Adam's denominator")
    add.value("--sgd-momentum", fraction, 0.9, "SGD's momentum")

    add = FlagGroup(parser, "Optimizer memory")
    remainders = "with --bf16, store only the low 16 bits of each master weight; allows the four flags below"
    add.switch("--use-precision-aware-optimizer", remainders)
    for name, what in _STORED.items():
        add.value(flag_name(f"{name}_dtype"), DTYPE_CHOICES[name], "fp32", f"the dtype {what}")


def resolve(args: Namespace) -> None:
    for name in _STORED:
        if (dtype := getattr(args, f"{name}_dtype")) != "fp32" and not args.use_precision_aware_optimizer:
            raise InputError(f"{flag_name(name)}-dtype {dtype} needs --use-precision-aware-optimizer")
    if args.main_params_dtype != "fp32" and not (args.bf16 or args.fp16):
        raise InputError("--main-params-dtype fp16 needs --bf16 or --fp16: an fp32 weight is its own master weight")
