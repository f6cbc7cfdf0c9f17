"""The base of optimizers that users write in Python."""

import math
from collections.abc import Mapping
from typing import Any

from megac import _C
from megac._C import Tensor
from megac.autograd import no_grad
from megac.distributed.comm import get_group
from megac.errors import InputError
from megac.nn import Parameter
from megac.optim.optimizer import Optimizer, Params
from megac.optim.precision import Precision


def _gathered(parameter: Parameter, shard: Tensor) -> Tensor:
    """The full tensor of which this rank has a shard. Unlike Parameter.gather, it stays on the device."""
    shard = parameter._gather_stack(shard)
    if (split := parameter.split) is None:
        return shard
    shards, pieces = get_group(parameter.shard_group).all_gather(shard.unsqueeze(0)), {}
    for rank, ranges in enumerate(split.ranges):
        at = 0
        for start, end in ranges:
            pieces[start, end] = shards[(rank, *[slice(None)] * split.axis, slice(at, at + end - start))]
            at += end - start
    return _C.cat([pieces[span] for span in sorted(pieces)], split.axis)


class CustomOptimizer(Optimizer):
    """A subclass defines `update_parameter`. `defaults` are the options of a parameter group, `lr` among them.

    The states in `state_names` start as zeros of each parameter's shape, and are sharded by ZeRO.
    """

    state_names: tuple[str, ...] = ()
    # Set it if each weight's update needs only that weight's own values. Each rank then updates its flat piece of a
    # parameter. Otherwise every rank that holds a part of a parameter gathers it, and computes the whole update.
    elementwise = False

    def __init__(
        self,
        model: Params,
        defaults: Mapping[str, Any],
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
        precision: Precision | None = None,
    ) -> None:
        if "lr" not in defaults:
            raise ValueError(f"the defaults of {type(self).__name__} lack 'lr'")
        if precision and precision != Precision(main_grads=precision.main_grads):
            raise InputError("an optimizer written in Python keeps fp32 states: only --main-grads-dtype can be lower")
        names = self.state_names
        if isinstance(names, str) or not all(n.isidentifier() and n not in ("grad", "weight", "buffer") for n in names):
            raise ValueError(f"state_names is {names!r}, expected identifiers other than grad, weight and buffer")
        self.state_names = tuple(dict.fromkeys(("master", *names)))
        self._set_up(model, {"weight_decay": 0.0, **defaults}, clip_grad, zero_stage, precision)

    def update_parameter(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        """Returns the new master weight, and updates `state`. All are fp32, and `grad` is unscaled and clipped.

        `group` has the options of the parameter's group, with a weight_decay of 0 if the parameter does not decay.
        `self.steps` already counts this step. Unless the optimizer is `elementwise`, `state` may gain tensors of any
        shape under other names. Each rank keeps those whole.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update_parameter")

    def _check_options(self, group: Mapping[str, Any]) -> None:
        """A subclass gives its options their meaning."""

    def _update(self, grad_scale: Tensor | float) -> float:
        norm = self.begin_update(grad_scale)
        if not math.isfinite(norm):
            return norm
        self.steps += 1
        with no_grad():
            factor = grad_scale * (min(1, self.clip_grad / (norm + 1e-6)) if self.clip_grad else 1)
            for group in self.param_groups:
                for parameter in (p for p in group["params"] if id(p) in self._buckets):
                    self._update_one(parameter, factor, group | ({} if parameter.decays else {"weight_decay": 0.0}))
        if self.elementwise:
            self.all_gather_weights()
        return norm

    def _update_one(self, parameter: Parameter, factor: Tensor | float, group: dict[str, Any]) -> None:
        bucket, names = self._bucket_of(parameter), ("grad", *self.state_names)
        if self.elementwise:
            state = {name: bucket.read_piece(parameter, name) for name in names}
        else:
            state = {name: _gathered(parameter, bucket.read(parameter, name)) for name in names}
        weight, grad = state.pop("master"), state.pop("grad")
        if not weight.numel():
            return
        state |= self.unsharded_states.get(id(parameter), {})
        factor = factor.to(grad.device).reshape(()) if isinstance(factor, Tensor) else factor
        state["master"] = self.update_parameter(weight, grad * factor, state, group)
        self._check_results(parameter, weight.shape, state)
        for name in self.state_names:
            if self.elementwise:
                bucket.write_piece(parameter, name, state.pop(name))
            else:
                bucket.write(parameter, name, parameter.shard(state.pop(name)))
        self.unsharded_states[id(parameter)] = state

    def _check_results(self, parameter: Parameter, shape: tuple[int, ...], state: Mapping[str, Any]) -> None:
        for name in {**dict.fromkeys(self.state_names), **state}:
            value, what = state.get(name), "its result" if name == "master" else f"state[{name!r}]"
            where = f"{type(self).__name__}.update_parameter, for {parameter.name}: {what}"
            if not isinstance(value, Tensor):
                raise TypeError(f"{where} is {type(value).__name__}, expected a Tensor")
            if name in self.state_names and value.shape != shape:
                raise ValueError(f"{where} has shape {list(value.shape)}, expected {list(shape)}")
            if name not in self.state_names and self.elementwise:
                raise ValueError(f"{where} is not in state_names, as all states of an elementwise optimizer must be")
            if not (isinstance(name, str) and name.isidentifier()):
                raise ValueError(f"{where} needs an identifier as its name")
