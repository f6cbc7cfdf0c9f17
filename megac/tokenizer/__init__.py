"""Tokenizers, which flags select and checkpoints store."""

import importlib
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megac.core.textfiles import FilePath
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.tokenizer.base import ByteTokenizer, NullTokenizer, Tokenizer
from megac.tokenizer.chat import Chat, read_chat_template

__all__ = [
    "ByteTokenizer",
    "Chat",
    "NullTokenizer",
    "Tokenizer",
    "add_tokenizer_flags",
    "build_tokenizer",
    "load_tokenizer",
    "read_chat_template",
]

# Each class's module. A library is imported only when its tokenizer is asked for.
_MODULES = {
    "ByteTokenizer": "megac.tokenizer.base",
    "NullTokenizer": "megac.tokenizer.base",
    "GPT2BPETokenizer": "megac.tokenizer.huggingface",
    "HuggingFaceTokenizer": "megac.tokenizer.huggingface",
    "SFTTokenizer": "megac.tokenizer.huggingface",
    "GPTSentencePieceTokenizer": "megac.tokenizer.sentencepiece",
    "SentencePieceTokenizer": "megac.tokenizer.sentencepiece",
    "Llama2Tokenizer": "megac.tokenizer.sentencepiece",
    "TikTokenizer": "megac.tokenizer.tiktoken",
    "IceTokenizer": "megac.tokenizer.ice",
}
_TAKE_SPECIAL_TOKENS = "HuggingFaceTokenizer", "SFTTokenizer", "TikTokenizer"


def add_tokenizer_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-type", choices=list(_MODULES), metavar="TYPE", help=f"one of {', '.join(_MODULES)}")
    add("--vocab-file", metavar="FILE", help="GPT2BPETokenizer's vocabulary, in JSON")
    add("--merge-file", metavar="FILE", help="GPT2BPETokenizer's merges")
    sources = "a SentencePiece model, tiktoken's tokens in JSON, a folder with tokenizer.json, or a name on the Hub"
    add("--tokenizer-model", metavar="PATH", help=sources)
    add("--vocab-size", type=int, metavar="N", help="the number of ids of NullTokenizer, or of TikTokenizer (131072)")
    add("--null-tokenizer-eod-id", type=int, metavar="ID", help="NullTokenizer's end of document, if not the last id")
    add(
        "--null-tokenizer-pad-id", type=int, default=-1, metavar="ID", help="NullTokenizer's padding, which has no loss"
    )
    add("--tiktoken-pattern", choices=("v1", "v2"), help="how TikTokenizer splits a text into words; default v2")
    add("--tiktoken-num-special-tokens", type=int, default=1000, metavar="N", help="its first ids, for special tokens")
    special = "tokens to add to a Hugging Face tokenizer, or the names of TikTokenizer's first ids"
    add("--tokenizer-special-tokens", nargs="+", dest="special_tokens", metavar="TOKEN", help=special)
    add("--trust-remote-code", action="store_true", help="refused if the tokenizer has code, which megac never runs")
    add(
        "--tokenizer-hf-no-include-special-tokens",
        action="store_true",
        help="leave out the tokens that a Hugging Face tokenizer puts around a text",
    )


def _tokenizer_class(name: Any) -> Any:
    if not isinstance(name, str) or name not in _MODULES:
        raise InputError(f"--tokenizer-type is {name or 'missing'}, expected one of {', '.join(_MODULES)}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def build_tokenizer(args: Namespace) -> Tokenizer:
    kind = _tokenizer_class(args.tokenizer_type)
    if getattr(args, "special_tokens", None) and args.tokenizer_type not in _TAKE_SPECIAL_TOKENS:
        raise InputError(f"--tokenizer-special-tokens needs --tokenizer-type {' or '.join(_TAKE_SPECIAL_TOKENS)}")
    return kind.from_args(args)


@dataclass
class _Description:
    """What `Tokenizer.save` returns, and a checkpoint stores."""

    type: str
    paths: dict[str, str]
    settings: dict[str, Any]
    imported: dict[str, dict[str, Any]] = field(default_factory=dict)
    glm_ids: tuple[int, int, int, int, int, int] | None = None


def load_tokenizer(folder: FilePath, description: Mapping[str, Any]) -> Tokenizer:
    """Loads the tokenizer whose `save(folder)` returned this description."""
    from megac.tokenizer.glm import GLMTokenizer

    damaged = f"{folder}: the tokenizer's description is damaged"
    saved = convert(description, _Description, damaged)
    paths = {argument: Path(folder, Path(name).name) for argument, name in saved.paths.items()}
    try:
        tokenizer = _tokenizer_class(saved.type)(**paths, **saved.settings)
    except (TypeError, AttributeError) as error:  # the settings do not fit that class's arguments
        raise InputError(f"{damaged}: {error}") from None
    tokenizer.imported = saved.imported
    return GLMTokenizer(tokenizer, saved.glm_ids) if saved.glm_ids else tokenizer
