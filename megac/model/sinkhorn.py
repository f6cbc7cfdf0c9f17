"""Sinkhorn routing (S-BASE, Clark et al. 2022), which balances the experts within each training micro-batch."""

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import float32
from megac.core.tensor_ops import log_softmax
from megac.distributed.comm import ProcessGroup
from megac.model.config import SCORE_FUNCTIONS

_TOLERANCE, _EPSILON = 1e-4, 1e-8  # Megatron's
_MAX_ITERATIONS = 200
_LOWEST_LOGIT = -80.0  # its sigmoid is still above 0 in fp32, and so above that of an expert that is not chosen


def balanced_logits(logits: Tensor, group: ProcessGroup) -> Tensor:
    """Adds an offset to each expert's logits, so that the softmax gives all experts the same total.

    The ranks of `group` hold the other tokens of the micro-batch.
    """
    experts = logits.size(1)
    cost, scales = (logits - logits.amax(1, keepdim=True)).exp(), _C.full((experts,), 1, float32, logits.device)
    tokens = group.all_reduce(_C.full((1,), len(logits), float32, logits.device)).clamp(min=1)
    for _ in range(_MAX_ITERATIONS):
        rows = (cost * scales).sum(1, keepdim=True) + _EPSILON
        totals = group.all_reduce((cost / rows).sum(0)) / tokens
        scales, before = 1 / (experts * (totals + _EPSILON)), scales
        if not float((scales - before).abs().mean()) > _TOLERANCE:
            break
    return logits + scales.log()


def route(
    logits: Tensor, topk: int, group: ProcessGroup, capacity: int, drops_by_position: bool
) -> tuple[Tensor, Tensor]:
    """The balanced logits choose the experts. Their weights are the plain logits' sigmoid for top-1, else softmax."""
    _, chosen = _C.route(balanced_logits(logits.detach(), group), SCORE_FUNCTIONS["softmax"], topk)
    experts = Tensor(np.arange(logits.size(1), dtype=np.int32), device=logits.device)
    is_left_out = (chosen.unsqueeze(2) != experts).all(1)
    # The sigmoid router picks the chosen entries, and applies the capacity. The sigmoid of log p is p / (1 + p).
    ranked = (logits if topk == 1 else log_softmax(logits)).clamp(min=_LOWEST_LOGIT).masked_fill(is_left_out, -1e30)
    weights, ids = _C.route(
        ranked,
        SCORE_FUNCTIONS["sigmoid"],
        topk,
        normalize=False,
        capacity=capacity,
        drops_by_position=drops_by_position,
    )
    return weights if topk == 1 else weights / (1 - weights), ids
