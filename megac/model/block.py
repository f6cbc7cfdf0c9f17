"""The layers of one pipeline stage, of any kinds, with activation recomputation."""

from collections.abc import Callable, Sequence
from typing import Any

from megac import _C, mpu
from megac._C import Tensor
from megac.distributed.comm import TensorMapping
from megac.model.config import ModelConfig
from megac.model.layers import build_norm, norm_with_residual
from megac.model.placement import current_placement
from megac.nn import Module, ModuleList
from megac.nn.batch import Batch
from megac.nn.fp8 import disable_fp8, is_bf16_layer
from megac.nn.module import is_built_in, modules_and_parameters
from megac.nn.recompute import recompute


class TransformerBlock(Module):
    """A model's `decoder`. With `post_process` it ends with the final norm."""

    def __init__(self, config: ModelConfig, make_layer: Callable[[int], Module], post_process: bool) -> None:
        placement, stage = current_placement(config)
        numbers = placement.layers[stage]
        self.config, self.is_sequence_parallel_region = config, config.sequence_parallel
        self.layers = ModuleList(map(make_layer, numbers), numbers.start)
        self.final_layernorm = build_norm(config) if post_process else None
        self._prepare_for_optimizer()

    @property
    def num_layers_per_pipeline_rank(self) -> int:
        return len(self.layers)

    def _prepare_for_optimizer(self) -> None:
        """Applies first_last_layers_bf16, also to the linear layers that a user has added since the constructor."""
        for number, layer in enumerate(self.layers, self.layers.first):
            if is_bf16_layer(self.config, number) and isinstance(layer, Module):
                disable_fp8(layer)

    def __setattr__(self, name: str, value: Any) -> None:
        """Wraps a plain list, such as a slice of `layers`, whose parameters would otherwise not be found."""
        if name == "layers" and isinstance(value, list | tuple):
            value = ModuleList(value, self.layers.first)
        super().__setattr__(name, value)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        _C.set_activation_cache_enabled(self.config.recompute_granularity is None)
        done = 0
        for segment in self._recomputed_segments():
            hidden, done = self._recompute(self.layers[segment], hidden, batch), segment.stop
        hidden = _run(self.layers[done:], hidden, batch)
        return hidden if self.final_layernorm is None else norm_with_residual(self.final_layernorm, hidden)[0]

    def _recomputed_segments(self) -> list[slice]:
        """The segments start at the first layer. Selective recomputation has none: attention never stores scores."""
        config, count = self.config, self.config.recompute_num_layers or 1
        if config.recompute_granularity != "full" or not self.training:
            return []
        if config.recompute_method == "block":
            return [slice(i, i + 1) for i in range(min(count, len(self.layers)))]
        return [slice(i, i + count) for i in range(0, len(self.layers), count)]

    def _recompute(self, layers: Sequence[Module], hidden: Tensor, batch: Batch) -> Tensor:
        are_modules = all(isinstance(layer, Module) for layer in layers)
        built_in = are_modules and all(map(is_built_in, modules_and_parameters(layers)[0]))
        if self.is_sequence_parallel_region or not self.config.distribute_saved_activations:
            return recompute(_run, (layers, hidden, batch), built_in)
        tp = mpu.get_tensor_model_parallel_group()
        shard = tp.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
        return recompute(_all_gather_and_run, (layers, shard, batch), built_in)


def _run(layers: Sequence[Module], hidden: Tensor, batch: Batch) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, batch)
    return hidden


def _all_gather_and_run(layers: Sequence[Module], shard: Tensor, batch: Batch) -> Tensor:
    tp = mpu.get_tensor_model_parallel_group()
    return _run(layers, tp.apply_mapping(shard, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, batch.tokens), batch)
