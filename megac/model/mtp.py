"""Multi-token prediction (MTP), as in DeepSeek-V3: extra layers after the decoder that predict tokens further ahead.

Depth j joins the hidden states of the depth before it with the embedding of the token j places ahead, and predicts the
token after that one. It shares the model's embedding and output layer, and only adds a loss to training.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.autograd import no_grad
from megac.core.functional import IGNORED_LABEL, as_tensor
from megac.distributed.comm import TensorMapping
from megac.model.config import ModelConfig
from megac.model.embedding import compute_losses
from megac.model.layer_spec import mtp_symbols
from megac.model.layers import build_norm, call_linear, drop_padding_rows, norm_with_residual
from megac.nn import Module, ModuleList, Parameter
from megac.nn.batch import AuxLoss, Batch, collect_aux_losses, record_loss
from megac.nn.module import is_built_in, modules_and_parameters
from megac.nn.recompute import recompute
from megac.optim.param_buffer import gathered_weights
from megac.tensor_parallel import ColumnParallelLinear


class LayerStack(Module):
    """The layers of one depth of a hybrid."""

    def __init__(self, layers: Sequence[Module]) -> None:
        self.layers = ModuleList(layers)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden


class MultiTokenPredictionLayer(Module):
    """One depth: final_layernorm(mtp_model_layer(eh_proj([enorm(embedded) | hnorm(hidden)])))."""

    def __init__(self, config: ModelConfig, layer: Module) -> None:
        self.config, size = config, config.hidden_size
        self.enorm, self.hnorm = build_norm(config), build_norm(config)
        self.eh_proj = ColumnParallelLinear(2 * size, size, False, gather_output=True, config=config)
        self.mtp_model_layer, self.final_layernorm = layer, build_norm(config)

    def forward(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        joined = _C.cat([self.enorm(embedded), self.hnorm(hidden)], 1)
        hidden = drop_padding_rows(call_linear(self.eh_proj, joined, batch), batch.tokens)
        if self.config.sequence_parallel:
            tp = mpu.get_tensor_model_parallel_group()
            hidden = tp.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
        return norm_with_residual(self.final_layernorm, self.mtp_model_layer(hidden, batch))[0]


class MultiTokenPredictionBlock(Module):
    """A model's `mtp`. Its layers' numbers go on from the decoder's."""

    def __init__(self, config: ModelConfig, make_layer: Callable[[int], Module]) -> None:
        self.config, self.is_sequence_parallel_region = config, config.sequence_parallel
        depths, numbers = mtp_symbols(config), count(config.num_layers)

        def build(symbols: str) -> MultiTokenPredictionLayer:
            if config.hybrid_layer_pattern:
                return MultiTokenPredictionLayer(config, LayerStack([make_layer(next(numbers)) for _ in symbols]))
            return MultiTokenPredictionLayer(config, make_layer(next(numbers)))

        self.layers = ModuleList(map(build, depths[:1] if config.mtp_use_repeated_layer else depths))

    def forward(self, embedding: Any, hidden: Tensor, batch: Batch, tokens: Any) -> list[Tensor]:
        """Returns each depth's hidden states. `hidden` is the decoder's output, and `tokens` is [samples, columns]."""
        config, depths, outputs = self.config, len(mtp_symbols(self.config)), []
        hidden = hidden.detach() if config.mtp_detach_heads else hidden
        for depth, shifted in enumerate(_shifts(tokens, batch, depths), 1):
            depth_batch = batch.with_other_dropout(depth)
            with no_grad() if config.mtp_detach_heads else nullcontext():
                embedded = embedding(batch.whole.unpack(shifted), depth_batch)
            with collect_aux_losses() as layer_losses:
                hidden = self._run_layer(self.layers[(depth - 1) % len(self.layers)], embedded, hidden, depth_batch)
            for loss in layer_losses:  # a repeated layer's balance losses count once in all
                record_loss(loss._replace(coefficient=loss.coefficient * len(self.layers) / depths))
            outputs.append(hidden)
        return outputs

    def _run_layer(self, layer: Module, embedded: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """The block method counts only the decoder's layers, as in Megatron."""
        if self.config.recompute_granularity != "full" or self.config.recompute_method == "block":
            return layer(embedded, hidden, batch)
        return recompute(layer, (embedded, hidden, batch), all(map(is_built_in, modules_and_parameters([layer])[0])))


def add_mtp_losses(
    config: ModelConfig, output_layer: Any, outputs: Sequence[Tensor], batch: Batch, labels: Any, loss_mask: Any
) -> None:
    """Adds the loss of each depth's hidden states. `labels` and `loss_mask` are [samples, columns]."""
    mask = as_tensor(np.ones((batch.samples, batch.columns), bool) if loss_mask is None else loss_mask)
    mask = mask.detach().to(outputs[0].device).float()
    if (is_ignored := as_tensor(labels) == IGNORED_LABEL).any():
        mask = mask.masked_fill(is_ignored, 0)
    unshifted_count, depths = mask.sum(), len(outputs)
    ranks = 1 if batch.whole is batch else mpu.get_context_parallel_world_size()
    by_depth = zip(outputs, _shifts(labels, batch, depths), _shifts(mask, batch, depths), strict=True)
    for depth, (hidden, targets, weights) in enumerate(by_depth, 1):
        with _detached_weights(output_layer) if config.mtp_detach_heads else nullcontext():
            losses = compute_losses(output_layer, hidden, batch.own_tokens(targets), config.softmax_vocab_size)
        mean = (losses * batch.own_tokens(weights)).sum() / (weights.sum().clamp(min=1) / ranks)
        record_loss(AuxLoss(f"mtp_{depth} loss", mean, unshifted_count, config.mtp_loss_scaling_factor / depths))


def _shifts(values: Any, batch: Batch, depths: int) -> Iterator[Tensor]:
    """Yields each token's value from 1, 2 and so on places ahead, or 0 where that is past its sequence's end."""
    shifted, is_last = batch.whole.pack(values), _is_last_of_sequence(batch.whole)
    for _ in range(depths):
        shifted = _C.cat([shifted[1:], shifted[:1]]).masked_fill(is_last, 0)
        yield shifted


def _is_last_of_sequence(batch: Batch) -> NDArray[np.bool_]:
    """For each token, whether it ends its row or its packed document."""
    return np.roll(batch.starts.numpy() == np.arange(batch.tokens), -1)


@contextmanager
def _detached_weights(layer: Any) -> Iterator[None]:
    """Inside, gradients flow through the layer but not into its parameters."""
    modules, parameters = modules_and_parameters([layer])
    with gathered_weights(parameters), ExitStack() as stack:
        for module in modules:
            for name, parameter in list(module._attributes_of_type(Parameter)):
                stack.callback(setattr, module, name, parameter)
                setattr(module, name, parameter.detach())
        yield
