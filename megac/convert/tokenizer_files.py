"""The tokenizer that lies beside a Hugging Face model."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from megac.checkpoint import files
from megac.tokenizer import ByteTokenizer, Tokenizer
from megac.tokenizer.huggingface import GPT2BPETokenizer, HuggingFaceTokenizer
from megac.tokenizer.sentencepiece import Llama2Tokenizer

ENGINE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
NAMES = (
    ENGINE,
    SETTINGS,
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
)


def read(folder: Path) -> Tokenizer | None:
    if (folder / ENGINE).exists():
        return HuggingFaceTokenizer(folder)
    if (folder / "vocab.json").exists():
        return GPT2BPETokenizer(folder / "vocab.json", folder / "merges.txt")
    if (folder / "tokenizer.model").exists():
        return Llama2Tokenizer(folder / "tokenizer.model")
    return None


def _engine_of_bytes(end: str) -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a printable byte as itself, and the others, in order, from U+0100."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in alphabet if ord(letter) > 255)
    pieces = [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate([*pieces, end])}, []))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    return engine


def write(tokenizer: Tokenizer, folder: Path) -> None:
    """A SentencePiece model is copied as it is. NullTokenizer has no files."""
    tokenizer.save(folder)
    end = tokenizer.piece(tokenizer.eod)
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    if isinstance(tokenizer, ByteTokenizer | GPT2BPETokenizer):
        engine = tokenizer.engine if isinstance(tokenizer, GPT2BPETokenizer) else _engine_of_bytes(end)
        files.write_file(folder / ENGINE, [engine.to_str().encode()])
    if (folder / ENGINE).exists() and not (folder / SETTINGS).exists():
        files.write_file(folder / SETTINGS, [json.dumps(settings, indent=2).encode()])
