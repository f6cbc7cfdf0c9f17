"""Tokenizes a long text in chunks, with the ids of the whole."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeAlias

from megac.errors import InputError

# In characters. The margin is longer than any token, and divides by the usual lengths of tokens in a repetitive text.
CHUNK_MARGIN = 960
CHUNK_LENGTH = 64 * CHUNK_MARGIN
MAX_CHUNK_LENGTH = 2**21
_MAX_CUTS_TRIED = 16  # for each pattern
# A cut is never inside white space, because the end of a run of it can decide how all of it is tokenized.
_WORD_ENDS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)[^\w\s]"))
_INSIDE_WORDS = re.compile(r"(?<=\S)\S")

_Encode: TypeAlias = Callable[[str], list[int]]


def encode_in_chunks(encode: _Encode, text: str, inside_words: bool) -> Iterator[list[int]]:
    """Tokenizer libraries take up to 200 bytes for each character that they get at once, so a long text is chunked.

    Each chunk is encoded with a margin of the text on either side, so that it is not treated as the start or the end
    of a text. `inside_words` allows cuts within a word, which is safe for BPE.
    """
    start = margin_ids = 0
    while found := _next_cut(encode, text, start, inside_words):
        cut, ids, next_margin_ids = found
        yield ids[margin_ids:]
        start, margin_ids = cut, next_margin_ids
    yield encode(text[max(start - CHUNK_MARGIN, 0) :])[margin_ids:]


def _next_cut(encode: _Encode, text: str, start: int, inside_words: bool) -> tuple[int, list[int], int] | None:
    """Returns the first safe cut after `start`, the ids from the margin before `start` up to the cut, and the number
    of ids in the margin before the cut. Returns None if the rest of the text is one chunk.

    A cut is safe if the chunks before and after it agree on a token boundary there, and on the following margin's ids.
    """
    length = CHUNK_LENGTH
    while (first := start + length) + CHUNK_MARGIN < len(text):
        last = min(start + 2 * length, start + MAX_CHUNK_LENGTH, len(text) - CHUNK_MARGIN)
        if first > start + MAX_CHUNK_LENGTH:
            break
        for cut in _candidate_cuts(text, first, last, inside_words):
            before = encode(text[cut - CHUNK_MARGIN : cut])
            around = encode(text[cut - CHUNK_MARGIN : cut + CHUNK_MARGIN])
            if around[: len(before)] == before and (after := around[len(before) :]):
                ids = encode(text[max(start - CHUNK_MARGIN, 0) : cut + CHUNK_MARGIN])
                if ids[-len(after) :] == after:
                    return cut, ids[: -len(after)], len(before)
        length *= 2
    if len(text) - start > MAX_CHUNK_LENGTH:
        raise InputError(
            f"from character {start:,}, the text has no place within {MAX_CHUNK_LENGTH:,} characters where it can be "
            "cut without changing its tokens; split the document"
        )
    return None


def _candidate_cuts(text: str, first: int, last: int, inside_words: bool) -> Iterator[int]:
    patterns = (*_WORD_ENDS, _INSIDE_WORDS) if inside_words else _WORD_ENDS
    found = (islice(pattern.finditer(text, first, last), _MAX_CUTS_TRIED) for pattern in patterns)
    return (match.start() for match in chain.from_iterable(found))
