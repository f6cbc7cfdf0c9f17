"""Which of a model's layers miss the GPU's fastest kernels. The back end knows; a job says so before its first step."""

from megac import _C
from megac.model import ModelConfig
from megac.model.patterns import ATTENTION, MAMBA


def slow_kernels(config: ModelConfig) -> list[str]:
    """One sentence for each kind of layer that is slow on the default device, with the cause and the cure."""
    kinds, dtype = config.hybrid_layer_pattern or ATTENTION, config.params_dtype
    reasons = [
        ATTENTION in kinds and _C.why_slow_attention(dtype, config.head_size),
        MAMBA in kinds and _C.why_slow_scan(dtype, config.mamba_head_dim, config.mamba_state_dim),
    ]
    return [reason for reason in reasons if reason]
