"""Applies a tokenizer's chat template: the text of a conversation, its ids, and which of them are the assistant's."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import read_text
from megac.errors import InputError
from megac.tokenizer import sandbox, turns
from megac.tokenizer.turns import Message

if TYPE_CHECKING:
    from megac.tokenizer.base import Tokenizer

# For a vocabulary without tokens for chat. Each turn ends with the end-of-text token.
BASIC_TEMPLATE = """\
{{- bos_token }}
{%- if tools %}{{ 'Tools:\\n' + tools | tojson + eos_token }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\\n' }}
    {{- message.content }}
    {%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""

_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_HAS_JINJA = re.compile("{[{%]")
_HAS_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_ESCAPE = turns.new_mark()  # after the first character of a token's text, it makes that plain text


class Chat(NamedTuple):
    text: str
    ids: list[int]
    assistant_mask: NDArray[np.bool_] | None  # for each id, if it was asked for


def read_chat_template(name: str) -> str:
    """The template that --chat-template gives: "basic", a file's name, or the template's own text."""
    if name == "basic" or _HAS_JINJA.search(name):
        return BASIC_TEMPLATE if name == "basic" else name
    if not _HAS_JINJA.search(template := read_text(name)):
        raise InputError(f"{name} is not a Jinja template")
    if re.match(r'\s*{\s*"', template):
        raise InputError(f"{name} is JSON; save the text of its chat_template as a .jinja file")
    return template


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if not isinstance(content, str):
        raise InputError(f'{where} has the content {content!r:.60}, expected text or a list of {{"text": ...}} parts')
    return content


def checked_messages(messages: Any) -> list[Message]:
    """Drops the keys that are null and gives the reasoning its usual names, as transformers does. Joins text parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"the messages are {messages!r:.60}, expected a list of objects with a role and content")
    checked = []
    for number, given in enumerate(messages, 1):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise InputError(f"message {number} is {given!r:.60}, expected an object with a role and content")
        message = {key: value for key, value in given.items() if value is not None}
        if "content" in message or not message.get("tool_calls"):
            message["content"] = _text_of(message.get("content"), f"message {number}")
        if message.get("weight", 1) not in (0, 1):
            raise InputError(f"message {number} has the weight {message['weight']!r:.20}, expected 0 or 1")
        if key := next((key for key in _REASONING_KEYS if key in message), None):
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
        checked.append(message)
    return checked


def _with_parsed_arguments(call: Any) -> Any:
    """Turns a tool call's arguments into an object, if they are one's JSON."""
    if isinstance(call, Mapping) and "function" in call:
        return {**call, "function": _with_parsed_arguments(call["function"])}
    if isinstance(call, Mapping) and isinstance(call.get("arguments"), str):
        with suppress(ValueError):
            if isinstance(arguments := json.loads(call["arguments"] or "{}"), dict):
                return {**call, "arguments": arguments}
    return call


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return tokens.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)
    if isinstance(value, Mapping):
        return {_escaped(key, tokens): _escaped(each, tokens) for key, each in value.items()}
    return [_escaped(each, tokens) for each in value] if isinstance(value, list | tuple) else value


class ChatTemplate:
    """One template, with what it shows about a tokenizer's special tokens."""

    def __init__(self, tokenizer: "Tokenizer", source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        self._added = any_of(text for text in tokenizer.added_tokens if not text.isspace())

    def _probe(self, *roles: str, add_generation_prompt: bool = False, **last: Any) -> str:
        """`last` holds more keys for the last message."""
        *earlier, final = ({"role": role, "content": _ESCAPE if role == "assistant" else "x"} for role in roles)
        variables = {"messages": [*earlier, final | last], "add_generation_prompt": add_generation_prompt}
        variables |= {"tools": None, "documents": None, **self.tokenizer.named_tokens}
        with suppress(sandbox.TemplateRefusal):
            return sandbox.render(self.source, variables, datetime.now())
        return ""

    @cached_property
    def closing_tokens(self) -> list[str]:
        """The tokens that follow the assistant's text: in the last turn, and then in an earlier one."""
        texts = self._probe("user", "assistant"), self._probe("user", "assistant", "user")
        matches = (self._added.match(text.partition(_ESCAPE)[2].lstrip()) for text in texts)
        return [match[0] for match in matches if match]

    @cached_property
    def end_tokens(self) -> set[int]:
        """Every id that may end a turn."""
        return {*self.tokenizer.end_tokens, *(self.tokenizer.added_tokens[text].id for text in self.closing_tokens)}

    @cached_property
    def _end_texts(self) -> set[str]:
        return {text for text, token in self.tokenizer.added_tokens.items() if token.id in self.end_tokens}

    @cached_property
    def _to_escape(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The tokens that are plain text in the assistant's messages, and those in all others. A model may write
        special tokens, as around its reasoning, but not those that delimit turns."""
        delimiters = {*self._added.findall(self._probe("user")), *self._end_texts}
        special = {text for text, token in self.tokenizer.added_tokens.items() if token.is_special}
        in_prompt = self._added.findall(self._probe("user", add_generation_prompt=True))
        return any_of(delimiters), any_of({*delimiters, *special, *in_prompt})

    @cached_property
    def _needs_parsed_arguments(self) -> bool:
        """OpenAI's format has a tool call's arguments as JSON text. Most templates would quote that again or refuse it,
        but some take both forms, and DeepSeek's only the text."""

        def written(arguments: Any) -> str:
            call = {"id": "123456789", "type": "function", "function": {"name": "x", "arguments": arguments}}
            return self._probe("user", "assistant", content="", tool_calls=[call])

        from_object = written({"probed": "x"})
        return "probed" in from_object and from_object != written('{"probed": "x"}')

    def _with_parsed_calls(self, message: Message) -> Message:
        if isinstance(calls := message.get("tool_calls"), list) and self._needs_parsed_arguments:
            return {**message, "tool_calls": [_with_parsed_arguments(call) for call in calls]}
        return message

    def apply(
        self,
        messages: Any,
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = False,
        with_mask: bool = False,
        now: datetime | None = None,
        verbatim: bool = False,
    ) -> Chat:
        """With `verbatim`, special tokens count inside messages too, and the generation blocks are the whole mask."""
        messages, when = checked_messages(messages), now or datetime.now()
        if not verbatim:
            own, others = self._to_escape
            try:
                messages = [self._with_parsed_calls(each) for each in messages]
                messages = [_escaped(each, own if each["role"] == "assistant" else others) for each in messages]
                variables = _escaped(variables, others)
            except RecursionError:
                raise InputError("the messages or tools are nested too deeply") from None
        variables = {"tools": None, "documents": None, **self.tokenizer.named_tokens, **variables}

        def render(some: Sequence[Message], prompts: bool, marks: tuple[str, str] = ("", "")) -> str:
            given = {**variables, "messages": some, "add_generation_prompt": prompts}
            return sandbox.render(self.source, given, when, marks)

        escaped = render(messages, add_generation_prompt)
        text, plain = turns.remove_marks(escaped, _ESCAPE)
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the conversation has half a surrogate pair, {text[error.start]!a}") from None
        ids, offsets = self.tokenizer.tokenize_with_offsets(text, plain)
        if not with_mask:
            return Chat(text, ids, None)
        if add_generation_prompt:
            raise InputError("the assistant mask is for a whole conversation, without add_generation_prompt")
        spans, ends = [], any_of(self._end_texts)
        if _HAS_GENERATION_TAG.search(self.source) and all(message.get("weight", 1) for message in messages):
            spans = turns.generation_spans(render(messages, False, turns.GENERATION_MARKS), escaped)
        spans = spans or turns.inferred_spans(render, messages, escaped, ends)
        escapes = [position + count * len(_ESCAPE) for count, position in enumerate(plain)]
        starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
        mask = np.zeros(len(ids), bool)
        for span in spans:
            span = span if verbatim else turns.with_end_token(span, escaped, ends)
            start, stop = (at - len(_ESCAPE) * bisect_left(escapes, at) for at in span)
            mask |= (stops > start) & (starts < stop) & (start < stop)
        return Chat(text, ids, mask)
