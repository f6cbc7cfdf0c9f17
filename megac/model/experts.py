"""The mixture of experts that takes an MLP's place: a router, the routed experts, and an optional shared expert."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from megac import _C, mpu
from megac._C import Tensor
from megac.core.functional import as_tensor
from megac.distributed.comm import GroupName
from megac.errors import InputError
from megac.model.config import ACTIVATIONS, GATES, ModelConfig
from megac.model.layers import call_linear, output_init_std
from megac.model.mlp import MLP, mlp_initializers
from megac.model.router import Router
from megac.model.token_dispatcher import TokenDispatcher, own_experts
from megac.model.unfused_experts import GEMMOfEachExpert, run_unfused
from megac.nn import Linear, Module, Parameter, Split, init
from megac.nn.batch import Batch
from megac.nn.fp8 import fp8_state
from megac.nn.module import modules_and_parameters, uses_forward_of

FP8_BLOCK = 128  # a block of scales must not span two experts
_GROUPS: dict[str, Any] = {
    "stack_group": GroupName.EXPERT,
    "shard_group": GroupName.EXPERT_TENSOR,
    "replica_group": GroupName.EXPERT_DATA,
}


class GroupedLinear(Module):
    """One linear layer of every expert: a weight [experts, out, in] and a bias [experts, out], sharded by `split`."""

    adds_bias = True  # of the ranks whose results are summed, only one does

    def __init__(self, config: ModelConfig, shape: tuple[int, int, int], fill: init.Initializer, split: Split) -> None:
        dtype = config.params_dtype
        self.weight, self.bias = Parameter.described(shape, fill, dtype, split, **_GROUPS), None
        if config.add_bias_linear:
            bias_split = split if split.axis == 1 else None
            self.bias = Parameter.described(shape[:2], init.zeros_, dtype, bias_split, partial=True, **_GROUPS)
            self.bias.decays = False
        self.fp8 = fp8_state(config, self.weight)
        _, outputs, inputs = self.weight.local_shape
        if self.fp8 and config.fp8_recipe == "blockwise" and (outputs % FP8_BLOCK or inputs % FP8_BLOCK):
            raise InputError(
                f"the blockwise FP8 recipe needs experts whose widths on each rank are multiples of {FP8_BLOCK}, not "
                f"{inputs} inputs and {outputs} outputs; change the model's sizes, or use tensorwise or delayed"
            )

    def forward(self, x: Tensor, tokens_per_expert: list[int]) -> Tensor:
        """The rows of x are sorted by expert. `Experts` calls this only if a linear layer is hooked or overridden."""
        if self.fp8 and self.training:
            raise InputError("in FP8, the experts' linear layers cannot be hooked or overridden: do that to `experts`")
        y = GEMMOfEachExpert.apply(x, self.weight, tokens_per_expert)
        if self.bias is None or not self.adds_bias:
            return y
        return y + self.bias[Tensor(np.arange(len(tokens_per_expert)).repeat(tokens_per_expert))]


class Experts(Module):
    """The routed experts. A rank holds a run of them, each sharded like a dense MLP, so its result is a partial sum."""

    def __init__(self, config: ModelConfig) -> None:
        experts, size, width = config.num_experts or 0, config.moe_latent_size or config.hidden_size, config.expert_size
        tp, parts = mpu.get_expert_tensor_parallel_group(), (width, width) if config.gate else (width,)
        self.first_expert, self.num_local_experts = own_experts(config).start, len(own_experts(config))
        first, second = mlp_initializers(config, width)
        self.linear_fc1 = GroupedLinear(config, (experts, sum(parts), size), first, Split.evenly(1, parts, tp.size))
        self.linear_fc2 = GroupedLinear(config, (experts, size, width), second, Split.evenly(2, (width,), tp.size))
        self.activation, self.gate = ACTIVATIONS[config.activation], GATES[config.gate]
        self.linear_fc2.adds_bias, self.weights_on_input = tp.rank == 0, config.moe_apply_probs_on_input

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, max_rows: int = -1) -> Tensor:
        """Returns each token's weighted sum of its experts' outputs.

        `max_rows`, if known, is the number of the ids that name this rank's experts. It saves memory.
        """
        fc1, fc2 = self.linear_fc1, self.linear_fc2
        if not (uses_forward_of(fc1, GroupedLinear) and uses_forward_of(fc2, GroupedLinear)):
            return run_unfused(self, x, ids, weights)
        biases = fc1.bias, fc2.bias if fc2.adds_bias else None
        options = self.activation, self.gate, *biases
        return _C.experts(
            x,
            ids,
            weights,
            fc1.weight,
            fc2.weight,
            *options,
            first_expert=self.first_expert,
            weights_on_input=self.weights_on_input,
            fc1_fp8=fc1.fp8,
            fc2_fp8=fc2.fp8,
            training=self.training,
            max_rows=max_rows,
        )


class SharedExpert(MLP):
    """The MLP that every token takes, optionally times a gate of the token's own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.moe_shared_expert_intermediate_size)
        self.gate_weight = None
        if config.moe_shared_expert_gate:
            fill = init.normal(config.init_method_std)
            self.gate_weight = Parameter.described((1, config.hidden_size), fill, config.params_dtype)

    def forward(self, x: Tensor, batch: _C.Batch | None = None, /) -> Tensor:
        y = super().forward(x, batch)
        return y if self.gate_weight is None else y * _C.router_logits(x, self.gate_weight).sigmoid().to(y.dtype)


class MoELayer(Module):
    """Routes, dispatches, runs the experts and combines.

    `load` has each expert's tokens in the last step's global batch, and then the number of dropped choices.
    """

    load: Tensor
    _has_counts = False

    def __init__(self, config: ModelConfig, number: int) -> None:
        self.number = number
        self.token_dispatcher = TokenDispatcher(config)
        self.router = Router(config, number)
        self.fc1_latent_proj = self.fc2_latent_proj = None
        if latent := config.moe_latent_size:
            self.fc1_latent_proj = _replicated_linear(config, config.hidden_size, latent, config.init_method_std)
            self.fc2_latent_proj = _replicated_linear(config, latent, config.hidden_size, output_init_std(config))
        self.experts = Experts(config)
        self.experts.is_sequence_parallel_region = self.token_dispatcher.exchanges_tokens  # no token comes twice
        self.shared_experts = SharedExpert(config) if config.moe_shared_expert_intermediate_size else None
        self._counts = _C.full(((config.num_experts or 0) + 1,), 0, np.int64, _C.get_device())  # of this step so far
        self.register_buffer("load", self._counts.clone(), persistent=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        weights, ids = self.router(x, batch)
        weights, ids = weights.float(), as_tensor(ids).int().to(x.device)
        if self.training:
            _C.add_expert_load(self._counts, ids)
            self._has_counts = True
        y = x if self.fc1_latent_proj is None else call_linear(self.fc1_latent_proj, x)
        y = self.token_dispatcher.run(self._run_experts, y, ids, weights, batch)
        y = y if self.fc2_latent_proj is None else call_linear(self.fc2_latent_proj, y)
        return y if self.shared_experts is None else y + self.shared_experts(x, batch)

    def _run_experts(self, x: Tensor, ids: Tensor, weights: Tensor, max_rows: int) -> Tensor:
        """A user's own module takes only three arguments."""
        options = {"max_rows": max_rows} if uses_forward_of(self.experts, Experts) else {}
        return self.experts(x, ids, weights, **options)

    def _before_optimizer_step(self) -> None:
        """If several optimizers train the model, the first to step does this."""
        if not self._has_counts:
            return
        self._has_counts = False
        self.load.copy_(mpu.get_data_parallel_group(with_context_parallel=True).all_reduce(self._counts))
        self._counts.zero_()
        for router in modules_and_parameters([self.router])[0]:
            if isinstance(router, Router):
                router._finish_step(self.load[:-1])


def _replicated_linear(config: ModelConfig, inputs: int, outputs: int, std: float) -> Linear:
    linear, dtype = Linear(inputs, outputs, bias=False), config.params_dtype
    linear.weight = Parameter.described((outputs, inputs), init.normal(std), dtype)
    linear.bias = Parameter.described((outputs,), init.zeros_, dtype) if config.add_bias_linear else None
    return linear


def expert_layers(chunks: Iterable[Module]) -> list[MoELayer]:
    return [module for module in modules_and_parameters(chunks)[0] if isinstance(module, MoELayer)]


def undo_bias_updates(chunks: Iterable[Module]) -> None:
    """Gives the routers the biases that they had in the last step, so that it can be run again."""
    for module in modules_and_parameters(chunks)[0]:
        if isinstance(module, Router):
            module._undo_step()
