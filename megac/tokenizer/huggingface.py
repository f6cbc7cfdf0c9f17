"""Tokenizers that the `tokenizers` library runs."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tokenizers

from megac.errors import InputError
from megac.textfiles import FilePath, numbered_lines, parse_json, read_json_object, read_text
from megac.tokenizer.base import Tokenizer, required


def _essentials(part: Any) -> Any:
    """A part of tokenizer.json without what is switched off, which files of different ages spell differently."""
    if isinstance(part, list):
        return [_essentials(each) for each in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Sequence":
        steps = _essentials(next(value for key, value in part.items() if key != "type"))
        return steps[0] if len(steps) == 1 else steps
    return {key: kept for key, value in part.items() if key != "trim_offsets" and (kept := _essentials(value))}


class _LibraryTokenizer(Tokenizer):
    _library = "hf"
    add_special_tokens = False

    def _use(self, engine: tokenizers.Tokenizer) -> None:
        self.engine = engine
        self.vocab_size = max(engine.get_vocab().values(), default=-1) + 1

    def tokenize(self, text: str) -> list[int]:
        return self.engine.encode(text, add_special_tokens=self.add_special_tokens).ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.engine.decode(list(map(int, ids)), skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self.engine.id_to_token(token) or f"<unused{token}>"

    def _rules(self, size: int) -> Any:
        record = json.loads(self.engine.to_str())
        model = record["model"]
        vocab, merges = model.pop("vocab"), model.pop("merges", [])
        if isinstance(vocab, list):  # Unigram's pieces, with scores
            table = [round(score, 6) for _, score in vocab[:size]]
        else:
            table = [pair for pair in merges if vocab.get("".join(pair), 0) < size]
        return table, _essentials({key: record[key] for key in ("model", "normalizer", "pre_tokenizer")})

    def _special(self) -> Any:
        added = sorted(self.engine.get_added_tokens_decoder().items())
        marks = [(n, token.single_word, token.lstrip, token.rstrip, token.normalized) for n, token in added]
        return marks, self.engine.encode("a", add_special_tokens=self.add_special_tokens).ids


def _read_merges(path: FilePath, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in numbered_lines(path):
        if line.startswith("#version"):
            continue
        pair = line.split()
        if len(pair) != 2 or not all(piece in vocab for piece in (*pair, "".join(pair))):
            raise InputError(f"{path}, line {number}: {line[:80]!r} is not two pieces that the vocabulary can merge")
        merges.append((pair[0], pair[1]))
    # A cut file would still tokenize, differently. Added tokens have no merge either, but are seldom two pieces joined.
    made = {piece for piece in vocab if len(piece) == 1} | set(map("".join, merges))
    unmade = [piece for piece in vocab if piece not in made and len(piece) <= 256]
    lost = [piece for piece in unmade if any(piece[:i] in made and piece[i:] in made for i in range(len(piece)))]
    if len(lost) > len(vocab) // 100:
        raise InputError(
            f"{path} has no merge for {len(lost)} pieces of the vocabulary, such as {lost[0]!r}: "
            "it is cut, or the two are not a pair"
        )
    return merges


class GPT2BPETokenizer(_LibraryTokenizer):
    """Byte-level BPE. In a text, `<|endoftext|>` is ordinary characters."""

    def __init__(self, vocab_file: FilePath, merge_file: FilePath) -> None:
        super().__init__({"vocab_file": "vocab.json", "merge_file": "merges.txt"})
        vocab = read_json_object(vocab_file)
        for piece, token in vocab.items():
            if type(token) is not int or not 0 <= token < 2**31:
                raise InputError(f"{vocab_file} is not a vocabulary: {piece!r:.40} has {token!r:.40}, expected an id")
        if "<|endoftext|>" not in vocab:
            raise InputError(f"{vocab_file} has no entry for <|endoftext|>")
        engine = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, _read_merges(merge_file, vocab)))
        engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        engine.decoder = tokenizers.decoders.ByteLevel()
        self._use(engine)
        self.eod = vocab["<|endoftext|>"]
        self.files = {"vocab.json": read_text(vocab_file).encode(), "merges.txt": read_text(merge_file).encode()}
        self._has_every_byte = all(piece in vocab for piece in tokenizers.pre_tokenizers.ByteLevel.alphabet())

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        return cls(required(args, "vocab_file"), required(args, "merge_file"))

    def tokenize(self, text: str) -> list[int]:
        ids = super().tokenize(text)
        if not self._has_every_byte and self.detokenize(ids) != text:  # the library drops what it cannot spell
            raise InputError("the text has a byte for which --vocab-file has no entry")
        return ids


class HuggingFaceTokenizer(_LibraryTokenizer):
    """A folder with tokenizer.json, whose settings name the end-of-sequence token."""

    def __init__(self, folder: FilePath, add_special_tokens: bool = True, eod: int | None = None) -> None:
        path = Path(folder) if Path(folder).is_file() else Path(folder, "tokenizer.json")
        if not path.is_file():
            raise InputError(f"{path} does not exist: --tokenizer-model takes a local folder, and downloads nothing")
        beside = (path.with_name(name) for name in ("special_tokens_map.json", "tokenizer_config.json"))
        texts = {"tokenizer.json": read_text(path)}
        if (template := path.with_name("chat_template.jinja")).exists():  # unused here, and kept for an export
            texts[template.name] = read_text(template)
        named: dict[str, Any] = {}
        for file in filter(Path.exists, beside):
            texts[file.name] = read_text(file)
            named |= {role: token for role, token in read_json_object(file).items() if token is not None}
        try:
            engine = tokenizers.Tokenizer.from_str(texts["tokenizer.json"])
        except Exception as error:  # the library raises no narrower type
            parse_json(texts["tokenizer.json"], path)
            raise InputError(f"{path} is not a tokenizer: {error}") from None
        engine.no_truncation()
        engine.no_padding()
        self._use(engine)
        eos, pad, *others = (self._id(named.get(f"{role}_token")) for role in ("eos", "pad", "bos", "unk"))
        self.eod = next((token for token in (eod, eos) if token is not None), -1)
        if self.eod < 0:
            self.eod = self._model_eos(path.with_name("config.json"))
        self.pad, self.add_special_tokens = None if pad in (self.eod, *others) else pad, add_special_tokens
        super().__init__({"folder": "."}, add_special_tokens=add_special_tokens, eod=self.eod)
        self.files = {name: text.encode() for name, text in texts.items()}

    def _id(self, token: Any) -> int | None:
        content = token.get("content") if isinstance(token, dict) else token
        return self.engine.token_to_id(content) if isinstance(content, str) else None

    def _model_eos(self, path: Path) -> int:
        """GPT-2's folders name the token only in the model's configuration."""
        eos = read_json_object(path).get("eos_token_id") if path.exists() else None
        eos = eos[0] if isinstance(eos, list) and eos else eos
        if not isinstance(eos, int) or not 0 <= eos < self.vocab_size:
            raise InputError(f"{path.parent}: no end-of-document token; set eos_token in tokenizer_config.json")
        return eos

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        is_bare = getattr(args, "tokenizer_hf_no_include_special_tokens", False)
        return cls(required(args, "tokenizer_model"), add_special_tokens=not is_bare)
