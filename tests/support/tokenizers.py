"""Small tokenizers of every type, and folders as Hugging Face models have them."""

import io
import json
import random
from functools import cache
from pathlib import Path

import sentencepiece

from megac.glm import GLMTokenizer
from megac.tokenizer import ByteTokenizer, converters
from megac.tokenizer.huggingface import GPT2BPETokenizer, HuggingFaceTokenizer
from megac.tokenizer.ice import IceTokenizer
from megac.tokenizer.sentencepiece import GPTSentencePieceTokenizer, Llama2Tokenizer, SentencePieceTokenizer

RECORDED = Path(__file__).parents[1] / "data" / "megatron"
WORDS = (
    *(
        "the",
        "The",
        "heron",
        "tall",
        "counts",
        "mends",
        "net",
        "'s",
        "2024",
        "1000",
        "000",
        "aaaa",
        "a",
        "...",
        ",",
        ".",
    ),
    *(" ", " ", " ", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u2581", "\u00a0", "\ufffd"),
    *("café", "e\u0301\u0323", "\ufb01", "\u1112\u1161\u11ab", "漢字", "\U0001f600"),
    *("<s>", "</s>", "<unk>", "<0x41>", "<|endoftext|>", "<EOD>", "<MASK>", "<|end|>", "<note>", "[MASK]"),
)
LIKE_LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
PIECES = {
    "bpe": LIKE_LLAMA | {"model_type": "bpe", "vocab_size": 360, "allow_whitespace_only_pieces": True},
    "bpe trimmed": {"model_type": "bpe", "vocab_size": 100, "normalization_rule_name": "identity"},
    "bpe nfkc": {
        "model_type": "bpe",
        "vocab_size": 360,
        "byte_fallback": True,
        "user_defined_symbols": ["<note>", "<n>"],
    },
    "unigram": {"model_type": "unigram", "vocab_size": 80, "hard_vocab_limit": False},
}


def text_of(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


@cache
def pieces(kind):
    """The contents of a SentencePiece model's file."""
    file, lines = io.BytesIO(), ["".join(random.Random(n).choices(WORDS[:24], k=30)) for n in range(100)]
    options = {"num_threads": 1, "minloglevel": 2, "split_by_number": False} | PIECES[kind]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    return file.getvalue()


def folder_with(folder, source, files=None, **settings):
    """`source` is "json", "vocab", or a kind of PIECES, which with " json" is converted. `files` are JSON or text."""
    folder.mkdir(parents=True, exist_ok=True)
    if source == "vocab":
        for name in ("vocab.json", "merges.txt"):
            (folder / name).write_bytes((RECORDED / name).read_bytes())
    elif source == "json":
        fast = converters.from_vocab_and_merges(RECORDED / "vocab.json", RECORDED / "merges.txt")
        fast.save(str(folder / "tokenizer.json"))
    else:
        (folder / "tokenizer.model").write_bytes(pieces(source.removesuffix(" json")))
        if source.endswith(" json"):
            fast = converters.from_sentencepiece(Llama2Tokenizer(folder / "tokenizer.model").proto)
            fast.add_special_tokens(["<unk>", "<s>", "</s>"])
            fast.save(str(folder / "tokenizer.json"))
    for name, content in (({"tokenizer_config.json": settings} if settings else {}) | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def _over_pieces(kind, source):
    return lambda folder: kind(folder_with(folder, source) / "tokenizer.model")


def _in_folder(source, adds=True, **settings):
    return lambda folder: HuggingFaceTokenizer(folder_with(folder, source, **settings), adds)


_LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "additional_special_tokens": ["<|end|>"]}
# Each takes a folder for its files.
EXPORTED = {
    "bytes": lambda _: ByteTokenizer(),
    "gpt2": lambda _: GPT2BPETokenizer(RECORDED / "vocab.json", RECORDED / "merges.txt"),
    **{
        f"{kind.__name__} {source}": _over_pieces(kind, source)
        for kind in (GPTSentencePieceTokenizer, Llama2Tokenizer, SentencePieceTokenizer)
        for source in PIECES
    },
    "hf": _in_folder("json", eos_token="<|endoftext|>", pad_token="<|end|>"),
    "hf split": _in_folder("json", eos_token="<|endoftext|>", split_special_tokens=True),
    "hf qwen": _in_folder("vocab", tokenizer_class="Qwen2Tokenizer", eos_token="<|end|>"),
    "hf prefix": _in_folder("json", tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "hf llama": _in_folder("bpe", **_LLAMA),
    "hf llama bare": _in_folder("bpe", False, **_LLAMA),
    "hf both ends": _in_folder("bpe", **_LLAMA, add_eos_token=True, legacy=True),
}
TOKENIZERS = EXPORTED | {
    "ice": _over_pieces(IceTokenizer, "bpe nfkc"),
    "glm": lambda folder: GLMTokenizer(EXPORTED["Llama2Tokenizer bpe"](folder)),
}
