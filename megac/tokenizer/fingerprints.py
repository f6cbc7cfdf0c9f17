"""A short string that tells tokenizers apart. Checkpoints and datasets store it, so its making must not change."""

import hashlib
import json
import re
from typing import Any, NamedTuple, Self

from megac.errors import InputError


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=bytes.hex).encode()).hexdigest()[:12]


class Fingerprint(NamedTuple):
    library: str  # rules can be compared only within one library
    size: int
    pieces: str  # a digest of what each id stands for
    rules: str  # of how plain text is split into pieces
    special: str  # of the special tokens, and where they are put

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([a-z]+)-(\d{1,10})-(\w{12})-(\w{12})-(\w{12})", text)):
            raise InputError(f"{text!r:.80} is not a tokenizer's fingerprint")
        return cls(match[1], int(match[2]), match[3], match[4], match[5])
