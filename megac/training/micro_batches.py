"""The forward and backward passes of one step."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from megac import _C, mpu
from megac.autograd import enable_grad, no_grad
from megac.nn import Module
from megac.optim import Optimizer
from megac.training.losses import Losses

ForwardStep: TypeAlias = Callable[[Any, Any], tuple[Any, Callable[[Any], Any]]]


def run_micro_batches(
    forward_step: ForwardStep,
    chunks: Sequence[Module],
    iterators: Sequence[Iterator[Any] | None],
    *,
    count: int,
    size: int,
    seed: int,
    step: int,
    optimizer: Optimizer | None = None,
    loss_scale: float = 1.0,
    per_token_loss: bool = False,
) -> Losses:
    """Runs `count` micro-batches of `size` samples through this rank's chunks, each of which has its own iterator.

    With an optimizer, leaves it the step's gradients; without one, runs forward only. Dropout is keyed by `seed`,
    `step` and each sample's number within the step.
    """
    losses, data = Losses(count, loss_scale, per_token_loss), mpu.get_data_parallel_group()
    if optimizer:
        optimizer.zero_grad()
    with enable_grad() if optimizer else no_grad():
        for number in range(count):
            _C.set_random_state(seed, step, (number * data.size + data.rank) * size)
            output, loss_func = forward_step(iterators[0], chunks[0])
            loss = losses.add(loss_func(output))
            if optimizer:
                loss.backward()
    return losses
