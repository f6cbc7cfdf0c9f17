"""DeepSpeed's `zero.Init` and `zero.GatheredParameters`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from megac.distributed.comm import get_group
from megac.errors import InputError
from megac.global_vars import current_args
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
    """Only checks that the job runs ZeRO-3, as the script expects.

    There is nothing to shard yet: a constructor only describes its parameters, and at stage 3 the optimizer gives
    each rank its shard of them.
    """
    args = current_args()
    if enabled and remote_device not in (None, "none"):
        raise InputError(f"zero.Init: remote_device is {remote_device!r}, but parameters cannot be offloaded")
    if enabled and args is not None and args.zero_stage != 3:
        raise InputError(f"zero.Init is enabled, but the job runs ZeRO stage {args.zero_stage}: pass --zero-stage 3")
    yield


@contextmanager
def GatheredParameters(params: Parameter | Iterable[Parameter], modifier_rank: int | None = None) -> Iterator[None]:
    """All-gathers parameters on the ranks of their replica groups, all of which must enter.

    On leaving, each rank keeps its shard of what it wrote to them, or of what `modifier_rank` of that group wrote.
    """
    parameters = [params] if isinstance(params, Parameter) else list(params)
    with gathered_weights(parameters):
        yield
        if modifier_rank is not None:
            for parameter in parameters:
                parameter.copy_(get_group(parameter.replica_group).broadcast(parameter, modifier_rank))
