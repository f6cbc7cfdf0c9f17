"""Continue a text with a checkpoint's model, or fill its blanks."""

import argparse
import secrets
from collections.abc import Iterator, Sequence
from itertools import islice

from megac import mpu
from megac.core.textfiles import read_text
from megac.errors import InputError
from megac.generation import stream
from megac.generation.api import request_of
from megac.generation.detokenizer import Continuation
from megac.generation.engine import positions_of
from megac.generation.generation_config import GenerationConfig
from megac.generation.loading import add_model_flags, open_model
from megac.glm import GLMTokenizer
from megac.model import LanguageModel
from megac.tokenizer import NullTokenizer

_SETTINGS = ("temperature", "top_k", "top_p", "beam_width", "length_penalty", "repetition_penalty")
_TOKENS = 64


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac generate", description=__doc__, allow_abbrev=False)
    add_model_flags(parser)
    group = parser.add_argument_group("text", "Decoding is greedy unless --temperature, --top-k or --top-p is given.")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--prompt", default="", metavar="TEXT", help="by default, a new document")
    source.add_argument("--prompt-file", metavar="FILE", help="all of it but a last line break")
    add("--tokens-to-generate", type=int, metavar="N", help=f"at most this many; the model's own limit, or {_TOKENS}")
    add("--temperature", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens that hold more than P")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, makes the tokens so far less likely")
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


def _length(args: argparse.Namespace, model: LanguageModel, defaults: GenerationConfig, prompt: list[int]) -> int:
    if args.tokens_to_generate is not None:
        return int(args.tokens_to_generate)
    most = defaults.most_tokens(prompt)
    return _TOKENS if most is None else max(min(most, positions_of(model) - len(prompt)), 0)


def _texts(model: LanguageModel, typed: str, args: argparse.Namespace) -> Iterator[str]:
    """The prompt and what follows it, as each piece is computed."""
    tokenizer, defaults = model.tokenizer or NullTokenizer(model.config.vocab_size), GenerationConfig(model.tokenizer)
    prompt, unwritten, is_glm = (
        tokenizer.tokenize(typed),
        len(tokenizer.prefix_and_suffix[0]),
        isinstance(tokenizer, GLMTokenizer),
    )
    if not (prompt or is_glm):
        if not defaults.start:
            raise InputError(f"{args.load} has no tokenizer, so --prompt must give token ids")
        prompt, unwritten = defaults.start, 1
    ends, stops = ([], []) if args.ignore_eod else (defaults.ends, defaults.stop_strings)
    seed = mpu.get_world_group().broadcast_object(secrets.randbits(64)) if args.seed is None else args.seed
    settings = defaults.settings(prompt) | {name: v for name in _SETTINGS if (v := getattr(args, name)) is not None}
    length = _length(args, model, defaults, prompt)
    tokens = stream(model, request_of(prompt, length, seed=seed, stop_tokens=ends, **settings))
    text = Continuation(tokenizer, stops)
    if not is_glm:  # whose prompt comes back with its blanks filled
        text.follow(typed, [token.id for token in islice(tokens, len(prompt))][unwritten:])
        yield typed
    for token in tokens:
        if token.is_prompt or token.id not in ends:
            yield text.add(token.id)
        if text.has_stopped:
            break
    yield text.finish() + "\n"


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    text = _prompt(args)
    try:
        for piece in _texts(open_model(args), text, args):
            if mpu.get_world_group().rank == 0:
                print(piece, end="", flush=True)
    finally:
        mpu.destroy_model_parallel()
