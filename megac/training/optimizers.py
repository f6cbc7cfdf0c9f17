"""Builds the optimizer that a job's flags or its script describe, and applies the schedules to its parameter groups."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, TypeAlias

from megac import optim
from megac.core.dtypes import bfloat16, float32
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.nn import Module, Parameter
from megac.optim.checks import named_parameters
from megac.optim.precision import DTYPE_CHOICES
from megac.optim.schedules import LRSchedule

OptimizerProvider: TypeAlias = Callable[..., optim.Optimizer]

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}
_MUON_KEYWORDS = """momentum nesterov num_ns_steps coefficient_type scale_mode extra_scale_factor split_qkv tp_mode
    fp32_matmul_prec scalar_optimizer"""


def _job_options(args: Namespace) -> dict[str, Any]:
    """The keywords that every optimizer gets. The first two are the peaks of their schedules."""
    options = {"lr": args.lr or 0.0, "weight_decay": max(args.start_weight_decay, args.end_weight_decay)}
    options |= {"clip_grad": args.clip_grad, "zero_stage": args.zero_stage}
    if args.use_precision_aware_optimizer:
        options["precision"] = optim.Precision(**{name: getattr(args, f"{name}_dtype") for name in DTYPE_CHOICES})
    return options


def qk_norm_parameters(chunks: list[Module]) -> list[Parameter]:
    """As in Megatron, latent attention's norm of the queries is among them, and that of the keys and values is not."""
    return [p for path, p in named_parameters(chunks) if {"q_layernorm", "k_layernorm"} & {*path.split(".")}]


def _decoupled_groups(chunks: list[Module]) -> list[dict[str, Any]]:
    rest, vocabulary = dict[int, Parameter](), dict[int, Parameter]()
    for path, parameter in named_parameters(chunks):
        is_vocabulary = {"word_embeddings", "output_layer"} & {*f"{parameter.name}.{path}".split(".")}
        (vocabulary if is_vocabulary else rest)[id(parameter)] = parameter
    others = [parameter for key, parameter in rest.items() if key not in vocabulary]
    return [{"params": others}, {"params": list(vocabulary.values()), "is_decoupled_lr": True}]


def _from_flags(args: Namespace, chunks: list[Module], decouples: bool) -> optim.Optimizer:
    model, options = _decoupled_groups(chunks) if decouples else chunks, _job_options(args)
    scalar_optimizer = args.muon_scalar_optimizer if args.optimizer == "muon" else args.optimizer
    if scalar_optimizer == "sgd":
        options["momentum"] = args.sgd_momentum
    elif scalar_optimizer == "lion":
        options["betas"] = args.lion_beta1, args.lion_beta2
    else:
        options |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_eps}
    if args.optimizer == "muon":
        options |= {name: getattr(args, f"muon_{name}") for name in _MUON_KEYWORDS.split()}
    kinds: dict[str, OptimizerProvider] = {
        "adam": optim.AdamW,
        "sgd": optim.SGD,
        "lion": optim.Lion,
        "muon": optim.Muon,
    }
    optimizer = kinds[args.optimizer](model, **options)
    optimizer.has_explicit_groups = False  # when the job resumes, its flags give the options, and not the checkpoint
    return optimizer


def _from_provider(
    args: Namespace, chunks: list[Module], decouples: bool, provider: OptimizerProvider
) -> optim.Optimizer:
    options = _job_options(args)
    optimizer = provider(chunks, **options)
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"optimizer_provider returned {type(optimizer).__name__}, expected a megac.optim.Optimizer")
    for name in "clip_grad", "zero_stage", "precision":
        if getattr(optimizer, name) != options.get(name):
            raise InputError(
                f"optimizer_provider made an optimizer whose {name} is {getattr(optimizer, name)}, but the flags ask "
                f"for {options.get(name)}: pass on the keywords that the provider gets"
            )
    if decouples and not any(group.get("is_decoupled_lr") for group in optimizer.param_groups):
        raise InputError('--decoupled-lr needs a parameter group with "is_decoupled_lr": True from optimizer_provider')
    trained = set(map(id, optimizer.parameters))
    if left_out := [p.name for _, p in named_parameters(chunks) if p.requires_grad and id(p) not in trained]:
        raise InputError(f"optimizer_provider left out {left_out[0]}: put it in a parameter group, or freeze it")
    print_rank_0(f"> the optimizer is the script's {type(optimizer).__name__}, which replaces --optimizer")
    return optimizer


def build_optimizer(
    args: Namespace, chunks: list[Module], schedule: LRSchedule, provider: OptimizerProvider | None
) -> optim.Optimizer:
    for parameter in qk_norm_parameters(chunks) if args.apply_wd_to_qk_layernorm else ():
        parameter.decays = True
    decouples = schedule.decoupled_lr is not None  # the schedule may be a checkpoint's
    return _from_provider(args, chunks, decouples, provider) if provider else _from_flags(args, chunks, decouples)


def _in_proportion(scheduled: float, own_peak: float, job_peak: float) -> float:
    return scheduled if own_peak == job_peak else scheduled * own_peak / job_peak if job_peak else own_peak


class GroupScheduler:
    """Scales the job's schedules for each parameter group, so that they peak at the values that it was made with."""

    def __init__(self, args: Namespace, optimizer: optim.Optimizer) -> None:
        self._job = _job_options(args)
        self._groups = [(group, group["lr"], group["weight_decay"]) for group in optimizer.param_groups]

    def set_options(self, schedule: LRSchedule, samples: int) -> None:
        for group, lr, weight_decay in self._groups:
            scheduled_lr = (schedule.decoupled() if group.get("is_decoupled_lr") else schedule).get_lr(samples)
            scheduled_decay = schedule.get_weight_decay(samples)
            group["lr"] = _in_proportion(scheduled_lr, lr, self._job["lr"])
            group["weight_decay"] = _in_proportion(scheduled_decay, weight_decay, self._job["weight_decay"])


def least_bytes_per_weight(args: Namespace, parameter: Parameter, has_provider: bool) -> tuple[int, int]:
    """Returns lower bounds on the bytes of a weight's gradient, and of its master weight and states."""
    master = 0 if parameter.stored_dtype == float32 else _BYTES[args.main_params_dtype]
    if args.use_precision_aware_optimizer and parameter.stored_dtype == bfloat16:
        master = 2
    moments = _BYTES[args.exp_avg_dtype] + (_BYTES[args.exp_avg_sq_dtype] if args.optimizer == "adam" else 0)
    return _BYTES[args.main_grads_dtype], master + (0 if has_provider else moments)
