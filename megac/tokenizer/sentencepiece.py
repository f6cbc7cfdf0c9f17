"""Tokenizers over a SentencePiece model."""

import re
from argparse import Namespace
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from sentencepiece import SentencePieceProcessor

from megac.core.textfiles import FilePath
from megac.errors import InputError
from megac.tokenizer.base import Tokenizer, required
from megac.tokenizer.model_proto import BPE, ModelProto


def read_model(path: FilePath) -> tuple[SentencePieceProcessor, bytes]:
    """The model, and the file's contents."""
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
        return cls(required(args, "tokenizer_model"))

    def tokenize(self, text: str) -> list[int]:
        return self.model.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.model.decode(list(map(int, ids)))

    def piece(self, token: int) -> str:
        return self.model.id_to_piece(token)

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
