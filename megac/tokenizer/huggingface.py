"""GPT2BPETokenizer and HuggingFaceTokenizer, which run on Hugging Face's `tokenizers` library."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Self

import tokenizers

from megac.core import hub
from megac.core.textfiles import FilePath, parse_json, read_text
from megac.errors import InputError
from megac.tokenizer import converters
from megac.tokenizer.base import (
    BYTES_TO_UNICODE,
    AddedToken,
    IdsAndOffsets,
    Tokenizer,
    required_flag,
    templates_by_name,
)
from megac.tokenizer.folder import (
    CHAT_TEMPLATE_FILES,
    CLASSES,
    FILES,
    SPECIAL_TOKENS_MAP_FILE,
    SPM_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
    TokenizerFolder,
    content_of,
    read_tokenizer_files,
    read_tokenizer_json,
)

_RUN_START = "\ufdd0\ufdd1\ufdd2"  # noncharacters


def _canonical(part: Any) -> Any:
    """Drops the options that are off from a part of tokenizer.json. Library versions write those differently."""
    if isinstance(part, list):
        return [_canonical(each) for each in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Sequence":
        steps = _canonical(next(value for key, value in part.items() if key != "type"))
        return steps[0] if len(steps) == 1 else steps
    return {key: kept for key, value in part.items() if key != "trim_offsets" and (kept := _canonical(value))}


def _encode(fast: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
    try:
        return fast.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:  # the library raises no narrower type, as for a word without an id
        raise InputError(f"the tokenizer cannot take this text: {error}") from None


class _FastTokenizer(Tokenizer):
    _library = "hf"
    add_special_tokens = False

    def _set_fast(self, fast: tokenizers.Tokenizer) -> None:
        self.fast, self._is_bpe = fast, isinstance(fast.model, tokenizers.models.BPE)
        self.vocab_size = max(fast.get_vocab().values(), default=-1) + 1

    def tokenize(self, text: str) -> list[int]:
        return _encode(self.fast, text, self.add_special_tokens).ids

    @cached_property
    def prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """Post-processes a placeholder id, since there is no text that every vocabulary can encode."""
        placeholder = self.fast.encode("", add_special_tokens=False)
        placeholder.pad(1, pad_id=self.vocab_size)
        ids = self.fast.post_process(placeholder, add_special_tokens=self.add_special_tokens).ids
        return ids[: ids.index(self.vocab_size)], ids[ids.index(self.vocab_size) + 1 :]

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.fast.decode(self._replace_invalid_bytes(list(map(int, ids))), skip_special_tokens=False)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The byte of each of SentencePiece's byte-fallback tokens, if the vocabulary has all 256."""
        tokens = (self.fast.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        found = {token: byte for byte, token in enumerate(tokens) if token is not None}
        return found if len(found) == 256 else {}

    def _replace_invalid_bytes(self, ids: list[int]) -> list[int]:
        """Replaces only the invalid bytes with U+FFFD. The library would replace a whole run of byte tokens."""
        if self._byte_tokens.keys().isdisjoint(ids):
            return ids
        valid: list[int] = []
        tokens = list(self._byte_tokens)
        for is_bytes, run in groupby(ids, self._byte_tokens.__contains__):
            if is_bytes:
                text = bytes(map(self._byte_tokens.__getitem__, run)).decode(errors="replace")
                run = map(tokens.__getitem__, text.encode())
            valid += run
        return valid

    def piece(self, token: int) -> str:
        return self.fast.id_to_token(token) or f"<unused{token}>"

    def _rules(self, size: int) -> Any:
        record = json.loads(self.fast.to_str())
        model = record["model"]
        vocab, merges = model.pop("vocab"), model.pop("merges", [])
        if isinstance(vocab, list):  # Unigram's pieces, with scores
            table = [round(score, 6) for _, score in vocab[:size]]
        else:
            table = [pair for pair in merges if vocab.get("".join(pair), 0) < size]
        return table, _canonical({key: record[key] for key in ("model", "normalizer", "pre_tokenizer")})

    def _special(self) -> Any:
        added = sorted(self.fast.get_added_tokens_decoder().items())
        flags = [(n, token.single_word, token.lstrip, token.rstrip, token.normalized) for n, token in added]
        if self.fast.encode_special_tokens:  # then they are not recognized
            flags = [each for each, (_, token) in zip(flags, added, strict=True) if not token.special]
        return flags, self.prefix_and_suffix


class GPT2BPETokenizer(_FastTokenizer):
    """Byte-level BPE. In a text, `<|endoftext|>` is ordinary characters."""

    def __init__(self, vocab_file: FilePath, merge_file: FilePath) -> None:
        super().__init__({"vocab_file": "vocab.json", "merge_file": "merges.txt"})
        self._set_fast(converters.from_vocab_and_merges(vocab_file, merge_file, required_token="<|endoftext|>"))
        self.eod = self.fast.get_vocab()["<|endoftext|>"]
        self.files = {"vocab.json": read_text(vocab_file).encode(), "merges.txt": read_text(merge_file).encode()}
        self._has_every_byte = None not in map(self.fast.token_to_id, BYTES_TO_UNICODE)

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls(required_flag(args, "vocab_file"), required_flag(args, "merge_file"))

    def tokenize(self, text: str) -> list[int]:
        ids = super().tokenize(text)
        if not self._has_every_byte and self.detokenize(ids) != text:  # the library drops unknown bytes
            raise InputError("the text has a byte for which --vocab-file has no entry")
        return ids

    def _plain_with_offsets(self, text: str) -> IdsAndOffsets:
        encoded = _encode(self.fast, text)
        return encoded.ids if self._has_every_byte else self.tokenize(text), encoded.offsets


def _read_special_tokens(files: dict[str, bytes], beside: Path) -> dict[str, Any]:
    """The special tokens that special_tokens_map.json or tokenizer_config.json names."""
    records = (
        parse_json(files[name].decode(), beside.with_name(name))
        for name in (SPECIAL_TOKENS_MAP_FILE, TOKENIZER_CONFIG_FILE)
        if name in files
    )
    return {role: token for record in records for role, token in record.items() if token is not None}


def _local_folder(name: str) -> FilePath:
    """Downloads a tokenizer's files, and no weights, if `name` is on the Hub. They stay in the Hub's cache."""
    if not hub.is_hub_name(name):
        return name
    with hub.downloading(name, "a tokenizer"):
        return hub.download(name, ["config.json", *FILES], last=[TOKENIZER_FILE, VOCAB_FILE, SPM_FILE])


class HuggingFaceTokenizer(_FastTokenizer):
    """A folder's tokenizer, with the ids that transformers gives.

    `save` folds all settings into tokenizer.json, and a checkpoint then passes `eod` and `split_special_tokens`.
    Given `eod`, that file is taken as it is, so a checkpoint's ids never change.
    """

    def __init__(
        self,
        folder: FilePath,
        add_special_tokens: bool = True,
        eod: int | None = None,
        split_special_tokens: bool = False,
        *,
        special_tokens: Sequence[str] = (),
    ) -> None:
        path = Path(folder) if Path(folder).is_file() else Path(folder, TOKENIZER_FILE)
        if not any(file.is_file() for file in (path, path.with_name(VOCAB_FILE), path.with_name(SPM_FILE))):
            raise InputError(
                f"{path} does not exist: --tokenizer-model takes a folder with a tokenizer, or its name on the Hub"
            )
        files = read_tokenizer_files(path.parent)
        self._source = files[TOKENIZER_FILE] = read_text(path).encode() if path.exists() else b""
        if eod is None:
            source = TokenizerFolder(path)
            (fast := source.build()).add_special_tokens(list(special_tokens))
            self._set_fast(fast)
            files |= {
                TOKENIZER_FILE: self.fast.to_str().encode(),
                TOKENIZER_CONFIG_FILE: json.dumps(source.explicit_config()).encode(),
            }
            eod = self._find_eod(source, _read_special_tokens(files, path))
            split_special_tokens = source.setting("split_special_tokens", bool, False)
        else:
            self._set_fast(read_tokenizer_json(path))
        self.fast.encode_special_tokens = split_special_tokens
        named = _read_special_tokens(files, path)
        pad, *others = (self._token_id(named.get(f"{role}_token")) for role in ("pad", "bos", "unk"))
        self.eod, self.pad, self.add_special_tokens = eod, None if pad in (eod, *others) else pad, add_special_tokens
        splitting = {"split_special_tokens": True} if split_special_tokens else {}
        super().__init__({"folder": "."}, add_special_tokens=add_special_tokens, eod=eod, **splitting)
        self.files = files

    def _token_id(self, token: Any) -> int | None:
        return self.fast.token_to_id(content) if (content := content_of(token)) else None

    def _find_eod(self, source: TokenizerFolder, named: dict[str, Any]) -> int:
        """GPT-2's folders name the token only in the model's configuration, or not at all."""
        of_model = source.model.get("eos_token_id")
        of_model = of_model[0] if isinstance(of_model, list) and of_model else of_model
        stated, older, default = (
            self._token_id(each.get("eos_token")) for each in (source.settings, named, source.special_tokens)
        )
        for token in (stated, older, of_model, default):
            if isinstance(token, int) and 0 <= token < self.vocab_size:
                return token
        raise InputError(f"{source.path}: no end-of-document token; set eos_token in tokenizer_config.json")

    def _json_file(self, name: str) -> dict[str, Any]:
        return parse_json(self.files.get(name, b"{}").decode(), name)

    @cached_property
    def _own_templates(self) -> dict[str, str]:
        names = {name: "default" if name == CHAT_TEMPLATE_FILES[0] else Path(name).stem for name in self.files}
        found = {names[name]: text.decode() for name, text in self.files.items() if name.endswith(".jinja")}
        return found or templates_by_name(self._json_file(TOKENIZER_CONFIG_FILE).get("chat_template"))

    @property
    def chat_templates(self) -> dict[str, str]:
        return super().chat_templates or self._own_templates

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        added = self.fast.get_added_tokens_decoder().items()
        return {token.content: AddedToken(number, token.special) for number, token in added}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        settings = self._json_file(TOKENIZER_CONFIG_FILE)
        if "added_tokens_decoder" not in settings:
            settings |= self._json_file(SPECIAL_TOKENS_MAP_FILE)
        extra = settings.get("extra_special_tokens")
        named = CLASSES.get(str(settings.get("tokenizer_class")).removesuffix("Fast"), {}) | settings
        named |= extra if isinstance(extra, dict) else {}
        texts = {key: content_of(token) for key, token in named.items() if key.endswith("_token")}
        return {"eos_token": self.piece(self.eod)} | {key: text for key, text in texts.items() if text}

    @cached_property
    def _with_added_tokens(self) -> tokenizers.Tokenizer:
        """A copy does not keep the setting that splits special tokens."""
        return tokenizers.Tokenizer.from_str(self.fast.to_str()) if self.fast.encode_special_tokens else self.fast

    @cached_property
    def _without_added_tokens(self) -> tokenizers.Tokenizer:
        """Its only added token stands in for the one before a run of text, which the start of a text differs from."""
        fast = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.fast.to_str()) | {"added_tokens": []}))
        fast.add_tokens([tokenizers.AddedToken(_RUN_START, normalized=False)])
        return fast

    def tokenize_with_offsets(self, text: str, plain: Sequence[int] = ()) -> IdsAndOffsets:
        """The library finds the added tokens, since they have flags. Runs with an escaped one are encoded again."""
        encoded = _encode(self._with_added_tokens, text)
        ids, offsets = encoded.ids, encoded.offsets
        if not plain:
            return ids, offsets
        added, marks = {token.id for token in self.added_tokens.values()}, set(plain)
        escaped = {
            at: not marks.isdisjoint(range(offsets[at][0] + 1, offsets[at][1] + 1))
            for at, token in enumerate(ids)
            if token in added
        }
        borders = [-1, *(at for at in escaped if not escaped[at]), len(ids)]
        for before, after in reversed(list(pairwise(borders))):
            if not escaped.keys().isdisjoint(range(before + 1, after)):
                start, lead = (offsets[before][1], _RUN_START) if before >= 0 else (0, "")
                run = text[start : offsets[after][0] if after < len(ids) else None].replace(_RUN_START, "\ufffd" * 3)
                again, shift = _encode(self._without_added_tokens, lead + run), start - len(lead)
                ids[before + 1 : after] = again.ids[bool(lead) :]
                offsets[before + 1 : after] = [(a + shift, b + shift) for a, b in again.offsets[bool(lead) :]]
        return ids, offsets

    def extends(self, other: Tokenizer | str) -> bool:
        """A checkpoint may hold this very tokenizer.json without its settings folded in."""
        return (not isinstance(other, str) and other.files.get(TOKENIZER_FILE) == self._source) or super().extends(
            other
        )

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        omits_special_tokens = getattr(args, "tokenizer_hf_no_include_special_tokens", False)
        folder, added = _local_folder(required_flag(args, "tokenizer_model")), getattr(args, "special_tokens", None)
        tokenizer = cls(folder, add_special_tokens=not omits_special_tokens, special_tokens=added or ())
        code = tokenizer._json_file(TOKENIZER_CONFIG_FILE).get("auto_map")
        if getattr(args, "trust_remote_code", False) and code and (isinstance(code, list) or "AutoTokenizer" in code):
            raise InputError(
                f"--trust-remote-code is refused: {args.tokenizer_model} has a tokenizer class of its own, and megac "
                "runs no downloaded code. Without the flag, its files alone decide the ids"
            )
        return tokenizer


class SFTTokenizer(HuggingFaceTokenizer):
    """Megatron's tokenizer for --sft. Its --sft-tokenizer-prompt-format becomes the chat template."""
