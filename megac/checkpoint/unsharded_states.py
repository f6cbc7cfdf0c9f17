"""Saves and loads the tensors that an optimizer written in Python keeps whole, as `state/KEY/PARAMETER`."""

from collections.abc import Callable, Collection

from megac import mpu
from megac._C import Tensor
from megac.checkpoint.tensor_files import Array, StoredTensor
from megac.optim import Optimizer

_PREFIX = "state/"


def states_to_save(optimizer: Optimizer) -> dict[str, Array]:
    """Returns those that this rank writes. All ranks that have one have the same. Every rank must call this."""
    own = {
        f"{_PREFIX}{name}/{parameter.name}": tensor
        for parameter in optimizer.parameters
        for name, tensor in optimizer.unsharded_states.get(id(parameter), {}).items()
    }
    world = mpu.get_world_group()
    earlier = set().union(*world.all_gather_object(set(own))[: world.rank])
    return {key: tensor.numpy() for key, tensor in own.items() if key not in earlier}


def load_states(
    optimizer: Optimizer, keys: Collection[str], get_tensors: Callable[[list[str]], dict[str, StoredTensor]]
) -> None:
    ids = {parameter.name: id(parameter) for parameter in optimizer.parameters}
    optimizer.unsharded_states = {}
    for key, source in get_tensors([key for key in keys if key.startswith(_PREFIX)]).items():
        name, _, parameter = key.removeprefix(_PREFIX).partition("/")
        if parameter in ids:
            optimizer.unsharded_states.setdefault(ids[parameter], {})[name] = Tensor(source[...])
