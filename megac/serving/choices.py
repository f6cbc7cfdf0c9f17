"""One choice of a completion: an answer's tokens as text in whole characters, up to a stop string."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from megac.generation import Answer, Token
from megac.generation.text import Continuation
from megac.serving.desk import Desk


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # None if it was given as ids, which may end inside a character
    unwritten: int = 0  # the first ids that stand for none of its text, such as one that begins every document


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
        self._text, self._is_in_prompt = Continuation(desk.tokenizer, style.stops), True
        self._taken, self._ready = 0, ""
        self._scored: list[tuple[Token, int]] = []
        self._offsets: list[int] = []  # of the tokens of a prompt that is echoed as it was typed
        if prompt.text is not None and not desk.fills_blanks:
            self._offsets = [0] * prompt.unwritten + self._text.follow(prompt.text, prompt.ids[prompt.unwritten :])
            self._put(prompt.text)

    def take(self, timeout: float) -> None:
        """Takes the tokens that have arrived, or waits for one."""
        ending = self.answer.ending
        for token in self.answer.tokens_from(self._taken, timeout):
            if not self.finish_reason:
                self._add(token)
        if ending and not self.finish_reason:
            self.answer.wait()
            self._put(self._text.finish(self._is_in_prompt))
            self.finish_reason = self.finish_reason or ending

    def _add(self, token: Token) -> None:
        if token.is_prompt != self._is_in_prompt and self._prompt.text is not None:
            self._put(self._text.finish(self._is_in_prompt))
        self._is_in_prompt, is_typed = token.is_prompt, self._taken < len(self._offsets)
        if self._style.is_scored and (self._style.echoes or not token.is_prompt):
            self._scored.append((token, self._offsets[self._taken] if is_typed else self._text.length))
        self._taken += 1
        self.generated += not token.is_prompt
        if not is_typed and (token.is_prompt or token.id not in self._desk.ends):
            self._put(self._text.add(token.id, token.is_prompt))

    def _put(self, text: str) -> None:
        if self._style.echoes or not self._is_in_prompt:
            self._ready += text
        if self._text.has_stopped:
            self.finish_reason = "stop"
            self.answer.close()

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
