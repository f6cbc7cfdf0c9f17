"""The frequencies of rotary positions."""

import math

from megac import _C
from megac.model.config import ModelConfig


def _llama3_scaled(frequency: float, factor: float, config: ModelConfig) -> float:
    low, high = config.rope_low_frequency_factor, config.rope_high_frequency_factor
    turns = config.rope_original_length * frequency / (2 * math.pi)
    kept = min(max((turns - low) / (high - low), 0), 1)
    return frequency * (kept + (1 - kept) / factor)


def rotary_of(config: ModelConfig) -> _C.Rotary | None:
    if config.position_embedding_type != "rope":
        return None
    frequencies = [config.rotary_base ** (-pair / config.rotary_pairs) for pair in range(config.rotary_pairs)]
    if config.rope_scaling_factor:
        frequencies = [_llama3_scaled(frequency, config.rope_scaling_factor, config) for frequency in frequencies]
    stretch = config.rotary_seq_len_interpolation_factor or 1
    return _C.Rotary(tuple(each / stretch for each in frequencies), config.rotary_interleaved, config.position_axes)
