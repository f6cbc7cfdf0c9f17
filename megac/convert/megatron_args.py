"""A model's settings, from the arguments that a Megatron checkpoint holds."""

from typing import Any

from megac.checkpoint.description import config_from_json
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
    *("glu_linear_offset", "softmax_scale"),
)


def _activation(args: Settings, is_legacy: bool) -> str:
    if args.get("swiglu", bool, False):
        return "silu"
    if args.get("squared_relu", bool, False):
        return "squared_relu"
    is_fused = args.get("bias_gelu_fusion", bool, True) and args.get("add_bias_linear", bool, True)
    return "gelu_tanh" if is_fused or (is_legacy and args.get("openai_gelu", bool, False)) else "gelu"


def _window(args: Settings) -> Any:
    window = args.get("window_size", tuple | list, (None, 0))
    if len(window) != 2 or window[1] != 0:
        args.refuse(f"window_size is {window!r:.80}, and only windows that look back are supported")
    return window[0]


def config_from_args(args: Settings, is_legacy: bool, pattern: str | None) -> ModelConfig:
    """The padding rows stay in the softmax, as they were in training."""
    for name in _MUST_BE_OFF:
        args.expect(name, False, None)
    args.expect("softmax_type", "vanilla")
    is_rotary = args.get("use_rotary_position_embeddings", bool, False)
    positions = args.expect("position_embedding_type", "learned_absolute", "rope", "none")
    is_scaled, is_grouped = (args.get(name, bool, False) for name in ("use_rope_scaling", "group_query_attention"))
    post_norm = "apply_residual_connection_post_layernorm"
    record = {
        "norm_epsilon": args.get("layernorm_epsilon", float, 1e-5),
        **{name: args.record[name] for name in _SAME_NAMES if args.record.get(name) is not None},
        "vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_in_softmax": True,
        "num_query_groups": args.get("num_query_groups", int) if is_grouped else None,
        "activation": _activation(args, is_legacy),
        "gate": "first" if args.get("swiglu", bool, False) else None,
        "position_embedding_type": "rope" if is_rotary else positions,
        "rope_scaling_factor": args.get("rope_scaling_factor", float, 8.0) if is_scaled else None,
        "window_size": _window(args),
        "hybrid_layer_pattern": pattern,
        post_norm: is_legacy and args.get(post_norm, bool, False),
    }
    return config_from_json(record, args.where)
