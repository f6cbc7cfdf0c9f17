"""The tokenizer that lies beside a Hugging Face model. Both ways, AutoTokenizer gives the ids that megac does."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import tokenizers

from megac.errors import InputError
from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer, NullTokenizer, Tokenizer, converters
from megac.tokenizer.base import BYTES_TO_UNICODE
from megac.tokenizer.folder import (
    ADDED_TOKEN_FLAGS,
    CHAT_TEMPLATE_FILES,
    CLASSES,
    GENERIC_CLASS,
    SPM_FILE,
    TOKENIZER_CONFIG_FILE,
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

Files: TypeAlias = dict[str, bytes]

# For these model types transformers takes this class, whichever the folder states.
FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer"}
_SENTENCEPIECE = "SentencePieceBackend"  # the class that runs that library itself


def _json(record: dict[str, Any]) -> bytes:
    return (json.dumps(record, indent=2) + "\n").encode()


def _numbered(tokens: dict[int, tokenizers.AddedToken]) -> dict[str, Any]:
    marked = sorted(tokens.items())
    return {str(n): {key: getattr(token, key) for key in ("content", *ADDED_TOKEN_FLAGS)} for n, token in marked}


def _roles(tokenizer: Tokenizer) -> dict[str, Any]:
    bos = tokenizer.model.bos_id() if isinstance(tokenizer, GPTSentencePieceTokenizer) else -1
    ids = {"bos_token": bos, "eos_token": tokenizer.eod, "pad_token": -1 if tokenizer.pad is None else tokenizer.pad}
    return {role: tokenizer.piece(token) for role, token in ids.items() if token >= 0}


def _recognized(tokenizer: Tokenizer) -> dict[int, tokenizers.AddedToken]:
    """The special tokens that one of our SentencePiece types finds in a text."""
    names = tokenizer.special_ids if isinstance(tokenizer, SentencePieceTokenizer) else {}
    return {token: tokenizers.AddedToken(name, special=True) for name, token in names.items()}


def _sentencepiece_settings(tokenizer: GPTSentencePieceTokenizer) -> dict[str, Any]:
    return _roles(tokenizer) | {
        "tokenizer_class": _SENTENCEPIECE,
        "special_tokens_pattern": "bos" if tokenizer.prefix_and_suffix[0] else "none",
        "split_special_tokens": not _recognized(tokenizer),
        "added_tokens_decoder": _numbered(_recognized(tokenizer)),
        "legacy": True,
    }


def _read_sentencepiece(source: TokenizerFolder) -> Tokenizer:
    """A bare model, which is taken to be Llama's, or what `files_for` wrote."""
    for kind in (Llama2Tokenizer, GPTSentencePieceTokenizer, SentencePieceTokenizer):
        tokenizer = kind(source.path / SPM_FILE)
        if not source.settings or _sentencepiece_settings(tokenizer).items() <= source.settings.items():
            return tokenizer
    raise InputError(
        f"{source.path / TOKENIZER_CONFIG_FILE}: tokenizer_class {_SENTENCEPIECE} with these settings is not supported"
    )


def _templates(folder: Path) -> dict[str, Any]:
    """Chat templates that are files, as tokenizer_config.json would hold them."""
    texts = {name: text.decode() for name, text in read_tokenizer_files(folder).items() if name.endswith(".jinja")}
    listed = [
        {"name": "default" if name == CHAT_TEMPLATE_FILES[0] else Path(name).stem, "template": text}
        for name, text in texts.items()
    ]
    return (
        {"chat_template": texts[CHAT_TEMPLATE_FILES[0]] if list(texts) == [CHAT_TEMPLATE_FILES[0]] else listed}
        if texts
        else {}
    )


def read(folder: Path) -> Tokenizer | None:
    if not (found := [name for name in (TOKENIZER_FILE, VOCAB_FILE, SPM_FILE) if (folder / name).exists()]):
        return None
    source = TokenizerFolder(folder / TOKENIZER_FILE)
    is_bare = found == [SPM_FILE] and not source.settings and not (folder / "added_tokens.json").exists()
    if is_bare or source.stated_class == _SENTENCEPIECE:
        plain = _read_sentencepiece(source)
        plain.imported = {TOKENIZER_CONFIG_FILE: source.settings | _templates(folder)}
        return plain
    cure = f"to take its files as they are, pass --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"
    if source.stated_class not in (GENERIC_CLASS, *CLASSES):
        raise InputError(f"{folder}: tokenizer_class {source.stated_class!r:.80} is not supported; {cure}")
    tokenizer = HuggingFaceTokenizer(folder)
    forced = FORCED_CLASSES.get(str(source.model.get("model_type")))
    if (
        forced not in (None, source.stated_class)
        and class_applies(forced, tokenizer.fast)
        and not files_for(tokenizer, forced)
    ):
        raise InputError(
            f"{folder}: transformers overrules its tokenizer_class with {forced}, which gives other ids. "
            f"Set tokenizer_class to that; or {cure}"
        )
    return tokenizer


def _exact_fast_tokenizer(tokenizer: GPTSentencePieceTokenizer) -> tokenizers.Tokenizer | None:
    """None where the two libraries differ: in normalizing combining marks, in Unigram's ties, and in special pieces."""
    proto = tokenizer.proto
    is_plain = proto.escape_whitespaces and not (proto.precompiled_charsmap or proto.treat_whitespace_as_suffix)
    if proto.model_type != BPE or not is_plain or any(each.kind in (USER_DEFINED, UNUSED) for each in proto.pieces):
        return None
    fast = converters.from_sentencepiece(proto)
    fast.add_tokens([token for _, token in sorted(_recognized(tokenizer).items())])
    # Pieces with equal scores, such as Llama's runs of spaces, may be merged in another order.
    texts = [piece.text for piece in proto.pieces]
    probe = "".join(texts) + " ".join(texts) + "a".join(" " * count for count in range(80))
    return fast if fast.encode(probe).ids == tokenizer.tokenize_without_special_tokens(probe) else None


def _fast_tokenizer_of(tokenizer: Tokenizer) -> tokenizers.Tokenizer | None:
    if isinstance(tokenizer, GPT2BPETokenizer | HuggingFaceTokenizer):
        return tokenizers.Tokenizer.from_str(tokenizer.fast.to_str())
    if isinstance(tokenizer, GPTSentencePieceTokenizer):
        return _exact_fast_tokenizer(tokenizer)
    if isinstance(tokenizer, ByteTokenizer):
        pieces = [*BYTES_TO_UNICODE, tokenizer.piece(tokenizer.eod)]
        return converters.byte_level({piece: token for token, piece in enumerate(pieces)}, [])
    if isinstance(tokenizer, NullTokenizer):
        fast = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.vocab, unk_token="<unk>"))
        fast.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return fast
    why = "its prompts are read in both directions" if isinstance(tokenizer, GLMTokenizer) else "its ids are shifted"
    raise InputError(
        f"transformers has nothing like {type(tokenizer).__name__}: {why}. --no-tokenizer exports only the weights"
    )


def _written(files: Files, folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _own_settings(tokenizer: Tokenizer, scratch: Path) -> dict[str, Any]:
    """Those that it came with, and the special tokens that their class implies."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return {
            **tokenizer.imported.get(TOKENIZER_CONFIG_FILE, {}),
            **_roles(tokenizer),
            "tokenizer_class": GENERIC_CLASS,
        }
    source = TokenizerFolder(_written(tokenizer.files, scratch) / TOKENIZER_FILE)
    return CLASSES.get(source.stated_class, {}) | source.settings | {"tokenizer_class": source.stated_class}


def _settings_for(tokenizer: Tokenizer, fast: tokenizers.Tokenizer, own: dict[str, Any]) -> dict[str, Any]:
    """transformers makes a special token of each one that is named, so only those are named that it leaves alone."""
    added = fast.get_added_tokens_decoder()
    splits = tokenizer.settings.get("split_special_tokens", not any(token.special for token in added.values()))
    known = {token.content for token in added.values()}

    def is_harmless(token: Any) -> bool:
        text = content_of(token)
        return text in known or bool(text and splits and fast.token_to_id(text) is not None)

    settings = dict.fromkeys(("bos_token", "unk_token", "pad_token")) | own
    if content_of(settings.get("eos_token")) != (end := tokenizer.piece(tokenizer.eod)):
        settings["eos_token"] = end
    for key, value in settings.items():
        if key.endswith("_token") and content_of(value):
            settings[key] = content_of(value) if is_harmless(value) else None
        elif key.endswith("_special_tokens") and isinstance(value, list):
            settings[key] = [content_of(token) for token in value if is_harmless(token)]
        elif key.endswith("_special_tokens") and isinstance(value, dict):
            settings[key] = {role: content_of(token) for role, token in value.items() if is_harmless(token)}
    settings.pop("auto_map", None)  # the code that it names is not kept
    ends = {
        "add_bos_token": bool(tokenizer.prefix_and_suffix[0]),
        "add_eos_token": bool(tokenizer.prefix_and_suffix[1]),
    }
    return settings | ends | {"added_tokens_decoder": _numbered(added), "split_special_tokens": splits}


def _is_read_alike(folder: Path, name: str, tokenizer: Tokenizer, splits: bool) -> bool:
    """Whether that class, which makes its own rules, gives the ids of the folder's tokenizer.json."""
    if not class_applies(name, read_tokenizer_json(folder / TOKENIZER_FILE)):
        return False
    as_it_is = HuggingFaceTokenizer(folder, eod=tokenizer.eod, split_special_tokens=splits)
    return HuggingFaceTokenizer(folder).fingerprint == as_it_is.fingerprint


def files_for(tokenizer: Tokenizer, forced_class: str | None = None) -> Files:
    """The files of an export. None at all if the forced class would give other ids."""
    if (fast := _fast_tokenizer_of(tokenizer)) is None:
        assert isinstance(tokenizer, GPTSentencePieceTokenizer)
        settings = {**tokenizer.imported.get(TOKENIZER_CONFIG_FILE, {}), **_sentencepiece_settings(tokenizer)}
        return {} if forced_class else tokenizer.files | {TOKENIZER_CONFIG_FILE: _json(settings)}
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.add_special_tokens):
        set_post_processor(fast, *tokenizer.prefix_and_suffix)
    with TemporaryDirectory() as scratch:
        settings = _settings_for(tokenizer, fast, _own_settings(tokenizer, Path(scratch)))
        name = forced_class or settings["tokenizer_class"]
        files = tokenizer.files | {
            TOKENIZER_FILE: fast.to_str().encode(),
            TOKENIZER_CONFIG_FILE: _json(settings | {"tokenizer_class": name}),
        }
        if name == GENERIC_CLASS:
            return files
        if settings["eos_token"] and _is_read_alike(
            _written(files, Path(scratch)), name, tokenizer, settings["split_special_tokens"]
        ):
            return files
    return {} if forced_class else files | {TOKENIZER_CONFIG_FILE: _json(settings | {"tokenizer_class": GENERIC_CLASS})}
