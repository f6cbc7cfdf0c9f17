"""GLM's special tokens, on top of any tokenizer."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from megac.core.textfiles import FilePath
from megac.errors import InputError
from megac.tokenizer.base import Tokenizer

_MASK_PATTERN = re.compile(r"(\[[gs]?MASK\])")
_SENTENCE_END = re.compile("[.?!;:。？！；…\n]")


class SpecialIds(NamedTuple):
    mask: int
    gmask: int
    smask: int
    eod: int  # ends a document, and so a sentence
    sop: int
    eop: int


def _default_ids(base: Tokenizer) -> SpecialIds:
    first = base.vocab_size
    added = SpecialIds(mask=first, gmask=first + 1, smask=first + 2, eod=base.eod, sop=first + 3, eop=first + 4)
    return getattr(base, "glm_ids", added)


class GLMTokenizer(Tokenizer):
    """The tokenizer of a GLM job or checkpoint. Unless `ids` or the base says where they are, five tokens are added."""

    def __init__(self, base: Tokenizer, ids: Sequence[int] | None = None) -> None:
        super().__init__()
        self.base, self.ids = base, SpecialIds(*ids) if ids else _default_ids(base)
        if len(set(self.ids)) < len(self.ids) or not all(0 <= token < 2**31 - 1 for token in self.ids):
            raise InputError(f"--glm-special-ids are {list(self.ids)}, expected six different ids below 2^31 - 1")
        self.vocab_size, self.eod, self.pad = max(base.vocab_size, max(self.ids) + 1), base.eod, base.pad
        self._library, self._is_bpe = base._library, base._is_bpe
        self._mask_ids = {"[MASK]": self.ids.mask, "[gMASK]": self.ids.gmask, "[sMASK]": self.ids.smask}
        self._names = {token: name for name, token in self._mask_ids.items()}
        self._names |= {self.ids.sop: "<sop>", self.ids.eop: "<eop>"}

    def tokenize(self, text: str) -> list[int]:
        """[MASK], [gMASK] and [sMASK] in the text become their ids."""
        ids: list[int] = []
        for number, part in enumerate(_MASK_PATTERN.split(text)):
            ids += [self._mask_ids[part]] if number % 2 else self.tokenize_plain(part)
        return ids

    def tokenize_plain(self, text: str) -> list[int]:
        """Treats [MASK] as plain text, and adds none of the base's special tokens."""
        return self.base.tokenize_without_special_tokens(text)

    def _is_special(self, token: int) -> bool:
        return token in self._names or token >= self.base.vocab_size

    def detokenize(self, ids: Iterable[int]) -> str:
        groups = groupby(map(int, ids), self._is_special)
        return "".join(
            "".join(map(self.piece, group)) if special else self.base.detokenize(group) for special, group in groups
        )

    def piece(self, token: int) -> str:
        return self._names.get(token, f"<{token}>") if self._is_special(token) else self.base.piece(token)

    def _pieces(self, size: int) -> Any:
        known = self.base.vocab_size
        added = sorted((token, name) for token, name in self._names.items() if known <= token < size)
        return [self.base._pieces(known), added] if size > known else self.base._pieces(size)

    def _rules(self, size: int) -> Any:
        return self.base._rules(min(size, self.base.vocab_size))

    def _special(self) -> Any:
        return self.base._special(), self.ids

    def sentence_end_ids(self) -> Sequence[int]:
        known = getattr(self.base, "sentence_end_ids", None)
        return known or [i for i in range(self.base.vocab_size) if _SENTENCE_END.search(self.detokenize([i]))]

    def save(self, folder: FilePath) -> dict[str, Any]:
        return self.base.save(folder) | {"glm_ids": list(self.ids)}
