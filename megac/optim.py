"""AdamW and SGD, with clipping and fp32 master weights."""

from collections.abc import Iterable

from megac import _C
from megac._C import Tensor
from megac.nn import Module, Parameter

STATES = ("master", "exp_avg", "exp_avg_sq")


class Optimizer(_C.Optimizer):
    """Takes a model, this rank's chunks of one, or parameters. Set `lr` and `weight_decay` freely between steps.

    Only parameters that say so decay: by default those of two or more axes. `steps` counts the updates made.
    """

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
        is_sgd: bool = False,
    ) -> None:
        super().__init__(is_sgd, *betas, eps)
        self.lr, self.weight_decay, self.clip_grad = lr, weight_decay, clip_grad
        self.state_names = STATES[: 2 if is_sgd else 3]
        parts: list[Module | Parameter] = [model] if isinstance(model, Module) else list(model)
        found = (p for part in parts for p in (part.parameters() if isinstance(part, Module) else [part]))
        self.parameters = [parameter for parameter in found if parameter.is_trained]
        for parameter in self.parameters:
            self.add_unit(((parameter, parameter.decays),))

    def step(self, grad_scale: Tensor | float = 1.0) -> float:
        """Updates by the gradients times `grad_scale`. Returns their norm, and changes nothing unless it is finite."""
        return self.update(self.lr, self.weight_decay, self.clip_grad, grad_scale)

    def read(self, parameter: Parameter, state: str) -> Tensor:
        """One of `state_names`, or "grad", in fp32 and sharded like the parameter. The whole data group must call."""
        return parameter.grad if state == "grad" else self.state_of(parameter, STATES.index(state))

    def write(self, parameter: Parameter, state: str, local: Tensor) -> None:
        """The reverse of `read`, without communication. Writing the master copy sets the weight too."""
        (parameter if state == "master" else self.state_of(parameter, STATES.index(state))).copy_(local)


class AdamW(Optimizer):
    pass


class SGD(Optimizer):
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
        super().__init__(model, lr, betas, 1.0, weight_decay, clip_grad=clip_grad, zero_stage=zero_stage, is_sgd=True)
