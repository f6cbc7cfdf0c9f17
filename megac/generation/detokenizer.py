"""Incremental detokenization: a stream of ids becomes text, in whole characters and up to a stop string."""

from collections.abc import Sequence
from itertools import accumulate

from megac.tokenizer import Tokenizer

_MAX_PARTIAL_BYTES = 3  # an incomplete character decodes to at most this many U+FFFD
_CONTEXT_TOKENS = 8


class Speller:
    """Detokenizes one token at a time. The strings that it returns add up to the text of all the ids.

    A token's text may depend on the tokens before it, and may end inside a character. So each is detokenized
    together with the latest ones, and a U+FFFD at the end is held back until the next token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._returned = 0  # how many characters of the text of `_ids` have been returned
        self._held_back = ""  # the others

    def add(self, token: int) -> str:
        """Returns the text that this token completes, if any."""
        self._ids.append(token)
        text = self._tokenizer.detokenize(self._ids)
        end = max(len(text.rstrip("\ufffd")), len(text) - _MAX_PARTIAL_BYTES, self._returned)
        new, self._returned, self._held_back = text[self._returned : end], end, text[end:]
        if len(self._ids) % _CONTEXT_TOKENS == 0:
            self._drop_old_ids()
        return new

    def finish(self) -> str:
        """Returns the rest, with U+FFFD for a character that was cut off."""
        rest, self._held_back = self._held_back, ""
        self._returned += len(rest)
        return rest

    def _drop_old_ids(self) -> None:
        """Bounds the work for each token. A tokenizer treats the start of a text differently, so the ids that stay
        must begin with some text that has been returned already."""
        for count in (_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            if count < len(self._ids):
                returned = len(self._tokenizer.detokenize(self._ids[-count:])) - len(self._held_back)
                if returned > _MAX_PARTIAL_BYTES:
                    self._ids, self._returned = self._ids[-count:], returned
                    return


class OutputDetokenizer:
    """Detokenizes what follows a prompt, up to a stop string. The result can be appended to the prompt as typed."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._speller, self._stops = Speller(tokenizer), stops
        self._held_back = ""  # text that may be the start of a stop string
        self._drop_space = self.has_stopped = False
        self.length = 0  # of the text so far, including the prompt and what is held back

    def set_prompt(self, prompt: str, ids: Sequence[int]) -> list[int]:
        """Takes the prompt's text and its ids. Returns where each token starts in that text."""
        texts = [*map(self._speller.add, ids), self._speller.finish()]
        # Some tokenizers drop the white space at the end of a prompt, and the model then writes a space again.
        self._drop_space, self.length = prompt[-1:].isspace() and not "".join(texts)[-1:].isspace(), len(prompt)
        return [min(start, len(prompt)) for start in accumulate(map(len, texts), initial=0)][: len(ids)]

    def add(self, token: int, is_prompt: bool = False) -> str:
        """Returns the text that can no longer change. A stop string in a prompt's tokens stops nothing."""
        return self._release(self._speller.add(token), () if is_prompt else self._stops)

    def finish(self, is_prompt: bool = False) -> str:
        """Returns all that was held back."""
        text = self._release(self._speller.finish(), () if is_prompt else self._stops)
        rest, self._held_back = self._held_back, ""
        return text + rest

    def _release(self, text: str, stops: Sequence[str]) -> str:
        if self.has_stopped:
            return ""
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        self.length += len(text)
        text = self._held_back + text
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self._held_back, self.has_stopped = "", True
            return text[: min(found)]
        safe = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self._held_back = text[safe:]
        return text[:safe]
