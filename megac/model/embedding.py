"""The two ends of a model: from ids to hidden states, and from hidden states to logits or losses."""

from typing import Any

import numpy as np

from megac import _C, mpu, nn
from megac._C import Batch, Tensor
from megac.autograd import Function
from megac.distributed.comm import TensorMapping
from megac.global_vars import current_args
from megac.model.config import ModelConfig
from megac.model.layers import project, takes, without_padding
from megac.model.transformer import EMBEDDING_SITE
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import (
    VocabParallelEmbedding,
    gather_from_tensor_model_parallel_region,
    vocab_parallel_cross_entropy,
    vocabulary_weight,
)


def table_of(config: ModelConfig, std: float) -> nn.Parameter:
    rows = config.vocab_size_with_padding(mpu.get_tensor_model_parallel_world_size())
    return vocabulary_weight(
        config.softmax_vocab_size, rows, config.hidden_size, nn.init.normal(std), config.params_dtype
    )


def gradient_shrink(config: ModelConfig) -> float:
    """GLM's factor on the word embedding's gradient, in the step that is running."""
    alpha = config.shrink_embedding_gradient_alpha
    if config.shrink_embedding_gradient_steps is None:
        return alpha
    held, fading = config.shrink_embedding_gradient_steps
    step = getattr(current_args(), "curr_iteration", 0) + 1
    if step <= held:
        return alpha
    return 1.0 if step >= held + fading else alpha + (1 - alpha) * (step - 1 - held) / fading


class _ScaleGradient(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


class LanguageModelEmbedding(nn.Module):
    """The last stage of a tied model has one too, without positions, so that its copy has the same name."""

    def __init__(self, config: ModelConfig, with_positions: bool) -> None:
        self.config, self.group = config, mpu.get_tensor_model_parallel_group()
        table = table_of(config, config.embedding_init_method_std or config.init_method_std)
        self.word_embeddings = VocabParallelEmbedding(config.vocab_size, config.hidden_size, weight=table)
        learned = with_positions and config.position_embedding_type == "learned_absolute"
        self.position_embeddings = self._position_table() if learned else None
        self.block_position_embeddings = self._position_table() if learned and config.position_axes == 2 else None

    def _position_table(self) -> nn.Embedding:
        config, rows = self.config, self.config.max_position_embeddings or 0
        return nn.Embedding(rows, config.hidden_size, config.params_dtype, config.init_method_std)

    def _look_up_words(self, ids: Tensor) -> Tensor:
        table, shrink = self.word_embeddings, gradient_shrink(self.config)
        if uses_forward_of(table, VocabParallelEmbedding):
            table.grad_scale = shrink
            return table(ids)
        for module in table.modules() if isinstance(table, nn.Module) else ():
            if isinstance(module, _C.Embedding):
                module.grad_scale = 1.0
        return table(ids) if shrink == 1 else _ScaleGradient.apply(table(ids), shrink)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        hidden = self._look_up_words(batch.pack(tokens))
        for axis, table in enumerate((self.position_embeddings, self.block_position_embeddings)):
            if table is not None:
                ids = batch.positions[axis]
                hidden = hidden + (table(ids, "position id") if uses_forward_of(table, nn.Embedding) else table(ids))
        if self.config.sequence_parallel:
            hidden = self.group.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
        return _C.residual_add(None, hidden, self.config.hidden_dropout if self.training else 0, batch, EMBEDDING_SITE)


class OutputLayer(_C.Head, nn.Module):
    has_own_buckets = True

    def __init__(self, config: ModelConfig, weight: nn.Parameter) -> None:
        self.weight, self.size, self.grad_scale = weight, config.softmax_vocab_size, 1.0
        self.recomputes = config.recompute_granularity == "full"
        self.group, self.sequence_parallel = mpu.get_tensor_model_parallel_group(), config.sequence_parallel


def logits_from(head: Any, hidden: Tensor, tokens: int, classes: int, gathered: bool) -> Tensor:
    """Of the whole vocabulary, or of this tensor rank's equal part of it, with -inf for its padding."""
    group = mpu.get_tensor_model_parallel_group()
    own = head(hidden, None, tokens) if finds_losses(head) else without_padding(project(head, hidden), tokens)
    if group.size == 1:
        return own
    if gathered:
        return gather_from_tensor_model_parallel_region(own)[..., :classes]
    return own.masked_fill(np.arange(own.shape[-1]) + own.shape[-1] * group.rank >= classes, -np.inf)


def finds_losses(head: Any) -> bool:
    """A user's output layer gives logits alone, unless its `forward` asks for the labels."""
    return uses_forward_of(head, OutputLayer) or takes(head, "labels")


def losses_from(head: Any, hidden: Tensor, labels: Tensor, classes: int) -> Tensor:
    """One for each token."""
    if finds_losses(head):
        return head(hidden, labels, len(labels))
    if (wrong := labels[(labels < 0) | (labels >= classes)]).numel():
        raise IndexError(f"label {wrong[0].item()} is outside [0, {classes})")
    return vocab_parallel_cross_entropy(logits_from(head, hidden, len(labels), classes, gathered=False), labels)
