"""Runs prefill and decode batches through the model on all its ranks, and samples the next tokens.

Sequences share a forward pass only where every kernel is batch-invariant, so none changes a bit of another's result.
A GEMM of up to SKINNY_GEMM_ROWS rows is batch-invariant on every backend.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import SKINNY_GEMM_ROWS, Tensor
from megac.autograd import no_grad
from megac.core.functional import tensor
from megac.distributed.comm import TensorMapping
from megac.distributed.pipeline import StageInput, p2p_channels
from megac.generation.cuda_graphs import DecodeGraphs, DecodeInputs
from megac.generation.kv_cache import CacheSlot, KVCache
from megac.model import LanguageModel
from megac.model.forward_context import ForwardContext, set_forward_context
from megac.nn.batch import Batch

_MAX_PREFILL_TOKENS = 1024  # in a prefill batch of several prompts
_MAX_LOGIT_ROWS = 256  # computed at once for a prompt's log-probabilities
_BANNED_LOGIT = -1e30  # finite, so that it is not taken for an overflow
_TOKEN_LOGPROB = np.dtype([("token", np.int32), ("logprob", np.float32)])  # mg_token_logprob

# Pairs of a token and its log-probability: the sampled token, then the likeliest ones in order. The sampled token is
# -1 if the logits are not finite.
SamplerOutput: TypeAlias = list[tuple[int, float]]


class Penalties(NamedTuple):
    """Changes to the logits before sampling. Few requests have any, so they are applied on the host."""

    repetition_penalty: float
    seen_tokens: Sequence[int]
    banned_tokens: Sequence[int]
    biases: Mapping[int, float]  # by token: its logit bias, less its presence and frequency penalties

    def apply(self, logits: NDArray[np.float32]) -> None:
        seen, penalty = logits[list(self.seen_tokens)], self.repetition_penalty
        logits[list(self.seen_tokens)] = np.where(seen < 0, seen * penalty, seen / penalty)
        logits[list(self.biases)] += np.fromiter(self.biases.values(), np.float32)
        logits[[token for token in self.banned_tokens if 0 <= token < len(logits)]] = _BANNED_LOGIT


class SamplingParams(NamedTuple):
    """How one token is sampled; by default, greedily. All fields but the last go to the kernel's mg_sampling_params."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0
    seed: int = 0
    step: int = 0  # the random number is a function of the seed and the step
    forced: int = -1  # a token to return instead of sampling, for its log-probability
    banned: int = -1
    penalties: Penalties | None = None


class Prompt(NamedTuple):
    """The tokens that a sequence starts from."""

    tokens: Sequence[int]
    positions: NDArray[np.int64]  # [length] or [2, length], for the tokens that will be generated too
    separator: int = 0  # GLM's first tokens attend to each other in both directions


class Prefill(NamedTuple):
    """Fills a cache slot from a prompt, and samples the first new token."""

    slot: CacheSlot
    prompt: Prompt
    params: SamplingParams
    top_logprobs: int
    prompt_logprobs: bool  # adds an output for each prompt token but the first, before that of the new token


class Decode(NamedTuple):
    """Appends a sequence's newest token to its cache slot, and samples the next one."""

    slot: CacheSlot
    token: int
    position: Any
    params: SamplingParams
    top_logprobs: int


def next_prefill_batch(prefills: Sequence[Prefill]) -> list[Prefill]:
    """Returns the leading prefills that can share a forward pass, and at least one.

    Only the CPU's GEMM is batch-invariant for many rows, so a GPU prefills one prompt at a time. A short prompt also
    runs alone, because alone it takes the skinny GEMM, which rounds differently.
    """
    batch, tokens = [], 0
    for prefill in prefills:
        tokens += (length := len(prefill.prompt.tokens))
        if _C.get_device() != "cpu" or length <= SKINNY_GEMM_ROWS or tokens > _MAX_PREFILL_TOKENS:
            break
        batch.append(prefill)
    return batch[:SKINNY_GEMM_ROWS] or [prefills[0]]


def sampled_vocab_size(model: LanguageModel) -> int:
    """How many ids can be sampled. Published models often have more embedding rows than their tokenizer has tokens."""
    return min(model.config.vocab_size, (model.tokenizer or model.config).vocab_size)


class ModelRunner:
    """Every rank that holds a part of the model makes the same calls, and gets the same results."""

    def __init__(self, model: LanguageModel, cache: KVCache, cuda_graphs: bool) -> None:
        self.model, self.config, self.cache = model, model.config, cache
        self._tp_group, self._pp_group = mpu.get_tensor_model_parallel_group(), mpu.get_pipeline_model_parallel_group()
        self._previous_stage, self._next_stage = p2p_channels(self._pp_group, wraps=False)
        self._modules, self._graphs = list(model.modules()), DecodeGraphs(model, cache.tokens, cuda_graphs)

    def prefill(self, prefills: Sequence[Prefill]) -> list[list[SamplerOutput]]:
        """Runs the prompts in one forward pass, and returns the outputs of each."""
        ordered = sorted(prefills, key=lambda prefill: prefill.slot.first)
        slots, prompts, params, top_logprobs, _ = zip(*ordered, strict=True)
        for slot, prompt in zip(slots, prompts, strict=True):
            self.cache.clear(slot)
            slot.length = len(prompt.tokens)
        ends = np.cumsum([slot.length for slot in slots])
        with self._inference_mode():
            tokens = np.concatenate([prompt.tokens for prompt in prompts])[None]
            hidden = self._forward(tokens, self._prefill_batch(slots, prompts), [slot.slot for slot in slots])
            sampled = self._sample(hidden, ends - 1, params, top_logprobs)
            outputs = {
                prefill.slot: [*self._prompt_logprobs(hidden, end - prefill.slot.length, prefill), output]
                for prefill, end, output in zip(ordered, ends, sampled, strict=True)
            }
        return [outputs[prefill.slot] for prefill in prefills]

    def decode(self, requests: Sequence[Sequence[Decode]]) -> list[list[SamplerOutput]]:
        """Runs one decode step for each sequence of each request, and returns the outputs in the same nesting."""
        decodes = sorted((decode for request in requests for decode in request), key=lambda decode: decode.slot.first)
        outputs: dict[CacheSlot, SamplerOutput] = {}
        for first in range(0, len(decodes), SKINNY_GEMM_ROWS):
            batch = decodes[first : first + SKINNY_GEMM_ROWS]
            outputs.update(zip((decode.slot for decode in batch), self._decode_batch(batch), strict=True))
        return [[outputs[decode.slot] for decode in request] for request in requests]

    @contextmanager
    def _inference_mode(self) -> Iterator[None]:
        """Turns dropout and autograd off, and then restores the modules and the random state. So the model can train
        between any two forward passes."""
        training, random_state = [module for module in self._modules if module.training], _C.get_random_state()
        try:
            for module in training:
                module.training = False
            with no_grad():
                yield
        finally:
            _C.set_random_state(*random_state)
            for module in training:
                module.training = True

    def _prefill_batch(self, slots: Sequence[CacheSlot], prompts: Sequence[Prompt]) -> Batch:
        """Describes the prompts as packed sequences of one sample."""
        lengths = np.array([slot.length for slot in slots])
        per_prompt = lengths.cumsum() - lengths, [slot.first for slot in slots], [each.separator for each in prompts]
        start, cache_start, separator = np.repeat(per_prompt, lengths, 1)  # for each token, those of its prompt
        causal_keys = np.arange(1, len(start) + 1) - start
        end = start + np.maximum(causal_keys, separator)
        positions = np.concatenate([each.positions[..., : len(each.tokens)] for each in prompts], -1)
        batch = Batch(1, len(start), positions[None], start[None], end[None], window=self.config.shared_window)
        batch.set_kv_cache_ranges(np.stack([cache_start, cache_start + causal_keys]), False)
        return batch

    def _prompt_logprobs(self, hidden: Tensor, start: int, prefill: Prefill) -> Iterator[SamplerOutput]:
        """`start` is the prompt's first row in `hidden`."""
        targets = prefill.prompt.tokens[1:] if prefill.prompt_logprobs else ()
        for first in range(0, len(targets), _MAX_LOGIT_ROWS):
            params = [SamplingParams(forced=token) for token in targets[first : first + _MAX_LOGIT_ROWS]]
            rows = start + first + np.arange(len(params))
            yield from self._sample(hidden, rows, params, [prefill.top_logprobs] * len(params))

    def _decode_batch(self, decodes: Sequence[Decode]) -> list[SamplerOutput]:
        slots, tokens, positions, params, top_logprobs = zip(*decodes, strict=True)
        for slot in slots:
            slot.length += 1
        max_keys = self.cache.tokens if self.config.shared_window < 0 else self.config.shared_window + 1
        starts = [slot.first + max(slot.length - max_keys, 0) for slot in slots]
        ranges = np.array([starts, [slot.first + slot.length for slot in slots]])
        ids, position_ids, rows = np.array(tokens)[:, None], np.array(positions), [slot.slot for slot in slots]
        if self._graphs.is_usable:
            packed = _C.pack_sampling_params(_kernel_params(params), sampled_vocab_size(self.model)).numpy()
            sequences = np.array([(token, 1, row) for token, row in enumerate(rows)])
            inputs = DecodeInputs(packed, ids, position_ids.reshape(len(ids), -1).T, ranges, sequences)
            max_top = None if any(each.penalties for each in params) else self._max_top(top_logprobs)
            output = self._graphs.run(self._captured_step, inputs, max_top)
            if isinstance(output, Tensor):
                output = self._sample_logits(output, params, self._max_top(top_logprobs)).numpy()
            if output is not None:
                return _sampler_outputs(output, top_logprobs)
        with self._inference_mode():
            batch = Batch(len(slots), 1, position_ids[..., None])
            batch.set_kv_cache_ranges(ranges, True)
            return self._sample(self._forward(ids, batch, rows), None, params, top_logprobs)

    def _captured_step(self, inputs: DecodeInputs, batch: Batch, max_top: int | None) -> Tensor:
        """Without `max_top` the graph ends at the logits, because penalties are applied on the host."""
        with self._inference_mode():
            logits = self.model.logits(self._forward(inputs.tokens, batch, inputs.sequences), batch.tokens)
        return logits if max_top is None else self._run_sampler(logits, inputs.sampling_params, max_top)

    def _forward(self, tokens: Any, batch: Batch, slots: Any) -> Tensor:
        """Runs this pipeline stage. On the last one, the result is the hidden states of all the tokens."""
        stage_input = StageInput(self._previous_stage, has_header=False)
        context = ForwardContext(stage_input=stage_input, stage_models=[self.model], is_generating=True)
        with set_forward_context(context), self.cache.attached(slots):
            hidden = self.model.hidden_states(tokens, batch)
        if self._next_stage:
            self._next_stage.send(hidden)
            self._next_stage.flush()
        elif self.config.sequence_parallel:
            return self._tp_group.apply_mapping(hidden, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, batch.tokens)
        return hidden

    def _sample(
        self, hidden: Tensor, rows: Any, params: Sequence[SamplingParams], top_logprobs: Sequence[int]
    ) -> list[SamplerOutput]:
        """Samples from these rows of `hidden`, or from all. A forward pass synchronizes with the device only here."""
        max_top = self._max_top(top_logprobs)
        if self._pp_group.is_last:
            hidden = hidden if rows is None else hidden[rows]
            if self.config.sequence_parallel:
                hidden = self._tp_group.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
            results = self._sample_logits(self.model.logits(hidden, len(params)), params, max_top)
        else:
            results = _C.full((len(params), 1 + max_top, 2), 0, np.int32, hidden.device)
        if self._pp_group.size > 1:
            results = self._pp_group.broadcast(results, self._pp_group.size - 1)
        return _sampler_outputs(results.numpy(), top_logprobs)

    def _max_top(self, top_logprobs: Sequence[int]) -> int:
        return min(max(top_logprobs), sampled_vocab_size(self.model))

    def _sample_logits(self, logits: Tensor, params: Sequence[SamplingParams], max_top: int) -> Tensor:
        if any(each.penalties for each in params):
            params = self._resolve_penalties(logits, params)
        return self._run_sampler(logits, _kernel_params(params), max_top)

    def _resolve_penalties(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[SamplingParams]:
        """Samples the rows that have penalties from a changed copy of the logits, and returns params that force those
        tokens. That way the reported log-probabilities stay the model's own."""
        penalized = logits.to(np.float32).numpy().copy()
        for row, each in zip(penalized.reshape(-1, penalized.shape[-1]), params, strict=False):
            if each.penalties:
                each.penalties.apply(row)
        results = self._run_sampler(tensor(penalized, device=logits.device), _kernel_params(params), 0)
        tokens = results.numpy()[:, 0, 0].tolist()
        return [SamplingParams(forced=t) if each.penalties else each for each, t in zip(params, tokens, strict=True)]

    def _run_sampler(self, logits: Tensor, params: Any, top_logprobs: int) -> Tensor:
        sizes = self.config.softmax_vocab_size, sampled_vocab_size(self.model)
        return _C.sample(logits, params, *sizes, top_logprobs)


def _kernel_params(params: Sequence[SamplingParams]) -> tuple[Any, ...]:
    return tuple(each[:-1] for each in params)


def _sampler_outputs(results: NDArray[np.int32], top_logprobs: Sequence[int]) -> list[SamplerOutput]:
    outputs = results.view(_TOKEN_LOGPROB)[..., 0]
    return [output[: 1 + count].tolist() for output, count in zip(outputs, top_logprobs, strict=True)]
