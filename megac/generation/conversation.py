"""A conversation with a chat model, through its tokenizer's chat template."""

from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any

from megac import mpu
from megac.errors import InputError
from megac.generation.api import make_request, stream
from megac.generation.detokenizer import OutputDetokenizer
from megac.generation.engine import max_model_length
from megac.generation.generation_config import GenerationConfig
from megac.generation.requests import FinishReason, Request
from megac.model import LanguageModel

DEFAULT_ANSWER_TOKENS = 1024


class Conversation:
    """Holds `messages`, and adds a user's message and the model's answer in each turn. Every rank makes the same calls.

    `context_length` limits the tokens of the conversation; by default the model's positions do. `variables` are the
    template's own, such as enable_thinking. The settings are those of `generate`, so decoding is greedy by default.
    """

    def __init__(
        self,
        model: LanguageModel,
        system: str | None = None,
        tokens_to_generate: int | None = None,
        *,
        context_length: int | None = None,
        variables: Mapping[str, Any] | None = None,
        cuda_graphs: bool = True,
        **settings: Any,
    ) -> None:
        if (tokenizer := getattr(model, "tokenizer", None)) is None:
            raise InputError("a conversation needs a model with a tokenizer, for its chat template")
        positions = max_model_length(model)
        self._context_length = positions if context_length is None else context_length
        if not 1 <= self._context_length <= positions:
            raise InputError(f"the context length is {context_length}, expected 1 to the model's {positions} positions")
        self._model, self._tokenizer, self._config = model, tokenizer, GenerationConfig(tokenizer)
        self._limit, self._variables, self._cuda_graphs = tokens_to_generate, variables, cuda_graphs
        settings["stop_tokens"] = [*tokenizer.chat_end_tokens, *settings.get("stop_tokens", ())]
        self._settings = settings
        make_request([], tokens_to_generate or 0, **self._settings)  # refuses a bad setting before the first turn
        self.messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self.dropped_turns = 0  # so far, to fit the context
        self.ending: FinishReason | None = None  # of the last answer

    def ask(self, text: str) -> str:
        """Returns the answer."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """Yields the answer as it is generated. If it is closed early, the answer so far joins the messages."""
        messages, answer = [*self.messages, {"role": "user", "content": text}], ""
        request, dropped = self._fit(messages)
        self.ending = "abort"
        try:
            for new in filter(None, self._generate(request)):
                answer += new
                yield new
        finally:
            if answer or self.ending != "abort":
                self.messages = [*messages, {"role": "assistant", "content": answer}]
                self.dropped_turns += dropped

    def _fit(self, messages: list[dict[str, Any]]) -> tuple[Request, int]:
        """Deletes the oldest turns until the answer has room, but for no more room than half of the context. Returns
        the request, and how many turns went."""
        limit, dropped = self._context_length, 0
        while True:
            chat = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, variables=self._variables)
            prompt = mpu.get_model_parallel_group().broadcast_object(chat.ids)  # a template may read the clock
            count = (
                (self._config.max_new_tokens(prompt) or DEFAULT_ANSWER_TOKENS) if self._limit is None else self._limit
            )
            turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
            if len(turns) < 2 or len(prompt) + min(count, limit // 2) <= limit:
                break
            del messages[turns[0] : turns[1]]
            dropped += 1
        if len(prompt) >= limit:
            raise InputError(
                f"with the chat template and the system prompt, the message has {len(prompt)} tokens, "
                f"which leaves no room for an answer in a context of {limit}"
            )
        settings = self._config.request_settings(prompt) | self._settings
        return make_request(prompt, min(count, limit - len(prompt)), **settings), dropped

    def _generate(self, request: Request) -> Iterator[str]:
        detokenizer, generated = OutputDetokenizer(self._tokenizer, self._config.stop_strings), 0
        for token in islice(stream(self._model, request, cuda_graphs=self._cuda_graphs), len(request.prompt), None):
            if token.id in request.stop_tokens:
                break
            yield detokenizer.add(token.id)
            if detokenizer.has_stopped:
                break
            generated += 1
        self.ending = "length" if generated == request.tokens_to_generate else "stop"
        yield detokenizer.finish()
