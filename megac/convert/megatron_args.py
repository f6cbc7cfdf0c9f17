"""Turns the args that a Megatron checkpoint saved into a ModelConfig."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from megac.checkpoint.metadata import config_from_json
from megac.convert.architecture import ConfigReader
from megac.errors import InputError
from megac.model import ModelConfig
from megac.model.layer_spec import ATTENTION, DEPTH_SEPARATOR, EXPERTS, MAMBA, MLP, STAGE_SEPARATOR

# The args that ModelConfig has under the same name.
_SAME_NAMES = (
    *("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "kv_channels", "qk_layernorm"),
    *("normalization", "norm_epsilon", "apply_layernorm_1p", "add_bias_linear", "add_qkv_bias"),
    *("untie_embeddings_and_output_weights", "max_position_embeddings", "rotary_percent", "rotary_base"),
    *("rotary_interleaved", "rotary_seq_len_interpolation_factor", "make_vocab_size_divisible_by"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"),
    *("hidden_dropout", "attention_dropout", "init_method_std", "embedding_init_method_std"),
    *("mtp_loss_scaling_factor", "mtp_use_repeated_layer", "mtp_detach_heads"),
    *("attention_output_gate", "no_rope_freq", "window_attn_skip_freq"),
)
_EXPERT_NAMES = """num_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size
    moe_shared_expert_gate moe_latent_size moe_apply_probs_on_input moe_router_topk moe_router_score_function
    moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk
    moe_router_enable_expert_bias moe_router_bias_update_rate moe_router_load_balancing_type moe_aux_loss_coeff
    moe_z_loss_coeff moe_expert_capacity_factor moe_token_drop_policy moe_input_jitter_eps"""
_LATENT_NAMES = "multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim"
_YARN_NAMES = "yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int"
_MSCALE_NAMES = "rotary_scaling_factor mscale mscale_all_dim"
# Unsupported args that change what the weights compute. Other such features add tensors, which are refused as unknown.
_MUST_BE_OFF = (
    *("mtp_hsm", "experimental_attention_variant"),
    *("quick_geglu", "use_mup", "qk_l2_norm"),
    *("retro_add_retriever", "yaml_cfg", "heterogeneous_layers_config_path", "activation_func_clamp_value"),
    *("glu_linear_offset", "softmax_scale", "enable_mhc_connections", "mrope_section"),
    "heterogeneous_layers_config_encoded_json",
)
_MUST_BE_OFF_WITH_EXPERTS = """moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_extended_tp
    moe_router_topk_limited_devices moe_expert_rank_capacity_factor"""
# Megatron's own layer specs for GPT and hybrid models. Any other --spec names custom code.
_SPECS = (
    *("local", "mamba_stack_spec", "hybrid_stack_spec"),
    *("get_gpt_layer_local_spec", "get_gpt_layer_with_transformer_engine_spec"),
)
_ROPE_SCALING_FACTOR = 8.0


def checked_content(content: object, where: object) -> dict[str, Any]:
    """Returns the dict in which Megatron saved its args."""
    if not isinstance(content, dict) or not isinstance(content.get("args"), Namespace):
        raise InputError(f"{where} is not a checkpoint of Megatron-LM's training loop: it holds no args")
    ConfigReader({"checkpoint_version": 0} | content, where).expect("checkpoint_version", 3.0, 2.0)
    return content


def _activation(args: ConfigReader, is_legacy: bool) -> str:
    if args.get("swiglu", bool, False):
        return "silu"
    if args.get("squared_relu", bool, False):
        return "squared_relu"
    is_fused = args.get("bias_gelu_fusion", bool, True) and args.get("add_bias_linear", bool, True)
    is_asked_for = args.get("openai_gelu" if is_legacy else "use_te_activation_func", bool, False)
    return "gelu_tanh" if is_fused or is_asked_for else "gelu"


def _window(args: ConfigReader) -> Any:
    window = args.get("window_size", list, (None, 0))
    if len(window) != 2 or window[1] != 0:
        args.refuse(f"window_size is {window!r:.80}, and only windows that look back are supported")
    return None if window[0] == -1 else window[0]


def _resolve_aliases(args: ConfigReader) -> ConfigReader:
    """Megatron has renamed two args between releases, and a resumed run may have both names."""
    epsilons = [value for key in ("layernorm_epsilon", "norm_epsilon") if (value := args.get(key, float, None))]
    if len(set(epsilons)) > 1:
        args.refuse(f"layernorm_epsilon and norm_epsilon are {epsilons}, and either may have taken effect")
    is_1p = args.get("layernorm_zero_centered_gamma", bool, args.get("apply_layernorm_1p", bool, False))
    return ConfigReader(
        {**args.record, "norm_epsilon": next(iter(epsilons), None), "apply_layernorm_1p": is_1p}, args.where
    )


def _check_layer_spec(args: ConfigReader) -> None:
    spec = args.get("spec", list, ["local"])
    if not spec or spec[-1] not in _SPECS or (len(spec) > 1 and not str(spec[0]).startswith("megatron.core.")):
        args.refuse(f"spec is {spec!r:.120}, and only Megatron's own GPT and hybrid layers are supported")
    supported = {MAMBA, ATTENTION, "+", MLP, EXPERTS, STAGE_SEPARATOR, DEPTH_SEPARATOR}
    for key in ("hybrid_layer_pattern", "hybrid_override_pattern", "mtp_hybrid_override_pattern"):
        if unsupported := set(args.get(key, str, "")) - supported:
            args.refuse(f"{key} has {min(unsupported)!r}, and only M, *, +, - and E are supported")


def _saved(args: ConfigReader, names: Iterable[str]) -> dict[str, Any]:
    return {name: args.record[name] for name in names if args.record.get(name) is not None}


def _experts(args: ConfigReader, pattern: str | None) -> dict[str, Any]:
    if not args.get("num_experts", int, 0) or (pattern and EXPERTS not in pattern):
        return {}
    for name in _MUST_BE_OFF_WITH_EXPERTS.split():
        args.expect(name, False, None)
    record = _saved(args, _EXPERT_NAMES.split())
    for name in record.keys() & {"moe_router_load_balancing_type", "moe_aux_loss_coeff"}:
        record[name] = record[name] if isinstance(record[name], list) else [record[name]]
    is_ignored = {
        "moe_layer_freq": pattern,
        "moe_router_num_groups": not record.get("moe_router_group_topk"),
        "moe_expert_capacity_factor": args.get("moe_expert_capacity_factor", float, 0) < 0,
    }
    return {name: value for name, value in record.items() if not is_ignored.get(name)}


def _latent_attention_and_yarn(args: ConfigReader, positions: str, is_hybrid: bool) -> dict[str, Any]:
    """These two ignore RoPE's other scalings in Megatron, and latent attention ignores the args named yarn_*."""
    unscaled = {"rotary_percent": 1.0, "rotary_seq_len_interpolation_factor": None, "rope_scaling_factor": None}
    record = unscaled | _saved(args, _MSCALE_NAMES.split())
    if args.get("multi_latent_attention", bool, False):
        if (rope_type := args.expect("rope_type", "yarn", "rope")) == "rope":
            args.expect("rotary_percent", 1.0)
        return record | _saved(args, _LATENT_NAMES.split()) | {"rope_type": rope_type, "add_qkv_bias": False}
    if positions != "yarn":
        return {}
    factor = 1.0 if is_hybrid else None  # Megatron's hybrids leave it out
    return record | _saved(args, _YARN_NAMES.split()) | {"rope_type": "yarn", "yarn_attention_factor": factor}


def _rope_scaling(args: ConfigReader, is_hybrid: bool, given: float | None) -> float | None:
    """Megatron's training scripts save --rope-scaling-factor but do not pass it to the model; other scripts do."""
    if is_hybrid or not args.get("use_rope_scaling", bool, False):
        if given:
            args.refuse("--rope-scaling-factor was given, but the model does not use RoPE scaling")
        return None
    if not given and (saved := args.get("rope_scaling_factor", float, _ROPE_SCALING_FACTOR)) != _ROPE_SCALING_FACTOR:
        args.refuse(
            f"rope_scaling_factor is {saved}, but Megatron's pretrain_gpt.py trains with 8 whatever that says: "
            f"pass --rope-scaling-factor 8, or {saved} if the training script gave it to the model"
        )
    return given or _ROPE_SCALING_FACTOR


def config_from_args(
    args: ConfigReader, is_legacy: bool, pattern: str | None, rope_scaling_factor: float | None
) -> ModelConfig:
    """The vocabulary padding stays in the softmax, as it was in training."""
    args = _resolve_aliases(args)
    _check_layer_spec(args)
    for name in _MUST_BE_OFF:
        args.expect(name, False, None)
    args.expect("softmax_type", "vanilla")
    is_rotary = args.get("use_rotary_position_embeddings", bool, False)
    positions = args.expect("position_embedding_type", "learned_absolute", "rope", "yarn", "none")
    is_grouped = args.get("group_query_attention", bool, False)
    if pattern and args.get("rotary_interleaved", bool, False) and (is_rotary or positions in ("rope", "yarn")):
        args.refuse("rotary_interleaved is not supported in a hybrid, where Megatron applies only half of it")
    post_norm = "apply_residual_connection_post_layernorm"
    record = {
        **_saved(args, _SAME_NAMES),
        "vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_size": args.get("padded_vocab_size", int),
        "padded_vocab_in_softmax": True,
        "num_query_groups": args.get("num_query_groups", int) if is_grouped else None,
        "activation": _activation(args, is_legacy),
        "gate": "first" if args.get("swiglu", bool, False) else None,
        "position_embedding_type": "rope" if is_rotary or positions == "yarn" else positions,
        "rope_scaling_factor": _rope_scaling(args, pattern is not None, rope_scaling_factor),
        "window_size": _window(args),
        "hybrid_layer_pattern": pattern,
        "mtp_num_layers": None if pattern else args.get("mtp_num_layers", int, 0) or None,
        post_norm: is_legacy and args.get(post_norm, bool, False),
    }
    record |= _experts(args, pattern) | _latent_attention_and_yarn(args, positions, pattern is not None)
    return config_from_json(record, args.where)
