"""What can be asked of a model.

What a request gets back, as it arrives.
"""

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

from megac.errors import InputError

MOST_TOKENS = 2**24
_RANGES: dict[str, tuple[type, float, float]] = {
    "tokens_to_generate": (Integral, 0, MOST_TOKENS),
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "top_p_decay": (Real, 0, 1),
    "top_p_bound": (Real, 0, 1),
    "seed": (Integral, 0, 2**64 - 1),
    "min_tokens": (Integral, 0, MOST_TOKENS),
    "repetition_penalty": (Real, 0.01, 100),
    "top_logprobs": (Integral, 0, 128),
    "beam_width": (Integral, 0, 64),
    "length_penalty": (Real, -10, 10),
}


def _ids(name: str, values: Any) -> tuple[int, ...]:
    try:
        if not isinstance(values, str):
            return tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        pass
    raise InputError(f"{name} is {values!r:.60}, expected a list of token ids")


@dataclass(frozen=True)
class Request:
    """One prompt, and how to go on from it. Left as they are, the settings draw from the model's own distribution."""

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
    beam_width: int = 0  # 0 is off. Of the settings that choose a token, a beam search reads only stop_tokens
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0  # divides a positive logit, and multiplies a negative one, of each token so far
    banned_tokens: Sequence[int] = ()
    min_tokens: int = 0  # until there are this many, no stop token is chosen

    def __post_init__(self) -> None:
        if not isinstance(self.stop_sequences, Iterable):
            raise InputError(f"stop_sequences is {self.stop_sequences!r:.60}, expected lists of token ids")
        if not isinstance(self.banned_after, Mapping):
            raise InputError(f"banned_after is {self.banned_after!r:.60}, expected a dict from token id to token id")
        plain: dict[str, Any] = {
            "prompt": _ids("the prompt", self.prompt),
            "stop_tokens": _ids("stop_tokens", self.stop_tokens),
            "banned_tokens": _ids("banned_tokens", self.banned_tokens),
            "stop_sequences": tuple(_ids("a stop sequence", each) for each in self.stop_sequences),
            "banned_after": dict(_ids("an entry of banned_after", pair) for pair in self.banned_after.items()),  # type: ignore[misc]
        }
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if name == "seed" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
                what = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} is {value!r:.60}, expected {what} from {least} to {most}")
            plain[name] = int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]
        vars(self).update(plain)
        if not all(self.stop_sequences):
            raise InputError("a stop sequence is empty")
        if self.beam_width and (self.repetition_penalty != 1 or self.banned_tokens or self.min_tokens):
            raise InputError(
                "a beam search takes no repetition_penalty, banned_tokens or min_tokens; if the model's "
                "generation_config.json set them, pass --no-generation-config"
            )

    @property
    def is_greedy(self) -> bool:
        return self.top_k == 1 or self.temperature == 0

    @property
    def sequences(self) -> int:
        return self.beam_width or 1

    def top_p_at(self, step: int) -> float:
        """With 1 for no limit."""
        if not (self.top_p and self.top_p_decay and step):
            return self.top_p or 1.0
        return max(self.top_p * math.pow(self.top_p_decay, step), self.top_p_bound)


def seeded(requests: Iterable[Request], draw_seed: Callable[[], int]) -> list[Request]:
    """Gives each request a seed of its own, from the one it has and its prompt. So its tokens are those that it would
    get alone, unless it repeats an earlier one of the list: that asks for another sample."""
    seen: Counter[bytes] = Counter()
    found = []
    for request in requests:
        if not (request.is_greedy or request.beam_width):
            seed = draw_seed() if request.seed is None else request.seed
            name = np.array([seed, *request.prompt], "<u8").tobytes()
            seen[name] += 1
            digest = hashlib.blake2b(name, digest_size=8, salt=seen[name].to_bytes(8, "little")).digest()
            request = replace(request, seed=int.from_bytes(digest, "little"))
        found.append(request)
    return found


Ending: TypeAlias = Literal["stop", "length", "closed", "error"]


class Token(NamedTuple):
    """Log-probabilities are the model's own, before temperature and filters."""

    id: int
    logprob: float | None = None  # None for a prompt's token that was not scored
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids at this place, with their log-probabilities
    is_prompt: bool = False


class Beam(NamedTuple):
    ids: list[int]  # the prompt's too, without the stop token
    score: float


class Answer:
    """The tokens of the whole text in order: the prompt's, and the generated ones after them or in its blanks.

    One thread may iterate while another decodes. Iteration ends with the answer, and raises what made it fail.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[Token] = []
        self.beams: list[Beam] = []  # best first; `tokens` are the best one's
        self.ending: Ending | None = None
        self.is_abandoned = False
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
        """Waits for token number `first`, and gives all from there. Empty after the last, or when time is up."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.tokens) > first or self.ending, timeout)
            if self._error and len(self.tokens) <= first:
                raise self._error
            return self.tokens[first:]

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended by then. Raises what made it fail."""
        with self._changed:
            self._changed.wait_for(lambda: self.ending, timeout)
        if self._error:
            raise self._error
        return self.ending is not None

    def close(self) -> None:
        """Says that nobody wants the rest."""
        self.is_abandoned = True

    def extend(self, tokens: Iterable[Token]) -> None:
        with self._changed:
            self.tokens += tokens
            self._changed.notify_all()

    def end(self, ending: Ending, error: BaseException | None = None) -> None:
        with self._changed:
            self._error, self.ending = error, ending
            self._changed.notify_all()
