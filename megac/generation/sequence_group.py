"""The sequences of one request: sampling or beam search, after a prompt or in each of GLM's blanks.

The logic is a generator. It yields the prefill or the decode steps that it needs next, and is sent their outputs, so
the engine can batch them with those of other requests.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from megac.errors import InputError
from megac.generation.kv_cache import CacheSlot
from megac.generation.model_runner import Decode, ModelRunner, Penalties, Prefill, Prompt, SamplerOutput, SamplingParams
from megac.generation.requests import Answer, Beam, FinishReason, Token
from megac.glm import GLMTokenizer
from megac.glm.objective import next_blank

ModelCalls: TypeAlias = Generator[Prefill | list[Decode], list[SamplerOutput], None]


class _Hypothesis(NamedTuple):
    """One beam. Until it finishes, `score` is its summed log-probability, and `slot` holds all but its last token."""

    score: float
    tokens: tuple[Token, ...]
    slot: CacheSlot


class SequenceGroup:
    """Generates one request's answer, in one cache slot or in one for each beam."""

    def __init__(self, runner: ModelRunner, answer: Answer, slots: list[CacheSlot]) -> None:
        self.runner, self.answer, self.request, self.slots = runner, answer, answer.request, slots
        self.finish_reason: FinishReason = "length"
        self._remaining = self.request.tokens_to_generate
        self._beams: list[_Hypothesis] = []  # the result of the latest beam search
        self._beams_start = 0  # where that search began in the answer's tokens

    def run(self) -> ModelCalls:
        prompt, tokenizer = self.request.prompt, self.runner.model.tokenizer
        if isinstance(tokenizer, GLMTokenizer):
            yield from self._fill_blanks(tokenizer)
        else:
            prompt_logprobs = self.request.prompt_logprobs
            self._emit_prompt(prompt[:1] if prompt_logprobs else prompt)
            if prompt_logprobs or self._remaining:
                yield from self._generate(Prompt(prompt, np.arange(len(prompt) + self._remaining)), (), prompt_logprobs)
        if self.request.beam_width:
            ids, start = self.answer.ids, self._beams_start
            beams = self._beams or [_Hypothesis(0.0, (), self.slots[0])]
            before, after = ids[:start], ids[start + len(beams[0].tokens) :]
            self.answer.beams = [Beam([*before, *(t.id for t in beam.tokens), *after], beam.score) for beam in beams]

    def _emit_prompt(self, ids: Sequence[int]) -> None:
        self.answer.extend(Token(each, is_prompt=True) for each in ids)

    def _fill_blanks(self, tokenizer: GLMTokenizer) -> ModelCalls:
        """Fills the blanks from the left. Those that remain when `tokens_to_generate` is used up keep their masks."""
        prompt = self.request.prompt
        emitted = 0  # how many of the prompt's tokens are in the answer, or were replaced there
        shift = 0  # how far the fillings so far have moved the rest of the prompt
        blank = next_blank(prompt, tokenizer)
        while blank and self._remaining:
            self._emit_prompt(prompt[emitted : blank.index - shift])
            positions = blank.positions(len(blank.tokens) + self._remaining, self.runner.config.position_axes)
            start = len(self.answer.tokens)
            yield from self._generate(Prompt(blank.tokens, positions, blank.separator), blank.stop_ids, False)
            filling = [token.id for token in self.answer.tokens[start:]]
            emitted, shift = blank.index - shift + 1, shift + len(filling) - 1
            blank = next_blank(blank.filled(filling), tokenizer, blank.tokens[blank.index], blank.index + len(filling))
        if blank:
            self.finish_reason = "length"
        self._emit_prompt(prompt[emitted:])

    def _generate(self, prompt: Prompt, hidden_stops: Sequence[int], prompt_logprobs: bool) -> ModelCalls:
        """Prefills, and then decodes. `hidden_stops` are more stop tokens, which are left out of the answer."""
        request, stops = self.request, {*self.request.stop_tokens, *hidden_stops}
        # A beam search needs `beam_width` candidates that are not stop tokens.
        top_logprobs = max(request.top_logprobs, request.beam_width and request.beam_width + len(stops))
        params = self._sampling_params(prompt.tokens[-1])
        *prompt_outputs, output = yield Prefill(self.slots[0], prompt, params, top_logprobs, prompt_logprobs)
        self.answer.extend([self._token(each)._replace(is_prompt=True) for each in prompt_outputs])
        self.finish_reason = "length"
        if self._remaining and request.beam_width:
            yield from self._beam_search(prompt, output, stops, top_logprobs)
        elif self._remaining:
            yield from self._sample(prompt, output, stops, hidden_stops)

    def _token(self, output: SamplerOutput, index: int = 0) -> Token:
        if output[0][0] < 0:
            raise InputError("the model's logits are not finite: its weights have diverged, or overflow their dtype")
        return Token(*output[index], tuple(output[1 : 1 + self.request.top_logprobs]))

    def _sampling_params(self, previous_token: int) -> SamplingParams:
        request = self.request
        if request.beam_width:
            return SamplingParams()
        step = request.tokens_to_generate - self._remaining
        banned, penalties = request.banned_after.get(previous_token, -1), self._penalties(step)
        if request.is_greedy:
            return SamplingParams(banned=banned, penalties=penalties)
        temperature, top_p, seed = max(request.temperature, 1e-30), request.top_p_at(step), request.seed or 0
        return SamplingParams(temperature, request.top_k, top_p, seed, step, banned=banned, penalties=penalties)

    def _penalties(self, step: int) -> Penalties | None:
        request, penalty = self.request, self.request.repetition_penalty
        banned = (*request.banned_tokens, *(request.stop_tokens if step < request.min_tokens else ()))
        biases = dict(request.logit_bias)
        if request.presence_penalty or request.frequency_penalty:
            for token, count in Counter(each.id for each in self.answer.tokens if not each.is_prompt).items():
                biases[token] = biases.get(token, 0) - request.presence_penalty - count * request.frequency_penalty
        if penalty == 1 and not banned and not biases:
            return None
        return Penalties(penalty, list({*request.prompt, *self.answer.ids}) if penalty != 1 else [], banned, biases)

    def _sample(
        self, prompt: Prompt, output: SamplerOutput, stops: set[int], hidden_stops: Sequence[int]
    ) -> ModelCalls:
        request, slot, generated = self.request, self.slots[0], []
        while True:
            token = self._token(output)
            self._remaining -= 1
            generated.append(token.id)
            if token.id not in hidden_stops:
                self.answer.extend([token])
            if token.id in stops or any(tuple(generated[-len(each) :]) == each for each in request.stop_sequences):
                self.finish_reason = "stop"
            if self.finish_reason == "stop" or not self._remaining:
                return
            position = prompt.positions[..., slot.length]
            (output,) = yield [Decode(slot, token.id, position, self._sampling_params(token.id), request.top_logprobs)]

    def _beam_search(self, prompt: Prompt, output: SamplerOutput, stops: set[int], top_logprobs: int) -> ModelCalls:
        """As in Megatron, a finished beam's score is its summed log-probability over length ** length_penalty."""
        width, active, outputs = self.request.beam_width, [_Hypothesis(0.0, (), self.slots[0])], [output]
        finished: list[_Hypothesis] = []
        for length in range(1, self._remaining + 1):
            scale = length**-self.request.length_penalty
            candidates = [
                (beam.score + output[index][1], beam, output, index)
                for beam, output in zip(active, outputs, strict=True)
                for index in range(1, len(output))
            ]
            candidates.sort(key=lambda candidate: -candidate[0])
            active = []
            for rank, (score, beam, output, index) in enumerate(candidates):
                token = self._token(output, index)
                if token.id not in stops:
                    active.append(_Hypothesis(score, (*beam.tokens, token), beam.slot))
                elif rank < width:
                    finished.append(beam._replace(score=score * scale))
                if len(active) == width:
                    break
            finished = sorted(finished, key=lambda beam: -beam.score)[:width]
            if not active or (len(finished) == width and finished[-1].score >= candidates[0][0] * scale):
                break
            if length == self._remaining:
                finished += [beam._replace(score=beam.score * scale) for beam in active]
                break
            active = self._fork(active, len(prompt.tokens) if length > 1 else 0)
            position, greedy = prompt.positions[..., active[0].slot.length], SamplingParams()
            outputs = yield [Decode(beam.slot, beam.tokens[-1].id, position, greedy, top_logprobs) for beam in active]
        self._beams = sorted(finished, key=lambda beam: -beam.score)[:width]
        self._beams_start, best = len(self.answer.tokens), self._beams[0].tokens
        self.finish_reason = "stop" if len(best) < self._remaining else "length"
        self._remaining = max(self._remaining - len(best) - 1, 0)
        self.answer.extend(best)

    def _fork(self, beams: list[_Hypothesis], shared_prefix: int) -> list[_Hypothesis]:
        """Gives each beam a cache slot of its own. A parent's first child keeps its slot, and the others copy it into
        the slots of beams that have no child. Slots that are in use already agree in `shared_prefix` tokens."""
        unclaimed = {beam.slot for beam in beams}
        free, forked = [slot for slot in self.slots if slot not in unclaimed], []
        for beam in beams:
            slot = beam.slot if beam.slot in unclaimed else free.pop(0)
            unclaimed.discard(beam.slot)
            if slot is not beam.slot:
                self.runner.cache.copy(slot, beam.slot, shared_prefix if slot.length else 0)
            forked.append(beam._replace(slot=slot))
        return forked
