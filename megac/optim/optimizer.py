"""AdamW, SGD and Lion, with parameter groups, gradient clipping and fp32 master weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from megac import _C, mpu
from megac._C import Tensor, UpdateRule
from megac.nn import Module, Parameter
from megac.nn.module import models_containing, modules_and_parameters
from megac.optim.checks import StepChecks, check_process_groups, named_parameters
from megac.optim.fp8 import FP8Layers
from megac.optim.param_buffer import make_buckets
from megac.optim.precision import Precision, Storage, storage_of

Params: TypeAlias = Module | Iterable[Module] | Iterable[Parameter] | Iterable[Mapping[str, Any]]

_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "nesterov", "dampening")  # PyTorch's, which change the update
# What the kernel gets for the options that its rule does not have.
_UNUSED_OPTIONS: dict[str, Any] = {"betas": (0.0, 0.0), "eps": 1.0, "momentum": 0.0, "nesterov": False}


def _as_list(params: Any) -> list[Module | Parameter]:
    if isinstance(params, set | frozenset):
        raise TypeError("the optimizer got a set, whose order differs between runs and ranks; pass a list")
    parts: list[Any] = [params] if isinstance(params, Module | Tensor) else list(params)
    if wrong := [type(part).__name__ for part in parts if not isinstance(part, Module | Parameter)]:
        raise TypeError(f"the optimizer got a {wrong[0]}, expected modules or megac.nn.Parameters")
    return parts


def _in_all_groups(option: str) -> Any:
    """A property for an option that all parameter groups have in common."""

    def read(self: "Optimizer") -> Any:
        values = [group[option] for group in self.param_groups]
        if any(value != values[0] for value in values[1:]):
            raise ValueError(f"the parameter groups differ in {option}: use optimizer.param_groups[i][{option!r}]")
        return values[0]

    def write(self: "Optimizer", value: float) -> None:
        for group in self.param_groups:
            group[option] = value

    return property(read, write)


class Optimizer(_C.Optimizer):
    """Takes a model, this rank's model chunks, parameters, or PyTorch's list of parameter groups.

    The options in `param_groups` may change between steps. Setting `lr` or `weight_decay` sets it in every group.
    Weight decay applies only to parameters whose `decays` is True, which by default are those of two or more axes.
    `steps` counts the updates made.

    Each gradient is summed over the parameter's replica group, by default the data-parallel ranks. Among them
    `zero_stage` shards the optimizer state (1), the gradients too (2), and the weights too (3). All ranks must make the
    same calls. `precision` stores gradients, master weights and moments in fewer bits.
    """

    # The tensors that are kept, sharded and saved for each parameter. A subclass may add its own.
    state_names: tuple[str, ...] = ("master", "exp_avg", "exp_avg_sq")
    _rule = UpdateRule.ADAMW

    lr = _in_all_groups("lr")
    weight_decay = _in_all_groups("weight_decay")

    def __init__(
        self,
        model: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
        precision: Precision | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._set_up(model, defaults, clip_grad, zero_stage, precision)

    def _set_up(
        self, model: Params, defaults: dict[str, Any], clip_grad: float, zero_stage: int, precision: Precision | None
    ) -> None:
        if zero_stage not in range(4):
            raise ValueError(f"zero_stage is {zero_stage}, expected 0, 1, 2 or 3")
        self.defaults, self.clip_grad, self.zero_stage, self.precision = defaults, clip_grad, zero_stage, precision
        given = self._make_param_groups(model)
        for group in self.param_groups:
            self._check_options(group)
        group_of = self._index_param_groups()
        parts, models = given, [part for part in given if isinstance(part, Module)]
        if self.has_explicit_groups or len(models) < len(given):
            models = models_containing(given)
        if self.has_explicit_groups:  # buckets follow the model's layers, whatever the groups are
            inside = {id(part) for found in modules_and_parameters(models) for part in found}
            parts = [*models, *(part for part in given if id(part) not in inside)]
        self._modules = modules_and_parameters(models)[0]
        for module in self._modules:
            module._prepare_for_optimizer()
        self.parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        check_process_groups([p for group in self.param_groups for p in group["params"]])
        self._models = models
        self._choose_rules()
        # Tensors that an optimizer in Python keeps whole, by the parameter's id and their name.
        self.unsharded_states: dict[int, dict[str, Tensor]] = {}
        self.fp8 = FP8Layers(models, zero_stage)
        trained = {
            id(p): (group_of[id(p)], self._storage_of(p)._replace(gathers_fp8=self.fp8.is_gathered(p)))
            for p in self.parameters
        }
        buckets = make_buckets(parts, models, trained, zero_stage)
        super().__init__(tuple(dict.fromkeys(buckets.values())), mpu.get_world_group())
        self._buckets = {id(p): buckets[id(p)] for p in self.parameters}
        self.fp8.set_buckets(self._buckets)
        self._group_members = self._members()
        self._checks = StepChecks(given, models, self._buckets)

    def _choose_rules(self) -> None:
        """Called before the buckets are made, for an optimizer whose rule depends on the parameter."""

    def _rule_of(self, parameter: Parameter) -> UpdateRule:
        return self._rule

    def state_names_of(self, parameter: Parameter) -> tuple[str, ...]:
        """Those of `state_names` that the parameter has. That is all of them, except with Muon."""
        return self.state_names

    def _storage_of(self, parameter: Parameter) -> Storage:
        states = [name for name in self.state_names_of(parameter) if name != "master"]
        return storage_of(parameter, self._rule_of(parameter), states, self.precision)

    def _make_param_groups(self, model: Params) -> list[Module | Parameter]:
        """Returns the modules and parameters that the caller listed."""
        items: Any = model if isinstance(model, Module | Tensor | set | frozenset) else list(model)
        self.has_explicit_groups = isinstance(items, list) and any(isinstance(item, Mapping) for item in items)
        self.param_groups: list[dict[str, Any]] = []
        given = []
        for number, group in enumerate(items if self.has_explicit_groups else [{"params": items}]):
            if not isinstance(group, Mapping) or "params" not in group:
                raise TypeError(f"parameter group {number} must be a dict with the key 'params'")
            parts = _as_list(group["params"])
            parameters = list({id(p): p for _, p in named_parameters(parts)}.values())
            self.param_groups.append({**self.defaults, **group, "params": parameters})
            given += parts
        return given

    def _index_param_groups(self) -> dict[int, int]:
        """Each parameter's group, by the parameter's id."""
        group_of: dict[int, int] = {}
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if (first := group_of.setdefault(id(parameter), number)) != number:
                    raise ValueError(f"the parameter {parameter.name} is in parameter groups {first} and {number}")
        return group_of

    def _members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.param_groups]

    def _kernel_options(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        options = _UNUSED_OPTIONS | {name: group[name] for name in self.defaults}
        lr, weight_decay, betas, *rest = (options[name] for name in ("lr", "weight_decay", *_UNUSED_OPTIONS))
        return lr, weight_decay, *betas, *rest

    def _check_options(self, group: Mapping[str, Any]) -> None:
        _, _, beta1, beta2, eps, momentum, _ = self._kernel_options(group)
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= momentum < 1 and eps > 0):
            raise ValueError("optimizer: the betas and the momentum must lie in [0, 1), and eps above 0")
        if unsupported := [name for name in _UNSUPPORTED_OPTIONS if group.get(name) and name not in self.defaults]:
            raise ValueError(f"a parameter group sets {unsupported[0]}, which {type(self).__name__} does not have")

    def _update(self, grad_scale: Tensor | float) -> float:
        return self.update(tuple(map(self._kernel_options, self.param_groups)), self.clip_grad, grad_scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The next backward pass overwrites the gradients. Until then each `grad` is None, or else zeros."""
        super().zero_grad()
        self.fp8.begin_step()
        for parameter in () if set_to_none else self.parameters:
            if not parameter.zero_bucket:
                parameter.grad = 0

    def step(self, grad_scale: Tensor | float = 1.0) -> float:
        """Updates by the gradients times `grad_scale`. Returns their norm. If it is not finite, no weight changes."""
        if self._members() != self._group_members:
            raise RuntimeError("optimizer: only the options of param_groups can change, not the parameters in them")
        options = [(name, group[name]) for group in self.param_groups for name in ("lr", "weight_decay")]
        for name, value in (*options, ("clip_grad", self.clip_grad)):
            if not 0 <= value < math.inf:
                raise ValueError(f"the optimizer's {name} is {value}, expected a number, 0 or more")
        for group in self.param_groups:
            self._check_options(group)
        self._checks.before_step(lambda parameter: self.read(parameter, "grad"))
        for module in self._modules:
            module._before_optimizer_step()
        norm = self._update(grad_scale)
        self.fp8.end_step(is_skipped=not math.isfinite(norm))
        if norm == -math.inf:
            raise RuntimeError(
                "optimizer: the data-parallel ranks ran different layers, or the same ones in different orders, so "
                "their gradients were mixed up and no weight was updated. If one rank skips a layer, all must"
            )
        return norm

    def count_zero_gradients(self) -> int:
        of_each_rank = mpu.get_world_group().all_gather_object({p.name: p.whole_size for p in self.parameters})
        sizes = {name: size for of_rank in of_each_rank for name, size in of_rank.items()}
        return sum(sizes.values()) - self.count_nonzero_gradients()

    def _bucket_of(self, parameter: Parameter) -> _C.Bucket:
        if id(parameter) not in self._buckets:
            raise KeyError(f"this optimizer does not train the parameter {parameter.name}")
        return self._buckets[id(parameter)]

    def read(self, parameter: Parameter, state: str) -> Tensor:
        """One of `state_names`, or "grad", in fp32 and sharded like the parameter. Its replica group must all call.

        "grad" is the reduced gradient, so every rank must call, unless all have called `finish_grad_sync` or `step`.
        """
        if state == "grad":
            self.finish_grad_sync()
        return self._bucket_of(parameter).read(parameter, state)

    def write(self, parameter: Parameter, state: str, local: Tensor) -> None:
        """The reverse of `read`, without communication. Writing "master" sets the weight too."""
        self._bucket_of(parameter).write(parameter, state, local)

    def __repr__(self) -> str:
        lr, decay = ([group[name] for group in self.param_groups] for name in ("lr", "weight_decay"))
        options = f"lr={lr}, weight_decay={decay}" if len(lr) > 1 else f"lr={lr[0]}, weight_decay={decay[0]}"
        counts = f"{len(self.parameters)} parameters"
        return f"{type(self).__name__}({counts}, {options}, clip_grad={self.clip_grad}, steps={self.steps})"


class AdamW(Optimizer):
    """Adam with decoupled weight decay. A parameter group's options are lr, betas, eps and weight_decay."""


class SGD(Optimizer):
    """SGD with momentum. A parameter group's options are lr, momentum and weight_decay."""

    state_names = ("master", "momentum_buffer")
    _rule = UpdateRule.SGD

    def __init__(
        self,
        model: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
        precision: Precision | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        self._set_up(model, defaults, clip_grad, zero_stage, precision)


class Lion(Optimizer):
    """Steps by the sign of a momentum. A parameter group's options are lr, betas and weight_decay."""

    state_names = ("master", "lion_momentum")
    _rule = UpdateRule.LION

    def __init__(
        self,
        model: Params,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.95, 0.98),
        weight_decay: float = 0.01,
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
        precision: Precision | None = None,
    ) -> None:
        self._set_up(model, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, clip_grad, zero_stage, precision)
