"""What the architectures with experts share: the tensors of an expert layer, and DeepSeek-V3's sigmoid router."""

from collections.abc import Iterator
from typing import Any

from megac.convert.architecture import ConfigReader, WeightMapping, module_mappings
from megac.model import ModelConfig

GATED, UNGATED = ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")


def expert_mappings(name: str, hf_name: str, projections: tuple[str, ...] = GATED) -> Iterator[WeightMapping]:
    """Yields the mappings of an expert layer. `projections` are the names of one expert's matrices, in order."""
    *inputs, output = projections
    yield from module_mappings(f"{name}.router", f"{hf_name}.gate")
    yield WeightMapping(f"{name}.router.expert_bias", (f"{hf_name}.gate.e_score_correction_bias",))
    stacked_input = "gate_up_proj" if len(inputs) > 1 else "up_proj"
    for linear, parts, stacked in (("fc1", inputs, stacked_input), ("fc2", [output], "down_proj")):
        sizes, each = (1,) * len(parts), tuple(f"{hf_name}.experts.{{}}.{part}.weight" for part in parts)
        yield WeightMapping(
            f"{name}.experts.linear_{linear}.weight", each, sizes, stacked_name=f"{hf_name}.experts.{stacked}"
        )
        shared = (f"{hf_name}.shared_experts.{part}" for part in parts)
        yield from module_mappings(f"{name}.shared_experts.linear_{linear}", *shared, parts=sizes)
        yield from module_mappings(f"{name}.{linear}_latent_proj", f"{hf_name}.{linear}_latent_proj")


def read_count(settings: ConfigReader, key: str, alias: str, default: int) -> int:
    """Reads the number of experts. The alias overrides the key, as in transformers."""
    return int(settings.get(alias, int, settings.get(key, int, default)))


def read_sigmoid_router(
    settings: ConfigReader, experts: int, topk: int, size: int, groups: tuple[int, int] = (1, 1), scale: float = 1.0
) -> dict[str, Any]:
    """The arguments are the architecture's defaults. transformers ignores scoring_func and topk_method, but DeepSeek's
    own code does not, so a model that has other values is not one that transformers computes."""
    settings.expect("scoring_func", "sigmoid")
    settings.expect("topk_method", "noaux_tc")
    if (experts := read_count(settings, "n_routed_experts", "num_local_experts", experts)) < 2:
        settings.refuse(f"n_routed_experts is {experts}, expected 2 or more")
    return {
        "num_experts": experts,
        "moe_router_topk": settings.get("num_experts_per_tok", int, topk),
        "moe_ffn_hidden_size": settings.get("moe_intermediate_size", int, size),
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_norm_topk_prob": bool(settings.get_or_null("norm_topk_prob", bool, True)),
        "moe_router_topk_scaling_factor": settings.get("routed_scaling_factor", float, scale),
        "moe_router_num_groups": settings.get("n_group", int, groups[0]),
        "moe_router_group_topk": settings.get("topk_group", int, groups[1]),
        "moe_router_group_score_topk": 2,
    }


def write_sigmoid_router(config: ModelConfig) -> dict[str, Any]:
    if not config.num_experts:
        return {}
    return {
        "n_routed_experts": config.num_experts,
        "num_experts_per_tok": config.moe_router_topk,
        "moe_intermediate_size": config.expert_size,
        "norm_topk_prob": config.normalizes_topk,
        "routed_scaling_factor": float(config.moe_router_topk_scaling_factor or 1),
        "n_group": config.router_groups[0],
        "topk_group": config.router_groups[1],
    }
