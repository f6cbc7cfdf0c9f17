"""What a SentencePiece model says and its library does not show. The numbers are sentencepiece_model.proto's."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNIGRAM, BPE, WORD, CHAR = range(1, 5)


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] & 128:
        value, shift, at = value | (message[at] & 127) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value as an integer or as bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value, at = _varint(message, at) if key & 7 in (0, 2) else (8 if key & 7 == 1 else 4, at)
        if key & 7 == 0:
            yield key >> 3, value
        else:
            yield key >> 3, message[at : at + value]
            at += value


class Piece(NamedTuple):
    text: str
    score: float
    kind: int


@dataclass(frozen=True)
class ModelProto:
    pieces: list[Piece]
    model_type: int
    byte_fallback: bool
    treat_whitespace_as_suffix: bool
    precompiled_charsmap: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool
    escape_whitespaces: bool

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Of a file that the library has loaded."""
        fields = list(_fields(content))
        entries = (dict(_fields(value)) for number, value in fields if number == 1)
        trainer, normalizer = (dict(_fields(b"".join(v for n, v in fields if n == number))) for number in (2, 3))
        return cls(
            [Piece(e[1].decode(), struct.unpack("<f", e.get(2, bytes(4)))[0], e.get(3, NORMAL)) for e in entries],
            model_type=trainer.get(3, UNIGRAM),
            byte_fallback=bool(trainer.get(35)),
            treat_whitespace_as_suffix=bool(trainer.get(24)),
            precompiled_charsmap=normalizer.get(2, b""),
            add_dummy_prefix=bool(normalizer.get(3, True)),
            remove_extra_whitespaces=bool(normalizer.get(4, True)),
            escape_whitespaces=bool(normalizer.get(5, True)),
        )

    def rules(self, size: int) -> Any:
        """All that decides how text is split into the first `size` pieces."""
        return vars(self) | {"pieces": [(piece.score, piece.kind) for piece in self.pieces[:size]]}
