"""The embedding, from token ids to hidden states, and the output layer, from hidden states to logits or losses."""

from typing import Any

import numpy as np

from megac import _C, mpu, nn
from megac._C import Tensor
from megac.autograd import Function
from megac.core.functional import IGNORED_LABEL
from megac.distributed.comm import TensorMapping
from megac.model.config import ModelConfig
from megac.model.forward_context import get_forward_context
from megac.model.layers import EMBEDDING_SITE, accepts_argument, call_linear, drop_padding_rows
from megac.nn.batch import Batch
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import (
    VocabParallelEmbedding,
    gather_from_tensor_model_parallel_region,
    vocab_parallel_cross_entropy,
    vocabulary_weight,
)


def build_vocabulary_weight(config: ModelConfig, std: float) -> nn.Parameter:
    """Returns a [vocabulary, hidden] weight, padded and sharded by rows over the tensor-parallel ranks."""
    rows = config.vocab_size_with_padding(mpu.get_tensor_model_parallel_world_size())
    init_method = nn.init.normal(std)
    return vocabulary_weight(config.softmax_vocab_size, rows, config.hidden_size, init_method, config.params_dtype)


def gradient_shrink(config: ModelConfig) -> float:
    """Returns the running step's factor for GLM's embedding gradient shrink: alpha at first, then rising to 1."""
    alpha = config.shrink_embedding_gradient_alpha
    if config.shrink_embedding_gradient_steps is None:
        return alpha
    constant, rising = config.shrink_embedding_gradient_steps
    step = get_forward_context().iteration + 1
    if step <= constant:
        return alpha
    return 1.0 if step >= constant + rising else alpha + (1 - alpha) * (step - 1 - constant) / rising


class _ScaleGradient(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


class LanguageModelEmbedding(nn.Module):
    """With tied weights or multi-token prediction the last stage has one too, without positions. Its copy of the weight
    has the same name, and so the same values and the sum of both gradients."""

    def __init__(self, config: ModelConfig, with_positions: bool) -> None:
        self.config, self.group = config, mpu.get_tensor_model_parallel_group()
        weight = build_vocabulary_weight(config, config.embedding_init_method_std or config.init_method_std)
        self.word_embeddings = VocabParallelEmbedding(config.vocab_size, config.hidden_size, weight=weight)
        learned = with_positions and config.position_embedding_type == "learned_absolute"
        self.position_embeddings = self._position_table() if learned else None
        self.block_position_embeddings = self._position_table() if learned and config.position_axes == 2 else None

    def _position_table(self) -> nn.Embedding:
        config, rows = self.config, self.config.max_position_embeddings or 0
        return nn.Embedding(rows, config.hidden_size, config.params_dtype, config.init_method_std)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        hidden = self._look_up_words(batch.pack(tokens))
        if scale := self.config.embedding_scale:
            hidden = hidden * float(hidden.dtype.type(scale))  # Gemma rounds the scale to the dtype
        for axis, table in enumerate((self.position_embeddings, self.block_position_embeddings)):
            if table is not None:
                ids = batch.positions[axis]
                hidden = hidden + (table(ids, "position id") if uses_forward_of(table, nn.Embedding) else table(ids))
        if self.config.sequence_parallel:
            hidden = self.group.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
        return _C.residual_add(None, hidden, self.config.hidden_dropout if self.training else 0, batch, EMBEDDING_SITE)

    def _look_up_words(self, ids: Tensor) -> Tensor:
        """The built-in table shrinks its gradient in its own kernel. Any other gets a separate op for that."""
        table, shrink = self.word_embeddings, gradient_shrink(self.config)
        if uses_forward_of(table, VocabParallelEmbedding):
            table.grad_scale = shrink
            return table(ids)
        for module in table.modules() if isinstance(table, nn.Module) else ():
            if isinstance(module, _C.Embedding):
                module.grad_scale = 1.0
        return table(ids) if shrink == 1 else _ScaleGradient.apply(table(ids), shrink)


class OutputLayer(_C.LMHead, nn.Module):
    """The LM head, with its soft-capping. Given labels, it computes the cross-entropy too."""

    has_own_buckets = True

    def __init__(self, config: ModelConfig, weight: nn.Parameter) -> None:
        self.weight, self.size, self.grad_scale = weight, config.softmax_vocab_size, 1.0
        self.softcap = config.final_logit_softcapping or 0.0
        self.recomputes = config.recompute_granularity == "full"
        self.group, self.sequence_parallel = mpu.get_tensor_model_parallel_group(), config.sequence_parallel


def compute_logits(output_layer: Any, hidden: Tensor, tokens: int, vocab_size: int, gathered: bool) -> Tensor:
    """Returns all logits, or else this tensor-parallel rank's shard of them, with -inf for the vocabulary padding."""
    tp = mpu.get_tensor_model_parallel_group()
    if _accepts_labels(output_layer):
        shard = output_layer(hidden, None, tokens)
    else:
        shard = drop_padding_rows(call_linear(output_layer, hidden), tokens)
    if tp.size == 1:
        return shard
    if gathered:
        return gather_from_tensor_model_parallel_region(shard)[..., :vocab_size]
    return shard.masked_fill(np.arange(shard.shape[-1]) + shard.shape[-1] * tp.rank >= vocab_size, -np.inf)


def compute_losses(output_layer: Any, hidden: Tensor, labels: Tensor, vocab_size: int) -> Tensor:
    """Returns each token's cross-entropy, or 0 for an IGNORED_LABEL."""
    if _accepts_labels(output_layer):
        return output_layer(hidden, labels, len(labels))
    if (wrong := labels[((labels < 0) & (labels != IGNORED_LABEL)) | (labels >= vocab_size)]).numel():
        raise IndexError(f"label {wrong[0].item()} is outside [0, {vocab_size})")
    logits = compute_logits(output_layer, hidden, len(labels), vocab_size, gathered=False)
    return vocab_parallel_cross_entropy(logits, labels)


def _accepts_labels(output_layer: Any) -> bool:
    return uses_forward_of(output_layer, OutputLayer) or accepts_argument(output_layer, "labels")
