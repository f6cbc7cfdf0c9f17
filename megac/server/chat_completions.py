"""OpenAI's POST /v1/chat/completions, through the tokenizer's chat template."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, field

from megac.errors import InputError
from megac.generation import Token
from megac.generation.engine import max_model_length
from megac.generation.requests import MAX_POSITIONS
from megac.server.handler import RequestHandler
from megac.server.openai_api import Choice, Delta, OpenAICall, SamplingBody, TopLogprobs, read_body

_TokenCount: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_POSITIONS)]
# These fields are not implemented, but clients send them with the values that turn them off.
_OFF_VALUES: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "store": [False],
}
_ROLES = "system", "developer", "user", "assistant", "tool"
_MESSAGE_KEYS = "role", "content", "name", "tool_call_id", "reasoning_content"


class ChatBody(SamplingBody):
    messages: list[dict[str, Any]] = field(default_factory=list)
    max_completion_tokens: _TokenCount | None = None
    max_tokens: _TokenCount | None = None  # the older name
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        if len({self.max_completion_tokens, self.max_tokens} - {None}) > 1:
            raise InputError("max_completion_tokens and max_tokens differ; give only one")


def _read_message(number: int, message: dict[str, Any]) -> dict[str, Any]:
    """A client may send back an answer whole, with the keys that were empty in it."""
    if (role := message.get("role")) not in _ROLES:
        raise InputError(f"message {number} has the role {role!r:.40}, expected one of {', '.join(_ROLES)}")
    for key, value in message.items():
        if key not in _MESSAGE_KEYS and value not in (None, []):
            raise InputError(f"message {number} has {key!r:.40}, which megac does not implement")
    kept = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    return kept | {"role": "system" if role == "developer" else role}


def _max_tokens(body: ChatBody, prompt: list[int], handler: RequestHandler) -> int:
    """By default, all that the model's positions and the KV cache have room for, and at least one."""
    room = min(max_model_length(handler.model), handler.engine.max_tokens // body.n) - len(prompt)
    return body.max_completion_tokens or body.max_tokens or max(room, 1)


class ChatCall(OpenAICall):
    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Mapping[str, Any], handler: RequestHandler) -> None:
        body, tokenizer = read_body(fields, ChatBody, _OFF_VALUES), handler.tokenizer
        messages = [_read_message(number, message) for number, message in enumerate(body.messages, 1)]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, variables=body.chat_template_kwargs)
        self._has_logprobs, self._end_tokens = body.logprobs, tokenizer.chat_end_tokens
        settings = {"stop_tokens": self._end_tokens, "top_logprobs": body.top_logprobs}
        request = body.make_request(handler, chat.ids, _max_tokens(body, chat.ids, handler), **settings)
        super().__init__(handler, body, [request])
        self.choices = [Choice(handler, body, answer, body.logprobs) for answer in self.answers]

    def chunks(self, is_disconnected: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in range(len(self.choices)):
            yield self.completion([{"index": index, **first}])
        yield from super().chunks(is_disconnected)

    def format_choice(self, index: int, delta: Delta) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._has_logprobs:
            tokens = (token for token, _ in delta.tokens if token.id not in self._end_tokens)
            choice["logprobs"] = {"content": list(map(self._logprobs, tokens))}
        if self.is_streamed:
            return choice | {"delta": {"content": delta.text} if delta.text else {}}
        return choice | {"message": {"role": "assistant", "content": delta.text}}

    def _logprobs(self, token: Token) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            name, content = self.handler.token_name(token), self.handler.token_bytes(token)
            return {"token": name, "logprob": logprob, "bytes": list(content)}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.top]}
