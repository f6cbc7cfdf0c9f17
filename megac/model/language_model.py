"""What GPT, GLM and the hybrids share: everything but the kinds of their layers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from megac import _C, mpu
from megac._C import Batch, Tensor
from megac.core.dtypes import DType
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.distributed.pipeline import StageInput
from megac.global_vars import current_args
from megac.model.block import TransformerBlock
from megac.model.config import ModelConfig
from megac.model.embedding import (
    LanguageModelEmbedding,
    OutputLayer,
    gradient_shrink,
    logits_from,
    losses_from,
    table_of,
)
from megac.model.layers import sum_gradients_of
from megac.model.transformer import rotary_of
from megac.nn import Module
from megac.tokenizer import Tokenizer


class LanguageModel(Module):
    """One pipeline stage of a model: with the embedding if `pre_process`, and with the head if `post_process`."""

    inlet: StageInput | None = None  # a pipeline's schedule sets it around each call
    input_tensor: Tensor | None = None

    def __init__(self, config: ModelConfig, pre_process: bool, post_process: bool, parallel_output: bool) -> None:
        self.config, self.pre_process, self.post_process = config, pre_process, post_process
        self.parallel_output = parallel_output
        self._virtual_stage = mpu.get_virtual_pipeline_model_parallel_rank() or 0
        self.tokenizer: Tokenizer | None = getattr(current_args(), "tokenizer", None)
        tied, self._rotary = not config.untie_embeddings_and_output_weights, rotary_of(config)
        if pre_process or (post_process and tied):
            self.embedding = LanguageModelEmbedding(config, with_positions=pre_process)
        self.decoder = TransformerBlock(config, lambda number: self.make_layer(number, self._rotary), post_process)
        if post_process:
            weight = self.embedding.word_embeddings.weight if tied else table_of(config, config.init_method_std)
            self.output_layer = OutputLayer(config, weight)
        self.name_parameters()

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> Module:
        raise NotImplementedError

    def _prepare_for_optimizer(self) -> None:
        """A parameter that was added later takes its path as its name, so that it starts alike on every layout."""
        parameters = dict(self.named_parameters())
        taken = {parameter.name for parameter in parameters.values()}
        for path, parameter in parameters.items():
            if parameter.name.startswith("#") and path not in taken:
                parameter.name = path
        if self.post_process and self.config.sequence_parallel:
            sum_gradients_of(self.output_layer)

    def _on_dtype_change(self, dtype: DType) -> None:
        """The pipeline, the KV cache and checkpoints take the type from the config."""
        old, new = self.config, replace(self.config, params_dtype=dtype)
        for module in self.modules():
            if vars(module).get("config") is old:
                vars(module)["config"] = new

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        """Gives a stage without the embedding its [tokens, hidden] input, for a caller with a schedule of its own."""
        self.input_tensor = hidden

    def _arrays(self, tokens: Tensor, position_ids: Any, attention_mask: Any) -> tuple[Any, ...]:
        if tokens.ndim != 2:
            raise ValueError(f"the tokens have shape {list(tokens.shape)}, expected [batch, sequence]")
        samples, columns = tokens.shape
        mask = AttentionMask(1, columns) if attention_mask is None else AttentionMask.of(attention_mask)
        if mask.samples not in (1, samples) or mask.columns != columns:
            raise ValueError(f"an attention mask of shape {list(mask.shape)} does not fit {list(tokens.shape)} tokens")
        return samples, columns, position_ids, mask.lo, mask.hi, mask.keep

    def make_batch(self, tokens: Tensor | None, position_ids: Any = None, attention_mask: Any = None) -> Batch:
        """The batch's one description, which every layer reads."""
        arrays = None if tokens is None else self._arrays(tokens, position_ids, attention_mask)
        if self.inlet:
            arrays = self.inlet.agree_on(arrays)
        if arrays is None:
            raise ValueError("the tokens are None, which only a pipeline's later stages may be given")
        samples, columns, position_ids, lo, hi, keep = arrays
        if self.config.position_axes == 2 and (position_ids is None or as_tensor(position_ids).ndim != 3):
            raise ValueError(f"this model takes position ids of shape [{samples}, 2, {columns}]")
        window = -1 if self.config.window_size is None else self.config.window_size
        return Batch(samples, columns, position_ids, lo, hi, keep, window)

    def hidden_states(self, tokens: Any, batch: Batch) -> Tensor:
        """After this stage's layers, [tokens, hidden]."""
        return self.decoder(self._first_hidden(tokens, batch), batch)

    def logits(self, hidden: Tensor, tokens: int, gathered: bool = True) -> Tensor:
        """[tokens, vocabulary], or unless `gathered`, this tensor rank's part of the vocabulary."""
        return logits_from(self.output_layer, hidden, tokens, self.config.softmax_vocab_size, gathered)

    def _output_modules(self) -> Iterable[Module]:
        return self.output_layer.modules() if isinstance(self.output_layer, Module) else ()

    def _first_hidden(self, tokens: Any, batch: Batch) -> Tensor:
        splits = self.config.sequence_parallel
        rows = batch.split_for_sequence_parallel(mpu.get_tensor_model_parallel_group()) if splits else batch.tokens
        if self.pre_process:
            return self.embedding(tokens, batch)
        if self.inlet:
            return self.inlet.take((rows, self.config.hidden_size), self.config.params_dtype)
        if self.input_tensor is None:
            raise RuntimeError("a model without pre_process needs set_input_tensor first")
        return self.input_tensor

    def forward(
        self,
        tokens: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        *,
        loss_mask: Any = None,
        packed_seq_params: None = None,
    ) -> Tensor:
        """Logits [b, s, vocabulary], or with labels, the losses [b, s]. Both are 0 where the mask says padding.

        With `parallel_output`, a tensor rank has its part of the logits. Without the head: the hidden states.
        `loss_mask` is accepted as Megatron's scripts pass it; it is for `loss_func` to apply.
        """
        if packed_seq_params is not None:
            raise ValueError("packed_seq_params is not supported: pass the documents' borders in attention_mask")
        tokens, args = None if tokens is None else as_tensor(tokens), current_args()
        if args is not None and getattr(args, "curriculum_learning", False) and self.training:
            tokens, position_ids, labels = (_cut(x, args.curriculum_seqlen) for x in (tokens, position_ids, labels))
            if attention_mask is not None:
                attention_mask = AttentionMask.of(attention_mask).cut(args.curriculum_seqlen)
        batch = self.make_batch(tokens, position_ids, attention_mask)
        hidden = self.hidden_states(tokens, batch)
        if not self.post_process:
            if self.inlet and hidden.dtype != (expected := self.config.params_dtype):
                raise TypeError(f"this stage's layers return {hidden.dtype}, but the next stage expects {expected}")
            return hidden
        if self.config.shrink_logit_embedding_gradient:
            for head in (module for module in self._output_modules() if isinstance(module, OutputLayer)):
                head.grad_scale = gradient_shrink(self.config)
        if labels is None:
            return batch.unpack(self.logits(hidden, batch.tokens, not self.parallel_output))
        return batch.unpack(losses_from(self.output_layer, hidden, batch.pack(labels), self.config.softmax_vocab_size))


def _cut(x: Any, columns: int) -> Any:
    return None if x is None else as_tensor(x)[..., :columns]
