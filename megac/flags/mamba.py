"""The flags of Mamba and hybrid stacks, as Megatron and MindSpeed-LLM spell them."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from megac._C import MAX_CONV_WIDTH
from megac.errors import InputError
from megac.flags.types import FlagGroup, mutually_exclusive, nonneg_float, pos_float, pos_int
from megac.model import layer_spec

HYBRID_SPECS = (
    "megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec",
    "megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec",
    "mindspeed_llm.tasks.models.spec.mamba_spec layer_spec",
)


def add_flags(parser: ArgumentParser) -> None:
    add = FlagGroup(parser, "Mamba and hybrids")
    symbols = "M for Mamba, * for attention, - for an MLP, | between pipeline stages, / before each MTP depth"
    add.value("--hybrid-layer-pattern", str, None, f"{symbols}; sets --num-layers", metavar="PATTERN")
    add.value("--hybrid-override-pattern", str, None, "the older name of --hybrid-layer-pattern", metavar="PATTERN")
    add.value("--hybrid-attention-ratio", nonneg_float, 0.0, "without a pattern, the fraction of attention layers")
    add.value("--hybrid-mlp-ratio", nonneg_float, 0.0, "without a pattern, the fraction of MLP layers")
    add.value("--spec", str, None, "any of Megatron's names for the hybrid stack", nargs="*", metavar="WORD")
    add.value("--mamba-state-dim --mamba-d-state", pos_int, 128, "the SSM state's size for each channel (d_state)")
    add.value("--mamba-head-dim --mamba-headdim", pos_int, 64, "channels in a head")
    add.value("--mamba-num-groups --mamba-ngroups", pos_int, 8, "groups of heads, each with one B and one C")
    add.value("--mamba-num-heads", pos_int, None, "heads; --mamba-expand x hidden / --mamba-head-dim")
    add.value("--mamba-expand", pos_int, 2, "the mixer's inner size over the hidden size")
    conv_widths = tuple(range(2, MAX_CONV_WIDTH + 1))
    add.value("--mamba-conv-width --mamba-d-conv", conv_widths, 4, "tokens that the convolution reads")
    add.value("--mamba-norm-groups", pos_int, None, "groups of channels in the gated norm; --mamba-num-groups")
    add.value("--mamba-norm-epsilon", pos_float, 1e-5, "the gated norm's epsilon, whatever --norm-epsilon is")
    add.value("--mamba-step-min", nonneg_float, 0.0, "clamp dt from below; MindSpeed-LLM uses 0.001")
    add.value("--mamba-step-max", pos_float, None, "clamp dt from above; MindSpeed-LLM uses 0.1")
    add.value("--mamba-d-ssm", pos_int, None, SUPPRESS)
    add.value("--mamba-chunk-size", pos_int, None, SUPPRESS)
    add.value("--mamba-training-ssm-states-dtype", ("fp32", "bf16"), None, SUPPRESS)
    add.switch("--disable-mamba-mem-eff-path", SUPPRESS, "use_mamba_mem_eff_path")


def _asks_for_hybrid(args: Namespace) -> bool:
    """Besides these flags, a script can ask for a hybrid with args_defaults={"hybrid_stack": True}."""
    spec = " ".join(args.spec or ())
    if spec == "local":  # Megatron's GPT layers without Transformer Engine
        args.ignored_flags.append("--spec local")
    elif spec and spec not in HYBRID_SPECS:
        raise InputError(f"--spec {spec} is not a stack that megac implements; the hybrid one is {HYBRID_SPECS[0]}")
    ratios = args.hybrid_attention_ratio or args.hybrid_mlp_ratio
    return bool(spec in HYBRID_SPECS or ratios or getattr(args, "hybrid_stack", False))


def resolve(args: Namespace) -> None:
    """Sets args.hybrid_layer_pattern, which stays None unless the model is a hybrid."""
    mutually_exclusive(args, "hybrid_layer_pattern", "hybrid_override_pattern")
    pattern = args.hybrid_override_pattern if args.hybrid_layer_pattern is None else args.hybrid_layer_pattern
    if pattern is not None:
        layers = len(layer_spec.layer_kinds(pattern))
        is_override = args.hybrid_layer_pattern is None
        if args.num_layers not in (None, layers) and (is_override or "num_layers" in args.given):
            raise InputError(
                f"--hybrid-{'override' if is_override else 'layer'}-pattern {pattern!r} has {layers} layers, but "
                f"--num-layers is {args.num_layers}; leave out --num-layers"
            )
        args.num_layers = layers
    if (_asks_for_hybrid(args) or pattern is not None) and args.num_layers is not None:
        ratios = args.hybrid_attention_ratio, args.hybrid_mlp_ratio
        args.hybrid_layer_pattern = layer_spec.choose_pattern(args.num_layers, pattern, *ratios)
    if args.hybrid_layer_pattern and not args.use_checkpoint_args:
        used = layer_spec.settings_in(args.hybrid_layer_pattern)
        if "num_attention_heads" not in used and args.num_attention_heads is None:
            args.num_attention_heads = 1  # ModelConfig requires one
        if "mamba_expand" in used:
            _check_d_ssm(args)


def _check_d_ssm(args: Namespace) -> None:
    width = (args.mamba_num_heads or 0) * args.mamba_head_dim or args.mamba_expand * (args.hidden_size or 0)
    if width and args.mamba_d_ssm not in (None, width):
        raise InputError(f"--mamba-d-ssm {args.mamba_d_ssm} is not supported: all {width} channels are scanned")


def model_settings(args: Namespace) -> dict[str, Any]:
    """Returns a hybrid's pattern, and the settings of the kinds of layer that a GPT does not have."""
    names = {"hybrid_layer_pattern", *layer_spec.unused_settings(layer_spec.GPT_LAYER)}
    return {name: value for name, value in vars(args).items() if name in names} if args.hybrid_layer_pattern else {}
