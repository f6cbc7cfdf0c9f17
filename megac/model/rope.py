"""RoPE's frequencies, and the ways to scale them for a longer context: interpolation, Llama 3's, YaRN and LongRoPE."""

import math

from megac import _C
from megac.model.config import ModelConfig


def build_rotary(config: ModelConfig) -> _C.Rotary | None:
    """Returns the RoPE frequencies that all of a model's attention layers share, or None without RoPE."""
    if not config.has_rope:
        return None
    return _C.Rotary(frequencies(config), config.rotates_neighbors, config.position_axes, multiplier(config))


def check_longrope_positions(config: ModelConfig, batch: _C.Batch) -> None:
    """LongRoPE has factors for short contexts and for long ones, and a config holds only one set."""
    limit = config.max_position_embeddings
    if config.longrope_factors and limit and batch.tokens and (last := batch.positions.numpy().max()) >= limit:
        raise IndexError(
            f"position {last} is beyond the {limit} positions of this model's LongRoPE factors; `megac import "
            "--long-context` takes those for longer sequences"
        )


def frequencies(config: ModelConfig) -> tuple[float, ...]:
    """Returns each pair's angle at position 1."""
    values = [config.rotary_base ** (-pair / config.rotary_pairs) for pair in range(config.rotary_pairs)]
    if config.rope_scaling_factor:
        values = [_llama3_scaled(value, config.rope_scaling_factor, config) for value in values]
    if config.has_yarn:
        values = [value * _yarn_factor(pair, config) for pair, value in enumerate(values)]
    if config.longrope_factors:
        values = [value / factor for value, factor in zip(values, config.longrope_factors, strict=True)]
    return tuple(value / (config.rotary_seq_len_interpolation_factor or 1) for value in values)


def multiplier(config: ModelConfig) -> float:
    """Returns YaRN's or LongRoPE's factor on the cosines and sines."""
    if not config.has_yarn:
        return config.longrope_attention_factor
    ratio = yarn_magnitude(config, config.mscale) / yarn_magnitude(config, config.mscale_all_dim)
    return config.yarn_attention_factor or ratio


def yarn_magnitude(config: ModelConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(config.rotary_scaling_factor, 1))


def _llama3_scaled(frequency: float, factor: float, config: ModelConfig) -> float:
    low, high = config.rope_low_frequency_factor, config.rope_high_frequency_factor
    rotations = config.rope_original_length * frequency / (2 * math.pi)
    smooth = min(max((rotations - low) / (high - low), 0), 1)
    return frequency * (smooth + (1 - smooth) / factor)


def _yarn_factor(pair: int, config: ModelConfig) -> float:
    """Pairs that turn more than beta_fast times in the original context keep their frequency. Those that turn fewer
    than beta_slow times are interpolated, and a linear ramp joins the two."""
    turns = config.yarn_original_max_position_embeddings / (2 * math.pi)
    first, last = (
        config.rotary_pairs * math.log(turns / beta, config.rotary_base)
        for beta in (config.yarn_beta_fast, config.yarn_beta_slow)
    )
    if config.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * config.rotary_pairs - 1)
    ramp = min(max((pair - first) / (last - first or 0.001), 0), 1)
    return 1 - ramp + ramp / config.rotary_scaling_factor
