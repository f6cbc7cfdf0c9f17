"""The course of one request: drawing tokens or searching with beams, after a prompt or in each of its blanks.

It yields the prompts to read and the steps to take, for the engine to run beside those of other requests.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from megac.errors import InputError
from megac.generation.kv_cache import CacheSlot
from megac.generation.model_runner import Choice, Context, Decode, ModelRunner, Penalty, Prefill, SamplingParams
from megac.generation.requests import Answer, Beam, Ending, Token
from megac.glm import GLMTokenizer
from megac.glm.objective import next_blank

T = TypeVar("T")
Steps: TypeAlias = Generator[Prefill | list[Decode], list[Choice], T]


class _Path(NamedTuple):
    """A beam. While it lives, `score` is its summed log-probability and `place` holds all but its last token."""

    score: float
    tokens: tuple[Token, ...]
    place: CacheSlot


class SequenceGroup:
    def __init__(self, decoder: ModelRunner, answer: Answer, places: list[CacheSlot]) -> None:
        self.decoder, self.answer, self.request, self.places = decoder, answer, answer.request, places
        self.left = self.request.tokens_to_generate
        self.ending: Ending = "length"
        self._paths: list[_Path] = []  # of the latest beam search, which began at this token of the answer
        self._paths_start = 0

    def run(self) -> Steps[None]:
        prompt, tokenizer = self.request.prompt, self.decoder.model.tokenizer
        if isinstance(tokenizer, GLMTokenizer):
            yield from self._fill_blanks(tokenizer)
        else:
            scored = self.request.prompt_logprobs
            self._give(prompt[:1] if scored else prompt)
            if scored or self.left:
                yield from self._search(Context(prompt, np.arange(len(prompt) + self.left)), (), scored)
        if self.request.beam_width:
            ids, start = self.answer.ids, self._paths_start
            paths = self._paths or [_Path(0.0, (), self.places[0])]
            rest = ids[start + len(paths[0].tokens) :]
            self.answer.beams = [Beam([*ids[:start], *(t.id for t in p.tokens), *rest], p.score) for p in paths]

    def _give(self, ids: Sequence[int]) -> None:
        self.answer.extend(Token(each, is_prompt=True) for each in ids)

    def _fill_blanks(self, tokenizer: GLMTokenizer) -> Steps[None]:
        """Blanks that the allowance of tokens does not reach keep their masks."""
        prompt, done, grown = self.request.prompt, 0, 0
        blank = next_blank(prompt, tokenizer)
        while blank and self.left:
            self._give(prompt[done : blank.index - grown])
            positions = blank.positions(len(blank.tokens) + self.left, self.decoder.config.position_axes)
            start = len(self.answer.tokens)
            yield from self._search(Context(blank.tokens, positions, blank.separator), blank.stop_ids, scored=False)
            filling = [token.id for token in self.answer.tokens[start:]]
            done, grown = blank.index - grown + 1, grown + len(filling) - 1
            blank = next_blank(blank.filled(filling), tokenizer, blank.tokens[blank.index], blank.index + len(filling))
        self.ending = "length" if blank else self.ending
        self._give(prompt[done:])

    def _search(self, context: Context, silent_stops: Sequence[int], scored: bool) -> Steps[None]:
        """A silent stop is left out of the answer."""
        request, stops = self.request, {*self.request.stop_tokens, *silent_stops}
        listed = max(request.top_logprobs, request.beam_width and request.beam_width + len(stops))
        *given, choice = yield Prefill(self.places[0], context, self._rule(context.tokens[-1]), listed, scored)
        self.answer.extend([self._token(each)._replace(is_prompt=True) for each in given])
        self.ending = "length"
        if self.left and request.beam_width:
            yield from self._search_beams(context, choice, stops, listed)
        elif self.left:
            yield from self._draw(context, choice, stops, silent_stops)

    def _token(self, choice: Choice, place: int = 0) -> Token:
        if choice[0][0] < 0:
            raise InputError("the model's logits are not finite: its weights have diverged, or overflow their dtype")
        return Token(*choice[place], tuple(choice[1 : 1 + self.request.top_logprobs]))

    def _rule(self, previous: int) -> SamplingParams:
        request = self.request
        if request.beam_width:
            return SamplingParams()
        banned, step = request.banned_after.get(previous, -1), request.tokens_to_generate - self.left
        if request.is_greedy:
            return SamplingParams(banned=banned, penalty=self._penalty(step))
        temperature = max(request.temperature, 1e-30)
        return SamplingParams(
            temperature,
            request.top_k,
            request.top_p_at(step),
            request.seed or 0,
            step,
            banned=banned,
            penalty=self._penalty(step),
        )

    def _penalty(self, step: int) -> Penalty | None:
        request, factor = self.request, self.request.repetition_penalty
        banned = (*request.banned_tokens, *(request.stop_tokens if step < request.min_tokens else ()))
        if factor == 1 and not banned:
            return None
        return Penalty(factor, list({*request.prompt, *self.answer.ids}) if factor != 1 else [], banned)

    def _draw(self, context: Context, choice: Choice, stops: set[int], silent_stops: Sequence[int]) -> Steps[None]:
        request, place, drawn = self.request, self.places[0], []
        while True:
            token = self._token(choice)
            self.left -= 1
            drawn.append(token.id)
            if token.id not in silent_stops:
                self.answer.extend([token])
            if token.id in stops or any(tuple(drawn[-len(each) :]) == each for each in request.stop_sequences):
                self.ending = "stop"
            if self.ending == "stop" or not self.left:
                return
            position = context.positions[..., place.length]
            (choice,) = yield [Decode(place, token.id, position, self._rule(token.id), request.top_logprobs)]

    def _search_beams(self, context: Context, choice: Choice, stops: set[int], listed: int) -> Steps[None]:
        """Megatron's search. A finished beam's score is its summed log-probability over length ** length_penalty."""
        width, live, choices = self.request.beam_width, [_Path(0.0, (), self.places[0])], [choice]
        finished: list[_Path] = []
        for length in range(1, self.left + 1):
            scale = length**-self.request.length_penalty
            longer = [(path, each, n) for path, each in zip(live, choices, strict=True) for n in range(1, len(each))]
            longer.sort(key=lambda item: -(item[0].score + item[1][item[2]][1]))
            live, best = [], None
            for rank, (path, each, number) in enumerate(longer):
                token = self._token(each, number)
                score = path.score + each[number][1]
                best = score if best is None else best
                if token.id not in stops:
                    live.append(_Path(score, (*path.tokens, token), path.place))
                elif rank < width:
                    finished.append(path._replace(score=score * scale))
                if len(live) == width:
                    break
            finished = sorted(finished, key=lambda path: -path.score)[:width]
            if not live or (len(finished) == width and finished[-1].score >= best * scale):
                break
            if length == self.left:
                finished += [path._replace(score=path.score * scale) for path in live]
                break
            live = self._fork(live, len(context.tokens) if length > 1 else 0)
            position = context.positions[..., live[0].place.length]
            choices = yield [
                Decode(path.place, path.tokens[-1].id, position, SamplingParams(), listed) for path in live
            ]
        self._paths = sorted(finished, key=lambda path: -path.score)[:width]
        self._paths_start, tokens = len(self.answer.tokens), self._paths[0].tokens
        self.ending = "stop" if len(tokens) < self.left else "length"
        self.left = max(self.left - len(tokens) - 1, 0)
        self.answer.extend(tokens)

    def _fork(self, paths: list[_Path], shared: int) -> list[_Path]:
        """The first path from each place keeps it. The others get copies, in places that no path comes from."""
        parents = {path.place for path in paths}
        spare, forked = [place for place in self.places if place not in parents], []
        for path in paths:
            place = path.place if path.place in parents else spare.pop(0)
            parents.discard(path.place)
            if place is not path.place:
                self.decoder.cache.copy(place, path.place, shared if place.length else 0)
            forked.append(path._replace(place=place))
        return forked
