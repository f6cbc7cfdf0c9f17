"""DeepSpeed's `zero.Init` and `zero.GatheredParameters`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from megac.errors import InputError
from megac.global_vars import current_args
from megac.mpu import get_data_parallel_group
from megac.nn import Parameter
from megac.optim.param_buffer import gathered_weights


@contextmanager
def Init(
    *,
    data_parallel_group: Any = None,
    remote_device: str | None = None,
    config_dict_or_path: Any = None,
    enabled: bool = True,
    mpu: Any = None,
) -> Iterator[None]:
    """Checks that the job does what the script asks for.

    There is nothing to shard yet: a constructor only describes its parameters, and at stage 3 the optimizer gives
    each rank its share of them.
    """
    args = current_args()
    if enabled and remote_device not in (None, "none"):
        raise InputError(f"zero.Init: remote_device is {remote_device!r}, but parameters cannot be offloaded")
    if enabled and args is not None and args.zero_stage != 3:
        raise InputError(f"zero.Init is enabled, but the job runs ZeRO stage {args.zero_stage}: pass --zero-stage 3")
    yield


@contextmanager
def GatheredParameters(params: Parameter | Iterable[Parameter], modifier_rank: int | None = None) -> Iterator[None]:
    """Makes parameters whole on every data rank, all of which must enter. Each rank keeps its shard of what it writes
    to them, or of what the data rank `modifier_rank` wrote."""
    parameters = [params] if isinstance(params, Parameter) else list(params)
    with gathered_weights(parameters):
        yield
        if modifier_rank is not None:
            for parameter in parameters:
                parameter.copy_(get_data_parallel_group().broadcast(parameter, modifier_rank))
