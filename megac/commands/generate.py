"""Continue a text with a checkpoint's model, or fill its blanks."""

import argparse
import secrets
from collections.abc import Iterator, Sequence
from itertools import islice

from megac import mpu
from megac.core.textfiles import read_text
from megac.errors import InputError
from megac.generation import stream
from megac.generation.api import make_request
from megac.generation.detokenizer import OutputDetokenizer
from megac.generation.engine import max_model_length
from megac.generation.generation_config import GenerationConfig
from megac.generation.loading import add_model_flags, load_model
from megac.glm import GLMTokenizer
from megac.model import LanguageModel
from megac.tokenizer import NullTokenizer

_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "beam_width", "length_penalty", "repetition_penalty")
_DEFAULT_TOKENS = 64


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac generate", description=__doc__, allow_abbrev=False)
    add_model_flags(parser)
    group = parser.add_argument_group("text", "Decoding is greedy unless --temperature, --top-k or --top-p is given.")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--prompt", default="", metavar="TEXT", help="by default, a new document")
    source.add_argument("--prompt-file", metavar="FILE", help="the prompt is the file without its last newline")
    add("--tokens-to-generate", type=int, metavar="N", help=f"default: the model's own limit, or {_DEFAULT_TOKENS}")
    add("--temperature", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the fewest tokens whose probability exceeds P")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, makes the tokens so far less likely")
    add("--seed", type=int, metavar="N", help="makes sampling reproducible")
    add("--beam-width", type=int, metavar="N", help="beam search with N beams; prints the best")
    add("--length-penalty", type=float, metavar="X", help="a beam's score is divided by its length to this power")
    add("--ignore-eod", action="store_true", help="go on past the end of a document")
    return parser


def _read_prompt(args: argparse.Namespace) -> str:
    text = args.prompt if args.prompt_file is None else read_text(args.prompt_file).removesuffix("\n")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        raise InputError("--prompt is not valid text in this locale's encoding")
    return text


def _tokens_to_generate(
    args: argparse.Namespace, model: LanguageModel, config: GenerationConfig, ids: list[int]
) -> int:
    if args.tokens_to_generate is not None:
        return int(args.tokens_to_generate)
    limit = config.max_new_tokens(ids)
    return _DEFAULT_TOKENS if limit is None else max(min(limit, max_model_length(model) - len(ids)), 0)


def _stream_text(model: LanguageModel, prompt: str, args: argparse.Namespace) -> Iterator[str]:
    """Yields the prompt, and then the text of each token as it is generated."""
    tokenizer, config = model.tokenizer or NullTokenizer(model.config.vocab_size), GenerationConfig(model.tokenizer)
    ids, is_glm = tokenizer.tokenize(prompt), isinstance(tokenizer, GLMTokenizer)
    num_prefix_ids = len(tokenizer.prefix_and_suffix[0])  # such as BOS, which is not in the text
    if not (ids or is_glm):
        if not config.bos_ids:
            raise InputError(f"{args.load} has no tokenizer, so --prompt must give token ids")
        ids, num_prefix_ids = config.bos_ids, 1
    eos_ids, stop_strings = ([], []) if args.ignore_eod else (config.eos_ids, config.stop_strings)
    seed = mpu.get_world_group().broadcast_object(secrets.randbits(64)) if args.seed is None else args.seed
    given = {name: value for name in _SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    count, settings = _tokens_to_generate(args, model, config, ids), config.request_settings(ids) | given
    request = make_request(ids, count, seed=seed, stop_tokens=eos_ids, **settings)
    tokens = stream(model, request, cuda_graphs=args.cuda_graph_impl != "none")
    detokenizer = OutputDetokenizer(tokenizer, stop_strings)
    if not is_glm:  # GLM's prompt is printed from the answer, with its blanks filled
        detokenizer.set_prompt(prompt, [token.id for token in islice(tokens, len(ids))][num_prefix_ids:])
        yield prompt
    for token in tokens:
        if token.is_prompt or token.id not in eos_ids:
            yield detokenizer.add(token.id)
        if detokenizer.has_stopped:
            break
    yield detokenizer.finish() + "\n"


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    text = _read_prompt(args)
    try:
        for chunk in _stream_text(load_model(args), text, args):
            if mpu.get_world_group().rank == 0:
                print(chunk, end="", flush=True)
    finally:
        mpu.destroy_model_parallel()
