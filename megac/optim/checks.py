"""What an optimizer checks, so that no parameter goes untrained or is updated from an incomplete gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from megac import _C, mpu
from megac._C import Tensor
from megac.distributed.comm import get_group
from megac.nn import Module, Parameter
from megac.nn.module import is_built_in, modules_and_parameters

_COPIES_TOLERANCE = 1e-3  # the replica groups of two tensor-parallel ranks may add in different orders


def named_parameters(parts: Sequence[Module | Parameter]) -> Iterator[tuple[str, Parameter]]:
    for part in parts:
        yield from part.named_parameters() if isinstance(part, Module) else [(part.name, part)]


def _check_same_names_on_replicas(parameters: Sequence[Parameter]) -> None:
    """Catches experts that were left in the default replica group, where their gradients would be summed."""
    group = get_group(Parameter.replica_group)
    own = {p.name for p in parameters if p.replica_group == Parameter.replica_group and not p.name.startswith("#")}
    first = group.broadcast_object(own)
    for rank, names in zip(group.ranks, group.all_gather_object(own ^ first), strict=True):
        if names:
            raise ValueError(
                f"only one of the data-parallel ranks {group.ranks[0]} and {rank} holds {min(names)}; a parameter "
                "that they do not all have needs another `replica_group`"
            )


def check_process_groups(parameters: Sequence[Parameter]) -> None:
    """A parameter's shard and replica groups must span the ranks that hold it, each once. Every rank must call."""
    _check_same_names_on_replicas(parameters)
    world, stage, first_holder_of = mpu.get_world_group(), mpu.get_pipeline_model_parallel_rank(), set()
    for parameter in parameters:
        if (parameter.shard_group, parameter.replica_group) != (Parameter.shard_group, Parameter.replica_group):
            shards, replicas = get_group(parameter.shard_group), get_group(parameter.replica_group)
            if len(set(shards.ranks) & set(replicas.ranks)) > 1:
                raise ValueError(
                    f"the shard group {parameter.shard_group.name} and the replica group "
                    f"{parameter.replica_group.name} of {parameter.name} have more than this rank in common"
                )
            if shards.rank == replicas.rank == 0 and 0 in (parameter.own_entries or [0]):
                first_holder_of.add((stage, parameter.name, world.rank))
    first_holders: dict[tuple[int, str], int] = {}
    for stage, name, rank in sorted(set().union(*world.all_gather_object(first_holder_of))):
        if (other := first_holders.setdefault((stage, name), rank)) != rank:
            raise ValueError(
                f"ranks {other} and {rank} both hold {name}, but neither its shard group nor its replica group joins "
                "them; different parameters need different names"
            )


def _in_python_containers(module: Module) -> Iterator[tuple[str, Parameter]]:
    """The parameters in a module's lists, tuples and dicts, where `parameters()` does not look."""
    for name, value in module._attributes():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        found = [item for item in items if isinstance(item, Module | Parameter)]
        yield from ((name, parameter) for _, parameter in named_parameters(found))


def _layout_settings(parameter: Parameter) -> tuple[object, ...]:
    return parameter.decays, parameter.partial, parameter.shard_group, parameter.replica_group


def _has_optimizer(parameter: Parameter) -> bool:
    return parameter._is_materialized and parameter._has_optimizer


class StepChecks:
    """`parts` are what the optimizer was given, and `models` contain them."""

    def __init__(
        self, parts: Sequence[Module | Parameter], models: Sequence[Module], buckets: Mapping[int, _C.Bucket]
    ) -> None:
        trained = {id(p): p for _, p in named_parameters(parts) if id(p) in buckets}
        self._parts, self._models, self._steps = parts, models, 0
        self._trained = [(p, buckets[key], p.stored_dtype, _layout_settings(p)) for key, p in trained.items()]

    def before_step(self, read_gradient: Callable[[Parameter], Tensor]) -> None:
        """The costly checks run at steps 1, 2, 4 and so on: weights that start at zero can hide a fault in step 1."""
        for parameter, change in self._changed_parameters():
            raise RuntimeError(
                f"optimizer: the parameter {self._name(parameter)} {change} after this optimizer was made; "
                "make a new one"
            )
        if not self._steps & (self._steps + 1):
            self._check_containers()
            if self._steps:  # `check_layout` takes one step, and its report is more detailed
                self._check_copies(read_gradient)
        self._steps += 1

    def _name(self, parameter: Parameter) -> str:
        named = named_parameters([*self._models, *self._parts])
        return next((name for name, other in named if other is parameter), parameter.name)

    def _changed_parameters(self) -> Iterator[tuple[Parameter, str]]:
        """Parameters that no longer fit their buckets, and what happened to each."""
        for parameter, bucket, dtype, settings in self._trained:
            if _layout_settings(parameter) != settings:
                yield parameter, "got another `decays`, `partial`, `shard_group` or `replica_group`"
            elif bucket.trains(parameter):
                continue
            elif not parameter.requires_grad:
                yield parameter, "was frozen"
            elif parameter._has_optimizer:
                yield parameter, "was given to another optimizer"
            else:
                yield parameter, f"was converted from {dtype.name}"
        for parameter in modules_and_parameters(self._parts)[1]:
            if not _has_optimizer(parameter) and parameter.requires_grad:
                yield parameter, "was unfrozen or added"

    def _check_containers(self) -> None:
        for path, module in (item for part in self._parts if isinstance(part, Module) for item in part.named_modules()):
            for name, parameter in _in_python_containers(module):
                if parameter._is_materialized and not parameter._has_optimizer and parameter.grad is not None:
                    raise RuntimeError(
                        f"optimizer: {f'{path}.{name}'.lstrip('.')} holds a parameter that gets a gradient, but is "
                        "neither trained nor saved; keep it in an nn.ModuleList or as an attribute, or freeze it"
                    )

    def _check_copies(self, read_gradient: Callable[[Parameter], Tensor]) -> None:
        """All ranks of a shard group must get the same gradient for a parameter that is not sharded."""
        copies = [p for p, *_ in self._trained if not p.split and p.local_size and get_group(p.shard_group).size > 1]
        if not copies or all(map(is_built_in, modules_and_parameters(self._models)[0])):
            return
        differing = []
        for parameter in copies:
            gradient, group = read_gradient(parameter), get_group(parameter.shard_group)
            most, least = group.all_reduce(gradient, "max"), -group.all_reduce(-gradient, "max")
            if (most - least).amax() > _COPIES_TOLERANCE * most.maximum(-least).amax():
                differing.append(parameter)
        if differing:
            raise RuntimeError(
                f"optimizer: the tensor-parallel ranks each hold all of {self._name(differing[-1])}, but found "
                "different gradients for it. If it acts on a rank's shard of the activations, set its `partial` to "
                "True; if its output feeds a sharded weight, pass that output through "
                "copy_to_tensor_model_parallel_region"
            )
