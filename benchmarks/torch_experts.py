"""The peer's mixture of experts, on PyTorch's grouped GEMM. It never waits for the device, so it compiles whole."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GroupedLinear(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(experts, outputs, inputs))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(rows, self.weight.to(rows.dtype).mT, offs=ends)  # autocast does not know this op


class Experts(nn.Module):
    """Megatron's default router, and gated experts without biases."""

    names = "pre_mlp_layernorm", "mlp"

    def __init__(self, config: Any, activate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_ffn_hidden_size
        self.topk, self.activate, self.router = config.moe_router_topk, activate, nn.Linear(hidden, count, bias=False)
        self.experts = nn.ModuleDict(
            {"linear_fc1": GroupedLinear(count, hidden, 2 * width), "linear_fc2": GroupedLinear(count, width, hidden)}
        )

    def forward(self, x: Tensor, rope: Any, mask: Any) -> Tensor:
        tokens = x.flatten(0, 1)
        logits, ids = self.router(tokens).float().topk(self.topk)
        sorted_ids, slots = ids.flatten().sort(stable=True)
        every_id = torch.arange(self.router.out_features, device=x.device)
        ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
        gate, up = self.experts["linear_fc1"](tokens[slots // self.topk], ends).chunk(2, dim=-1)
        # With the weights applied here, the backward pass does not need fc2's output.
        activated = self.activate(gate) * up * logits.softmax(-1).flatten()[slots, None]
        outputs = self.experts["linear_fc2"](activated.to(x.dtype), ends)
        rows = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=x.device))
        return outputs[rows].unflatten(0, (-1, self.topk)).sum(1).to(x.dtype).view_as(x)
