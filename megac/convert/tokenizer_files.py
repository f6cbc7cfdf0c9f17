"""Imports and exports a Hugging Face model's tokenizer, so that AutoTokenizer and megac give the same ids."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import tokenizers

from megac.core.files import write_files
from megac.errors import InputError
from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer, NullTokenizer, Tokenizer, converters
from megac.tokenizer.base import BYTES_TO_UNICODE, TOKENIZER_CONFIG_FILE
from megac.tokenizer.folder import (
    ADDED_TOKEN_FLAGS,
    CHAT_TEMPLATE_FILES,
    CLASSES,
    GENERIC_CLASS,
    GENERIC_MODEL_TYPES,
    SPM_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
    TokenizerFolder,
    class_applies,
    content_of,
    read_tokenizer_files,
    read_tokenizer_json,
    set_post_processor,
)
from megac.tokenizer.huggingface import GPT2BPETokenizer, HuggingFaceTokenizer
from megac.tokenizer.sentencepiece import (
    BPE,
    UNUSED,
    USER_DEFINED,
    GPTSentencePieceTokenizer,
    Llama2Tokenizer,
    SentencePieceTokenizer,
)
from megac.tokenizer.tiktoken import TikTokenizer

Files: TypeAlias = dict[str, bytes]

# For these model types transformers uses this class, whatever tokenizer_class says.
FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(GENERIC_MODEL_TYPES, GENERIC_CLASS)
_SENTENCEPIECE = "SentencePieceBackend"  # the class of transformers that calls sentencepiece directly


def _json(record: dict[str, Any]) -> bytes:
    return (json.dumps(record, indent=2) + "\n").encode()


def _added_tokens_decoder(tokens: dict[int, tokenizers.AddedToken]) -> dict[str, Any]:
    keys = "content", *ADDED_TOKEN_FLAGS
    return {str(n): {key: getattr(token, key) for key in keys} for n, token in sorted(tokens.items())}


def _named_special_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    bos = tokenizer.model.bos_id() if isinstance(tokenizer, GPTSentencePieceTokenizer) else -1
    ids = {"bos_token": bos, "eos_token": tokenizer.eod, "pad_token": -1 if tokenizer.pad is None else tokenizer.pad}
    return {key: tokenizer.piece(token) for key, token in ids.items() if token >= 0}


def _special_added_tokens(tokenizer: Tokenizer) -> dict[int, tokenizers.AddedToken]:
    """Returns the special tokens that a SentencePiece tokenizer recognizes inside a text."""
    names = tokenizer.special_ids if isinstance(tokenizer, SentencePieceTokenizer) else {}
    return {token: tokenizers.AddedToken(name, special=True) for name, token in names.items()}


def _chat_tokens(tokenizer: Tokenizer) -> dict[int, tokenizers.AddedToken]:
    """Returns the special tokens that transformers must recognize inside a text, so that a chat template works."""
    return {token.id: tokenizers.AddedToken(text, special=True) for text, token in tokenizer.added_tokens.items()}


def _sentencepiece_settings(tokenizer: GPTSentencePieceTokenizer, chats: bool) -> dict[str, Any]:
    added = _chat_tokens(tokenizer) if chats else _special_added_tokens(tokenizer)
    return _named_special_tokens(tokenizer) | {
        "tokenizer_class": _SENTENCEPIECE,
        "special_tokens_pattern": "bos" if tokenizer.prefix_and_suffix[0] else "none",
        "split_special_tokens": not added,
        "added_tokens_decoder": _added_tokens_decoder(added),
        "legacy": True,
    }


def _read_sentencepiece(source: TokenizerFolder) -> Tokenizer:
    """Reads what `export_files` wrote, or a tokenizer.model without settings, which is taken to be Llama 2's."""
    for tokenizer_class in (Llama2Tokenizer, GPTSentencePieceTokenizer, SentencePieceTokenizer):
        tokenizer = tokenizer_class(source.path / SPM_FILE)
        exports = (_sentencepiece_settings(tokenizer, chats) for chats in (False, True))
        if not source.settings or any(settings.items() <= source.settings.items() for settings in exports):
            return tokenizer
    raise InputError(
        f"{source.path / TOKENIZER_CONFIG_FILE}: tokenizer_class {_SENTENCEPIECE} with these settings is not supported"
    )


def _chat_templates(folder: Path) -> dict[str, Any]:
    """Returns the folder's .jinja files as tokenizer_config.json would hold them."""
    texts = {name: text.decode() for name, text in read_tokenizer_files(folder).items() if name.endswith(".jinja")}
    listed = [
        {"name": "default" if name == CHAT_TEMPLATE_FILES[0] else Path(name).stem, "template": text}
        for name, text in texts.items()
    ]
    if list(texts) == [CHAT_TEMPLATE_FILES[0]]:
        return {"chat_template": texts[CHAT_TEMPLATE_FILES[0]]}
    return {"chat_template": listed} if listed else {}


def read(folder: Path) -> Tokenizer | None:
    if not (found := [name for name in (TOKENIZER_FILE, VOCAB_FILE, SPM_FILE) if (folder / name).exists()]):
        return None
    source = TokenizerFolder(folder / TOKENIZER_FILE)
    is_bare = found == [SPM_FILE] and not source.settings and not (folder / "added_tokens.json").exists()
    if is_bare or source.stated_class == _SENTENCEPIECE:
        plain = _read_sentencepiece(source)
        plain.imported = {TOKENIZER_CONFIG_FILE: source.settings | _chat_templates(folder)}
        return plain
    advice = f"to take its files as they are, pass --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"
    if source.stated_class not in (GENERIC_CLASS, *CLASSES):
        raise InputError(f"{folder}: tokenizer_class {source.stated_class!r:.80} is not supported; {advice}")
    tokenizer = HuggingFaceTokenizer(folder)
    forced = FORCED_CLASSES.get(str(source.model.get("model_type")))
    if (
        forced not in (None, source.stated_class)
        and class_applies(forced, tokenizer.fast)
        and not export_files(tokenizer, forced)
    ):
        raise InputError(
            f"{folder}: transformers overrides its tokenizer_class with {forced}, which gives different ids. "
            f"Set tokenizer_class to that; or {advice}"
        )
    return tokenizer


def _exact_fast_tokenizer(tokenizer: GPTSentencePieceTokenizer) -> tokenizers.Tokenizer | None:
    """Returns None if the tokenizers library might give different ids than sentencepiece.

    The two differ in how they normalize combining marks, break Unigram's ties, and treat user-defined pieces.
    """
    proto = tokenizer.proto
    is_plain = proto.escape_whitespaces and not (proto.precompiled_charsmap or proto.treat_whitespace_as_suffix)
    if proto.model_type != BPE or not is_plain or any(each.kind in (USER_DEFINED, UNUSED) for each in proto.pieces):
        return None
    fast = converters.from_sentencepiece(proto)
    fast.add_tokens([token for _, token in sorted(_special_added_tokens(tokenizer).items())])
    # Pieces with equal scores, such as Llama's runs of spaces, may be merged in another order.
    texts = [piece.text for piece in proto.pieces]
    probe = "".join(texts) + " ".join(texts) + "a".join(" " * count for count in range(80))
    return fast if fast.encode(probe).ids == tokenizer.tokenize_without_special_tokens(probe) else None


def _fast_tokenizer_of(tokenizer: Tokenizer) -> tokenizers.Tokenizer | None:
    if isinstance(tokenizer, GPT2BPETokenizer | HuggingFaceTokenizer):
        return tokenizers.Tokenizer.from_str(tokenizer.fast.to_str())
    if isinstance(tokenizer, GPTSentencePieceTokenizer):
        return _exact_fast_tokenizer(tokenizer)
    if isinstance(tokenizer, TikTokenizer):
        return converters.from_ranks(tokenizer.ranks, tokenizer.pattern, list(tokenizer.added_tokens))
    if isinstance(tokenizer, ByteTokenizer):
        pieces = [*BYTES_TO_UNICODE, tokenizer.piece(tokenizer.eod)]
        return converters.byte_level({piece: token for token, piece in enumerate(pieces)}, [])
    if isinstance(tokenizer, NullTokenizer):
        fast = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.vocab, unk_token="<unk>"))
        fast.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return fast
    why = "its prompts need bidirectional attention" if isinstance(tokenizer, GLMTokenizer) else "its ids are shifted"
    raise InputError(
        f"transformers has nothing like {type(tokenizer).__name__}: {why}. --no-tokenizer exports only the weights"
    )


def _later_template(tokenizer: Tokenizer) -> dict[str, Any]:
    """The chat template that is not in the tokenizer's own files, as a part of tokenizer_config.json."""
    template = tokenizer.imported.get(TOKENIZER_CONFIG_FILE, {}).get("chat_template")
    return {"chat_template": template} if template else {}


def _original_settings(tokenizer: Tokenizer, scratch: Path) -> dict[str, Any]:
    """Returns the tokenizer's original tokenizer_config.json, plus the special tokens that its class implies."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return {
            **tokenizer.imported.get(TOKENIZER_CONFIG_FILE, {}),
            **_named_special_tokens(tokenizer),
            "tokenizer_class": GENERIC_CLASS,
        }
    write_files(scratch, tokenizer.files)
    source = TokenizerFolder(scratch / TOKENIZER_FILE)
    settings = CLASSES.get(source.stated_class, {}) | source.settings | {"tokenizer_class": source.stated_class}
    return settings | _later_template(tokenizer)


def _export_settings(tokenizer: Tokenizer, fast: tokenizers.Tokenizer, original: dict[str, Any]) -> dict[str, Any]:
    """Returns the tokenizer_config.json to export.

    transformers adds every token that is named there as a special token, so a name is dropped if that would change ids.
    """
    added = fast.get_added_tokens_decoder()
    split_special = tokenizer.settings.get("split_special_tokens", not any(token.special for token in added.values()))
    split_special = split_special and not _later_template(tokenizer)
    known = {token.content for token in added.values()}

    def keeps_ids(token: Any) -> bool:
        text = content_of(token)
        return text in known or bool(text and split_special and fast.token_to_id(text) is not None)

    settings = dict.fromkeys(("bos_token", "unk_token", "pad_token")) | original
    if content_of(settings.get("eos_token")) != (end := tokenizer.piece(tokenizer.eod)):
        settings["eos_token"] = end
    for key, value in settings.items():
        if key.endswith("_token") and content_of(value):
            settings[key] = content_of(value) if keeps_ids(value) else None
        elif key.endswith("_special_tokens") and isinstance(value, list):
            settings[key] = [content_of(token) for token in value if keeps_ids(token)]
        elif key.endswith("_special_tokens") and isinstance(value, dict):
            settings[key] = {name: content_of(token) for name, token in value.items() if keeps_ids(token)}
    settings.pop("auto_map", None)  # it names code that is not exported
    return settings | {
        "add_bos_token": bool(tokenizer.prefix_and_suffix[0]),
        "add_eos_token": bool(tokenizer.prefix_and_suffix[1]),
        "added_tokens_decoder": _added_tokens_decoder(added),
        "split_special_tokens": split_special,
    }


def _class_keeps_ids(folder: Path, name: str, tokenizer: Tokenizer, split_special: bool) -> bool:
    """Whether the tokenizer class `name`, which has its own rules, gives the ids of the folder's tokenizer.json."""
    if not class_applies(name, read_tokenizer_json(folder / TOKENIZER_FILE)):
        return False
    unchanged = HuggingFaceTokenizer(folder, eod=tokenizer.eod, split_special_tokens=split_special)
    return HuggingFaceTokenizer(folder).fingerprint == unchanged.fingerprint


def export_files(tokenizer: Tokenizer, forced_class: str | None = None) -> Files:
    """Returns the files to export, or no files if `forced_class` would give different ids."""
    chats = bool(_later_template(tokenizer))
    if (fast := _fast_tokenizer_of(tokenizer)) is None:
        assert isinstance(tokenizer, GPTSentencePieceTokenizer)
        settings = {**tokenizer.imported.get(TOKENIZER_CONFIG_FILE, {}), **_sentencepiece_settings(tokenizer, chats)}
        return {} if forced_class else tokenizer.files | {TOKENIZER_CONFIG_FILE: _json(settings)}
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.add_special_tokens):
        set_post_processor(fast, *tokenizer.prefix_and_suffix)
    if chats and not isinstance(tokenizer, HuggingFaceTokenizer):
        fast.add_tokens(list(_chat_tokens(tokenizer).values()))
    own = {name: text for name, text in tokenizer.files.items() if not (chats and name.endswith(".jinja"))}
    with TemporaryDirectory() as scratch:
        settings = _export_settings(tokenizer, fast, _original_settings(tokenizer, Path(scratch)))
        name = forced_class or settings["tokenizer_class"]
        files = own | {
            TOKENIZER_FILE: fast.to_str().encode(),
            TOKENIZER_CONFIG_FILE: _json(settings | {"tokenizer_class": name}),
        }
        if name == GENERIC_CLASS:
            return files
        write_files(Path(scratch), files)
        if settings["eos_token"] and _class_keeps_ids(Path(scratch), name, tokenizer, settings["split_special_tokens"]):
            return files
    return {} if forced_class else files | {TOKENIZER_CONFIG_FILE: _json(settings | {"tokenizer_class": GENERIC_CLASS})}
