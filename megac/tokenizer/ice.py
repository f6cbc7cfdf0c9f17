"""GLM-130B's tokenizer. Ids below 20000 stand for images, a SentencePiece model's follow, then special ones."""

from argparse import Namespace
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Self

from megac.core.textfiles import FilePath
from megac.errors import InputError
from megac.tokenizer.base import Tokenizer
from megac.tokenizer.glm import SpecialIds
from megac.tokenizer.sentencepiece import ModelProto, read_model

_FIRST_TEXT, _FIRST_SPECIAL = 20000, 150000
_SPECIAL = ("[MASK]", "[gMASK]", "[sMASK]", "<eod>", "<sop>", "<eop>", "<ENC>", "<dBLOCK>", "\t")
_SPECIAL_TEXT = dict(enumerate((*_SPECIAL, *(" " * count for count in range(2, 81))), _FIRST_SPECIAL))


class IceTokenizer(Tokenizer):
    """Without its model file it can train on ids, but cannot handle text."""

    vocab_size, eod = 150089, 20002
    glm_ids = SpecialIds(*range(_FIRST_SPECIAL, _FIRST_SPECIAL + 6))

    def __init__(self, model_file: FilePath | None = None) -> None:
        super().__init__({"model_file": "ice_text.model"} if model_file else None)
        self._model, self._library = None, "ice" if model_file else "iceids"
        self.sentence_end_ids = () if model_file else (20004, 20007, 20012, 20027, 20031, 20035, 83823, 145670)
        if model_file:
            self._model, self.files["ice_text.model"] = read_model(model_file)
            if len(self._model) > _FIRST_SPECIAL - _FIRST_TEXT or self._model.eos_id() != self.eod - _FIRST_TEXT:
                raise InputError(f"{model_file} is not IceTokenizer's model: expected at most 130000 pieces, </s> at 2")

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        if getattr(args, "vocab_file", None):
            raise InputError("IceTokenizer takes no --vocab-file; is --tokenizer-type GPT2BPETokenizer missing?")
        return cls(getattr(args, "tokenizer_model", None))

    @property
    def model(self) -> Any:
        if self._model is None:
            raise InputError("to handle text, IceTokenizer needs --tokenizer-model, the path of ice_text.model")
        return self._model

    def tokenize(self, text: str) -> list[int]:
        return [token + _FIRST_TEXT for token in self.model.encode(text.replace("\n", "<n>"))]

    def _is_text(self, token: int) -> bool:
        return 0 <= token - _FIRST_TEXT < len(self.model)

    def _decode(self, ids: Iterable[int]) -> str:
        return self.model.decode([token - _FIRST_TEXT for token in ids]).replace("<n>", "\n")

    def detokenize(self, ids: Iterable[int]) -> str:
        groups = groupby(map(int, ids), self._is_text)
        return "".join(self._decode(group) if is_text else "".join(map(self.piece, group)) for is_text, group in groups)

    def piece(self, token: int) -> str:
        if self._is_text(token):
            return self.model.id_to_piece(token - _FIRST_TEXT)
        return _SPECIAL_TEXT.get(token, f"<{token}>")

    def _pieces(self, size: int) -> Any:
        return "ice"  # the same with and without the model file

    def _rules(self, size: int) -> Any:
        return self._model and vars(ModelProto.parse(self.files["ice_text.model"]))
