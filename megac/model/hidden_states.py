"""`output_hidden_states=True`: collects what enters each layer, and what leaves the decoder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from megac import mpu
from megac._C import Tensor
from megac.distributed.comm import TensorMapping
from megac.model.block import TransformerBlock
from megac.nn import Module
from megac.nn.batch import Batch


class OutputWithHiddenStates(NamedTuple):
    output: Tensor  # what the model otherwise returns
    hidden_states: tuple[Tensor, ...]  # each [b, s, hidden], with zeros for padding


@contextmanager
def collect_hidden_states(decoder: TransformerBlock, batch: Batch) -> Iterator[list[Tensor]]:
    """The model goes on from the collected tensors, so that `retain_grad` on one gives the loss's gradient."""
    states: list[Tensor] = []
    tp = mpu.get_tensor_model_parallel_group() if decoder.is_sequence_parallel_region else None

    def collect(hidden: Tensor) -> Tensor:
        if tp:
            hidden = tp.apply_mapping(hidden, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, batch.tokens)
        states.append(batch.unpack(hidden))
        hidden = batch.pack(states[-1])
        return tp.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER) if tp else hidden

    # Another thread may be running the model on another batch.
    def before_layer(layer: Module, args: tuple[Any, ...]) -> tuple[Tensor, Batch] | None:
        return (collect(args[0]), batch) if args[1] is batch else None

    def after_decoder(module: Module, args: tuple[Any, ...], hidden: Tensor) -> Tensor | None:
        return collect(hidden) if args[1] is batch else None

    with ExitStack() as handles:
        for layer in dict.fromkeys(decoder.layers):
            handles.enter_context(layer.register_forward_pre_hook(before_layer))
        handles.enter_context(decoder.register_forward_hook(after_decoder))
        yield states
