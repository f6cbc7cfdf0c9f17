"""A folder's tokenizer as AutoTokenizer of transformers 5 builds it: tokenizer.json is only a part of that."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megac.core.textfiles import parse_json, read_json_object, read_text
from megac.errors import InputError
from megac.tokenizer import engines
from megac.tokenizer.model_proto import BPE, CONTROL, USER_DEFINED, ModelProto
from megac.tokenizer.sentencepiece import read_model

ENGINE, SETTINGS, NAMED, ADDED = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
VOCAB, MERGES, PIECES = "vocab.json", "merges.txt", "tokenizer.model"
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
FILES = (ENGINE, SETTINGS, NAMED, ADDED, VOCAB, MERGES, PIECES, *TEMPLATES)

GENERIC = "PreTrainedTokenizerFast"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
MARKS = ("single_word", "lstrip", "rstrip", "normalized", "special")
UNSUPPORTED = ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "sp_model_kwargs", "gguf_file")
_END = "<|endoftext|>"
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The classes that take only the pieces and merges from the files, and their default special tokens.
CLASSES = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "LlamaTokenizer": _LLAMA,
}
_OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    "mamba2": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def content_of(token: Any) -> str | None:
    """A token is named by a string, or by an object with its marks."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def read_engine(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        engine = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower type
        parse_json(text, path)
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    engine.no_truncation()
    engine.no_padding()
    return engine


def put_around(engine: Tokenizer, before: list[int], after: list[int]) -> None:
    def text(name: str) -> list[str]:
        return [*(f"token{token}" for token in before), name, *(f"token{token}" for token in after)]

    named = [{"id": f"token{n}", "ids": [n], "tokens": [engine.id_to_token(n)]} for n in {*before, *after}]
    engine.post_processor = processors.TemplateProcessing(text("$A"), text("$A") + text("$B"), named)


class Folder:
    def __init__(self, engine_file: Path) -> None:
        self.engine_file, self.path = engine_file, engine_file.parent
        self.model, self.stated = self._record("config.json"), self._record(SETTINGS)
        self.settings = dict(self.stated)
        self.named: dict[str, Any] = {}  # each role's token, once the engine is built
        if "added_tokens_decoder" not in self.settings:  # which replaced the two older files
            self.settings |= self._record(NAMED)
        for key in UNSUPPORTED:
            if self.settings.get(key):
                raise InputError(f"{self.path / SETTINGS}: {key} is not supported")

    def _record(self, name: str) -> dict[str, Any]:
        return read_json_object(self.path / name) if (self.path / name).exists() else {}

    def setting(self, key: str, kind: Any, default: Any) -> Any:
        if (value := self.settings.get(key)) is not None and not isinstance(value, kind):
            raise InputError(f"{self.path / SETTINGS}: {key} is {value!r:.60}, which is of the wrong type")
        return default if value is None else value

    @property
    def stated_class(self) -> str:
        name = self.setting("tokenizer_class", str, "") or self.model.get("tokenizer_class")
        name = str(name or _OF_MODEL.get(str(self.model.get("model_type")), GENERIC)).removesuffix("Fast")
        return GENERIC if name in ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend") else name

    @cached_property
    def _proto(self) -> ModelProto | None:
        if self.engine_file.exists() or (self.path / VOCAB).exists():
            return None
        return ModelProto.parse(read_model(self.path / PIECES)[1])

    def _plain(self, name: str) -> Tokenizer:
        if self.engine_file.exists():
            return read_engine(self.engine_file)
        if not self._proto:
            return engines.from_vocab_and_merges(self.path / VOCAB, self.path / MERGES)
        if name == "LlamaTokenizer" and self._proto.model_type == BPE:  # it ranks merges by id, not by score
            vocab = {piece.text: number for number, piece in enumerate(self._proto.pieces)}
            splits = ((text[:at], text[at:]) for text in vocab for at in range(1, len(text)))
            return Tokenizer(models.BPE(vocab, [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]))
        return engines.from_sentencepiece(self._proto, self.setting("legacy", bool, True))

    def engine(self, name: str | None = None) -> Tokenizer:
        """As the named class, by default the stated one, builds it."""
        engine = self._plain(name := name or self.stated_class)
        if is_rebuilt := suits(name, engine):
            self._rebuild(engine, name)
        if getattr(engine.model, "dropout", None):
            raise InputError(f"{self.engine_file} has BPE dropout, which gives random ids: set it to null")
        defaults = CLASSES[name] if is_rebuilt else _LLAMA if self._proto else {}
        if (self.path / VOCAB).exists() and not self.engine_file.exists():
            defaults = defaults or CLASSES["GPT2Tokenizer"]
        self.named = {role: text for role, text in defaults.items() if engine.token_to_id(text) is not None}
        self.named |= {key: value for key, value in self.settings.items() if key.endswith("_token")}
        self._add_tokens(engine)
        if not self.engine_file.exists():
            put_around(engine, self._asked_for(engine, "bos"), self._asked_for(engine, "eos"))
        elif is_rebuilt and name == "GPTNeoXTokenizer":
            put_around(engine, [], [])
        return Tokenizer.from_str(engine.to_str())  # which normalizes the added tokens anew

    def spelled_out(self) -> dict[str, Any]:
        """tokenizer_config.json, with what it took from config.json or tokenizer.model. After `engine`."""
        implied = {role: text for role, text in self.named.items() if self._proto and role not in self.settings}
        return implied | self.stated | {"tokenizer_class": self.stated.get("tokenizer_class") or self.stated_class}

    def _asked_for(self, engine: Tokenizer, role: str) -> list[int]:
        text = content_of(self.named.get(f"{role}_token"))
        token = engine.token_to_id(text) if text and self.setting(f"add_{role}_token", bool, False) else None
        return [] if token is None else [token]

    def _rebuild(self, engine: Tokenizer, name: str) -> None:
        model, is_llama = engine.model, name == "LlamaTokenizer"
        model.dropout = model.unk_token = model.continuing_subword_prefix = model.end_of_word_suffix = None
        model.fuse_unk, model.byte_fallback, model.ignore_merges = is_llama, is_llama, False
        adds_space = self.setting("add_prefix_space", bool, is_llama)
        engine.normalizer = normalizers.Sequence([normalizers.NFC()] * (name in ("GPTNeoXTokenizer", "Qwen2Tokenizer")))
        engine.decoder = engines.space_decoder(adds_space) if is_llama else decoders.ByteLevel()
        if is_llama:
            scheme = "never" if not adds_space else "always" if self.setting("legacy", bool, False) else "first"
            engine.pre_tokenizer = pre_tokenizers.Metaspace(engines.SPACE, scheme, split=False)
        elif name == "Qwen2Tokenizer":
            words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
            engine.pre_tokenizer = pre_tokenizers.Sequence(
                [words, pre_tokenizers.ByteLevel(adds_space, use_regex=False)]
            )
        else:
            engine.pre_tokenizer = pre_tokenizers.ByteLevel(adds_space)

    def _token(self, token: Any, **marks: bool) -> AddedToken:
        given = {mark: token[mark] for mark in MARKS if mark in token} if isinstance(token, dict) else {}
        if not (content := content_of(token)) or not all(isinstance(value, bool) for value in given.values()):
            raise InputError(f"{self.path}: {token!r:.100} is not an added token")
        return AddedToken(content, **given | marks)

    def _special_tokens(self) -> list[Any]:
        """In the order in which new ones get their ids."""
        extra = self.setting("extra_special_tokens", list | dict, [])
        extra = extra or self.setting("additional_special_tokens", list, [])
        named = dict.fromkeys(ROLES) | self.named | (extra if isinstance(extra, dict) else {})
        return [*filter(content_of, named.values()), *(extra if isinstance(extra, list) else [])]

    def _numbered_tokens(self, engine: Tokenizer, special: set[str | None]) -> dict[int, AddedToken]:
        if "added_tokens_decoder" in self.settings:
            found = [(n, self._token(token)) for n, token in self.setting("added_tokens_decoder", dict, {}).items()]
        else:
            listed = self._record(ADDED).items()
            found = [
                (n, self._token(text, special=text in special, normalized=text not in special)) for text, n in listed
            ]
            found += engine.get_added_tokens_decoder().items()
        if odd := [number for number, _ in found if not str(number).isdecimal()]:
            raise InputError(f"{self.path}: an added token has the id {odd[0]!r:.40}")
        return {int(number): token for number, token in found}

    def _add_tokens(self, engine: Tokenizer) -> None:
        special = self._special_tokens()
        numbered = sorted(self._numbered_tokens(engine, set(map(content_of, special))).items())
        known = {repr(token) for token in engine.get_added_tokens_decoder().values()}
        roles = set(map(content_of, self.named.values()))
        tokens = [token for _, token in numbered if repr(token) not in known]
        for token in tokens:
            token.special |= token.content in roles
        engine.add_tokens(tokens)
        for number, token in numbered:
            if (found := engine.token_to_id(token.content)) != number:
                raise InputError(f"{self.path} gives {token.content!r:.60} the id {number}, but its place is {found}")
        tokens = [self._token(token, special=True) for token in special]
        if self._proto:
            kinds = (CONTROL, USER_DEFINED) if self.stated_class == "LlamaTokenizer" else (CONTROL,)
            own = (piece for piece in self._proto.pieces if piece.kind in kinds)
            tokens += [AddedToken(piece.text, normalized=False, special=piece.kind == CONTROL) for piece in own]
        added = {token.content for token in engine.get_added_tokens_decoder().values()}
        engine.add_tokens([token for token in tokens if token.content not in added])


def files_in(folder: Path) -> dict[str, bytes]:
    """The contents of all the tokenizer's files that are there."""
    paths = [path for pattern in FILES for path in sorted(folder.glob(pattern))]
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.name == PIECES else read_text(path).encode()
        for path in paths
    }


def suits(name: str, engine: Tokenizer) -> bool:
    """Whether this is one of the classes with rules of their own, and can make sense of these pieces."""
    if name not in CLASSES or not isinstance(engine.model, models.BPE):
        return False
    is_byte_level = engine.pre_tokenizer is not None and b'"ByteLevel"' in engine.pre_tokenizer.__getstate__()
    return is_byte_level != (name == "LlamaTokenizer")
