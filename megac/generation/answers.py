"""What a request gets back, as it arrives."""

import threading
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from megac.generation.requests import Request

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
