"""Layers whose weights are split among the tensor ranks, and recomputation."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from megac import _C, mpu
from megac._C import Tensor
from megac.context import current_args
from megac.dtypes import float32
from megac.mpu import broadcast_data
from megac.nn import Module, Parameter, Split, init

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "broadcast_data",
    "checkpoint",
    "vocab_parallel_cross_entropy",
]


def _dtype_of(config: Any) -> DTypeLike:
    return getattr(config or current_args(), "params_dtype", float32)


def _default_init(config: Any) -> init.Initializer:
    return init.normal(getattr(config or current_args(), "init_method_std", 0.02))


class ColumnParallelLinear(_C.ColumnLinear, Module):
    """Each rank holds some of the outputs; of fused parts, those that `split` says. Returns (y, bias or None)."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = False,
        *,
        config: Any = None,
        init_method: init.Initializer | None = None,
        skip_bias_add: bool = False,
        split: Split | None = None,
    ) -> None:
        split = split or Split.evenly(0, (output_size,), mpu.get_tensor_model_parallel_world_size())
        dtype, fill = _dtype_of(config), init_method or _default_init(config)
        self.weight = Parameter.described((output_size, input_size), fill, dtype, split)
        self.bias = Parameter.described((output_size,), init.zeros_, dtype, split) if bias else None
        self.skip_bias_add = skip_bias_add


class RowParallelLinear(_C.RowLinear, Module):
    """Each rank holds some of the inputs, and the products are summed. Returns (y, bias or None)."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = True,
        *,
        config: Any = None,
        init_method: init.Initializer | None = None,
        skip_bias_add: bool = False,
    ) -> None:
        split = Split.evenly(1, (input_size,), mpu.get_tensor_model_parallel_world_size())
        dtype, fill = _dtype_of(config), init_method or _default_init(config)
        self.weight = Parameter.described((output_size, input_size), fill, dtype, split)
        self.bias = Parameter.described((output_size,), init.zeros_, dtype) if bias else None
        self.skip_bias_add = skip_bias_add


def vocabulary_weight(rows: int, padded_rows: int, width: int, fill: init.Initializer, dtype: DTypeLike) -> Parameter:
    split = Split.padded(rows, padded_rows, mpu.get_tensor_model_parallel_world_size())
    return Parameter.described((rows, width), fill, dtype, split)


class VocabParallelEmbedding(_C.Embedding, Module):
    """Each rank holds some of the rows."""

    is_unit = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        config: Any = None,
        init_method: init.Initializer | None = None,
        weight: Parameter | None = None,
    ) -> None:
        if weight is None:
            fill = init_method or _default_init(config)
            weight = vocabulary_weight(num_embeddings, num_embeddings, embedding_dim, fill, _dtype_of(config))
        self.weight, self.size, self.grad_scale = weight, num_embeddings, 1.0


def vocab_parallel_cross_entropy(logits: Tensor, target: Any) -> Tensor:
    """One fp32 loss for each target, from this rank's slice of the logits."""
    return _C.cross_entropy(logits, target)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, keeping only the arguments, and running it again with the same dropout in the backward pass.

    A bool before the arguments is Megatron's `distribute_saved_activations`, and is not passed on.
    """
    return _C.checkpoint(function, args[1:] if args and isinstance(args[0], bool) else args)
