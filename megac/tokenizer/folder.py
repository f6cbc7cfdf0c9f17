"""Builds a Hugging Face folder's tokenizer as AutoTokenizer of transformers 5 does.

tokenizer.json alone does not define it: the tokenizer class, tokenizer_config.json and older files override parts.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megac.core.textfiles import parse_json, read_json_object, read_text
from megac.errors import InputError
from megac.tokenizer import converters
from megac.tokenizer.base import TOKENIZER_CONFIG_FILE
from megac.tokenizer.sentencepiece import BPE, CONTROL, USER_DEFINED, ModelProto, read_model

TOKENIZER_FILE = "tokenizer.json"
SPECIAL_TOKENS_MAP_FILE, ADDED_TOKENS_FILE = "special_tokens_map.json", "added_tokens.json"
VOCAB_FILE, MERGES_FILE, SPM_FILE = "vocab.json", "merges.txt", "tokenizer.model"
CHAT_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
FILES = (
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_MAP_FILE,
    ADDED_TOKENS_FILE,
    VOCAB_FILE,
    MERGES_FILE,
    SPM_FILE,
    *CHAT_TEMPLATE_FILES,
)

GENERIC_CLASS = "PreTrainedTokenizerFast"
SPECIAL_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
UNSUPPORTED = ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "sp_model_kwargs", "gguf_file")
_END_OF_TEXT = "<|endoftext|>"
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The classes that take only the pieces and merges from the files, and their default special tokens.
CLASSES = {
    "GPT2Tokenizer": {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT},
    "GPTNeoXTokenizer": {
        "bos_token": _END_OF_TEXT,
        "eos_token": _END_OF_TEXT,
        "unk_token": _END_OF_TEXT,
        "pad_token": "<|padding|>",
    },
    "Qwen2Tokenizer": {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
    "LlamaTokenizer": _LLAMA_TOKENS,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
_CLASSES_OVER_PIECES = "LlamaTokenizer", "GemmaTokenizer"  # the others are byte-level
_CLASS_OF_MODEL_TYPE = {
    "gemma2": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "mamba2": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
}
# For these, transformers uses the generic class whatever tokenizer_class says, unless the folder has code of its own.
GENERIC_MODEL_TYPES = ("mistral", "mixtral", "glm4", "glm4_moe", "olmo2", "phi3")
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def content_of(token: Any) -> str | None:
    """The files give a token as a string, or as an object with `content` and flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def read_tokenizer_json(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        fast = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower type
        parse_json(text, path)
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    fast.no_truncation()
    fast.no_padding()
    return fast


def set_post_processor(fast: Tokenizer, before: list[int], after: list[int]) -> None:
    """Makes the tokenizer add these ids before and after every text."""

    def text(name: str) -> list[str]:
        return [*(f"token{token}" for token in before), name, *(f"token{token}" for token in after)]

    named = [{"id": f"token{n}", "ids": [n], "tokens": [fast.id_to_token(n)]} for n in {*before, *after}]
    fast.post_processor = processors.TemplateProcessing(text("$A"), text("$A") + text("$B"), named)


class TokenizerFolder:
    def __init__(self, tokenizer_file: Path) -> None:
        self.tokenizer_file, self.path = tokenizer_file, tokenizer_file.parent
        self.model, self.tokenizer_config = self._read_json("config.json"), self._read_json(TOKENIZER_CONFIG_FILE)
        self.settings = dict(self.tokenizer_config)
        self.special_tokens: dict[str, Any] = {}  # by key, such as eos_token; `build` sets them
        if "added_tokens_decoder" not in self.settings:  # which replaced the two older files
            self.settings |= self._read_json(SPECIAL_TOKENS_MAP_FILE)
        for key in UNSUPPORTED:
            if self.settings.get(key):
                raise InputError(f"{self.path / TOKENIZER_CONFIG_FILE}: {key} is not supported")

    def _read_json(self, name: str) -> dict[str, Any]:
        return read_json_object(self.path / name) if (self.path / name).exists() else {}

    def setting(self, key: str, kind: Any, default: Any) -> Any:
        if (value := self.settings.get(key)) is not None and not isinstance(value, kind):
            raise InputError(f"{self.path / TOKENIZER_CONFIG_FILE}: {key} is {value!r:.60}, which is of the wrong type")
        return default if value is None else value

    @property
    def _is_class_overridden(self) -> bool:
        return self.model.get("model_type") in GENERIC_MODEL_TYPES and "auto_map" not in self.tokenizer_config

    @property
    def stated_class(self) -> str:
        if self._is_class_overridden:
            return GENERIC_CLASS
        name = self.setting("tokenizer_class", str, "") or self.model.get("tokenizer_class")
        name = name or _CLASS_OF_MODEL_TYPE.get(str(self.model.get("model_type")), GENERIC_CLASS)
        name = str(name).removesuffix("Fast")
        return GENERIC_CLASS if name in ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend") else name

    @cached_property
    def _proto(self) -> ModelProto | None:
        if self.tokenizer_file.exists() or (self.path / VOCAB_FILE).exists():
            return None
        return ModelProto.parse(read_model(self.path / SPM_FILE)[1])

    def _from_files(self, name: str) -> Tokenizer:
        if self.tokenizer_file.exists():
            return read_tokenizer_json(self.tokenizer_file)
        if not self._proto:
            return converters.from_vocab_and_merges(self.path / VOCAB_FILE, self.path / MERGES_FILE)
        if name == "GemmaTokenizer":
            raise InputError(f"{self.path} has only {SPM_FILE}, and a GemmaTokenizer needs {TOKENIZER_FILE}")
        if name == "LlamaTokenizer" and self._proto.model_type == BPE:  # it ranks merges by id, not by score
            vocab = {piece.text: number for number, piece in enumerate(self._proto.pieces)}
            splits = ((text[:at], text[at:]) for text in vocab for at in range(1, len(text)))
            return Tokenizer(models.BPE(vocab, [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]))
        return converters.from_sentencepiece(self._proto, self.setting("legacy", bool, True))

    def build(self, name: str | None = None) -> Tokenizer:
        """Builds the fast tokenizer as the class of this name does; by default, the class that the folder states."""
        fast = self._from_files(name := name or self.stated_class)
        if uses_class := class_applies(name, fast):
            self._apply_class(fast, name)
        if getattr(fast.model, "dropout", None):
            raise InputError(f"{self.tokenizer_file} has BPE dropout, which gives random ids: set it to null")
        defaults = CLASSES[name] if uses_class else _LLAMA_TOKENS if self._proto else {}
        if (self.path / VOCAB_FILE).exists() and not self.tokenizer_file.exists():
            defaults = defaults or CLASSES["GPT2Tokenizer"]
        added = {token.content for token in self._added_tokens_by_id(fast, set()).values()}
        self.special_tokens = {
            role: text for role, text in defaults.items() if text in added or fast.token_to_id(text) is not None
        }
        self.special_tokens |= {key: value for key, value in self.settings.items() if key.endswith("_token")}
        self._add_tokens(fast)
        if not self.tokenizer_file.exists():
            set_post_processor(fast, self._added_id(fast, "bos"), self._added_id(fast, "eos"))
        elif uses_class and name == "GPTNeoXTokenizer":
            set_post_processor(fast, [], [])
        return Tokenizer.from_str(fast.to_str())  # which normalizes the added tokens anew

    def explicit_config(self) -> dict[str, Any]:
        """After `build`: tokenizer_config.json, with what was implied by config.json or tokenizer.model."""
        implied = {
            role: text for role, text in self.special_tokens.items() if self._proto and role not in self.settings
        }
        name = (not self._is_class_overridden and self.tokenizer_config.get("tokenizer_class")) or self.stated_class
        return implied | self.tokenizer_config | {"tokenizer_class": name}

    def _added_id(self, fast: Tokenizer, role: str) -> list[int]:
        text = content_of(self.special_tokens.get(f"{role}_token"))
        token = fast.token_to_id(text) if text and self.setting(f"add_{role}_token", bool, False) else None
        return [] if token is None else [token]

    def _apply_class(self, fast: Tokenizer, name: str) -> None:
        model, is_llama = fast.model, name == "LlamaTokenizer"
        model.dropout = model.unk_token = model.continuing_subword_prefix = model.end_of_word_suffix = None
        model.fuse_unk = model.byte_fallback = name in _CLASSES_OVER_PIECES
        model.ignore_merges = False
        if name == "GemmaTokenizer":
            model.unk_token = content_of(self.settings.get("unk_token", CLASSES[name]["unk_token"]))
            fast.normalizer = normalizers.Replace(" ", converters.SPACE)
            fast.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
            fast.decoder = converters.space_decoder(False)
            return
        adds_space = self.setting("add_prefix_space", bool, is_llama)
        fast.normalizer = normalizers.Sequence([normalizers.NFC()] * (name in ("GPTNeoXTokenizer", "Qwen2Tokenizer")))
        fast.decoder = converters.space_decoder(adds_space) if is_llama else decoders.ByteLevel()
        if is_llama:
            scheme = "never" if not adds_space else "always" if self.setting("legacy", bool, False) else "first"
            fast.pre_tokenizer = pre_tokenizers.Metaspace(converters.SPACE, scheme, split=False)
        elif name == "Qwen2Tokenizer":
            words = pre_tokenizers.Split(Regex(_QWEN_PATTERN), "isolated")
            fast.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(adds_space, use_regex=False)])
        else:
            fast.pre_tokenizer = pre_tokenizers.ByteLevel(adds_space)

    def _added_token(self, token: Any, **flags: bool) -> AddedToken:
        given = {flag: token[flag] for flag in ADDED_TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
        if not (content := content_of(token)) or not all(isinstance(value, bool) for value in given.values()):
            raise InputError(f"{self.path}: {token!r:.100} is not an added token")
        return AddedToken(content, **given | flags)

    def _special_tokens(self) -> list[Any]:
        """The special tokens, in the order in which new ones get their ids."""
        extra = self.setting("extra_special_tokens", list | dict, [])
        extra = extra or self.setting("additional_special_tokens", list, [])
        named = dict.fromkeys(SPECIAL_TOKEN_KEYS) | self.special_tokens | (extra if isinstance(extra, dict) else {})
        return [*filter(content_of, named.values()), *(extra if isinstance(extra, list) else [])]

    def _added_tokens_by_id(self, fast: Tokenizer, special: set[str | None]) -> dict[int, AddedToken]:
        if "added_tokens_decoder" in self.settings:
            found = [
                (n, self._added_token(token)) for n, token in self.setting("added_tokens_decoder", dict, {}).items()
            ]
        else:
            listed = self._read_json(ADDED_TOKENS_FILE).items()
            found = [
                (n, self._added_token(text, special=text in special, normalized=text not in special))
                for text, n in listed
            ]
            found += fast.get_added_tokens_decoder().items()
        if invalid := [number for number, _ in found if not str(number).isdecimal()]:
            raise InputError(f"{self.path}: an added token has the id {invalid[0]!r:.40}")
        return {int(number): token for number, token in found}

    def _add_tokens(self, fast: Tokenizer) -> None:
        special = self._special_tokens()
        numbered = sorted(self._added_tokens_by_id(fast, set(map(content_of, special))).items())
        known = {repr(token) for token in fast.get_added_tokens_decoder().values()}
        roles = set(map(content_of, self.special_tokens.values()))
        tokens = [token for _, token in numbered if repr(token) not in known]
        for token in tokens:
            token.special |= token.content in roles
        fast.add_tokens(tokens)
        for number, token in numbered:
            if (found := fast.token_to_id(token.content)) != number:
                raise InputError(f"{self.path} gives {token.content!r:.60} the id {number}, but its place is {found}")
        tokens = [self._added_token(token, special=True) for token in special]
        if self._proto:
            kinds = (CONTROL, USER_DEFINED) if self.stated_class == "LlamaTokenizer" else (CONTROL,)
            pieces = (piece for piece in self._proto.pieces if piece.kind in kinds)
            tokens += [AddedToken(piece.text, normalized=False, special=piece.kind == CONTROL) for piece in pieces]
        added = {token.content for token in fast.get_added_tokens_decoder().values()}
        fast.add_tokens([token for token in tokens if token.content not in added])


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """The contents of all the tokenizer's files that are there."""
    paths = [path for pattern in FILES for path in sorted(folder.glob(pattern))]
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.name == SPM_FILE else read_text(path).encode()
        for path in paths
    }


def class_applies(name: str, fast: Tokenizer) -> bool:
    """Whether `name` is one of CLASSES, which have rules of their own, and those rules fit this vocabulary."""
    if name not in CLASSES or not isinstance(fast.model, models.BPE):
        return False
    probe = Tokenizer(models.BPE())  # serializes the pre-tokenizer without the vocabulary
    if fast.pre_tokenizer is not None:
        probe.pre_tokenizer = fast.pre_tokenizer
    is_byte_level = '"ByteLevel"' in probe.to_str()
    return is_byte_level != (name in _CLASSES_OVER_PIECES)
