"""Builds the optimizer that a job's flags describe."""

from argparse import Namespace
from typing import Any

from megac import optim
from megac.core.dtypes import bfloat16, float32
from megac.nn import Module, Parameter
from megac.optim.precision import DTYPE_CHOICES

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}


def build_optimizer(args: Namespace, chunks: list[Module]) -> optim.Optimizer:
    options: dict[str, Any] = {"clip_grad": args.clip_grad, "zero_stage": args.zero_stage}
    if args.use_precision_aware_optimizer:
        options["precision"] = optim.Precision(**{name: getattr(args, f"{name}_dtype") for name in DTYPE_CHOICES})
    if args.optimizer == "sgd":
        return optim.SGD(chunks, momentum=args.sgd_momentum, **options)
    return optim.AdamW(chunks, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_eps, **options)


def least_bytes_per_weight(args: Namespace, parameter: Parameter) -> tuple[int, int]:
    """Returns lower bounds on the bytes of a weight's gradient, and of its master weight and states."""
    master = 0 if parameter.stored_dtype == float32 else _BYTES[args.main_params_dtype]
    if args.use_precision_aware_optimizer and parameter.stored_dtype == bfloat16:
        master = 2
    second_moment = _BYTES[args.exp_avg_sq_dtype] if args.optimizer == "adam" else 0
    return _BYTES[args.main_grads_dtype], master + _BYTES[args.exp_avg_dtype] + second_moment
