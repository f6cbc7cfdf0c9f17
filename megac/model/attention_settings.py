"""Which layers have RoPE and a sliding window, and the checks of the settings that vary attention and its layer."""

from typing import Any

from megac.errors import InputError
from megac.model.config import ModelConfig

# Latent attention has none of these.
_ORDINARY_ONLY = (
    *("attention_output_gate", "no_rope_freq", "softmax_scale", "attn_logit_softcapping"),
    "qk_layernorm_across_heads",
)
SETTINGS = (*_ORDINARY_ONLY, "window_attn_skip_freq")


def has_rope_in(config: ModelConfig, number: int) -> bool:
    """As in Megatron, the layers of multi-token prediction start the pattern again."""
    freq, number = config.no_rope_freq, number % config.num_layers
    return not (freq and ((number + 1) % freq == 0 if isinstance(freq, int) else freq[number]))


def window_in(config: ModelConfig, number: int) -> int | None:
    freq, number = config.window_attn_skip_freq, number % config.num_layers
    slides = not freq or ((number + 1) % freq if isinstance(freq, int) else freq[number])
    return config.window_size if slides else None


def resolved_patterns(config: ModelConfig) -> dict[str, Any]:
    """Spells each pattern as a 0 or 1 for each layer, or as None if it leaves no layer out."""
    no_rope = tuple(int(config.has_rope and not has_rope_in(config, n)) for n in range(config.num_layers))
    slides = tuple(int(window_in(config, n) is not None) for n in range(config.num_layers))
    return {
        "no_rope_freq": no_rope if any(no_rope) else None,
        "window_size": config.window_size if any(slides) else None,
        "window_attn_skip_freq": slides if any(slides) and not all(slides) else None,
    }


def check_config(config: ModelConfig) -> None:
    for name in ("no_rope_freq", "window_attn_skip_freq"):
        freq = getattr(config, name)
        if isinstance(freq, tuple) and len(freq) != config.num_layers:
            raise InputError(f"{name} has {len(freq)} entries, but num_layers is {config.num_layers}")
        if freq is not None and not (freq > 0 if isinstance(freq, int) else set(freq) <= {0, 1}):
            raise InputError(f"{name} is {freq!s:.60}, expected a number above 0, or a 0 or 1 for each layer")
    for name in _ORDINARY_ONLY:
        if config.multi_latent_attention and getattr(config, name):
            raise InputError(f"multi_latent_attention does not work with {name}")
    if config.qk_layernorm_across_heads and not (config.qk_layernorm and config.normalization == "RMSNorm"):
        raise InputError("qk_layernorm_across_heads needs qk_layernorm and RMSNorm")
