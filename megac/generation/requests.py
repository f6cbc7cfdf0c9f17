"""A generation request with its sampling params, and the answer that it gets, token by token."""

import hashlib
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from megac._C import MAX_POSITIONS
from megac.errors import InputError

_RANGES: dict[str, tuple[type, float, float]] = {
    "tokens_to_generate": (Integral, 0, MAX_POSITIONS),
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "top_p_decay": (Real, 0, 1),
    "top_p_bound": (Real, 0, 1),
    "seed": (Integral, 0, 2**64 - 1),
    "min_tokens": (Integral, 0, MAX_POSITIONS),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "top_logprobs": (Integral, 0, 128),
    "beam_width": (Integral, 0, 64),
    "length_penalty": (Real, -10, 10),
}


def _token_ids(name: str, values: Any) -> tuple[int, ...]:
    try:
        if not isinstance(values, str):
            return tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        pass
    raise InputError(f"{name} is {values!r:.60}, expected a list of token ids")


def _logit_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping) or not all(
        isinstance(bias, Real) and not isinstance(bias, bool) and -100 <= bias <= 100  # type: ignore[operator]
        for bias in given.values()
    ):
        raise InputError(f"logit_bias is {given!r:.60}, expected a dict from token id to a number from -100 to 100")
    return dict(zip(_token_ids("logit_bias", given), map(float, given.values()), strict=True))


@dataclass(frozen=True)
class Request:
    """One prompt and its sampling params. The defaults sample from the model's own distribution."""

    prompt: Sequence[int]
    tokens_to_generate: int
    _: KW_ONLY
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off, and 1 greedy
    top_p: float = 0.0  # 0 is off
    top_p_decay: float = 0.0  # after each token, top_p = max(top_p * top_p_decay, top_p_bound); 0 is off
    top_p_bound: float = 0.0
    seed: int | None = None
    stop_tokens: Sequence[int] = ()
    stop_sequences: Sequence[Sequence[int]] = ()
    banned_after: Mapping[int, int] = field(default_factory=dict)  # the token that may not follow a token
    prompt_logprobs: bool = False
    top_logprobs: int = 0  # how many of the likeliest tokens to list beside each
    beam_width: int = 0  # 0 is off. A beam search ignores the sampling params, but for stop_tokens
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0  # for each token so far, divides a positive logit and multiplies a negative one
    banned_tokens: Sequence[int] = ()
    min_tokens: int = 0  # until there are this many, no stop token is sampled
    presence_penalty: float = 0.0  # subtracted from the logit of each token that has been generated
    frequency_penalty: float = 0.0  # the same, once for each time that it was
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to these tokens' logits

    def __post_init__(self) -> None:
        if not isinstance(self.stop_sequences, Iterable):
            raise InputError(f"stop_sequences is {self.stop_sequences!r:.60}, expected lists of token ids")
        if not isinstance(self.banned_after, Mapping):
            raise InputError(f"banned_after is {self.banned_after!r:.60}, expected a dict from token id to token id")
        values: dict[str, Any] = {
            "prompt": _token_ids("the prompt", self.prompt),
            "stop_tokens": _token_ids("stop_tokens", self.stop_tokens),
            "banned_tokens": _token_ids("banned_tokens", self.banned_tokens),
            "logit_bias": _logit_bias(self.logit_bias),
            "stop_sequences": tuple(_token_ids("a stop sequence", each) for each in self.stop_sequences),
            "banned_after": dict(_token_ids("an entry of banned_after", pair) for pair in self.banned_after.items()),  # type: ignore[misc]
        }
        for name, (kind, lowest, highest) in _RANGES.items():
            value = getattr(self, name)
            if name == "seed" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:  # type: ignore[operator]
                what = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} is {value!r:.60}, expected {what} from {lowest} to {highest}")
            values[name] = int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]
        vars(self).update(values)
        if not all(self.stop_sequences):
            raise InputError("a stop sequence is empty")
        if self.beam_width and (self.repetition_penalty != 1 or self.banned_tokens or self.min_tokens):
            raise InputError(
                "a beam search takes no repetition_penalty, banned_tokens or min_tokens; if the model's "
                "generation_config.json set them, pass --no-generation-config"
            )
        if self.beam_width and (self.presence_penalty or self.frequency_penalty or self.logit_bias):
            raise InputError("a beam search takes no presence_penalty, frequency_penalty or logit_bias")

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    @property
    def num_sequences(self) -> int:
        return self.beam_width or 1

    def top_p_at(self, step: int) -> float:
        """The top_p for this many generated tokens, after its decay. 1 keeps every token."""
        if not (self.top_p and self.top_p_decay and step):
            return self.top_p or 1.0
        return max(self.top_p * math.pow(self.top_p_decay, step), self.top_p_bound)


def assign_seeds(requests: Iterable[Request], draw_seed: Callable[[], int]) -> list[Request]:
    """Derives each request's seed from its given seed and its prompt, so that it gets the tokens that it would get
    alone. A request that repeats an earlier one of the list gets another seed, and so another sample."""
    repeats: Counter[bytes] = Counter()
    seeded = []
    for request in requests:
        if not (request.is_greedy or request.beam_width):
            seed = draw_seed() if request.seed is None else request.seed
            key = np.array([seed, *request.prompt], "<u8").tobytes()
            repeats[key] += 1
            digest = hashlib.blake2b(key, digest_size=8, salt=repeats[key].to_bytes(8, "little")).digest()
            request = replace(request, seed=int.from_bytes(digest, "little"))
        seeded.append(request)
    return seeded


FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


class Token(NamedTuple):
    """One token of an answer. Log-probabilities are the model's own, before temperature, top-k and top-p."""

    id: int
    logprob: float | None = None  # for a prompt's tokens, only with prompt_logprobs
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids at this position, with their log-probabilities
    is_prompt: bool = False


class Beam(NamedTuple):
    ids: list[int]  # with the prompt, and without the stop token
    score: float


class Answer:
    """The tokens of the whole text in order: the prompt's, and the generated ones after them or in its blanks.

    One thread may iterate while another decodes. Iteration ends with the answer, and raises its error if it failed.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[Token] = []
        self.beams: list[Beam] = []  # best first; `tokens` are the best one's
        self.ending: FinishReason | None = None
        self.is_aborted = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def __iter__(self) -> Iterator[Token]:
        done = 0
        while tokens := self.tokens_from(done):
            done += len(tokens)
            yield from tokens

    def tokens_from(self, first: int, timeout: float | None = None) -> list[Token]:
        """Waits for token number `first`, and returns all from there: none after the last, or after the timeout."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.tokens) > first or self.ending, timeout)
            if self._error and len(self.tokens) <= first:
                raise self._error
            return self.tokens[first:]

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the answer has ended within the timeout. If it failed, raises its error."""
        with self._changed:
            self._changed.wait_for(lambda: self.ending, timeout)
        if self._error:
            raise self._error
        return self.ending is not None

    def abort(self) -> None:
        """Asks a server's engine to stop generating for this request."""
        self.is_aborted = True

    def extend(self, tokens: Iterable[Token]) -> None:
        with self._changed:
            self.tokens += tokens
            self._changed.notify_all()

    def end(self, ending: FinishReason, error: BaseException | None = None) -> None:
        with self._changed:
            self._error, self.ending = error, ending
            self._changed.notify_all()
