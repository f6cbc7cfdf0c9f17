"""Passes through the model with a cache, from token ids to the choice of the next ones, on all its ranks.

Sequences share a pass only where every kernel treats each as it would alone, so none changes a bit of another.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megac import _C, mpu
from megac._C import Tensor
from megac.autograd import no_grad
from megac.core.functional import tensor
from megac.distributed.comm import TensorMapping
from megac.distributed.pipeline import StageInput, p2p_channels
from megac.generation.kv_cache import CacheSlot, KVCache
from megac.model import LanguageModel
from megac.model.forward_context import ForwardContext, set_forward_context
from megac.nn.batch import Batch

_ROWS_IN_A_PASS = _C.SKINNY_GEMM_ROWS  # up to here, a row of a matrix product does not depend on the others
_READ_AT_ONCE = 1024  # tokens of several prompts
_SCORED_AT_ONCE = 256  # rows of logits
_NEVER = -1e30  # a logit; an infinite one is a fault
_CHOICE = np.dtype([("token", np.int32), ("logprob", np.float32)])

# The chosen token and then the likeliest, each with its log-probability. The token is -1 if the logits are not finite.
Choice: TypeAlias = list[tuple[int, float]]


class Penalty(NamedTuple):
    """Changes to the logits before a token is chosen. They are rare, and made on the host."""

    factor: float
    repeated: Sequence[int]
    banned: Sequence[int]

    def apply(self, logits: NDArray[np.float32]) -> None:
        repeated = logits[list(self.repeated)]
        logits[list(self.repeated)] = np.where(repeated < 0, repeated * self.factor, repeated / self.factor)
        logits[[token for token in self.banned if 0 <= token < len(logits)]] = _NEVER


class SamplingParams(NamedTuple):
    """How a token is chosen: as mg_sampling_params says, after the penalty."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0
    seed: int = 0
    step: int = 0
    forced: int = -1
    banned: int = -1
    penalty: Penalty | None = None


class Context(NamedTuple):
    """The tokens that a sequence starts from. The first `separator` see each other."""

    tokens: Sequence[int]
    positions: NDArray[np.int64]  # [length] or [2, length], of the tokens to come too
    separator: int = 0


class Prefill(NamedTuple):
    """Starts a sequence, and chooses the token that follows. If `scored`, each of its own but the first before that."""

    place: CacheSlot
    context: Context
    rule: SamplingParams
    listed: int
    scored: bool


class Decode(NamedTuple):
    """A sequence's newest token, and how to choose the next."""

    place: CacheSlot
    token: int
    position: Any
    rule: SamplingParams
    listed: int


def first_pass(readings: Sequence[Prefill]) -> list[Prefill]:
    """The first, and those that can share its pass. Only the CPU multiplies many rows alike whatever their number."""
    shared, tokens = [], 0
    for reading in readings:
        tokens += (length := len(reading.context.tokens))
        if _C.get_device() != "cpu" or length <= _ROWS_IN_A_PASS or tokens > _READ_AT_ONCE:
            break
        shared.append(reading)
    return shared[:_ROWS_IN_A_PASS] or [readings[0]]


def vocabulary_of(model: LanguageModel) -> int:
    """How many ids may be chosen. Published models often have rows that their tokenizer cannot spell."""
    return min(model.config.vocab_size, (model.tokenizer or model.config).vocab_size)


class ModelRunner:
    """Every rank that holds a part of the model makes the same calls, and gets the same results."""

    def __init__(self, model: LanguageModel, cache: KVCache) -> None:
        self.model, self.config, self.cache = model, model.config, cache
        self._ranks, self._stages = mpu.get_tensor_model_parallel_group(), mpu.get_pipeline_model_parallel_group()
        self._before, self._after = p2p_channels(self._stages, wraps=False)
        self._modules = list(model.modules())

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Leaves no mark on the model or on the random numbers, so that it may train between any two passes."""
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

    def read(self, readings: Sequence[Prefill]) -> list[list[Choice]]:
        """In one pass."""
        ordered = sorted(readings, key=lambda reading: reading.place.first)
        places, contexts, rules, listed, _ = zip(*ordered, strict=True)
        for place, context in zip(places, contexts, strict=True):
            self.cache.clear(place)
            place.length = len(context.tokens)
        ends = np.cumsum([place.length for place in places])
        with self._evaluating():
            tokens = np.concatenate([context.tokens for context in contexts])[None]
            hidden = self._run(tokens, self._describe(places, contexts), places)
            following = self._choose(hidden, ends - 1, rules, listed)
            choices = {
                each.place: [*self._score(hidden, end - each.place.length, each), choice]
                for each, end, choice in zip(ordered, ends, following, strict=True)
            }
        return [choices[reading.place] for reading in readings]

    def _describe(self, places: Sequence[CacheSlot], contexts: Sequence[Context]) -> Batch:
        """The prompts end to end, as one sample."""
        lengths = np.array([place.length for place in places])
        starts = lengths.cumsum() - lengths, [place.first for place in places], [each.separator for each in contexts]
        lo, first, separator = np.repeat(starts, lengths, 1)
        seen = np.arange(1, len(lo) + 1) - lo
        positions = np.concatenate([each.positions[..., : len(each.tokens)] for each in contexts], -1)
        window = -1 if self.config.window_size is None else self.config.window_size
        batch = Batch(1, len(lo), positions[None], lo[None], (lo + np.maximum(seen, separator))[None], window=window)
        batch.set_kv_cache_ranges(np.stack([first, first + seen]), False)
        return batch

    def _score(self, hidden: Tensor, start: int, reading: Prefill) -> Iterator[Choice]:
        given = reading.context.tokens[1:] if reading.scored else ()
        for first in range(0, len(given), _SCORED_AT_ONCE):
            rules = [SamplingParams(forced=token) for token in given[first : first + _SCORED_AT_ONCE]]
            yield from self._choose(hidden, start + first + np.arange(len(rules)), rules, [reading.listed] * len(rules))

    def advance(self, requests: Sequence[Sequence[Decode]]) -> list[list[Choice]]:
        steps = sorted((step for request in requests for step in request), key=lambda step: step.place.first)
        with self._evaluating():
            parts = (steps[first : first + _ROWS_IN_A_PASS] for first in range(0, len(steps), _ROWS_IN_A_PASS))
            choices = {place: choice for part in parts for place, choice in self._advance(part)}
        return [[choices[step.place] for step in request] for request in requests]

    def _advance(self, steps: Sequence[Decode]) -> Iterator[tuple[CacheSlot, Choice]]:
        places, tokens, positions, rules, listed = zip(*steps, strict=True)
        for place in places:
            place.length += 1
        reach = self.cache.tokens if self.config.window_size is None else self.config.window_size + 1
        starts = [place.first + max(place.length - reach, 0) for place in places]
        batch = Batch(len(places), 1, np.array(positions)[..., None])
        batch.set_kv_cache_ranges(np.array([starts, [place.first + place.length for place in places]]), True)
        hidden = self._run(np.array(tokens)[:, None], batch, places)
        return zip(places, self._choose(hidden, None, rules, listed), strict=True)

    def _run(self, tokens: NDArray[np.int64], batch: Batch, places: Sequence[CacheSlot]) -> Tensor:
        """On the last stage, the hidden states of all the tokens."""
        context = ForwardContext(stage_input=StageInput(self._before, has_header=False), stage_models=[self.model])
        with set_forward_context(context), self.cache.attached(places):
            hidden = self.model.hidden_states(tokens, batch)
        if self._after:
            self._after.send(hidden)
            self._after.flush()
        elif self.config.sequence_parallel:
            return self._ranks.apply_mapping(hidden, TensorMapping.ALL_GATHER, TensorMapping.SCATTER, batch.tokens)
        return hidden

    def _penalized(self, logits: Tensor, rules: Sequence[SamplingParams]) -> list[SamplingParams]:
        """Rules that force what a penalty chooses, so that the log-probabilities stay the model's own."""
        changed = logits.to(np.float32).numpy().copy()
        for row, rule in zip(changed.reshape(-1, changed.shape[-1]), rules, strict=False):
            if rule.penalty:
                rule.penalty.apply(row)
        plain, size = tuple(rule[:-1] for rule in rules), vocabulary_of(self.model)
        chosen = _C.choose(
            tensor(changed, device=logits.device), plain, self.config.softmax_vocab_size, size, 0
        ).numpy()[:, 0, 0]
        return [
            SamplingParams(forced=int(token)) if rule.penalty else rule
            for rule, token in zip(rules, chosen, strict=True)
        ]

    def _choose(
        self, hidden: Tensor, picked: Any, rules: Sequence[SamplingParams], listed: Sequence[int]
    ) -> list[Choice]:
        """For the rows that are `picked`, or all. This is a pass's one wait for the device."""
        config, rows, size = self.config, len(rules), vocabulary_of(self.model)
        most = min(max(listed), size)
        if self._stages.is_last:
            hidden = hidden if picked is None else hidden[picked]
            if config.sequence_parallel:
                hidden = self._ranks.apply_mapping(hidden, TensorMapping.SCATTER, TensorMapping.ALL_GATHER)
            logits = self.model.logits(hidden, rows)
            plain = self._penalized(logits, rules) if any(rule.penalty for rule in rules) else rules
            choices = _C.choose(logits, tuple(rule[:-1] for rule in plain), config.softmax_vocab_size, size, most)
        else:
            choices = _C.full((rows, 1 + most, 2), 0, np.int32, hidden.device)
        if self._stages.size > 1:
            choices = self._stages.broadcast(choices, self._stages.size - 1)
        return [row[: 1 + own].tolist() for row, own in zip(choices.numpy().view(_CHOICE)[..., 0], listed, strict=True)]
