"""The arithmetic of a step, by Megatron's 2026 formula, and what a card can do at best."""

from megac.core.dtypes import DType, float32
from megac.model import ModelConfig

# Dense 16-bit tensor-core TFLOP/s. The first name found in the card's description counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def multiply_adds(config: ModelConfig, seq_length: int) -> dict[str, float]:
    """In one token's forward pass through each kind of layer, with the causal half of attention."""
    hidden, head = config.hidden_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.query_groups * head
    inner = config.mamba_inner_size
    projected = 3 * inner + 2 * config.mamba_num_groups * config.mamba_state_dim + config.mamba_heads
    return {
        "*": 2 * hidden * (queries + keys) + seq_length * queries,
        "-": (3 if config.gate else 2) * hidden * config.intermediate_size,
        "M": hidden * projected + 3.5 * inner * config.mamba_state_dim,
    }


def flops_per_sample(config: ModelConfig, seq_length: int, vocabulary_rows: int | None = None) -> float:
    """Forward and backward, without recomputation."""
    layers = config.hybrid_layer_pattern or "*-" * config.num_layers
    total = sum(layers.count(kind) * count for kind, count in multiply_adds(config, seq_length).items())
    return 6 * seq_length * (total + config.hidden_size * (vocabulary_rows or config.vocab_size_with_padding(1)))


def peak_tflops(description: str, dtype: DType) -> float | None:
    """None for a device that is not listed, and in fp32, which does not run on the tensor cores."""
    return None if dtype == float32 else next((peak for name, peak in _PEAKS.items() if name in description), None)
