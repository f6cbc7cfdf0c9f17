"""The base of GPT, GLM and the hybrids: the embedding, a block of layers of any kinds, and the output layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from megac import _C, mpu
from megac._C import Tensor
from megac.core.dtypes import DType
from megac.core.functional import as_tensor
from megac.core.masks import AttentionMask
from megac.core.packed_seq_params import PackedSeqParams
from megac.distributed.comm import get_parallel_state, set_parallel_state
from megac.model.block import TransformerBlock
from megac.model.config import ModelConfig
from megac.model.embedding import (
    LanguageModelEmbedding,
    OutputLayer,
    build_vocabulary_weight,
    compute_logits,
    compute_losses,
    gradient_shrink,
)
from megac.model.forward_context import get_forward_context
from megac.model.from_args import job_tokenizer
from megac.model.hidden_states import OutputWithHiddenStates, collect_hidden_states
from megac.model.layer_spec import mtp_symbols
from megac.model.layers import mark_gradients_partial
from megac.model.lora import attach_adapters
from megac.model.mtp import MultiTokenPredictionBlock, add_mtp_losses
from megac.model.placement import check_embedding_group, current_placement
from megac.model.rope import build_rotary, check_longrope_positions
from megac.nn import Module, sequence_parts
from megac.nn.batch import Batch, run_with_aux_losses
from megac.nn.split_batch import SplitBatch


class LanguageModel(Module):
    """One pipeline stage of a model. It has the embedding if `pre_process`, and the output layer if `post_process`."""

    input_tensor: Tensor | None = None
    mtp: MultiTokenPredictionBlock | None = None

    def __init__(self, config: ModelConfig, pre_process: bool, post_process: bool, parallel_output: bool) -> None:
        self.config, self.pre_process, self.post_process = config, pre_process, post_process
        self.parallel_output, self.tokenizer = parallel_output, job_tokenizer()
        self.vp_stage = mpu.get_virtual_pipeline_model_parallel_rank()  # None without interleaving
        self._parallel_state = get_parallel_state() if mpu.get_model_parallel_group().size > 1 else None
        tied, self._rotary = not config.untie_embeddings_and_output_weights, build_rotary(config)
        placement, stage = current_placement(config)
        ends_decoder, self._follows_mtp = post_process, stage > placement.mtp_stage
        if placement.mtp_stage < len(placement.layers) - 1:
            check_embedding_group(config)
            ends_decoder = stage == placement.mtp_stage
        has_mtp = ends_decoder and bool(mtp_symbols(config))
        if pre_process or (post_process and tied) or has_mtp:
            self.embedding = LanguageModelEmbedding(config, with_positions=pre_process)
        self.decoder = TransformerBlock(config, lambda number: self.make_layer(number, self._rotary), ends_decoder)
        if has_mtp:
            self.mtp = MultiTokenPredictionBlock(config, lambda number: self.make_layer(number, self._rotary))
        if post_process:
            std = config.init_method_std
            weight = self.embedding.word_embeddings.weight if tied else build_vocabulary_weight(config, std)
            self.output_layer = OutputLayer(config, weight)
        self.name_parameters()
        if config.lora_rank:
            attach_adapters(self, config)

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> Module:
        """Builds one layer. `number` counts through the whole model, and on through the layers of multi-token
        prediction. `rotary` has the RoPE frequencies."""
        raise NotImplementedError

    @contextmanager
    def _own_process_groups(self) -> Iterator[None]:
        """`pretrain` ends its process groups, but the part of a model that it returns can run only among them."""
        if self._parallel_state is None or mpu.model_parallel_is_initialized():
            yield
            return
        set_parallel_state(self._parallel_state)
        try:
            yield
        finally:
            mpu.destroy_model_parallel()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._own_process_groups():
            return super().__call__(*args, **kwargs)

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        """Gives a stage without the embedding its [tokens, hidden] input, for a caller with a schedule of its own."""
        self.input_tensor = hidden

    def forward(
        self,
        tokens: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        *,
        loss_mask: Any = None,
        packed_seq_params: PackedSeqParams | None = None,
        output_hidden_states: bool = False,
    ) -> Any:
        """Returns the logits [b, s, vocabulary], or given labels, the losses [b, s]. Both are 0 for padding.

        With `parallel_output`, each tensor-parallel rank has its shard of the logits. A stage without the output layer
        returns its hidden states. Only multi-token prediction reads `loss_mask`; `loss_func` applies it to the result.
        `packed_seq_params` takes the place of `attention_mask`.
        With `output_hidden_states`, the result is a pair of that and the hidden states around this stage's layers.
        Under context parallelism the inputs are whole rows, or each rank's part of them, and so is the result.
        """
        tokens = None if tokens is None else as_tensor(tokens)
        if packed_seq_params is not None and tokens is not None:
            attention_mask = packed_seq_params.attention_mask(tokens)
        group = mpu.get_context_parallel_group()
        splits = group.size > 1 and not get_forward_context().is_inference
        if in_parts := splits and sequence_parts.are_parts((tokens, labels, position_ids), attention_mask):
            parts = tokens, position_ids, labels, loss_mask if self.mtp or self._follows_mtp else None
            tokens, position_ids, labels, loss_mask = sequence_parts.join(parts)
        if self.training and (length := get_forward_context().curriculum_seqlen) is not None:
            tokens, position_ids, labels = (_truncate(x, length) for x in (tokens, position_ids, labels))
            loss_mask = _truncate(loss_mask, length) if self.mtp or self._follows_mtp else None
            if attention_mask is not None:
                attention_mask = AttentionMask.of(attention_mask).truncate(length)
        batch = self.make_batch(tokens, position_ids, attention_mask)
        if splits:
            has_one_key_head = self.config.query_groups <= mpu.get_tensor_model_parallel_world_size()
            batch = SplitBatch.of(batch, group, 2 if has_one_key_head else 1)
        run = partial(self._run_stage, tokens, batch, labels, loss_mask, in_parts)
        returns_losses = self.post_process and labels is not None
        if not output_hidden_states:
            return run_with_aux_losses(run, returns_losses)
        with collect_hidden_states(self.decoder, batch) as states:
            return OutputWithHiddenStates(run_with_aux_losses(run, returns_losses), tuple(states))

    def make_batch(self, tokens: Tensor | None, position_ids: Any = None, attention_mask: Any = None) -> Batch:
        """Builds the Batch that every layer reads."""
        inputs = None if tokens is None else _batch_inputs(tokens, position_ids, attention_mask)
        if stage_input := get_forward_context().stage_input_of(self):
            inputs = stage_input.resolve_batch_inputs(inputs)
        if inputs is None:
            raise ValueError("the tokens are None, which only a pipeline's later stages may be given")
        samples, columns, position_ids, lo, hi, keep = inputs
        if self.config.position_axes == 2 and (position_ids is None or as_tensor(position_ids).ndim != 3):
            raise ValueError(f"this model takes position ids of shape [{samples}, 2, {columns}]")
        batch = Batch(samples, columns, position_ids, lo, hi, keep, self.config.shared_window)
        check_longrope_positions(self.config, batch)
        return batch

    def hidden_states(self, tokens: Any, batch: Batch) -> Tensor:
        """Returns the output of this stage's layers, [tokens, hidden]."""
        return self.decoder(self._decoder_input(tokens, batch), batch)

    def logits(self, hidden: Tensor, tokens: int, gathered: bool = True) -> Tensor:
        """Returns [tokens, vocabulary], or unless `gathered`, this tensor-parallel rank's shard of that."""
        return compute_logits(self.output_layer, hidden, tokens, self.config.softmax_vocab_size, gathered)

    def _run_stage(self, tokens: Tensor | None, batch: Batch, labels: Any, loss_mask: Any, in_parts: bool) -> Tensor:
        config, (hidden, *depths) = self.config, self._hidden_states_by_depth(tokens, batch, labels)
        if not self.post_process:
            hidden = _C.cat([hidden, *depths]) if depths else hidden
            if get_forward_context().stage_input_of(self) and hidden.dtype != (expected := config.params_dtype):
                raise TypeError(f"this stage's layers return {hidden.dtype}, but the next stage expects {expected}")
            return hidden
        if config.shrink_logit_embedding_gradient and isinstance(self.output_layer, Module):
            for module in self.output_layer.modules():
                if isinstance(module, OutputLayer):
                    module.grad_scale = gradient_shrink(config)
        if depths:
            add_mtp_losses(config, self.output_layer, depths, batch, labels, loss_mask)
        if labels is None:
            result = self.logits(hidden, batch.tokens, not self.parallel_output)
        else:
            result = compute_losses(self.output_layer, hidden, batch.pack(labels), config.softmax_vocab_size)
        return sequence_parts.unpack_part(batch, result) if in_parts else batch.unpack(result)

    def _hidden_states_by_depth(self, tokens: Tensor | None, batch: Batch, labels: Any) -> list[Tensor]:
        """Returns this stage's hidden states. In training, those of each depth of multi-token prediction follow."""
        if not (self.training and (self.mtp or self._follows_mtp)):
            return [self.hidden_states(tokens, batch)]
        if (self.mtp and tokens is None) or (self.post_process and labels is None):
            if get_forward_context().stage_input:  # in `pretrain`, where the layers would silently not train
                raise ValueError("multi-token prediction needs the tokens and the labels on its pipeline stages")
            if self.post_process and self.mtp:
                return [self.hidden_states(tokens, batch)]
        if self.mtp:
            hidden = self.hidden_states(tokens, batch)
            return [hidden, *self.mtp(self.embedding, hidden, batch, tokens)]
        count = 1 + len(mtp_symbols(self.config))
        parts = list(self._decoder_input(tokens, batch, count).chunk(count))
        return parts[:1] if self.post_process and labels is None else parts

    def _decoder_input(self, tokens: Any, batch: Batch, depths: int = 1) -> Tensor:
        rows = batch.tokens
        if self.config.sequence_parallel:
            rows = batch.split_for_sequence_parallel(mpu.get_tensor_model_parallel_group())
        if self.pre_process:
            return self.embedding(tokens, batch)
        if stage_input := get_forward_context().stage_input_of(self):
            return stage_input.receive((depths * rows, self.config.hidden_size), self.config.params_dtype)
        if self.input_tensor is None:
            raise RuntimeError("a model without pre_process needs set_input_tensor first")
        return self.input_tensor

    def _prepare_for_optimizer(self) -> None:
        """Names each parameter that was added later by its path, so that it is initialized alike on every layout."""
        parameters = dict(self.named_parameters())
        taken = {parameter.name for parameter in parameters.values()}
        for path, parameter in parameters.items():
            if parameter.name.startswith("#") and path not in taken:
                parameter.name = path
        if self.post_process and self.config.sequence_parallel:
            mark_gradients_partial(self.output_layer)

    def _on_dtype_change(self, dtype: DType) -> None:
        """Updates the config, from which the pipeline, the KV cache and checkpoints take the dtype."""
        old, new = self.config, replace(self.config, params_dtype=dtype)
        for module in self.modules():
            if vars(module).get("config") is old:
                vars(module)["config"] = new


def _batch_inputs(tokens: Tensor, position_ids: Any, attention_mask: Any) -> tuple[Any, ...]:
    """Returns the leading arguments of Batch."""
    if tokens.ndim != 2:
        raise ValueError(f"the tokens have shape {list(tokens.shape)}, expected [batch, sequence]")
    samples, columns = tokens.shape
    mask = AttentionMask(1, columns) if attention_mask is None else AttentionMask.of(attention_mask)
    if mask.samples not in (1, samples) or mask.columns != columns:
        raise ValueError(f"an attention mask of shape {list(mask.shape)} does not fit {list(tokens.shape)} tokens")
    return samples, columns, position_ids, mask.lo, mask.hi, mask.keep


def _truncate(x: Any, length: int) -> Any:
    return None if x is None else as_tensor(x)[..., :length]
