"""Calling a sublayer that the user may have changed. Fused ops read a sublayer's weights and never call it, so they
may stand in only for one that is untouched."""

import inspect
from typing import Any

from megac._C import Batch, Tensor
from megac.nn import Module
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear


def can_fuse(first: Any, last: Any) -> bool:
    """Whether a fused op computes what calling these two linear layers would."""
    return (
        uses_forward_of(first, ColumnParallelLinear)
        and uses_forward_of(last, RowParallelLinear)
        and last.input_is_parallel
        and not (first.gather_output or first.skip_bias_add or last.skip_bias_add)
    )


def takes(sublayer: Any, parameter: str) -> bool:
    """Whether the sublayer's `forward` has a parameter of this name."""
    forward = getattr(sublayer, "forward", sublayer)
    return not inspect.isbuiltin(forward) and parameter in inspect.signature(forward, follow_wrapped=False).parameters


def project(linear: Any, x: Tensor, batch: Batch | None = None) -> Tensor:
    """Calls a linear layer, which returns its output or Megatron's pair of the output and a bias still to be added."""
    result = linear(x, batch) if takes(linear, "batch") else linear(x)
    y, bias = result if isinstance(result, tuple) else (result, None)
    return y if bias is None else y + bias


def without_padding(y: Tensor, tokens: int) -> Tensor:
    """Under sequence parallelism, the all-gather pads the rows to a multiple of the ranks."""
    return y[:tokens] if len(y) > tokens else y


def sum_gradients_of(*sublayers: object) -> None:
    """For sublayers that see only this tensor rank's share of the activations."""
    for sublayer in sublayers:
        for parameter in sublayer.parameters() if isinstance(sublayer, Module) else ():
            if parameter.partial is None:
                parameter.partial = True
