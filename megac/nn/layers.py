"""Layers that are not sharded: every tensor-parallel rank holds a copy. tensor_parallel has the sharded ones."""

from numpy.typing import DTypeLike

from megac import _C
from megac._C import Tensor
from megac.core.dtypes import float32
from megac.nn import functional, init
from megac.nn.module import Module
from megac.nn.parameter import Parameter


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True, dtype: DTypeLike = float32) -> None:
        fill = init.uniform(in_features**-0.5)
        self.weight = Parameter.described((out_features, in_features), fill, dtype)
        self.bias = Parameter.described((out_features,), fill, dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _C.linear(x, self.weight, self.bias)


class Embedding(_C.Embedding, Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, dtype: DTypeLike = float32, init_std: float = 1.0
    ) -> None:
        self.weight = Parameter.described((num_embeddings, embedding_dim), init.normal(init_std), dtype)
        self.size, self.grad_scale = num_embeddings, 1.0


class LayerNorm(_C.Norm, Module):
    """With `zero_centered`, the gain is 1 + weight."""

    def __init__(
        self, size: int, eps: float = 1e-5, bias: bool = True, dtype: DTypeLike = float32, zero_centered: bool = False
    ) -> None:
        self.weight = Parameter.described((size,), init.zeros_ if zero_centered else init.ones_, dtype)
        self.bias = Parameter.described((size,), init.zeros_, dtype) if bias else None
        self.eps, self.gain_offset = eps, float(zero_centered)


class RMSNorm(LayerNorm):
    def __init__(self, size: int, eps: float = 1e-5, dtype: DTypeLike = float32, zero_centered: bool = False) -> None:
        super().__init__(size, eps, False, dtype, zero_centered)
        self.rms = True


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.p, self.training)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(x, self.approximate)


class Identity(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        """Ignores its arguments, so that it can stand in for another class."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x)
