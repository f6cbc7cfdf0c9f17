"""Turning a stream of ids into text, in whole characters."""

from megac.tokenizer import Tokenizer


class Speller:
    """The pieces that it returns add up to the text of all the ids.

    A token's text may depend on the token before it, and may end inside a character. So the new tokens are decoded
    after the last ones shown, and wait while their text ends in U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes, if any."""
        self._waiting.append(token)
        text = self._new_text()
        return "" if not text or text.endswith("\ufffd") else self._show(text)

    def finish(self) -> str:
        """The rest, with U+FFFD for a character that was cut off."""
        return self._show(self._new_text())

    def _new_text(self) -> str:
        detokenize = self._tokenizer.detokenize
        return detokenize(self._shown + self._waiting)[len(detokenize(self._shown)) :]

    def _show(self, text: str) -> str:
        self._shown, self._waiting = self._waiting, []
        return text
