"""Turning a stream of ids into text, in whole characters and up to a stop string."""

from collections.abc import Sequence
from itertools import accumulate

from megac.tokenizer import Tokenizer

_CUT_OFF = 3  # a character that is cut off shows as at most this many U+FFFD
_CONTEXT = 8  # tokens


class Speller:
    """The pieces that it returns add up to the text of all the ids.

    A token's text may depend on the tokens before it, and may end inside a character. So each is decoded together
    with the latest ones, and a U+FFFD at the end waits for what follows.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown, self._held = 0, ""  # of the text of `_ids`

    def add(self, token: int) -> str:
        """The text that this token completes, if any."""
        self._ids.append(token)
        text = self._tokenizer.detokenize(self._ids)
        end = max(len(text.rstrip("\ufffd")), len(text) - _CUT_OFF, self._shown)
        new, self._shown, self._held = text[self._shown : end], end, text[end:]
        if len(self._ids) % _CONTEXT == 0:
            self._shorten()
        return new

    def finish(self) -> str:
        """The rest, with U+FFFD for a character that was cut off."""
        rest, self._held = self._held, ""
        self._shown += len(rest)
        return rest

    def _shorten(self) -> None:
        """A decoder treats the start of a text differently, so the tokens that are kept must have got past that."""
        for count in (_CONTEXT, 2 * _CONTEXT):
            if count < len(self._ids):
                shown = len(self._tokenizer.detokenize(self._ids[-count:])) - len(self._held)
                if shown > _CUT_OFF:
                    self._ids, self._shown = self._ids[-count:], shown
                    return


class Continuation:
    """The text after a prompt, up to a stop string. The prompt as it was typed and this join to the whole text."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._speller, self._stops = Speller(tokenizer), stops
        self._held = ""  # it may be the start of a stop string
        self._has_space = self.has_stopped = False
        self.length = 0  # of the text so far, with the prompt's and with what is held

    def follow(self, typed: str, ids: Sequence[int]) -> list[int]:
        """Takes the prompt's text and its ids. Returns where each token starts in that text."""
        pieces = [*map(self._speller.add, ids), self._speller.finish()]
        # Some tokenizers drop the white space at the end of a prompt, and the model then writes a space again.
        self._has_space, self.length = typed[-1:].isspace() and not "".join(pieces)[-1:].isspace(), len(typed)
        return [min(start, len(typed)) for start in accumulate(map(len, pieces), initial=0)][: len(ids)]

    def add(self, token: int, is_prompt: bool = False) -> str:
        """The text that is now certain. A stop string in a prompt's tokens stops nothing."""
        return self._take(self._speller.add(token), () if is_prompt else self._stops)

    def finish(self, is_prompt: bool = False) -> str:
        """All that was held back."""
        text = self._take(self._speller.finish(), () if is_prompt else self._stops)
        rest, self._held = self._held, ""
        return text + rest

    def _take(self, text: str, stops: Sequence[str]) -> str:
        if self.has_stopped:
            return ""
        if text and self._has_space:
            text, self._has_space = text.removeprefix(" "), False
        self.length += len(text)
        text = self._held + text
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self._held, self.has_stopped = "", True
            return text[: min(found)]
        safe = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self._held = text[safe:]
        return text[:safe]
