"""This rank's process groups, under the names of Megatron's parallel_state. A single process needs no set-up.

Every function here reads or replaces the current ParallelState, which owns the groups.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from megac._C import ParallelState, Tensor
from megac.distributed import backends
from megac.distributed.comm import (
    SINGLE_PROCESS,
    GroupName,
    ProcessGroup,
    get_group,
    get_parallel_state,
    set_parallel_state,
)


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    expert_tensor_parallel_size: int | None = None,
    use_tp_pp_dp_mapping: bool = False,
    embedding_stages: tuple[int, int] = (-1, -1),
    timeout_minutes: float = 10,
) -> None:
    """Connects the launcher's ranks on the default device's backend, and creates the groups. Every rank must call.

    `embedding_stages` are the pipeline ranks that share the first one's embedding; -1 is the last.
    """
    state = ParallelState(
        backends.init_world(timeout_minutes * 60),
        tensor_model_parallel_size,
        pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size or 0,
        context=context_parallel_size,
        expert=expert_model_parallel_size,
        expert_tensor=expert_tensor_parallel_size,
        data_last=use_tp_pp_dp_mapping,
        embedding_stages=embedding_stages,
    )
    set_parallel_state(state)


def model_parallel_is_initialized() -> bool:
    return get_parallel_state() is not SINGLE_PROCESS


def destroy_model_parallel() -> None:
    """The communicators stay open, and a later initialization with the same groups reuses them."""
    set_parallel_state(SINGLE_PROCESS)


def get_world_group() -> ProcessGroup:
    return get_group(GroupName.WORLD)


def get_model_parallel_group() -> ProcessGroup:
    return get_group(GroupName.MODEL)


# ---- Tensor parallelism ----


def get_tensor_model_parallel_group() -> ProcessGroup:
    return get_group(GroupName.TENSOR)


def get_tensor_model_parallel_rank() -> int:
    return get_tensor_model_parallel_group().rank


def get_tensor_model_parallel_world_size() -> int:
    return get_tensor_model_parallel_group().size


def get_tensor_model_parallel_src_rank() -> int:
    return get_tensor_model_parallel_group().ranks[0]


def broadcast_data(keys: Sequence[str], data: Mapping[str, Any] | None, datatype: DTypeLike) -> dict[str, Tensor]:
    """Broadcasts the named entries of `data` from tensor-parallel rank 0 to its group."""
    group, arrays = get_tensor_model_parallel_group(), {}
    if group.rank == 0:
        if data is None:
            raise ValueError("broadcast_data: tensor-parallel rank 0 must pass the data")
        arrays = {key: np.asarray(data[key]) for key in keys}
    arrays = group.broadcast_object(arrays)
    for key, array in arrays.items():
        if array.dtype != np.dtype(datatype):
            raise TypeError(f"broadcast_data: {key!r} is {array.dtype}, expected {np.dtype(datatype)}")
    return {key: Tensor(array) for key, array in arrays.items()}


# ---- Data and context parallelism ----


def get_data_parallel_group(with_context_parallel: bool = False) -> ProcessGroup:
    return get_group(GroupName.DATA_WITH_CONTEXT if with_context_parallel else GroupName.DATA)


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group(with_context_parallel).rank


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    return get_data_parallel_group(with_context_parallel).size


def get_context_parallel_group() -> ProcessGroup:
    return get_group(GroupName.CONTEXT)


def get_context_parallel_rank() -> int:
    return get_context_parallel_group().rank


def get_context_parallel_world_size() -> int:
    return get_context_parallel_group().size


# ---- Expert parallelism ----


def get_expert_model_parallel_group() -> ProcessGroup:
    return get_group(GroupName.EXPERT)


def get_expert_model_parallel_rank() -> int:
    return get_expert_model_parallel_group().rank


def get_expert_model_parallel_world_size() -> int:
    return get_expert_model_parallel_group().size


def get_expert_tensor_parallel_group() -> ProcessGroup:
    return get_group(GroupName.EXPERT_TENSOR)


def get_expert_tensor_parallel_rank() -> int:
    return get_expert_tensor_parallel_group().rank


def get_expert_tensor_parallel_world_size() -> int:
    return get_expert_tensor_parallel_group().size


def get_expert_tensor_and_model_parallel_group() -> ProcessGroup:
    return get_group(GroupName.EXPERT_TENSOR_AND_MODEL)


def get_expert_tensor_and_model_parallel_rank() -> int:
    return get_expert_tensor_and_model_parallel_group().rank


def get_expert_tensor_and_model_parallel_world_size() -> int:
    return get_expert_tensor_and_model_parallel_group().size


def get_expert_data_parallel_group() -> ProcessGroup:
    return get_group(GroupName.EXPERT_DATA)


def get_expert_data_parallel_rank() -> int:
    return get_expert_data_parallel_group().rank


def get_expert_data_parallel_world_size() -> int:
    return get_expert_data_parallel_group().size


# ---- Pipeline parallelism ----


def get_pipeline_model_parallel_group() -> ProcessGroup:
    return get_group(GroupName.PIPELINE)


def get_embedding_group() -> ProcessGroup:
    """The first and last rank of a pipeline. A rank in between gets a group of itself alone."""
    return get_group(GroupName.EMBEDDING)


def get_pipeline_model_parallel_rank() -> int:
    return get_pipeline_model_parallel_group().rank


def get_pipeline_model_parallel_world_size() -> int:
    return get_pipeline_model_parallel_group().size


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
    state = get_parallel_state()
    return state.virtual_rank if state.virtual_size else None


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return get_parallel_state().virtual_size or None


@contextmanager
def virtual_stage(number: int) -> Iterator[None]:
    """Sets the virtual pipeline rank: the model chunk that is being built or run. Does nothing without interleaving."""
    state = get_parallel_state()
    previous, state.virtual_rank = state.virtual_rank, number if state.virtual_size else 0
    try:
        yield
    finally:
        state.virtual_rank = previous


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    return get_pipeline_model_parallel_rank() == 0 and (ignore_virtual or get_parallel_state().virtual_rank == 0)


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    state = get_parallel_state()
    is_last_chunk = state.virtual_rank == max(state.virtual_size - 1, 0)
    return get_pipeline_model_parallel_group().is_last and (ignore_virtual or is_last_chunk)
