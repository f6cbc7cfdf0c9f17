"""TikTokenizer: byte-level BPE on the tiktoken library, from Megatron's JSON list of tokens."""

import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec

from megac.core.textfiles import FilePath, read_text
from megac.errors import InputError
from megac.tokenizer.base import BYTES_TO_UNICODE, AddedToken, IdsAndOffsets, Tokenizer, required_flag
from megac.tokenizer.chat import any_of

_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a space or a punctuation mark that joins the word after it
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s+(?!\S)|\s+"
# How a text is split before BPE. The second also splits camelCase.
PATTERNS = {
    "v1": _LEAD + r"+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|" + _SPACES,
    "v2": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|"
    + _SPACES,
}
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
DEFAULT_VOCAB_SIZE = 2**17


class _Entry(msgspec.Struct):
    rank: int
    token_bytes: bytes  # in base64


def _read_tokens(text: str, path: FilePath) -> list[bytes]:
    try:
        entries = msgspec.json.decode(text, type=list[_Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON list of tokens, each with its rank and token_bytes: {error}") from None
    tokens = [entry.token_bytes for entry in entries]
    if any(entry.rank != rank for rank, entry in enumerate(entries)):
        raise InputError(f"{path}: the ranks do not count up from 0")
    if tokens[:256] != [bytes([byte]) for byte in range(256)]:
        raise InputError(f"{path} does not start with the 256 single bytes")
    if len(set(tokens) - {b""}) < len(tokens):
        raise InputError(f"{path} has a token that is empty or listed twice")
    return tokens


def _special_tokens(named: Sequence[str], count: int) -> list[str]:
    if missing := [token for token in SPECIAL_TOKENS if token not in named]:
        raise InputError(f"with TikTokenizer, --tokenizer-special-tokens must include {' '.join(missing)}")
    if count < len(named):
        raise InputError(f"--tiktoken-num-special-tokens is {count}, but {len(named)} special tokens are named")
    tokens = [*named, *(f"<SPECIAL_{number}>" for number in range(len(named), count))]
    if len(set(tokens) - {""}) < count:
        raise InputError("--tokenizer-special-tokens has a token that is empty or listed twice")
    return tokens


class TikTokenizer(Tokenizer):
    """The special tokens have the first ids, and the file's tokens follow up to `vocab_size`. A special token's text
    is recognized in a document."""

    _library, _is_bpe = "tiktoken", True

    def __init__(
        self,
        path: FilePath,
        pattern: str = "v2",
        vocab_size: int = DEFAULT_VOCAB_SIZE,
        num_special_tokens: int = 1000,
        special_tokens: Sequence[str] = SPECIAL_TOKENS,
    ) -> None:
        try:
            import tiktoken
        except ImportError:
            raise InputError("TikTokenizer needs tiktoken: pip install 'megac[tiktoken]'") from None
        if pattern not in PATTERNS:
            raise InputError(f"--tiktoken-pattern is {pattern!r:.40}, expected v1 or v2")
        tokens = _read_tokens(text := read_text(path), path)
        if not 256 <= vocab_size - num_special_tokens <= len(tokens):
            raise InputError(
                f"--vocab-size is {vocab_size}, expected {256 + num_special_tokens} to "
                f"{len(tokens) + num_special_tokens}: {num_special_tokens} special tokens and those of {path}"
            )
        settings = {"vocab_size": vocab_size, "num_special_tokens": num_special_tokens}
        super().__init__({"path": "tiktoken.json"}, pattern=pattern, special_tokens=list(special_tokens), **settings)
        self.files = {"tiktoken.json": text.encode()}
        self._special_tokens = _special_tokens(special_tokens, num_special_tokens)
        special = {token: number for number, token in enumerate(self._special_tokens)}
        self.vocab_size, self.eod, self.pad = vocab_size, special["</s>"], special["<pad>"]
        self.pattern = PATTERNS[pattern]
        self.ranks = dict(zip(tokens, range(num_special_tokens, vocab_size), strict=False))
        self._encoding = tiktoken.Encoding(
            "megac", pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens=special
        )

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls(
            required_flag(args, "tokenizer_model"),
            args.tiktoken_pattern or "v2",
            args.vocab_size or DEFAULT_VOCAB_SIZE,
            args.tiktoken_num_special_tokens,
            args.special_tokens or SPECIAL_TOKENS,
        )

    def _encode(self, text: str, special: set[str]) -> list[int]:
        try:
            return self._encoding.encode(text, allowed_special=special, disallowed_special=())
        except ValueError as error:  # its regular expression gives up on a very long run of one kind of character
            raise InputError(f"the tokenizer cannot take this text: {error}") from None

    def tokenize(self, text: str) -> list[int]:
        """The library takes longer to set up many special tokens than to encode a line, so it gets only those there."""
        return self._encode(text, set(self._special_pattern.findall(text)))

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self._special_tokens)

    def _plain_with_offsets(self, text: str) -> IdsAndOffsets:
        ids, offsets, start = self._encode(text, set()), [], 0
        character_of_byte = [at for at, letter in enumerate(text) for _ in letter.encode(errors="surrogatepass")]
        for token in self._encoding.decode_tokens_bytes(ids):
            offsets.append((character_of_byte[start], character_of_byte[start + len(token) - 1] + 1))
            start += len(token)
        return ids, offsets

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._encoding.decode(list(map(int, ids)))

    def piece(self, token: int) -> str:
        """Written as in a byte-level tokenizer.json."""
        if token < len(self._special_tokens):
            return self._special_tokens[token]
        return "".join(BYTES_TO_UNICODE[byte] for byte in self._encoding.decode_single_token_bytes(token))

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        return {text: AddedToken(number) for number, text in enumerate(self._special_tokens)}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

    def _rules(self, size: int) -> Any:
        return self.pattern
