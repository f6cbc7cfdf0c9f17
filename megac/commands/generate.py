"""Continue a text with a checkpoint's model, or fill its blanks."""

import argparse
import secrets
from collections.abc import Sequence
from itertools import islice

from megac import mpu
from megac.errors import InputError
from megac.generation import Speller, stream
from megac.generation.calls import request_of
from megac.generation.opening import add_model_flags, open_model
from megac.glm import GLMTokenizer
from megac.model import LanguageModel
from megac.textfiles import read_text
from megac.tokenizer import NullTokenizer

_SETTINGS = ("temperature", "top_k", "top_p", "beam_width", "length_penalty")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac generate", description=__doc__, allow_abbrev=False)
    add_model_flags(parser)
    group = parser.add_argument_group("text", "Decoding is greedy unless --temperature, --top-k or --top-p is given.")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--prompt", default="", metavar="TEXT", help="by default, a new document")
    source.add_argument("--prompt-file", metavar="FILE", help="all of it but a last line break")
    add("--tokens-to-generate", type=int, default=64, metavar="N", help="at most this many; 64 by default")
    add("--temperature", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens that hold more than P")
    add("--seed", type=int, metavar="N", help="makes a sample repeat")
    add("--beam-width", type=int, metavar="N", help="search with N beams, and print the best")
    add("--length-penalty", type=float, metavar="X", help="a beam's score is divided by its length to this power")
    add("--ignore-eod", action="store_true", help="go on past the end of a document")
    return parser


def _prompt(args: argparse.Namespace) -> str:
    text = args.prompt if args.prompt_file is None else read_text(args.prompt_file).removesuffix("\n")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        raise InputError("--prompt is not valid text in this locale's encoding")
    return text


def _write(model: LanguageModel, text: str, args: argparse.Namespace) -> None:
    tokenizer, ranks = model.tokenizer or NullTokenizer(model.config.vocab_size), mpu.get_world_group()
    prompt, unwritten = tokenizer.tokenize(text), tokenizer.tokenize("")  # such as a token to begin every text
    if not (prompt or isinstance(tokenizer, GLMTokenizer)):
        if model.tokenizer is None:
            raise InputError(f"{args.load} has no tokenizer, so --prompt must give token ids")
        prompt = unwritten = [tokenizer.eod]
    stops = () if args.ignore_eod or model.tokenizer is None else (tokenizer.eod,)
    seed = ranks.broadcast_object(secrets.randbits(64)) if args.seed is None else args.seed
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    tokens = stream(model, request_of(prompt, args.tokens_to_generate, seed=seed, stop_tokens=stops, **settings))
    speller = Speller(tokenizer)
    for token in islice(tokens, len(unwritten) if prompt[: len(unwritten)] == unwritten else 0, None):
        if ranks.rank == 0 and (token.is_prompt or token.id not in stops):
            print(speller.add(token.id), end="", flush=True)
    if ranks.rank == 0:
        print(speller.finish())


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    text = _prompt(args)
    try:
        _write(open_model(args), text, args)
    finally:
        mpu.destroy_model_parallel()
