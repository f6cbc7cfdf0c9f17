"""Continue a text with a checkpoint's model, fill its blanks, or chat with it."""

import argparse
import secrets
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from megac import mpu
from megac.core.textfiles import parse_json, read_text
from megac.errors import InputError
from megac.generation import stream
from megac.generation.api import make_request
from megac.generation.conversation import DEFAULT_ANSWER_TOKENS, Conversation
from megac.generation.detokenizer import OutputDetokenizer
from megac.generation.engine import max_model_length
from megac.generation.generation_config import GenerationConfig
from megac.generation.loading import add_model_flags, load_model, trained_length
from megac.generation.terminal import converse, print_answer
from megac.glm import GLMTokenizer
from megac.model import LanguageModel
from megac.tokenizer import NullTokenizer

_SAMPLING_FLAGS = (
    *("temperature", "top_k", "top_p", "beam_width", "length_penalty"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_DEFAULT_TOKENS = 64


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac generate", description=__doc__, allow_abbrev=False)
    add_model_flags(parser)
    group = parser.add_argument_group("text", "Decoding is greedy unless --temperature, --top-k or --top-p is given.")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--prompt", metavar="TEXT", help="by default, a new document")
    source.add_argument("--prompt-file", metavar="FILE", help="the prompt is the file without its last newline")
    limit = f"default: the model's own limit, or {_DEFAULT_TOKENS}; with --chat, {DEFAULT_ANSWER_TOKENS}"
    add("--tokens-to-generate", type=int, metavar="N", help=limit)
    add("--temperature", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the fewest tokens whose probability exceeds P")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, makes the tokens so far less likely")
    add("--presence-penalty", type=float, metavar="X", help="lowers the logit of each generated token by X")
    add("--frequency-penalty", type=float, metavar="X", help="lowers it by X for each time that it was generated")
    add("--seed", type=int, metavar="N", help="makes sampling reproducible")
    add("--beam-width", type=int, metavar="N", help="beam search with N beams; prints the best")
    add("--length-penalty", type=float, metavar="X", help="a beam's score is divided by its length to this power")
    add("--ignore-eod", action="store_true", help="go on past the end of a document")
    add = parser.add_argument_group("chat").add_argument
    add("--chat", action="store_true", help="answer the prompt, or without one, each line of standard input")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--context-length", type=int, metavar="N", help="older turns are dropped to fit; default: the model's own")
    add("--chat-template-kwargs", metavar="JSON", help='the template\'s own variables: {"enable_thinking": false}')
    return parser


def _check_chat_flags(args: argparse.Namespace) -> None:
    if args.chat and args.ignore_eod:
        raise InputError("--ignore-eod is refused with --chat, where an answer ends with its turn")
    for name in () if args.chat else ("system", "context_length", "chat_template", "chat_template_kwargs"):
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} needs --chat")


def _read_prompt(args: argparse.Namespace) -> str | None:
    text = args.prompt if args.prompt_file is None else read_text(args.prompt_file).removesuffix("\n")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt or ""):
        raise InputError("--prompt is not valid text in this locale's encoding")
    return text


def _tokens_to_generate(
    args: argparse.Namespace, model: LanguageModel, config: GenerationConfig, ids: list[int]
) -> int:
    if args.tokens_to_generate is not None:
        return int(args.tokens_to_generate)
    limit = config.max_new_tokens(ids)
    return _DEFAULT_TOKENS if limit is None else max(min(limit, max_model_length(model) - len(ids)), 0)


def _sampling_settings(args: argparse.Namespace) -> dict[str, Any]:
    seed = mpu.get_world_group().broadcast_object(secrets.randbits(64)) if args.seed is None else args.seed
    return {"seed": seed} | {name: value for name in _SAMPLING_FLAGS if (value := getattr(args, name)) is not None}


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
    settings = config.request_settings(ids) | _sampling_settings(args)
    request = make_request(ids, _tokens_to_generate(args, model, config, ids), stop_tokens=eos_ids, **settings)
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


def _continue_text(model: LanguageModel, prompt: str, args: argparse.Namespace) -> None:
    is_printing, printed = mpu.get_world_group().rank == 0, 0
    for chunk in _stream_text(model, prompt, args):
        printed += len(chunk)
        if is_printing:
            print(chunk, end="", flush=True)
    if is_printing and printed == len(prompt) + 1 and model.tokenizer and model.tokenizer.chat_templates:
        print("megac: the model added nothing to this text; it has a chat template, so try --chat", file=sys.stderr)


def _chat(model: LanguageModel, prompt: str | None, args: argparse.Namespace) -> None:
    conversation = Conversation(
        model,
        args.system,
        args.tokens_to_generate,
        context_length=trained_length(model, args) if args.context_length is None else args.context_length,
        variables=parse_json(args.chat_template_kwargs or "{}", "--chat-template-kwargs"),
        cuda_graphs=args.cuda_graph_impl != "none",
        **_sampling_settings(args),
    )
    if prompt is None:
        converse(conversation)
    else:
        print_answer(conversation, prompt)


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    _check_chat_flags(args)
    prompt = _read_prompt(args)
    try:
        if args.chat:
            _chat(load_model(args), prompt, args)
        else:
            _continue_text(load_model(args), prompt or "", args)
    finally:
        mpu.destroy_model_parallel()
