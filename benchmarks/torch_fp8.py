"""The peer's FP8 linear layer: current per-tensor scaling through torch._scaled_mm, for torch.compile to fuse."""

from typing import Any

import torch
from torch import Tensor, nn

Cast = tuple[Tensor, Tensor]  # the FP8 values, and 1 / s


def cast(x: Tensor, dtype: torch.dtype) -> Cast:
    largest = torch.finfo(dtype).max
    scale = largest / x.abs().amax().float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def transposed(x: Cast) -> Cast:
    return x[0].t().contiguous(), x[1]


def gemm(a: Cast, b: Cast, fast: bool = False) -> Tensor:
    """a b^T"""
    return torch._scaled_mm(a[0], b[0].t(), a[1], b[1], out_dtype=torch.bfloat16, use_fast_accum=fast)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        operands = cast(x, torch.float8_e4m3fn), cast(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(*operands[0], *operands[1])
        ctx.gradient_dtype = gradient_dtype
        return gemm(*operands, fast=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, grad = ctx.saved_tensors[:2], ctx.saved_tensors[2:], cast(dy.contiguous(), ctx.gradient_dtype)
        return gemm(grad, transposed(weight)), gemm(transposed(grad), transposed(x)), None


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, fp8_format: str) -> None:
        super().__init__(inputs, outputs, bias)
        self.gradient_dtype = torch.float8_e5m2 if fp8_format == "hybrid" else torch.float8_e4m3fn

    def forward(self, x: Tensor) -> Tensor:
        y = Product.apply(x.flatten(0, -2), self.weight, self.gradient_dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias
