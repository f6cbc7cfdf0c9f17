"""The dense MLP."""

import math

from megac import _C, mpu
from megac._C import Tensor
from megac.model.config import ACTIVATIONS, GATES, ModelConfig
from megac.model.layers import call_linear, can_fuse_linears, drop_padding_rows, output_init_std
from megac.nn import Module, Split, init
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear


def mlp_initializers(config: ModelConfig, width: int) -> tuple[init.Initializer, init.Initializer]:
    """Returns those of linear_fc1 and linear_fc2."""
    if config.deepnorm_beta:
        return (init.normal(config.deepnorm_beta * math.sqrt(2 / (config.hidden_size + width))),) * 2
    return init.normal(config.init_method_std), init.normal(output_init_std(config))


class MLP(_C.MLP, Module):
    def __init__(self, config: ModelConfig, width: int | None = None) -> None:
        hidden, width, bias = config.hidden_size, width or config.intermediate_size, config.add_bias_linear
        parts = (width, width) if config.gate else (width,)
        split = Split.evenly(0, parts, mpu.get_tensor_model_parallel_world_size())
        first, second = mlp_initializers(config, width)
        self.linear_fc1 = ColumnParallelLinear(hidden, sum(parts), bias, config=config, init_method=first, split=split)
        self.linear_fc2 = RowParallelLinear(width, hidden, bias, config=config, init_method=second)
        self.activation, self.gate = ACTIVATIONS[config.activation], GATES[config.gate]

    def forward(self, x: Tensor, batch: _C.Batch | None = None, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        inner = call_linear(self.linear_fc1, x, batch)
        inner = inner if batch is None else drop_padding_rows(inner, batch.tokens)
        return call_linear(self.linear_fc2, _C.activate(inner, self.activation, self.gate), batch)

    def _can_fuse(self) -> bool:
        return can_fuse_linears(self.linear_fc1, self.linear_fc2)
