"""The expert layer as a kind of layer, `E`: its settings, their checks and its FLOPs."""

import math
from dataclasses import fields
from typing import Any

from megac import _C
from megac.core.dtypes import float32
from megac.errors import InputError
from megac.model import layer_spec
from megac.model.config import BALANCE_LOSSES, ModelConfig
from megac.model.layer_spec import LayerSpec, register_layer_spec
from megac.model.transformer import MLPSpec, TransformerLayer
from megac.mpu import get_expert_tensor_parallel_world_size
from megac.nn import Module

EXPERT_SETTINGS = ("num_experts", *(field.name for field in fields(ModelConfig) if field.name.startswith("moe_")))


@register_layer_spec
class ExpertsSpec(LayerSpec):
    symbol, name = layer_spec.EXPERTS, "expert"
    settings = (*EXPERT_SETTINGS, "activation", "gate", "add_bias_linear", "sandwich_norm", "reordered_norm")
    flags = (*MLPSpec.flags, "ffn_hidden_size", "moe_per_layer_logging")

    def build(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> Module:
        return TransformerLayer(config, number, rotary, attention=False, experts=True)

    def multiply_adds(self, config: ModelConfig, seq_length: int) -> float:
        """Like Megatron, leaves out the router and ignores dropping."""
        hidden, latent = config.hidden_size, config.moe_latent_size or 0
        routed = (latent or hidden) * config.moe_router_topk * config.expert_size
        shared = hidden * (config.moe_shared_expert_intermediate_size or 0)
        return (3 if config.gate else 2) * (routed + shared) + 2 * hidden * latent

    def check_config(self, config: ModelConfig) -> None:
        if not config.num_experts:
            raise InputError("the layer pattern has expert layers (E), so num_experts must be given")
        if config.num_experts > _C.MAX_ROUTER_EXPERTS:
            raise InputError(f"num_experts is {config.num_experts}, and the limit is {_C.MAX_ROUTER_EXPERTS}")
        if config.moe_shared_expert_gate and not config.moe_shared_expert_intermediate_size:
            raise InputError("moe_shared_expert_gate needs moe_shared_expert_intermediate_size")
        _check_scores(config, config.num_experts)
        _check_groups(config, config.num_experts)
        _check_losses(config)
        if config.uses_sinkhorn:
            _check_sinkhorn(config)

    def resolved_settings(self, config: ModelConfig) -> dict[str, Any]:
        groups, group_topk, group_score_topk = config.router_groups
        is_softmax = config.moe_router_score_function == "softmax"
        return {
            "moe_ffn_hidden_size": config.expert_size,
            "moe_layer_freq": [int(config.has_experts(number)) for number in range(config.num_layers)],
            "moe_router_pre_softmax": is_softmax and not config.normalizes_topk,
            "moe_router_norm_topk_prob": config.normalizes_topk,
            "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor or 1.0,
            "moe_router_num_groups": groups,
            "moe_router_group_topk": group_topk,
            "moe_router_group_score_topk": group_score_topk,
        }

    def tensor_parallel_sizes(self, config: ModelConfig, ranks: int) -> dict[str, int]:
        """The routed experts have a tensor-parallel size of their own."""
        return {"--moe-shared-expert-intermediate-size": config.moe_shared_expert_intermediate_size or 0}

    def slow_kernel_warning(self, config: ModelConfig) -> str | None:
        sizes = (
            config.moe_latent_size or config.hidden_size,
            config.expert_size // get_expert_tensor_parallel_world_size(),
        )
        if _C.get_device() != "cuda" or not (config.params_dtype == float32 or any(size % 8 for size in sizes)):
            return None
        return (
            f"experts of {sizes[0]} x {sizes[1]} in {config.params_dtype.name} run without tensor cores, which need "
            "--bf16 or --fp16, and on each rank sizes that divide by 8"
        )


def _check_scores(config: ModelConfig, experts: int) -> None:
    topk, is_softmax = config.moe_router_topk, config.moe_router_score_function == "softmax"
    if topk > experts:
        raise InputError(f"moe_router_topk {topk} is more than num_experts {experts}")
    if is_softmax and config.moe_router_norm_topk_prob is not None:
        raise InputError("moe_router_norm_topk_prob is not for softmax scores, where moe_router_pre_softmax decides")
    if is_softmax and topk == 1 and config.normalizes_topk:
        raise InputError("moe_router_topk 1 needs moe_router_pre_softmax or other scores: a softmax of one logit is 1")
    if is_softmax and config.moe_router_enable_expert_bias:
        raise InputError("moe_router_enable_expert_bias needs moe_router_score_function sigmoid or sqrtsoftplus")
    if config.moe_apply_probs_on_input and topk != 1:
        raise InputError(f"moe_apply_probs_on_input needs moe_router_topk 1, not {topk}")


def _check_groups(config: ModelConfig, experts: int) -> None:
    groups, kept, topk = config.moe_router_num_groups, config.moe_router_group_topk, config.moe_router_topk
    if not kept:
        if (groups or 1) > 1:
            raise InputError("moe_router_num_groups needs moe_router_group_topk")
        return
    if not groups:
        raise InputError("moe_router_group_topk needs moe_router_num_groups")
    if experts % groups:
        raise InputError(f"num_experts {experts} does not divide by moe_router_num_groups {groups}")
    if kept > groups:
        raise InputError(f"moe_router_group_topk {kept} is more than moe_router_num_groups {groups}")
    if kept * (size := experts // groups) < topk:
        raise InputError(f"moe_router_topk {topk} is more than the experts in moe_router_group_topk {kept} groups")
    if not 1 <= (best := config.router_groups[2]) <= size:
        if config.moe_router_group_score_topk:
            raise InputError(f"moe_router_group_score_topk {best} is more than the {size} experts of a group")
        raise InputError(f"moe_router_group_topk {kept} is more than moe_router_topk {topk}")


def _check_sinkhorn(config: ModelConfig) -> None:
    """Megatron's Sinkhorn router would ignore these."""
    others = {
        "a balance loss": len(config.moe_router_load_balancing_type) > 1 or any(config.moe_aux_loss_coeff),
        "moe_router_enable_expert_bias": config.moe_router_enable_expert_bias,
        "moe_router_num_groups": config.router_groups[0] > 1,
        "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor not in (None, 1),
    }
    if used := [name for name, is_used in others.items() if is_used]:
        raise InputError(f"Sinkhorn routing does not work with {' or '.join(used)}")


def _check_losses(config: ModelConfig) -> None:
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    for kind in kinds:
        if kind not in (known := (*BALANCE_LOSSES, "sinkhorn", "none")):
            raise InputError(f"moe_router_load_balancing_type is {kind}, expected one of {', '.join(known)}")
        if kinds.count(kind) > 1:
            raise InputError(f"moe_router_load_balancing_type has {kind} twice")
    if len(kinds) != len(coefficients):
        raise InputError(
            f"moe_router_load_balancing_type and moe_aux_loss_coeff must have as many entries, not {len(kinds)} and "
            f"{len(coefficients)}"
        )
    others = ("moe_z_loss_coeff", "moe_router_bias_update_rate", "moe_input_jitter_eps")
    values = [("moe_aux_loss_coeff", each) for each in coefficients] + [(n, getattr(config, n) or 0) for n in others]
    for name, value in values:
        if not 0 <= value < (limit := 1 if name == "moe_input_jitter_eps" else math.inf):
            raise InputError(f"{name} is {value}, expected a number that is at least 0 and less than {limit}")
