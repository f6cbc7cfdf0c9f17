"""A pipeline stage's run of layers, of any kinds, with recomputation."""

from collections.abc import Callable, Sequence
from typing import Any

from megac import _C, mpu
from megac._C import Batch, Tensor
from megac.distributed.comm import TensorMapping
from megac.distributed.pipeline import layers_per_stage
from megac.model.config import ModelConfig
from megac.model.transformer import norm_and_input, norm_of
from megac.nn import Module, ModuleList
from megac.nn.module import is_built_in, modules_and_parameters
from megac.nn.recompute import recompute


def layers_of_this_stage(config: ModelConfig) -> range:
    ranks = mpu.get_pipeline_model_parallel_group()
    sizes = layers_per_stage(
        config.num_layers,
        ranks.size * (mpu.get_virtual_pipeline_model_parallel_world_size() or 1),
        config.decoder_first_pipeline_num_layers,
        config.decoder_last_pipeline_num_layers,
        config.hybrid_layer_pattern,
    )
    stage = (mpu.get_virtual_pipeline_model_parallel_rank() or 0) * ranks.size + ranks.rank
    return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


def _run(layers: Sequence[Module], hidden: Tensor, batch: Batch) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, batch)
    return hidden


def _join_and_run(layers: Sequence[Module], share: Tensor, batch: Batch) -> Tensor:
    ranks = mpu.get_tensor_model_parallel_group()
    return _run(
        layers, ranks.apply_mapping(share, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, batch.tokens), batch
    )


class TransformerBlock(Module):
    def __init__(self, config: ModelConfig, make_layer: Callable[[int], Module], post_process: bool) -> None:
        numbers = layers_of_this_stage(config)
        self.config, self.is_sequence_parallel_region = config, config.sequence_parallel
        self.layers = ModuleList(map(make_layer, numbers), numbers.start)
        self.final_layernorm = norm_of(config) if post_process else None

    def __setattr__(self, name: str, value: Any) -> None:
        """A slice of the layers is a plain list, in which nothing would find them."""
        if name == "layers" and isinstance(value, list | tuple):
            value = ModuleList(value, self.layers.first)
        super().__setattr__(name, value)

    def _recomputed_runs(self) -> list[slice]:
        """They start at the first layer. Selective recomputation needs none: attention never keeps its scores."""
        config, count = self.config, self.config.recompute_num_layers or 1
        if config.recompute_granularity != "full" or not self.training:
            return []
        if config.recompute_method == "block":
            return [slice(i, i + 1) for i in range(min(count, len(self.layers)))]
        return [slice(i, i + count) for i in range(0, len(self.layers), count)]

    def _recompute(self, layers: Sequence[Module], hidden: Tensor, batch: Batch) -> Tensor:
        built_in = all(isinstance(layer, Module) for layer in layers) and all(
            map(is_built_in, modules_and_parameters(layers)[0])
        )
        if self.is_sequence_parallel_region or not self.config.distribute_saved_activations:
            return recompute(_run, (layers, hidden, batch), built_in)
        share = mpu.get_tensor_model_parallel_group().apply_mapping(
            hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER
        )
        return recompute(_join_and_run, (layers, share, batch), built_in)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        _C.keep_activations(self.config.recompute_granularity is None)
        done = 0
        for run in self._recomputed_runs():
            hidden, done = self._recompute(self.layers[run], hidden, batch), run.stop
        hidden = _run(self.layers[done:], hidden, batch)
        return hidden if self.final_layernorm is None else norm_and_input(self.final_layernorm, hidden)[0]
