"""Megatron's tensor_parallel: the mappings, the layers with sharded weights, and activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import DTypeLike

from megac import _C, mpu
from megac._C import Batch, Tensor
from megac.core.dtypes import float32
from megac.core.functional import IGNORED_LABEL, as_tensor
from megac.core.random import manual_seed as model_parallel_cuda_manual_seed
from megac.distributed.comm import ProcessGroup, TensorMapping
from megac.global_vars import current_args
from megac.mpu import broadcast_data
from megac.nn import Module, Parameter, Split, init
from megac.nn.fp8 import fp8_state
from megac.nn.recompute import recompute

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "all_to_all",
    "broadcast_data",
    "checkpoint",
    "copy_to_tensor_model_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "get_cuda_rng_tracker",
    "model_parallel_cuda_manual_seed",
    "reduce_from_tensor_model_parallel_region",
    "scatter_to_tensor_model_parallel_region",
    "vocab_parallel_cross_entropy",
]


def _dtype_of(config: Any) -> DTypeLike:
    return getattr(config or current_args(), "params_dtype", float32)


def _default_init(config: Any) -> init.Initializer:
    return init.normal(getattr(config or current_args(), "init_method_std", 0.02))


def _is_sequence_parallel(config: Any) -> bool:
    return bool(getattr(config or current_args(), "sequence_parallel", False))


def copy_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """Returns x, and all-reduces its gradient over the tensor-parallel group."""
    return mpu.get_tensor_model_parallel_group().apply_mapping(x, TensorMapping.IDENTITY, TensorMapping.ALL_REDUCE)


def reduce_from_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """All-reduces x over the tensor-parallel group. The gradient passes unchanged."""
    return mpu.get_tensor_model_parallel_group().apply_mapping(x, TensorMapping.ALL_REDUCE, TensorMapping.IDENTITY)


def gather_from_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """All-gathers x along the last axis."""
    shards = mpu.get_tensor_model_parallel_group().apply_mapping(
        x.unsqueeze(0), TensorMapping.ALL_GATHER, TensorMapping.SCATTER
    )
    return shards.permute(*range(1, x.ndim), 0, x.ndim).flatten(-2)


def scatter_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """This rank's shard of the last axis."""
    group = mpu.get_tensor_model_parallel_group()
    shards = x.view(*x.shape[:-1], group.size, x.shape[-1] // group.size).permute(-2, *range(x.ndim - 1), -1)
    return group.apply_mapping(shards, TensorMapping.SCATTER, TensorMapping.ALL_GATHER).squeeze(0)


def all_to_all(group: ProcessGroup, x: Tensor) -> Tensor:
    """A differentiable `group.all_to_all(x)`: the gradient of each chunk returns to the rank that sent it."""
    return group.apply_mapping(x, TensorMapping.ALL_TO_ALL, TensorMapping.ALL_TO_ALL)


class ColumnParallelLinear(_C.ColumnLinear, Module):
    """A linear layer that is sharded along its outputs: evenly, or as `split` says. Returns (y, bias or None).

    Under sequence parallelism it all-gathers its input. If the batch is passed, y has one row for each of its tokens;
    otherwise y also has the rows that pad the shards to equal length. A `replicated` layer is not sharded and does not
    communicate: every rank has the whole weight, and applies it to the rows that it is given.
    """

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
        replicated: bool = False,
    ) -> None:
        tp = mpu.get_tensor_model_parallel_group()
        split = None if replicated else split or Split.evenly(0, (output_size,), tp.size)
        dtype, fill = _dtype_of(config), init_method or _default_init(config)
        self.weight = Parameter.described((output_size, input_size), fill, dtype, split)
        self.bias = Parameter.described((output_size,), init.zeros_, dtype, split) if bias else None
        self.fp8 = fp8_state(config, self.weight)
        self.skip_bias_add, self.gather_output = skip_bias_add, gather_output and not replicated
        self.group, self.sequence_parallel = None if replicated else tp, _is_sequence_parallel(config)

    def forward(self, x: Tensor, batch: Batch | None = None, /) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x, batch)
        return gather_from_tensor_model_parallel_region(y) if self.gather_output else y, bias


class RowParallelLinear(_C.RowLinear, Module):
    """A linear layer that is sharded along its inputs, and sums the ranks' results. Returns (y, bias or None)."""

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
        partial = None if skip_bias_add else False  # added inside the layer, the bias sees all tokens' gradients
        self.bias = Parameter.described((output_size,), init.zeros_, dtype, partial=partial) if bias else None
        self.fp8 = fp8_state(config, self.weight)
        self.skip_bias_add, self.input_is_parallel = skip_bias_add, input_is_parallel
        self.group, self.sequence_parallel = mpu.get_tensor_model_parallel_group(), _is_sequence_parallel(config)

    def forward(self, x: Tensor, batch: Batch | None = None, /) -> tuple[Tensor, Tensor | None]:
        return super().forward(x if self.input_is_parallel else scatter_to_tensor_model_parallel_region(x), batch)


def vocabulary_weight(rows: int, padded_rows: int, width: int, fill: init.Initializer, dtype: DTypeLike) -> Parameter:
    split = Split.padded(rows, padded_rows, mpu.get_tensor_model_parallel_world_size())
    return Parameter.described((rows, width), fill, dtype, split)


class VocabParallelEmbedding(_C.Embedding, Module):
    """An embedding that is sharded along the vocabulary."""

    has_own_buckets = True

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
        self.group = mpu.get_tensor_model_parallel_group()


def vocab_parallel_cross_entropy(logits: Tensor, target: Any) -> Tensor:
    """One fp32 loss for each target, from this rank's shard of the logits. A target of -100 has a loss of 0."""
    target, group = as_tensor(target), mpu.get_tensor_model_parallel_group()
    if not (is_ignored := target == IGNORED_LABEL).any():
        return _C.cross_entropy(logits, target, group)
    return _C.where(is_ignored, 0, _C.cross_entropy(logits, target.masked_fill(is_ignored, 0), group))


class _RngTracker:
    """Megatron's tracker of random streams. megac's own layers need none."""

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, each tensor-parallel rank draws different random numbers. Outside, all draw the same."""
        seed, step, sample, draws = _C.get_random_state()
        _C.set_random_state(seed + 2718 + mpu.get_tensor_model_parallel_rank(), step, sample, draws)
        try:
            yield
        finally:
            _C.set_random_state(seed, *_C.get_random_state()[1:])


def get_cuda_rng_tracker() -> _RngTracker:
    return _RngTracker()


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Activation checkpointing: calls `function(*args)`, saves only the arguments, and recomputes it in backward.

    The recomputation uses the same dropout masks, and the modules that it calls have the attributes of the first run,
    including their training mode. If it still gives a different result, the backward pass raises RuntimeError.

    A bool before the arguments is Megatron's `distribute_saved_activations`, and is not passed on.
    """
    return recompute(function, args[1:] if args and isinstance(args[0], bool) else args)
