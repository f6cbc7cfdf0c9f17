"""AdamW and SGD, with clipping and fp32 master weights."""

import math
from collections.abc import Iterable

from megac import _C, mpu
from megac._C import Tensor
from megac.nn import Module, Parameter
from megac.nn.parameter import STATES
from megac.optim.checks import Checks, named_parameters
from megac.optim.param_buffer import make_buckets


class Optimizer(_C.Optimizer):
    """Takes a model, this rank's chunks of one, or parameters. Set `lr` and `weight_decay` freely between steps.

    Only parameters that say so decay: by default those of two or more axes. `steps` counts the updates made.
    Gradients are summed over the data ranks, among which `zero_stage` shards the optimizer's state (1), the gradients
    too (2), and the weights too (3). On several ranks, all must make the same calls.
    """

    state_names: tuple[str, ...] = STATES[:3]

    def __init__(
        self,
        model: Module | Iterable[Module] | Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
    ) -> None:
        if zero_stage not in range(4):
            raise ValueError(f"zero_stage is {zero_stage}, expected 0, 1, 2 or 3")
        parts: list[Module | Parameter] = [model] if isinstance(model, Module) else list(model)
        if odd := [type(part).__name__ for part in parts if not isinstance(part, Module | Parameter)]:
            raise TypeError(
                f"the optimizer got a {odd[0]}, expected modules or megac.nn.Parameters. It has no groups: "
                "to exempt a parameter from weight decay, set its `decays` to False"
            )
        for module in (module for part in parts if isinstance(part, Module) for module in part.modules()):
            module._prepare_for_optimizer()
        self._homes = make_buckets(parts, zero_stage, "exp_avg_sq" in self.state_names)
        buckets = tuple(dict.fromkeys(bucket for bucket, _ in self._homes.values()))
        super().__init__(buckets, mpu.get_world_group(), *betas, eps)
        self.lr, self.weight_decay, self.clip_grad = lr, weight_decay, clip_grad
        self.parameters = list({id(p): p for _, p in named_parameters(parts) if id(p) in self._homes}.values())
        self._checks = Checks(parts, self._homes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The next gradient overwrites the last. Until then a `grad` is None, or else zeros."""
        super().zero_grad()
        for parameter in () if set_to_none else self.parameters:
            if not parameter.home:
                parameter.grad = 0

    def step(self, grad_scale: Tensor | float = 1.0) -> float:
        """Updates by the gradients times `grad_scale`. Returns their norm, and changes nothing unless it is finite."""
        for name in ("lr", "weight_decay", "clip_grad"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"the optimizer's {name} is {value}, expected a number, 0 or more")
        self._checks.before_step(lambda parameter: self.read(parameter, "grad"))
        return self.update(self.lr, self.weight_decay, self.clip_grad, grad_scale)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in ("lr", "weight_decay", "clip_grad", "steps"))
        return f"{type(self).__name__}({len(self.parameters)} parameters, {settings})"

    def count_zero_gradients(self) -> int:
        everyone = mpu.get_model_parallel_group().all_gather_object({p.name: p.whole_size for p in self.parameters})
        sizes = {name: size for share in everyone for name, size in share.items()}
        return sum(sizes.values()) - self.count_nonzero_gradients()

    def read(self, parameter: Parameter, state: str) -> Tensor:
        """One of `state_names`, or "grad", in fp32 and split like the parameter. The whole data group must call.

        For "grad", the sum over all ranks, they must all call, or all have called `finish_grad_sync` or `step`.
        """
        if state == "grad":
            self.finish_grad_sync()
        bucket, slot = self._homes[id(parameter)]
        return bucket.read(slot, STATES.index(state))

    def write(self, parameter: Parameter, state: str, local: Tensor) -> None:
        """The reverse of `read`, without communication. Writing the master copy sets the weight too."""
        bucket, slot = self._homes[id(parameter)]
        bucket.write(slot, STATES.index(state), local)


class AdamW(Optimizer):
    pass


class SGD(Optimizer):
    state_names = STATES[:2]

    def __init__(
        self,
        model: Module | Iterable[Module] | Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        clip_grad: float = 0.0,
        zero_stage: int = 0,
    ) -> None:
        betas = (momentum, 0.0)
        super().__init__(model, lr, betas, 1.0, weight_decay, clip_grad=clip_grad, zero_stage=zero_stage)
