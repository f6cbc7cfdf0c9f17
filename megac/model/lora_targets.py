"""The names that `lora_targets` takes, and the checks of LoRA's settings.

A target is known by its name in Hugging Face's Llama, DeepSeek-V3 or Mamba-2. Other names stand for one or more.
"""

from typing import Any

from megac.errors import InputError
from megac.model.layer_spec import ATTENTION, EXPERTS, MAMBA, MLP

LORA_SETTINGS = "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"
MAX_RANK = 4096

# Each linear layer's parts, by Megatron's name for it.
PARTS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
    "in_proj": ("in_proj",),
    "out_proj": ("out_proj",),
}
# The targets that give a fused layer one adapter for all its parts, as PEFT does where Hugging Face fuses them too.
FUSED = {"linear_qkv": "qkv_proj", "linear_fc1": "gate_up_proj"}
_ALIASES = PARTS | {
    **{f"linear_{part}": (f"{part}_proj",) for part in "qkv"},
    "linear_fc1_gate": ("gate_proj",),
    "linear_fc1_up": ("up_proj",),
    **dict.fromkeys(("c_attn", "query_key_value"), ("qkv_proj",)),
    **dict.fromkeys(("c_fc", "dense_h_to_4h", "gate_up_proj"), ("gate_up_proj",)),
    "c_proj": ("o_proj", "down_proj"),
    "dense": ("o_proj",),
    "dense_4h_to_h": ("down_proj",),
}


def _available_targets(config: Any) -> list[str]:
    symbols, found = config.layer_symbols, list[str]()
    if ATTENTION in symbols and config.multi_latent_attention:
        found += ["q_a_proj", "q_b_proj"] if config.q_lora_rank else ["q_proj"]
        found += ["kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    elif ATTENTION in symbols:
        found += ["q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"]
    if MLP in symbols or (EXPERTS in symbols and config.moe_shared_expert_intermediate_size):
        found += ["gate_proj", "up_proj", "gate_up_proj", "down_proj"] if config.gate else ["up_proj", "down_proj"]
    return found + ["in_proj", "out_proj"] * (MAMBA in symbols)


def resolve_targets(config: Any) -> tuple[str, ...]:
    """Returns the targets that the config names. The default leaves out Mamba's out_proj, which PEFT refuses."""
    available, found = _available_targets(config), set[str]()
    for name in config.lora_targets or ("all-linear",):
        meant = set(_ALIASES.get(name, (name,)))
        if name == "all-linear":
            meant = set(available) - {"out_proj", *FUSED.values()}
        elif meant == {"gate_up_proj"} and not config.gate:
            meant = {"up_proj"}
        if meant.isdisjoint(available) or (name == "linear_qkv" and config.multi_latent_attention):
            experts = "; routed experts take no adapters" * (EXPERTS in config.layer_symbols)
            raise InputError(
                f"lora_targets has {name!r:.80}, but this model's targets are {', '.join(available) or 'none'}{experts}"
            )
        found |= meant.intersection(available)
    for layer, fused in FUSED.items():
        if fused in found and (parts := found.intersection(PARTS[layer])):
            raise InputError(f"lora_targets names both all of {layer} as one matrix, and its part {min(parts)}")
    return tuple(name for name in available if name in found)


def check_lora_settings(config: Any) -> None:
    if config.lora_rank is None:
        if given := [name for name in LORA_SETTINGS if getattr(config, name)]:
            raise InputError(f"{given[0]} needs lora_rank")
        return
    if not isinstance(config.lora_rank, int) or not 0 < config.lora_rank <= MAX_RANK:
        raise InputError(f"lora_rank is {config.lora_rank}, expected a whole number from 1 to {MAX_RANK}")
    if config.lora_alpha is not None and not config.lora_alpha > 0:
        raise InputError(f"lora_alpha is {config.lora_alpha}, expected a positive number")
    if not 0 <= config.lora_dropout < 1:
        raise InputError(f"lora_dropout is {config.lora_dropout}, expected a probability below 1")
    if config.lora_targets == ():
        raise InputError("lora_targets is empty")
    resolve_targets(config)


def resolved_lora_settings(config: Any) -> dict[str, Any]:
    if not config.lora_rank:
        return {}
    return {"lora_alpha": float(config.lora_alpha or config.lora_rank), "lora_targets": resolve_targets(config)}


def split_targets(names: Any) -> tuple[str, ...] | None:
    """Takes one string or several, with commas or spaces between the names."""
    text = names if names is None or isinstance(names, str) else " ".join(names)
    return None if text is None else tuple(text.replace(",", " ").split())
