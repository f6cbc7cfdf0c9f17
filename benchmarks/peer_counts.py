"""What compiled PyTorch moves and keeps in a step, estimated from the model's shapes and not counted from a run.

It assumes that the compiler fuses all that lies between two GEMMs within a block. So it errs in the peer's favour.
"""

from typing import NamedTuple

from workload import Workload

from megac.model import ModelConfig

BF16 = 2
# Bytes for each parameter. In a micro-batch `autocast` casts it (6), casts its gradient back (6) and adds that up (12),
# where `masters` only adds (6). In the update both clip (12) and run AdamW (28), and `masters` casts both ways (12).
CASTS, ADDS = {"autocast": 12, "masters": 0}, {"autocast": 12, "masters": 6}
UPDATE, HELD = {"autocast": 40, "masters": 52}, {"autocast": 18, "masters": 16}
SCAN_PASSES = 24 + 50  # torch_mamba.scan's operands and copies, forward and backward, in arrays of y's size


class Branch(NamedTuple):
    """In elements for each token."""

    moved: float  # by memory-bound kernels, forward and backward
    kept: float  # for the backward pass
    launches: int  # besides the GEMMs of its linear layers
    scanned: float = 0  # moved by the scan


class PeerCounts(NamedTuple):
    bytes: float  # in memory-bound kernels
    scan_bytes: float
    launches: int
    peak_bytes: float


def branch_of(kind: str, config: ModelConfig) -> Branch:
    hidden, biased, drops = config.hidden_size, config.add_bias_linear, config.hidden_dropout > 0
    # The residual sum and the norm: 4 passes each way, and one more at a block's edge. A mask is half a pass.
    moved, kept, launches = (8.5 + 2 * drops + biased) * hidden, (2 + 0.5 * drops) * hidden, 7 + 7 * biased
    if kind == "*":  # the three gradients are joined into one array, and rotary positions copy Q and K
        keys = config.query_groups * config.head_size
        qkv, turned = hidden + 2 * keys, (hidden + keys) * (config.position_embedding_type == "rope")
        return Branch(moved + (2 + biased) * qkv + 2 * turned, kept + qkv + turned + hidden, launches + 7)
    if kind == "-" and config.num_experts:
        # The rows are gathered into an array, which is kept, and summed from one; and so are their gradients.
        rows, width = config.moe_router_topk * hidden, config.moe_router_topk * config.expert_size
        return Branch(moved + 4 * (rows + hidden) + 8 * width, kept + rows + 3 * width, launches + 25)
    if kind == "-":
        width, first = config.intermediate_size, config.intermediate_size * (2 if config.gate else 1)
        return Branch(moved + (3 + biased) * first + 2 * width, kept + first + width, launches + 2)
    inner = config.mamba_inner_size
    convolved = inner + 2 * config.mamba_num_groups * config.mamba_state_dim
    return Branch(
        moved + 9 * convolved + 8 * inner, kept + 2 * convolved + 10 * inner, launches + 60, SCAN_PASSES * inner
    )


def peer_counts(workload: Workload, parameters: int, variant: str) -> PeerCounts:
    config, micro_batches = ModelConfig(**workload.config), workload.micro_batches
    branches = [branch_of(kind, config) for kind in config.hybrid_layer_pattern or "*-" * config.num_layers]
    moved, kept, launches, scanned = map(sum, zip(*branches, strict=True))
    tokens = workload.micro_batch_size * workload.seq_length
    # The loss reads the logits, and its backward pass overwrites them. The embedding's gradient is a dense array.
    each = (
        BF16 * tokens * (moved + 3 * config.vocab_size) + (4 + ADDS[variant]) * config.vocab_size * config.hidden_size
    )
    weights = micro_batches * CASTS[variant] + (micro_batches - 1) * ADDS[variant] + UPDATE[variant]
    return PeerCounts(
        micro_batches * each + weights * parameters,
        micro_batches * BF16 * tokens * scanned,
        micro_batches * launches,
        HELD[variant] * parameters + BF16 * tokens * (kept + config.vocab_size),
    )
