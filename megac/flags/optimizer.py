"""The flags that choose the optimizer, its settings, and the precision of what it stores."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, flag_name, fraction, nonneg_float, pos_float, pos_int
from megac.optim import muon
from megac.optim.precision import DTYPE_CHOICES

OPTIMIZERS = ("adam", "sgd", "muon", "dist_muon", "lion")
_STORED = {
    "main_grads": "in which gradients are accumulated and reduced",
    "main_params": "of the master weights",
    "exp_avg": "of the first moment, or the momentum",
    "exp_avg_sq": "of Adam's second moment",
}


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Optimizer")
    add.value("--optimizer", OPTIMIZERS, "adam", "adam is AdamW; dist_muon is muon with --use-distributed-optimizer")
    add.value("--adam-beta1", fraction, 0.9, "decay rate of Adam's first moment")
    add.value("--adam-beta2", fraction, 0.999, "decay rate of Adam's second moment")
    add.value("--adam-eps", pos_float, 1e-8, "epsilon in Adam's denominator")
    add.value("--sgd-momentum", fraction, 0.9, "SGD's momentum")
    add.value("--lion-beta1", fraction, 0.95, "the momentum's share in the direction of Lion's step")
    add.value("--lion-beta2", fraction, 0.98, "decay rate of Lion's momentum")
    add.value("--decoupled-lr", nonneg_float, None, "replaces --lr for the word embedding and the output layer")
    add.value("--decoupled-min-lr", nonneg_float, None, "replaces --min-lr for those")

    add = FlagGroup(parser, "Muon")
    add.value("--muon-momentum", fraction, 0.9, "decay rate of the momentum")
    add.switch("--muon-nesterov --muon-use-nesterov", "use Nesterov momentum")
    add.value("--muon-num-ns-steps", pos_int, 5, f"Newton-Schulz iterations, up to {muon.MAX_NS_STEPS}")
    add.value("--muon-coefficient-type", tuple(muon.COEFFICIENTS), "quintic", "the iterations' coefficients")
    add.value("--muon-scale-mode", tuple(muon.SCALE_MODES), "spectral", "how a matrix's shape scales its update")
    add.value("--muon-extra-scale-factor", pos_float, 1.0, "scales the update further; 0.2 gives about AdamW's size")
    add.switch("--muon-no-split-qkv", "treat the fused QKV weight as one matrix, not as three", "muon_split_qkv")
    modes = "gather a tensor-parallel matrix, all-reduce its Gram matrices, or treat each shard as a matrix"
    add.value("--muon-tp-mode", muon.TP_MODES, "duplicated", modes)
    add.value("--muon-fp32-matmul-prec", tuple(muon.MATMUL_DTYPES), "medium", "medium iterates in bf16, others in fp32")
    add.value("--muon-scalar-optimizer", tuple(muon.SCALAR_OPTIMIZERS), "adam", "the optimizer of the other parameters")
    add.switch("--muon-use-syrk", SUPPRESS)
    add.switch("--no-use-layer-wise-param-layout", SUPPRESS, "use_layer_wise_param_layout")

    add = FlagGroup(parser, "Optimizer memory")
    remainders = "with --bf16, store only the low 16 bits of each master weight; allows the four flags below"
    add.switch("--use-precision-aware-optimizer", remainders)
    for name, what in _STORED.items():
        add.value(flag_name(f"{name}_dtype"), DTYPE_CHOICES[name], "fp32", f"the dtype {what}")


def resolve(args: Namespace) -> None:
    if args.optimizer == "dist_muon":
        args.optimizer, args.use_distributed_optimizer = "muon", True
    if args.muon_num_ns_steps > muon.MAX_NS_STEPS:
        raise InputError(f"--muon-num-ns-steps is {args.muon_num_ns_steps}, and the limit is {muon.MAX_NS_STEPS}")
    for name in _STORED:
        if (dtype := getattr(args, f"{name}_dtype")) != "fp32" and not args.use_precision_aware_optimizer:
            raise InputError(f"{flag_name(name)}-dtype {dtype} needs --use-precision-aware-optimizer")
    if args.main_params_dtype != "fp32" and not (args.bf16 or args.fp16):
        raise InputError("--main-params-dtype fp16 needs --bf16 or --fp16: an fp32 weight is its own master weight")
