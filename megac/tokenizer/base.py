"""The Tokenizer interface and its fingerprint, and the two tokenizers without files."""

import hashlib
import json
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from megac.core.files import write_files
from megac.core.textfiles import FilePath
from megac.core.typed_json import convert
from megac.errors import InputError
from megac.tokenizer.chat import Chat, ChatTemplate, any_of
from megac.tokenizer.chunks import CHUNK_LENGTH, encode_in_chunks

GENERATION_CONFIG_FILE, TOKENIZER_CONFIG_FILE = "generation_config.json", "tokenizer_config.json"

IdsAndOffsets: TypeAlias = tuple[list[int], list[tuple[int, int]]]  # each token's range of characters


def _bytes_to_unicode() -> str:
    others = map(chr, count(256))
    return "".join(chr(byte) if byte != 32 and chr(byte).isprintable() else next(others) for byte in range(256))


# Byte-level BPE writes a printable byte as itself, and the others, in order, as characters from U+0100.
BYTES_TO_UNICODE = _bytes_to_unicode()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=bytes.hex).encode()).hexdigest()[:12]


class Fingerprint(NamedTuple):
    """Tells tokenizers apart. Checkpoints and datasets store it as a string, so its computation must not change."""

    library: str  # rules can be compared only within one library
    size: int
    vocab: str  # a digest of what each id stands for
    rules: str  # a digest of how plain text is split into pieces
    special: str  # a digest of the special tokens, and where they are put

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([a-z]+)-(\d{1,10})-(\w{12})-(\w{12})-(\w{12})", text)):
            raise InputError(f"{text!r:.80} is not a tokenizer's fingerprint")
        return cls(match[1], int(match[2]), match[3], match[4], match[5])


class AddedToken(NamedTuple):
    id: int
    is_special: bool = True


def templates_by_name(stated: Any) -> dict[str, str]:
    """Reads the chat_template of a tokenizer_config.json: a template, or a list of named ones."""
    if stated is None or isinstance(stated, str):
        return {"default": stated} if stated else {}
    listed = convert(stated, list[dict[Literal["name", "template"], str]], f"{TOKENIZER_CONFIG_FILE}: chat_template")
    return {each.get("name", ""): each.get("template", "") for each in listed}


def required_flag(args: Namespace, name: str) -> Any:
    if (value := getattr(args, name, None)) is None:
        raise InputError(f"--tokenizer-type {args.tokenizer_type} needs --{name.replace('_', '-')}")
    return value


class Tokenizer:
    """A subclass passes its own arguments to this constructor, so that `load_tokenizer` can call it again: `settings`
    as they are, and for each path in `paths` a name within the saved folder. It keeps the contents of its files in
    `files`, so saving does not need the originals."""

    vocab_size: int  # the largest id + 1
    eod: int
    pad: int | None = None  # None if the pad token is also another special token
    # The settings of an imported model that are not its architecture, by the name of their file. They are kept here
    # because the tokenizer passes from each checkpoint to the next, and so to generation and to an export.
    # A chat template that was set later is here too, under tokenizer_config.json.
    imported: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    _library = "custom"  # the first part of the fingerprint
    _is_bpe = False

    def __init__(self, paths: dict[str, str] | None = None, **settings: Any) -> None:
        self.paths, self.settings = paths or {}, settings
        self.files: dict[str, bytes] = {}

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls()

    def tokenize(self, text: str) -> list[int]:
        raise NotImplementedError

    @property
    def has_text(self) -> bool:
        """Whether the ids are known to stand for text."""
        return self._library not in ("custom", "null", "iceids")

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a generated text: `eod`, and any others that an imported model names."""
        named = self.imported.get(GENERATION_CONFIG_FILE, {}).get("eos_token_id")
        ids = [self.eod, *(named if isinstance(named, list) else [named])]
        return list(dict.fromkeys(token for token in ids if type(token) is int and 0 <= token < self.vocab_size))

    @cached_property
    def prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """The special tokens that `tokenize` adds before and after every text, such as BOS."""
        if not (both := self.tokenize("")):
            return [], []
        ids = self.tokenize("0")
        before = next(count for count in range(len(both), -1, -1) if ids[:count] == both[:count])
        return both[:before], both[before:]

    def tokenize_without_special_tokens(self, text: str) -> list[int]:
        ids, (before, after) = self.tokenize(text), self.prefix_and_suffix
        return ids[len(before) : len(ids) - len(after)]

    def tokenize_in_chunks(self, text: str) -> Iterator[list[int]]:
        """Yields the ids of `tokenize` chunk by chunk, in memory that does not grow with the text."""
        if len(text) <= CHUNK_LENGTH:
            yield self.tokenize(text)
            return
        yield list(self.prefix_and_suffix[0])
        yield from encode_in_chunks(self.tokenize_without_special_tokens, text, self._is_bpe)
        yield list(self.prefix_and_suffix[1])

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        """The tokens that a chat template can write by their text."""
        return {self.piece(self.eod): AddedToken(self.eod)}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The text of bos_token, eos_token and their like, which a chat template gets as variables."""
        return {"eos_token": self.piece(self.eod)}

    def _plain_with_offsets(self, text: str) -> IdsAndOffsets:
        """Neither recognizes nor adds a special token."""
        raise InputError(f"{type(self).__name__} cannot tokenize conversations")

    def tokenize_with_offsets(self, text: str, plain: Sequence[int] = ()) -> IdsAndOffsets:
        """Recognizes `added_tokens`, except one whose first character ends at a position in `plain`, and adds none."""
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        start, escaped = 0, set(plain)
        found = (match for match in any_of(self.added_tokens).finditer(text) if match.start() + 1 not in escaped)
        for match in (*found, None):
            run, ranges = self._plain_with_offsets(text[start : match.start() if match else None])
            ids += run
            offsets += [(start + first, start + last) for first, last in ranges]
            if match:
                ids.append(self.added_tokens[match[0]].id)
                offsets.append(match.span())
                start = match.end()
        return ids, offsets

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. Most tokenizers have only "default", or none."""
        return templates_by_name(self.imported.get(TOKENIZER_CONFIG_FILE, {}).get("chat_template"))

    def set_chat_template(self, template: str) -> None:
        """Replaces the chat templates, in the checkpoints and exports that follow too."""
        settings = {**self.imported.get(TOKENIZER_CONFIG_FILE, {}), "chat_template": template}
        self.imported = {**self.imported, TOKENIZER_CONFIG_FILE: settings}

    def chat_template(self, has_tools: bool = False) -> ChatTemplate:
        """Raises InputError if the tokenizer has no template, or cannot use one."""
        self.tokenize_with_offsets("")
        templates = self.chat_templates
        if not (source := (has_tools and templates.get("tool_use")) or templates.get("default")):
            raise InputError(
                f"the tokenizer has no {'default ' * bool(templates)}chat template: "
                "give --chat-template a Jinja file, or the word basic"
            )
        known = vars(self).setdefault("_chat_templates", {})
        return known.get(source) or known.setdefault(source, ChatTemplate(self, source))

    @property
    def chat_end_tokens(self) -> list[int]:
        """The ids that end the assistant's turn: the one that the template closes it with, and `end_tokens`."""
        closing = [self.added_tokens[text].id for text in self.chat_template().closing_tokens[:1]]
        return list(dict.fromkeys(closing + self.end_tokens))

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        with_mask: bool = False,
    ) -> Chat:
        """Returns the conversation's text and ids, and `with_mask`, which ids are the assistant's turns and their end
        tokens. `variables` are the template's own, such as enable_thinking.

        A special token's text inside a message is plain text, so use these ids and not those of the text.
        """
        template, given = self.chat_template(tools is not None), {**(variables or {}), "tools": tools}
        return template.apply(messages, given, add_generation_prompt=add_generation_prompt, with_mask=with_mask)

    def detokenize(self, ids: Iterable[int]) -> str:
        """Returns valid text for any ids of the vocabulary: a broken character becomes U+FFFD."""
        raise NotImplementedError

    def piece(self, token: int) -> str:
        """The vocabulary's entry for an id."""
        raise NotImplementedError

    @cached_property
    def inv_vocab(self) -> dict[int, str]:
        return {token: self.piece(token) for token in range(self.vocab_size)}

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {piece: token for token, piece in self.inv_vocab.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, however their files were saved. It is not a path's or a
        file's hash: layout, comments, a chat template and the decoder make no difference."""
        size = self.vocab_size
        parts = self._pieces(size), self._rules(size), [self.eod, self._special()]
        return str(Fingerprint(self._library, size, *map(_digest, parts)))

    def extends(self, other: "Tokenizer | str") -> bool:
        """Whether this is `other`, a tokenizer or its fingerprint, with at most tokens added: each of its ids stands
        for the same piece here, and plain text is split by the same rules. Special tokens may be used differently.
        Between a SentencePiece model and a tokenizer.json, only the pieces can be compared."""
        theirs = Fingerprint.parse(other if isinstance(other, str) else other.fingerprint)
        if theirs.size > self.vocab_size or theirs.vocab != _digest(self._pieces(theirs.size)):
            return False
        return theirs.library != self._library or theirs.rules == _digest(self._rules(theirs.size))

    def _pieces(self, size: int) -> Any:
        return [self.piece(token) for token in range(size)]

    def _rules(self, size: int) -> Any:
        """What decides how plain text is split into the first `size` pieces."""
        return None

    def _special(self) -> Any:
        """The special tokens that are added to a text, and those that are recognized in it."""
        return None

    def save(self, folder: FilePath) -> dict[str, Any]:
        """Writes the tokenizer's files, and returns the JSON description that `load_tokenizer` takes."""
        write_files(Path(folder), self.files)
        description = {"type": type(self).__name__, "paths": self.paths, "settings": self.settings}
        return description | ({"imported": dict(self.imported)} if self.imported else {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size}, eod={self.eod})"


class ByteTokenizer(Tokenizer):
    """The bytes of UTF-8, and 256 to end a document."""

    vocab_size, eod = 257, 256
    _library = "bytes"

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def _plain_with_offsets(self, text: str) -> IdsAndOffsets:
        return self.tokenize(text), [(at, at + 1) for at, letter in enumerate(text) for _ in letter.encode()]

    def tokenize_in_chunks(self, text: str) -> Iterator[list[int]]:
        return (self.tokenize(text[start : start + CHUNK_LENGTH]) for start in range(0, len(text), CHUNK_LENGTH))

    def detokenize(self, ids: Iterable[int]) -> str:
        parts = (b"<|endoftext|>" if token == self.eod else bytes([token]) for token in map(int, ids))
        return b"".join(parts).decode(errors="replace")

    def piece(self, token: int) -> str:
        return f"<0x{token:02X}>" if 128 <= token < 256 else self.detokenize([token])

    def _pieces(self, size: int) -> Any:
        return [*BYTES_TO_UNICODE, self.piece(self.eod)][:size]  # as an export writes them


class NullTokenizer(Tokenizer):
    """Text that is already ids, written as integers. The last id ends a document."""

    _library = "null"

    def __init__(self, vocab_size: int, eod: int | None = None, pad: int = -1) -> None:
        super().__init__(None, vocab_size=vocab_size, eod=eod, **{"pad": pad} if pad != -1 else {})
        self.vocab_size, self.eod = vocab_size, vocab_size - 1 if eod is None else eod
        if not 0 < vocab_size < 2**31:
            raise InputError(f"--vocab-size is {vocab_size}, expected 1 to {2**31 - 1}")
        if not 0 <= self.eod < vocab_size:
            raise InputError(f"--null-tokenizer-eod-id is {eod}, expected 0 to {vocab_size - 1}")
        if not -1 <= pad < vocab_size:
            raise InputError(f"--null-tokenizer-pad-id is {pad}, expected -1 for none, or 0 to {vocab_size - 1}")
        self.pad = None if pad in (-1, self.eod) else pad

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        ids = getattr(args, "null_tokenizer_eod_id", None), getattr(args, "null_tokenizer_pad_id", -1)
        return cls(required_flag(args, "vocab_size"), *ids)

    def tokenize(self, text: str) -> list[int]:
        try:
            ids = list(map(int, text.split()))
        except ValueError as error:
            raise InputError(f"NullTokenizer takes integers separated by spaces ({error})") from None
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InputError(f"token id {token} is outside the vocabulary of {self.vocab_size} (--vocab-size)")
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def piece(self, token: int) -> str:
        return str(token)

    def _pieces(self, size: int) -> Any:
        return None
