"""RoPE's keys in a config.json: its base, the share of a head that it rotates, and its scaling."""

import math
from dataclasses import replace
from typing import Any

from megac.convert.architecture import ConfigReader
from megac.model import ModelConfig
from megac.model.config import YARN_SETTINGS
from megac.model.rope import multiplier

_KINDS = "default", "llama3", "yarn", "longrope"


def scaling_key(settings: ConfigReader) -> str:
    return "rope_scaling" if settings.record.get("rope_scaling") else "rope_parameters"


def read_rope(
    settings: ConfigReader, length: int, base: float, percent: float | None, is_latent: bool
) -> dict[str, Any]:
    """`base` and `percent` are the architecture's defaults. One without a `percent` always rotates whole heads."""
    key = scaling_key(settings)
    rope = ConfigReader(settings.get(key, dict, {}), f"{settings.where}: {key}")
    if nested := [name for name, value in rope.record.items() if isinstance(value, dict)]:
        rope.refuse(f"{nested[0]!r:.80} has settings of its own, and only one set for all layers is supported")
    found = {"rotary_base": rope.get("rope_theta", float, settings.get("rope_theta", float, base))}
    if percent is None:
        for each in (settings, rope):
            each.expect("partial_rotary_factor", 1.0)
    else:
        outer = settings.get_or_null("partial_rotary_factor", float, percent)
        found["rotary_percent"] = rope.get("partial_rotary_factor", float, 1.0 if outer is None else outer)
    kind = rope.expect("rope_type" if "rope_type" in rope.record else "type", *_KINDS[: 4 - is_latent])
    if kind == "default":
        return found
    original = rope.get("original_max_position_embeddings", int, length)
    if (original := settings.get("original_max_position_embeddings", int, original)) < 1:
        rope.refuse(f"original_max_position_embeddings is {original}, expected a positive number")
    if kind == "yarn":
        return found | _read_yarn(rope, length, original, is_latent)
    if kind == "longrope":
        return found | _read_longrope(rope, length, original)
    if is_latent:
        rope.expect("mscale_all_dim", 0)
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if not low < high:
        rope.refuse(f"high_freq_factor is {high}, expected more than low_freq_factor {low}")
    return found | {
        "rope_scaling_factor": rope.get("factor", float),
        "rope_original_length": original,
        "rope_low_frequency_factor": low,
        "rope_high_frequency_factor": high,
    }


def _read_yarn(rope: ConfigReader, length: int, original: int, is_latent: bool) -> dict[str, Any]:
    """transformers takes the mscales' ratio only if it has both. Latent attention's scores always take the second."""
    factor = rope.get("factor", float, length / original if "factor" in rope.record else ...)
    mscale, all_dim = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    attention_factor = rope.get("attention_factor", float, None)
    if is_latent and all_dim and not mscale and attention_factor is None:
        attention_factor = 1 + 0.1 * math.log(max(factor, 1))
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": original,
        "yarn_beta_fast": rope.get("beta_fast", float, 0) or 32.0,
        "yarn_beta_slow": rope.get("beta_slow", float, 0) or 1.0,
        "yarn_correction_range_round_to_int": bool(rope.get_or_null("truncate", bool, True)),
        "mscale": mscale if mscale and all_dim else 1.0,
        "mscale_all_dim": all_dim if mscale or is_latent else 0.0,
        "yarn_attention_factor": attention_factor,
    }


def _read_longrope(rope: ConfigReader, length: int, original: int) -> dict[str, Any]:
    """transformers takes the long factors for a batch that exceeds the original length. In megac a token's result never
    depends on the rest of its batch, so a model has the short factors, and only the length for which they hold."""
    short, long = rope.get("short_factor", list[float]), rope.get("long_factor", list[float])
    factor = rope.get("factor", float, length / original)
    magnitude = math.sqrt(1 + math.log(factor, max(original, 2))) if factor > 1 else 1.0
    return {
        "longrope_factors": tuple(short),
        "longrope_attention_factor": rope.get("attention_factor", float, magnitude),
        "max_position_embeddings": length if short == long else min(length, original),
    }


def with_long_factors(settings: ConfigReader) -> ConfigReader:
    """Returns the config.json of a model that takes LongRoPE's long factors at every length."""
    rope = settings.get(key := scaling_key(settings), dict, {})
    if "long_factor" not in rope:
        settings.refuse("--long-context was given, but the model has no LongRoPE")
    return settings.with_values(**{key: rope | {"short_factor": rope["long_factor"]}})


def with_transformers_yarn(config: ModelConfig) -> ModelConfig:
    """Returns the same model with its YaRN settings spelled as `read_rope` gives them."""
    is_scaled = config.has_yarn and (config.rotary_scaling_factor != 1 or multiplier(config) != 1)
    scales_scores = config.multi_latent_attention and config.mscale_all_dim and config.rotary_scaling_factor > 1
    if not (is_scaled or scales_scores):
        return replace(config, **{name: getattr(ModelConfig, name) for name in YARN_SETTINGS})
    if config.mscale != 1 and not (config.mscale and config.mscale_all_dim):
        return replace(config, mscale=1.0, yarn_attention_factor=multiplier(config))
    return config


def _write_scaling(config: ModelConfig) -> dict[str, Any] | None:
    if config.rope_scaling_factor:
        return {
            "rope_type": "llama3",
            "factor": float(config.rope_scaling_factor),
            "low_freq_factor": float(config.rope_low_frequency_factor),
            "high_freq_factor": float(config.rope_high_frequency_factor),
            "original_max_position_embeddings": config.rope_original_length,
        }
    if config.longrope_factors:
        return {
            "rope_type": "longrope",
            **{key: list(map(float, config.longrope_factors)) for key in ("short_factor", "long_factor")},
            "factor": 1.0,
            "attention_factor": float(config.longrope_attention_factor),
        }
    if not config.has_yarn or (config.rotary_scaling_factor == 1 and multiplier(config) == 1):
        return None
    mscales = {"mscale": float(config.mscale), "mscale_all_dim": float(config.mscale_all_dim)}
    return {
        "rope_type": "yarn",
        "factor": float(config.rotary_scaling_factor),
        "original_max_position_embeddings": config.yarn_original_max_position_embeddings,
        "beta_fast": float(config.yarn_beta_fast),
        "beta_slow": float(config.yarn_beta_slow),
        "truncate": config.yarn_correction_range_round_to_int,
        **(mscales if config.mscale_all_dim else {}),
        **({"attention_factor": float(config.yarn_attention_factor)} if config.yarn_attention_factor else {}),
    }


def write_rope(config: ModelConfig) -> dict[str, Any]:
    """Uses the older keys, which every release of transformers reads."""
    return {"rope_theta": float(config.rotary_base), "rope_scaling": _write_scaling(config)}
