"""Saves and loads the scales and amax histories of FP8's delayed recipe, as one tensor `fp8/PATH` for each layer.

They are the same on all ranks of a pipeline stage, so they load under any layout. A job without them ignores them, and
a layer that they lack starts as in a new run.
"""

from collections.abc import Callable, Collection

import numpy as np

from megac import mpu
from megac.checkpoint.tensor_files import Array, StoredTensor
from megac.core.dtypes import float32
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.optim import Optimizer

_PREFIX = "fp8/"


def scales_to_save(optimizer: Optimizer | None) -> dict[str, Array]:
    """Returns the tensors that this rank writes, by their keys."""
    writes = not (mpu.get_tensor_model_parallel_rank() or mpu.get_data_parallel_group(with_context_parallel=True).rank)
    if not (writes and optimizer and optimizer.fp8.scaling):
        return {}
    return {_PREFIX + path: table for path, table in optimizer.fp8.scaling.state_dict().items()}


def _read(key: str, source: StoredTensor) -> Array:
    if source.dtype != float32 or source.shape[1:] != (3,) or source.shape[0] < 2:
        raise InputError(f"{source.path}: {key} is {source.dtype} {list(source.shape)}, expected float32 [rows, 3]")
    table: Array = source[...]
    if not (np.isfinite(table).all() and (table >= 0).all() and table[0].all()):
        raise InputError(f"{source.path}: {key} has a scale or an amax that is out of range; pass --no-load-optim")
    return table


def load_scales(
    optimizer: Optimizer, keys: Collection[str], get_tensors: Callable[[list[str]], dict[str, StoredTensor]]
) -> None:
    """Every rank must call this."""

    def load() -> None:
        if scaling := optimizer.fp8.scaling:
            sources = get_tensors([_PREFIX + path for path in scaling.paths if _PREFIX + path in keys])
            scaling.load_state_dict({key.removeprefix(_PREFIX): _read(key, each) for key, each in sources.items()})

    run_on_all_ranks(load)
