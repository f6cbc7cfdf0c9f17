"""Finds the assistant's turns in a rendered conversation, as ranges of characters.

No rule here searches for a turn's header, so no message can pose as another. Positions come from the template's
{% generation %} blocks, or else from rendering the conversation up to each turn.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from megac.errors import InputError

Message: TypeAlias = dict[str, Any]
Span: TypeAlias = tuple[int, int]

MAX_INFERRED_TURNS = 1000  # the time grows with their square


def new_mark() -> str:
    """A string that no message holds. It is digits, which a template's filters leave as they are."""
    return f"{secrets.randbits(96):029}"


def remove_marks(text: str, mark: str) -> tuple[str, list[int]]:
    """Returns the text without the mark, and the positions in it where the mark was."""
    parts, positions, length = text.split(mark), [], 0
    for part in parts[:-1]:
        positions.append(length := length + len(part))
    return "".join(parts), positions


_OPEN, _CLOSE, _ANCHOR = new_mark(), new_mark(), new_mark()
GENERATION_MARKS = _OPEN, _CLOSE
_ANCHORS = re.compile(rf"{_ANCHOR}(\d{{9}})")


def generation_spans(marked: str, text: str) -> list[Span]:
    """The outermost blocks of a rendering with GENERATION_MARKS. There are none if the marks changed the `text`."""
    parts = re.split(f"({_OPEN}|{_CLOSE})", marked)
    spans, depth, position, start = [], 0, 0, 0
    for part, mark in zip(parts[::2], parts[1::2], strict=False):
        position += len(part)
        start = start if depth else position
        depth += 1 if mark == _OPEN else -1
        if not depth:
            spans.append((start, position))
    return spans if "".join(parts[::2]) == text else []


def _with_anchor(message: Message, number: int) -> Message:
    """The anchor goes inside the content, since templates strip and test its ends."""
    content = message.get("content", "")
    if message["role"] == "assistant" or not (core := content.strip()):
        return message
    space = re.search(r"\s", core)
    at = content.index(core) + (space.start() if space else (len(core) + 1) // 2)
    return message | {"content": f"{content[:at]}{_ANCHOR}{number:09}{content[at:]}"}


def _split_anchors(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the text without anchors, and the position of each message's anchor by the message's number."""
    parts, anchors, position = _ANCHORS.split(marked), {}, 0
    for part, number in zip(parts[::2], parts[1::2], strict=False):
        anchors[int(number)] = position = position + len(part)
    return "".join(parts[::2]), anchors


def _common_length(one: str, other: str) -> int:
    differences = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _end_of_longest_suffix(suffix_of: str, text: str) -> int:
    """Where in `text` the longest suffix of `suffix_of` that occurs there ends."""
    found, missing = 0, len(suffix_of) + 1
    while missing - found > 1:
        length = (found + missing) // 2
        found, missing = (length, missing) if suffix_of[-length:] in text else (found, length)
    return text.index(suffix_of[-found:]) + found if found else 0


def inferred_spans(
    render: Callable[[Sequence[Message], bool], str], messages: Sequence[Message], text: str, ends: re.Pattern[str]
) -> list[Span]:
    """For a template without generation blocks. `render` takes messages and add_generation_prompt.

    A turn is what its message adds to the prompt for it. Some templates rewrite earlier turns, as Qwen3's drops their
    reasoning, so the renderings are compared only from an anchor in the message before the turn. A turn that is itself
    rewritten reaches to its end token, which `ends` matches.
    """
    if (count := sum(message["role"] == "assistant" for message in messages)) > MAX_INFERRED_TURNS:
        raise InputError(
            f"the assistant has {count:,} turns, but for a chat template without generation blocks the limit is "
            f"{MAX_INFERRED_TURNS:,}"
        )
    anchored = [_with_anchor(message, number) for number, message in enumerate(messages)]
    whole, anchors = _split_anchors(render(anchored, False))
    if whole != text:
        anchored, anchors = list(messages), {}
    spans: list[Span] = []
    origin, anchor, end = 0, None, 0

    def from_anchor(count: int, add_generation_prompt: bool) -> str:
        if not count:  # few templates take no messages
            return render([{"role": "assistant", "content": _ANCHOR}], False).partition(_ANCHOR)[0]
        part, found = _split_anchors(render(anchored[:count], add_generation_prompt))
        return part if anchor is None else part[found.get(anchor, 0) :]

    for number, message in enumerate(messages):
        if number in anchors:
            origin, anchor = anchors[number], number
        if message["role"] != "assistant":
            continue
        following = next((n for n in range(number, len(messages)) if messages[n]["role"] != "assistant"), None)
        limit = len(text) if following is None else anchors.get(following, len(text))
        prompt, turn, actual = from_anchor(number, True), from_anchor(number + 1, False), text[origin:limit]
        if actual.startswith(prompt) or anchor == number - 1 or not number:
            start = _common_length(prompt, actual)
        elif messages[number - 1]["role"] == "assistant":
            start = end - origin
        else:
            raise InputError(
                f"cannot tell where the turn of message {number + 1} begins, since the chat template leaves out or "
                "rewrites the message before it; mark the turns with {% generation %} and {% endgeneration %}"
            )
        if actual.startswith(turn):
            end = origin + len(turn)
        elif closings := list(ends.finditer(actual, start)):
            closing = closings[-1 if following is None or following in anchors else 0]
            end = origin + len(actual) - len(actual[closing.end() :].lstrip("\n"))
        else:
            end = origin + start + _end_of_longest_suffix(turn, actual[start:])
        if message.get("weight", 1):
            spans.append((origin + start, end))
    return spans


def with_end_token(span: Span, text: str, ends: re.Pattern[str]) -> Span:
    """Extends a turn that has no end token over the one that follows it."""
    start, end = span
    after = None if ends.search(text, start, end) else re.compile(rf"\s*(?:{ends.pattern})").match(text, end)
    return start, after.end() if after else end
