"""The flags of FP8 training, as Megatron spells them today and as it did in 2023."""

from argparse import ArgumentParser, Namespace

from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_int, pos_int
from megac.nn.fp8 import AMAX_ALGORITHMS, FORMATS, RECIPES

_REFUSED_RECIPES = {
    "mxfp8": "it needs a Blackwell GPU, on which megac has not been checked",
    "custom": "megac does not import quantizers",
}


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "FP8")
    formats = "run the layers' GEMMs in FP8, beside --bf16; hybrid has E5M2 for gradients"
    add.value("--fp8-format", FORMATS, None, formats, dest="fp8")
    add.switch("--fp8-e4m3", "the older flag for --fp8-format e4m3")
    add.switch("--fp8-hybrid", "the older flag for --fp8-format hybrid")
    recipes = "scales from earlier steps, from each tensor, or from each block; the last two choices are refused"
    add.value("--fp8-recipe", (*RECIPES, *_REFUSED_RECIPES), "delayed", recipes)
    add.value("--fp8-margin", nonneg_int, 0, "delayed: divide the scales by 2^N, which leaves room for growth")
    add.value("--fp8-amax-history-len", pos_int, 1, "delayed: how many steps' amaxes are kept")
    add.value("--fp8-amax-compute-algo", AMAX_ALGORITHMS, "most_recent", "delayed: which of those sets the scale")
    add.switch("--no-fp8-wgrad --disable-fp8-wgrad", "compute the weights' gradients from bf16 operands", "fp8_wgrad")
    add.switch("--first-last-layers-bf16", "keep the model's first and last layers in bf16")
    add.value("--num-layers-at-start-in-bf16", nonneg_int, 1, "how many first layers --first-last-layers-bf16 keeps")
    add.value("--num-layers-at-end-in-bf16", nonneg_int, 1, "how many last layers --first-last-layers-bf16 keeps")
    add.switch("--fp8-param-gather", "under ZeRO, all-gather the FP8 layers' weights in FP8")


def blockers(args: Namespace) -> list[str]:
    reason = _REFUSED_RECIPES.get(args.fp8_recipe)
    return [f"--fp8-recipe {args.fp8_recipe} is refused: {reason}; use {', '.join(RECIPES)}"] if reason else []


def resolve(args: Namespace) -> None:
    """Sets args.fp8 from the older flags."""
    mutually_exclusive(args, "fp8_e4m3", "fp8_hybrid")
    if older := "e4m3" if args.fp8_e4m3 else "hybrid" if args.fp8_hybrid else None:
        if args.fp8 not in (None, older):
            raise InputError(f"--fp8-{older} contradicts --fp8-format {args.fp8}")
        args.fp8 = older
    if args.fp8 and not args.bf16:
        raise InputError("--fp8-format needs --bf16, the type of everything outside the FP8 GEMMs")
    if args.fp8_param_gather and not args.fp8:
        raise InputError("--fp8-param-gather needs --fp8-format")
    if args.fp8_param_gather and not (args.use_distributed_optimizer or args.zero_stage):
        raise InputError("--fp8-param-gather needs --use-distributed-optimizer or --zero-stage")
