"""One choice of a completion: an answer's tokens as text in whole characters, up to a stop string."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from megac.generation import Answer, Speller, Token
from megac.serving.desk import Desk


class Prompt(NamedTuple):
    ids: list[int]
    unwritten: int = 0  # the first ids that stand for none of its text, such as one that begins every document
    is_text: bool = True  # ids may end inside a character, and a text cannot


class Style(NamedTuple):
    echoes: bool
    is_scored: bool
    stops: Sequence[str]


class Choice:
    """What it gives does not depend on how many tokens had arrived at each `take`."""

    def __init__(self, desk: Desk, answer: Answer, prompt: Prompt, style: Style) -> None:
        self._desk, self.answer, self._prompt, self._style = desk, answer, prompt, style
        self.finish_reason: str | None = None
        self.generated = 0
        self._speller, self._is_in_prompt = Speller(desk.tokenizer), True
        self._taken = self._offset = 0
        self._ready = self._held = ""  # what is held may be the start of a stop string
        self._scored: list[tuple[Token, int]] = []

    def take(self, timeout: float) -> None:
        """Takes the tokens that have arrived, or waits for one."""
        ending = self.answer.ending
        for token in self.answer.tokens_from(self._taken, timeout):
            if not self.finish_reason:
                self._add(token)
        if ending and not self.finish_reason:
            self.answer.wait()
            self._put(self._speller.finish())
            self._release()
            self.finish_reason = self.finish_reason or ending

    def _add(self, token: Token) -> None:
        if token.is_prompt != self._is_in_prompt and self._prompt.is_text:
            self._put(self._speller.finish())
            self._release()
        self._is_in_prompt = token.is_prompt
        self._taken += 1
        self.generated += not token.is_prompt
        if self._style.is_scored and (self._style.echoes or not token.is_prompt):
            self._scored.append((token, self._offset))
        if self._taken > self._prompt.unwritten and (token.is_prompt or token.id not in self._desk.ends):
            self._put(self._speller.add(token.id))

    def _put(self, text: str) -> None:
        self._offset += len(text)
        if self._is_in_prompt or self.finish_reason:
            self._ready += text * (self._style.echoes and not self.finish_reason)
            return
        text, stops = self._held + text, self._style.stops
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self._ready, self._held, self.finish_reason = self._ready + text[: min(found)], "", "stop"
            self.answer.close()
            return
        safe = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self._ready, self._held = self._ready + text[:safe], text[safe:]

    def _release(self) -> None:
        self._ready, self._held = self._ready + self._held, ""

    def news(self, index: int) -> dict[str, Any] | None:
        """What has been taken since the last call, in OpenAI's form; None if that is nothing."""
        if not (self._ready or self._scored or self.finish_reason):
            return None
        logprobs = {
            "tokens": [self._name(token.id) for token, _ in self._scored],
            "token_logprobs": [token.logprob for token, _ in self._scored],
            "top_logprobs": [self._likeliest(token) for token, _ in self._scored],
            "text_offset": [offset for _, offset in self._scored],
        }
        text, self._ready, self._scored = self._ready, "", []
        scores = logprobs if self._style.is_scored else None
        return {"index": index, "text": text, "logprobs": scores, "finish_reason": self.finish_reason}

    def _name(self, token: int) -> str:
        """Parts of characters would all be U+FFFD, and so one key."""
        text = self._desk.segment(token)
        return f"token_id:{token}" if "\ufffd" in text else text

    def _likeliest(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        named: dict[str, float] = {}
        for each, logprob in (*token.top, (token.id, token.logprob)):
            named.setdefault(self._name(each), logprob)
        return named
