"""Tokenizing a long text in parts. A library takes up to 200 bytes for each character that it is given at once.

Each part is tokenized with a margin of the text on either side, so that nothing is done to it that is meant for the
start or the end of a text. A cut is made only where the part before it and the part after it agree on a token boundary
and on all the tokens of the following margin.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeAlias

from megac.errors import InputError

Encode: TypeAlias = Callable[[str], list[int]]

# In characters. The margin is longer than any token, and divides by the usual lengths of tokens in a repetitive text.
MARGIN = 960
PART = 64 * MARGIN
LONGEST_PART = 2**21
_TRIES = 16
# Never inside white space: the end of a run of it can decide how all of it is split.
_WORD_ENDS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)[^\w\s]"))
_ANYWHERE = re.compile(r"(?<=\S)\S")


def _candidates(text: str, first: int, last: int, inside_words: bool) -> Iterator[int]:
    patterns = (*_WORD_ENDS, _ANYWHERE) if inside_words else _WORD_ENDS
    found = (islice(pattern.finditer(text, first, last), _TRIES) for pattern in patterns)
    return (match.start() for match in chain.from_iterable(found))


def _cut(encode: Encode, text: str, start: int, inside_words: bool) -> tuple[int, list[int], int] | None:
    """The first safe cut after `start`; the ids up to it, from the margin before `start`; and the number of ids in
    the margin before the cut. None if the rest of the text is one part."""
    length = PART
    while (first := start + length) + MARGIN < len(text):
        last = min(start + 2 * length, start + LONGEST_PART, len(text) - MARGIN)
        if first > start + LONGEST_PART:
            break
        for cut in _candidates(text, first, last, inside_words):
            before, around = encode(text[cut - MARGIN : cut]), encode(text[cut - MARGIN : cut + MARGIN])
            if around[: len(before)] == before and (after := around[len(before) :]):
                ids = encode(text[max(start - MARGIN, 0) : cut + MARGIN])
                if ids[-len(after) :] == after:
                    return cut, ids[: -len(after)], len(before)
        length *= 2
    if len(text) - start > LONGEST_PART:
        raise InputError(
            f"from character {start:,}, the text has no place within {LONGEST_PART:,} characters where it can be cut "
            "without changing its tokens; split the document"
        )
    return None


def in_parts(encode: Encode, text: str, inside_words: bool) -> Iterator[list[int]]:
    """`inside_words` is for BPE, where the end of a long word does not decide how its start is split."""
    start = skipped = 0
    while found := _cut(encode, text, start, inside_words):
        yield found[1][skipped:]
        start, _, skipped = found
    yield encode(text[max(start - MARGIN, 0) :])[skipped:]
