"""GET /tokenizer_info, POST /tokenize and POST /detokenize, as vLLM has them and lm-evaluation-harness calls them."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from megac.errors import InputError
from megac.generation.engine import max_model_length
from megac.server.handler import RequestHandler
from megac.server.openai_api import read_body


class TokenizeBody(Struct):
    model: Any = None  # ignored
    prompt: Any = None
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    model: Any = None  # ignored
    tokens: list[int] = field(default_factory=list)


def _special_ids(handler: RequestHandler) -> dict[str, int | None]:
    """BOS is the token that `megac eval` puts before a document, so that the harness scores a text alike."""
    tokenizer = handler.tokenizer
    bos = tokenizer.prefix_and_suffix[0] or handler.generation_config.bos_ids
    return {"eos_token": tokenizer.eod, "bos_token": bos[0] if bos else None, "pad_token": tokenizer.pad}


def tokenizer_info(handler: RequestHandler) -> dict[str, Any]:
    tokenizer = handler.tokenizer
    texts = {name: None if token is None else tokenizer.piece(token) for name, token in _special_ids(handler).items()}
    return texts | {"chat_template": tokenizer.chat_templates.get("default")}


def tokenize(fields: Mapping[str, Any], handler: RequestHandler) -> dict[str, Any]:
    """A text of `tokenizer_info` by itself gives its token, even if the tokenizer takes it for ordinary characters."""
    body, tokenizer = read_body(fields, TokenizeBody, {}), handler.tokenizer
    if not isinstance(body.prompt, str):
        raise InputError("prompt must be a string")
    ids, (prefix, suffix) = handler.tokenize(body.prompt), tokenizer.prefix_and_suffix
    special = {tokenizer.piece(token): [token] for token in _special_ids(handler).values() if token is not None}
    ids = special.get(body.prompt, ids[len(prefix) : len(ids) - len(suffix)])
    ids = [*prefix, *ids, *suffix] if body.add_special_tokens else ids
    return {"tokens": ids, "count": len(ids), "max_model_len": max_model_length(handler.model)}


def detokenize(fields: Mapping[str, Any], handler: RequestHandler) -> dict[str, Any]:
    ids, tokenizer = read_body(fields, DetokenizeBody, {}).tokens, handler.tokenizer
    for token in ids:
        if not 0 <= token < tokenizer.vocab_size:
            raise InputError(f"token id {token!s:.40} is outside the vocabulary of {tokenizer.vocab_size}")
    return {"prompt": tokenizer.detokenize(ids)}
