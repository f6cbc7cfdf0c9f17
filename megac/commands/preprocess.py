"""Tokenize a corpus into the .bin and .idx files that training reads."""

import argparse
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from tqdm import tqdm

from megac import checkpoint
from megac.core.files import exit_on_signals
from megac.data.indexed_dataset import ORIGIN_SUFFIX, IndexedDatasetBuilder, token_dtype
from megac.data.preprocessing import FORMATS, Encoder, encode, find_files, read_records
from megac.data.tokenizer_checks import origin_of
from megac.errors import InputError
from megac.flags.types import mutually_exclusive
from megac.glm import GLMTokenizer
from megac.tokenizer import Tokenizer, add_tokenizer_flags, build_tokenizer

_MAX_WORKERS = 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac preprocess", description=__doc__)
    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="files or quoted patterns; may be compressed as .gz, .zst, .xz or .bz2",
    )
    add(
        "--input-format",
        choices=FORMATS,
        help="what a document is: a JSON line, a line of text, a whole file or a Parquet row "
        "(default: lines for .txt, parquet for .parquet, else jsonl)",
    )
    add("--output-prefix", required=True, metavar="P", help="writes P_KEY_document.bin and .idx")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    add(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the fields or columns to tokenize (default: text)",
    )
    add("--append-eod", action="store_true", help="end each document with the tokenizer's eod")
    add(
        "--split-sentences",
        action="store_true",
        help="store each sentence as a sequence, in P_KEY_sentence; needs NLTK",
    )
    add("--lang", default="english", help="the language of --split-sentences (default: english)")
    add("--keep-newlines", action="store_true", help="keep the white space after each sentence")
    add(
        "--workers",
        type=int,
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="processes (default: one per core)",
    )
    add("--tokenizer-from", metavar="DIR", help="a checkpoint whose tokenizer to use, in place of the flags below")
    add_tokenizer_flags(parser)
    add = parser.add_argument_group("accepted from Megatron's command lines, with no effect").add_argument
    add("--partitions", type=int, default=1, metavar="N", help="documents always stay in the input's order")
    add("--keep-sequential-samples", action="store_true")
    add("--log-interval", type=int, metavar="N")
    add("--chunk-size", type=int, metavar="N")
    add("--dataset-impl", choices=["mmap"])
    add("--vocab", dest="vocab_file", help=argparse.SUPPRESS)
    return parser


def _tokenizer(args: argparse.Namespace) -> Tokenizer:
    if args.tokenizer_from is None:
        return build_tokenizer(args)
    for flag in ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size", "special_tokens"):
        mutually_exclusive(args, "tokenizer_from", flag)
    if (tokenizer := checkpoint.find(args.tokenizer_from).tokenizer()) is None:
        raise InputError(f"--tokenizer-from {args.tokenizer_from} holds no tokenizer")
    return tokenizer.base if isinstance(tokenizer, GLMTokenizer) else tokenizer  # in a corpus, [MASK] is plain text


def _sentence_splitter(language: str, keep_newlines: bool) -> Callable[[str], list[str]]:
    try:
        from nltk.tokenize import PunktTokenizer

        punkt = PunktTokenizer(language)
    except (ImportError, LookupError):
        raise InputError(
            f"--split-sentences needs NLTK and its model for --lang {language}: "
            "pip install 'megac[sentences]' && python -m nltk.downloader punkt_tab"
        ) from None

    def with_white_space(text: str) -> list[str]:
        starts = [start for start, _ in punkt.span_tokenize(text)][1:]
        return [text[start:stop] for start, stop in zip([0, *starts], [*starts, None], strict=True)]

    return with_white_space if keep_newlines else punkt.tokenize


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if not 1 <= args.workers <= _MAX_WORKERS:
        raise InputError(f"--workers is {args.workers}, expected 1 to {_MAX_WORKERS}")
    paths, keys = find_files(args.input), list(dict.fromkeys(args.json_keys))
    splitter = _sentence_splitter(args.lang, args.keep_newlines) if args.split_sentences else None
    encoder = Encoder(_tokenizer(args), keys, args.append_eod, splitter)
    prefixes = [f"{args.output_prefix}_{key}_{'sentence' if splitter else 'document'}" for key in keys]
    dtype = token_dtype(encoder.tokenizer.vocab_size)
    if args.partitions > 1 and not args.keep_sequential_samples:
        print("--partitions has no effect: documents stay in the input's order")
    outputs = {os.path.realpath(prefix + suffix) for prefix in prefixes for suffix in (".bin", ".idx", ORIGIN_SUFFIX)}
    if overlap := [path for path in paths if os.path.realpath(path) in outputs]:
        raise InputError(f"--input includes {overlap[0]}, which is an output; choose an --output-prefix elsewhere")
    origin, empty = origin_of(encoder.tokenizer, args.append_eod), [0] * len(keys)
    with exit_on_signals(), ExitStack() as stack:
        builders = [
            stack.enter_context(IndexedDatasetBuilder(f"{prefix}.bin", dtype, overwrite=args.overwrite))
            for prefix in prefixes
        ]
        chunks = stack.enter_context(
            closing(encode(read_records(paths, keys, args.input_format), encoder, args.workers))
        )
        with tqdm(desc="tokenizing", unit=" documents", unit_scale=True, disable=None) as bar:
            for results in chunks:
                for number, result in enumerate(results):
                    builders[number].add_many(result.tokens, result.lengths, result.sizes)
                    empty[number] += result.sizes.count(0)
                bar.set_postfix_str(f"{builders[0].tokens:,} tokens", refresh=False)
                bar.update(len(results[0].sizes))
        if not any(builder.tokens for builder in builders):
            raise InputError(f"--input {' '.join(args.input[:3])} holds no text")
        for builder, prefix, count in zip(builders, prefixes, empty, strict=True):
            builder.finalize(f"{prefix}.idx", origin)
            note = f" ({count:,} null or empty)" if count else ""
            print(
                f"{builder.documents:,} documents{note}, {builder.tokens:,} tokens: --data-path {shlex.quote(prefix)}"
            )
