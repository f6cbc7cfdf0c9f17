"""This rank's place among the others, under the names of Megatron's parallel_state. One process needs no set-up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from megac._C import ParallelState, Tensor
from megac.distributed import backends
from megac.distributed.comm import ProcessGroup

_AXES = ("t", "c", "d", "p", "tp")


@dataclass
class _Layout:
    groups: dict[str, ProcessGroup]
    virtual_stages: int | None = None
    virtual_stage: int | None = None


_ALONE = _Layout({axes: ProcessGroup.alone(0) for axes in ("world", "embedding", *_AXES)})
_layout = _ALONE


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    use_tp_pp_dp_mapping: bool = False,
    timeout_minutes: float = 10,
) -> None:
    """Joins the ranks that the launcher started, on the default device's engine. Every rank must call."""
    sizes = tensor_model_parallel_size, pipeline_model_parallel_size, virtual_pipeline_model_parallel_size
    _arrange(backends.init_world(timeout_minutes * 60), *sizes, use_tp_pp_dp_mapping)


def _arrange(everyone: ProcessGroup, tensor: int, pipeline: int, virtual: int | None, data_last: bool = False) -> None:
    global _layout
    grids = [ParallelState(rank, everyone.size, tensor, 1, pipeline, data_last) for rank in everyone.ranks]
    groups = {axes: backends.subgroup(everyone, [grid.ranks(axes)[0] for grid in grids], axes) for axes in _AXES}
    ends = backends.subgroup(groups["p"], [*range(groups["p"].size - 1), 0])
    _layout = _Layout({"world": everyone, "embedding": ends, **groups}, virtual, None if virtual is None else 0)


def model_parallel_is_initialized() -> bool:
    return _layout is not _ALONE


def destroy_model_parallel() -> None:
    global _layout
    _layout = _ALONE


def get_world_group() -> ProcessGroup:
    return _layout.groups["world"]


def get_tensor_model_parallel_group() -> ProcessGroup:
    return _layout.groups["t"]


def get_pipeline_model_parallel_group() -> ProcessGroup:
    return _layout.groups["p"]


def get_data_parallel_group(with_context_parallel: bool = False) -> ProcessGroup:
    return _layout.groups["d"]


def get_context_parallel_group() -> ProcessGroup:
    return _layout.groups["c"]


def get_model_parallel_group() -> ProcessGroup:
    return _layout.groups["tp"]


def get_embedding_group() -> ProcessGroup:
    """A pipeline's first and last rank. Any other is alone in its own."""
    return _layout.groups["embedding"]


def get_tensor_model_parallel_rank() -> int:
    return get_tensor_model_parallel_group().rank


def get_tensor_model_parallel_world_size() -> int:
    return get_tensor_model_parallel_group().size


def get_pipeline_model_parallel_rank() -> int:
    return get_pipeline_model_parallel_group().rank


def get_pipeline_model_parallel_world_size() -> int:
    return get_pipeline_model_parallel_group().size


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group().rank


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group().size


def get_context_parallel_rank() -> int:
    return get_context_parallel_group().rank


def get_context_parallel_world_size() -> int:
    return get_context_parallel_group().size


def get_tensor_model_parallel_src_rank() -> int:
    return get_tensor_model_parallel_group().ranks[0]


def get_pipeline_model_parallel_first_rank() -> int:
    return get_pipeline_model_parallel_group().ranks[0]


def get_pipeline_model_parallel_last_rank() -> int:
    return get_pipeline_model_parallel_group().ranks[-1]


def get_pipeline_model_parallel_next_rank() -> int:
    group = get_pipeline_model_parallel_group()
    return group.ranks[(group.rank + 1) % group.size]


def get_pipeline_model_parallel_prev_rank() -> int:
    group = get_pipeline_model_parallel_group()
    return group.ranks[group.rank - 1]


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _layout.virtual_stage


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _layout.virtual_stages


@contextmanager
def virtual_stage(number: int) -> Iterator[None]:
    """Says which of this rank's chunks of the model is being built or run. Does nothing without interleaving."""
    layout, outside = _layout, _layout.virtual_stage
    layout.virtual_stage = None if outside is None else number
    try:
        yield
    finally:
        layout.virtual_stage = outside


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    return get_pipeline_model_parallel_rank() == 0 and (ignore_virtual or not _layout.virtual_stage)


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    is_last_chunk = (_layout.virtual_stage or 0) == (_layout.virtual_stages or 1) - 1
    return get_pipeline_model_parallel_group().is_last and (ignore_virtual or is_last_chunk)


def broadcast_data(keys: Sequence[str], data: Mapping[str, Any] | None, datatype: DTypeLike) -> dict[str, Tensor]:
    """Gives every tensor rank the named entries of the first one's `data`."""
    group, arrays = get_tensor_model_parallel_group(), {}
    if group.rank == 0:
        if data is None:
            raise ValueError("broadcast_data: the first tensor rank must pass the data")
        arrays = {key: np.asarray(data[key]) for key in keys}
    arrays = group.broadcast_object(arrays)
    for key, array in arrays.items():
        if array.dtype != np.dtype(datatype):
            raise TypeError(f"broadcast_data: {key!r} is {array.dtype}, expected {np.dtype(datatype)}")
    return {key: Tensor(array) for key, array in arrays.items()}
