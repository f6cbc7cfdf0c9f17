"""The tokenizers over a SentencePiece model, and a reader of the model's settings that its library does not expose.

The field numbers and enums are those of sentencepiece_model.proto.
"""

import re
import struct
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from sentencepiece import SentencePieceProcessor

from megac.core.textfiles import FilePath
from megac.errors import InputError
from megac.tokenizer.base import AddedToken, IdsAndOffsets, Tokenizer, required_flag

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNIGRAM, BPE, WORD, CHAR = range(1, 5)


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] & 128:
        value, shift, at = value | (message[at] & 127) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yields each protobuf field's number, and its value as an integer or as bytes."""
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
    """Fingerprints hash these fields by name, so they must not be renamed."""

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
        """`content` must be a file that the library has loaded, and so checked."""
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


def read_model(path: FilePath) -> tuple[SentencePieceProcessor, bytes]:
    """Returns the model, and the file's contents."""
    try:
        content, model = Path(path).read_bytes(), SentencePieceProcessor()
        model.LoadFromSerializedProto(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (RuntimeError, ValueError):
        raise InputError(f"{path} is not a SentencePiece model") from None
    return model, content


class GPTSentencePieceTokenizer(Tokenizer):
    """The model as it is. Its end-of-sequence token ends a document."""

    _library = "sp"

    def __init__(self, model_file: FilePath) -> None:
        super().__init__({"model_file": "tokenizer.model"})
        self.model, self.files["tokenizer.model"] = read_model(model_file)
        self.vocab_size, self.eod = self.model.get_piece_size(), self.model.eos_id()
        self.pad = self.model.pad_id() if self.model.pad_id() >= 0 else None
        self._add_special_tokens()
        if self.eod < 0:
            raise InputError(f"{model_file} has no end-of-sequence token; use --tokenizer-type SentencePieceTokenizer")

    def _add_special_tokens(self) -> None:
        pass

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls(required_flag(args, "tokenizer_model"))

    def tokenize(self, text: str) -> list[int]:
        return self.model.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.model.decode(list(map(int, ids)))

    def piece(self, token: int) -> str:
        return self.model.id_to_piece(token)

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        controls = {piece.text: token for token, piece in enumerate(self.proto.pieces) if piece.kind == CONTROL}
        return {text: AddedToken(token) for text, token in (controls | getattr(self, "special_ids", {})).items()}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        ids = {"bos": self.model.bos_id(), "eos": self.eod, "unk": self.model.unk_id(), "pad": self.pad}
        return {f"{role}_token": self.piece(token) for role, token in ids.items() if token is not None and token >= 0}

    def _plain_with_offsets(self, text: str) -> IdsAndOffsets:
        encoded = self.model.encode(text, return_type="offset_mapping")
        return encoded["ids"], encoded["offsets"]

    @cached_property
    def proto(self) -> ModelProto:
        return ModelProto.parse(self.files["tokenizer.model"])

    @cached_property
    def _is_bpe(self) -> bool:  # type: ignore[override]
        return self.proto.model_type == BPE

    def _rules(self, size: int) -> Any:
        return self.proto.rules(size)

    def _special(self) -> Any:
        return self.tokenize(""), getattr(self, "special_ids", None)


class Llama2Tokenizer(GPTSentencePieceTokenizer):
    """Starts every text with the beginning-of-sequence token."""

    def tokenize(self, text: str) -> list[int]:
        return self.model.encode(text, add_bos=self.model.bos_id() >= 0)


class SentencePieceTokenizer(GPTSentencePieceTokenizer):
    """Adds <CLS>, <SEP>, <EOD> and <MASK>, then whichever of <PAD>, <BOS> and <EOS> the model has no token for."""

    def _add_special_tokens(self) -> None:
        model = self.model
        roles = {"<PAD>": model.pad_id(), "<BOS>": model.bos_id(), "<EOS>": model.eos_id()}
        names = ["<CLS>", "<SEP>", "<EOD>", "<MASK>"]
        names += [name if token < 0 else model.id_to_piece(token) for name, token in roles.items()]
        self.special_ids: dict[str, int] = {}
        for name in names:
            is_known = model.id_to_piece(model.piece_to_id(name)) == name
            self.special_ids[name] = model.piece_to_id(name) if is_known else self.vocab_size
            self.vocab_size += not is_known
        self.eod, self.pad = self.special_ids["<EOD>"], self.special_ids[names[4]]
        self._names = {token: name for name, token in self.special_ids.items()}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, names))})")

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for number, part in enumerate(self._pattern.split(text)):
            ids += [self.special_ids[part]] if number % 2 else self.model.encode(part)
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        runs = groupby(map(int, ids), self._names.__contains__)
        return " ".join(
            " ".join(map(self.piece, run)) if named else self.model.decode(list(run)) for named, run in runs
        )

    def piece(self, token: int) -> str:
        return self._names.get(token) or super().piece(token)
