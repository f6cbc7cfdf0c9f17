"""The experts as separate ops, for when one of their linear layers has a hook or is overridden.

This reads the router's choices on the host, and runs a GEMM for each expert.
"""

from typing import Any

import numpy as np

from megac import _C
from megac._C import Tensor
from megac.autograd import Function
from megac.core.tensor_ops import split


class GEMMOfEachExpert(Function):
    """The rows of x are sorted by expert, and `counts` has their number for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.x, ctx.weight, ctx.counts = x, weight, counts
        return _C.cat([_C.linear(rows, weight[expert]) for expert, rows in enumerate(split(x, counts))])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grads, inputs = split(grad, ctx.counts), split(ctx.x, ctx.counts)
        dx = _C.cat([rows @ ctx.weight[expert] for expert, rows in enumerate(grads)])
        d_weight = _C.cat([rows.t() @ x for rows, x in zip(grads, inputs, strict=True)])
        return dx, d_weight.view(ctx.weight.shape), None


def run_unfused(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Computes what `Experts.forward` does, by calling its linear layers."""
    numbers = ids.numpy().ravel() - experts.first_expert
    choices = np.flatnonzero((numbers >= 0) & (numbers < experts.num_local_experts))
    choices = choices[np.argsort(numbers[choices], kind="stable")]
    counts = np.bincount(numbers[choices], minlength=experts.num_local_experts).tolist()
    tokens, scales = Tensor(choices // ids.size(1)), weights.flatten()[Tensor(choices)].unsqueeze(1)
    rows = (x[tokens] * scales).to(x.dtype) if experts.weights_on_input else x[tokens]
    inner = _C.activate(experts.linear_fc1(rows, counts), experts.activation, experts.gate)
    y = experts.linear_fc2(inner, counts).float()
    y = y if experts.weights_on_input else y * scales
    return _C.add_rows(_C.full(x.shape, 0, y.dtype, x.device), tokens, y).to(x.dtype)
