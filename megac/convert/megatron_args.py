"""A model's settings, from the arguments that a Megatron checkpoint holds."""

from typing import Any

from megac.checkpoint.metadata import config_from_json
from megac.convert.family import Settings
from megac.model import ModelConfig

_SAME_NAMES = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels", "qk_layernorm"),
    *("normalization", "norm_epsilon", "apply_layernorm_1p", "add_bias_linear", "add_qkv_bias"),
    *("untie_embeddings_and_output_weights", "max_position_embeddings", "rotary_percent", "rotary_base"),
    *("rotary_interleaved", "rotary_seq_len_interpolation_factor", "make_vocab_size_divisible_by"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"),
    *("hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std"),
)
# Settings that change what the weights compute. The others of that kind bring tensors, which are refused as unknown.
_MUST_BE_OFF = (
    *("num_experts", "multi_latent_attention", "mtp_num_layers", "experimental_attention_variant"),
    *("attention_output_gate", "no_rope_freq", "window_attn_skip_freq", "quick_geglu", "use_mup", "qk_l2_norm"),
    *("retro_add_retriever", "yaml_cfg", "heterogeneous_layers_config_path", "activation_func_clamp_value"),
    *("glu_linear_offset", "softmax_scale", "enable_mhc_connections", "mrope_section"),
    *("heterogeneous_layers_config_encoded_json", "mtp_hybrid_override_pattern"),
)
# The layers that Megatron builds without --spec, or for a hybrid. Any other names the user's own code.
_SPECS = (
    *("local", "mamba_stack_spec", "hybrid_stack_spec"),
    *("get_gpt_layer_local_spec", "get_gpt_layer_with_transformer_engine_spec"),
)
_ROPE_SCALING_FACTOR = 8.0


def _activation(args: Settings, is_legacy: bool) -> str:
    if args.get("swiglu", bool, False):
        return "silu"
    if args.get("squared_relu", bool, False):
        return "squared_relu"
    is_fused = args.get("bias_gelu_fusion", bool, True) and args.get("add_bias_linear", bool, True)
    is_asked_for = args.get("openai_gelu" if is_legacy else "use_te_activation_func", bool, False)
    return "gelu_tanh" if is_fused or is_asked_for else "gelu"


def _window(args: Settings) -> Any:
    window = args.get("window_size", list, (None, 0))
    if len(window) != 2 or window[1] != 0:
        args.refuse(f"window_size is {window!r:.80}, and only windows that look back are supported")
    return None if window[0] == -1 else window[0]


def _with_one_name_each(args: Settings) -> Settings:
    """Releases name two settings differently, and a resumed run may have both names."""
    epsilons = [value for key in ("layernorm_epsilon", "norm_epsilon") if (value := args.get(key, float, None))]
    if len(set(epsilons)) > 1:
        args.refuse(f"layernorm_epsilon and norm_epsilon are {epsilons}, and either may have taken effect")
    is_1p = args.get("layernorm_zero_centered_gamma", bool, args.get("apply_layernorm_1p", bool, False))
    return Settings(
        {**args.record, "norm_epsilon": next(iter(epsilons), None), "apply_layernorm_1p": is_1p}, args.where
    )


def _check_layers(args: Settings) -> None:
    spec = args.get("spec", list, ["local"])
    if not spec or spec[-1] not in _SPECS or (len(spec) > 1 and not str(spec[0]).startswith("megatron.core.")):
        args.refuse(f"spec is {spec!r:.120}, and only Megatron's own GPT and hybrid layers are supported")
    for key in ("hybrid_layer_pattern", "hybrid_override_pattern"):
        if odd := set(args.get(key, str, "")) - set("M*-|"):
            args.refuse(f"{key} has {min(odd)!r}, and only M, * and - are supported")


def _rope_scaling(args: Settings, is_hybrid: bool, given: float | None) -> float | None:
    """Megatron's own training scripts save --rope-scaling-factor, but do not pass it to the model. Others do."""
    if is_hybrid or not args.get("use_rope_scaling", bool, False):
        if given:
            args.refuse("--rope-scaling-factor was given, but the model does not scale its rotary positions")
        return None
    if not given and (saved := args.get("rope_scaling_factor", float, _ROPE_SCALING_FACTOR)) != _ROPE_SCALING_FACTOR:
        args.refuse(
            f"rope_scaling_factor is {saved}, but Megatron's pretrain_gpt.py trains with 8 whatever that says: "
            f"pass --rope-scaling-factor 8, or {saved} if the training script gave it to the model"
        )
    return given or _ROPE_SCALING_FACTOR


def config_from_args(
    args: Settings, is_legacy: bool, pattern: str | None, rope_scaling_factor: float | None
) -> ModelConfig:
    """The padding rows stay in the softmax, as they were in training."""
    args = _with_one_name_each(args)
    _check_layers(args)
    for name in _MUST_BE_OFF:
        args.expect(name, False, None)
    args.expect("softmax_type", "vanilla")
    is_rotary = args.get("use_rotary_position_embeddings", bool, False)
    positions = args.expect("position_embedding_type", "learned_absolute", "rope", "none")
    is_grouped = args.get("group_query_attention", bool, False)
    if pattern and args.get("rotary_interleaved", bool, False) and (is_rotary or positions == "rope"):
        args.refuse("rotary_interleaved is not supported in a hybrid, where Megatron applies only half of it")
    post_norm = "apply_residual_connection_post_layernorm"
    record = {
        **{name: args.record[name] for name in _SAME_NAMES if args.record.get(name) is not None},
        "vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_in_softmax": True,
        "num_query_groups": args.get("num_query_groups", int) if is_grouped else None,
        "activation": _activation(args, is_legacy),
        "gate": "first" if args.get("swiglu", bool, False) else None,
        "position_embedding_type": "rope" if is_rotary else positions,
        "rope_scaling_factor": _rope_scaling(args, pattern is not None, rope_scaling_factor),
        "window_size": _window(args),
        "hybrid_layer_pattern": pattern,
        post_norm: is_legacy and args.get(post_norm, bool, False),
    }
    return config_from_json(record, args.where)
