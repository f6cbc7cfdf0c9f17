"""Detects token files that another tokenizer made: from PREFIX.origin, or without that, from a sample of the ids."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.data.indexed_dataset import ORIGIN_SUFFIX, IndexedDataset, Origin
from megac.data.progress import with_progress
from megac.errors import InputError
from megac.tokenizer import NullTokenizer, Tokenizer
from megac.tokenizer.base import Fingerprint

_SAMPLED_DOCUMENTS, _SAMPLED_TOKENS = 16, 2048  # from each end of a file, and from the end of each
_MIN_DOCUMENTS, _MIN_TOKENS = 8, 200  # a smaller sample proves nothing
_REMEDY = "give the tokenizer that made it, or run megac preprocess again with this one"


def origin_of(tokenizer: Tokenizer, append_eod: bool) -> Origin:
    eod = tokenizer.eod if append_eod else None
    return (
        Origin(eod=eod) if isinstance(tokenizer, NullTokenizer) else Origin(tokenizer.fingerprint, repr(tokenizer), eod)
    )


def _sample_documents(file: IndexedDataset) -> dict[int, NDArray[Any]]:
    """Returns the last tokens of the file's first and last documents, by the index of their last sequence."""
    ends = file.document_indices[1:]
    lasts = {end - 1 for end in (*ends[:_SAMPLED_DOCUMENTS].tolist(), *ends[-_SAMPLED_DOCUMENTS:].tolist()) if end}
    return {last: ids[-_SAMPLED_TOKENS:] for last in sorted(lasts) if len(ids := file.get(last))}


def _apparent_eod(documents: Sequence[NDArray[Any]]) -> int | None:
    """Returns the id that ends every document and is larger than all the others, if there is one."""
    if len(documents) < _MIN_DOCUMENTS or len(ends := {ids.item(-1) for ids in documents}) > 1:
        return None
    before, end = np.concatenate([ids[:-1] for ids in documents]), int(ends.pop())
    return end if len(before) >= _MIN_TOKENS and before.max() < end else None


def _looks_like_bytes(ids: NDArray[Any]) -> bool:
    """Whether the ids are the bytes of a text: no control characters, and spaces between words."""
    if ids.max() > 256 or len(ids := ids[ids < 256].astype(np.uint8)) < _MIN_TOKENS:
        return False
    counts = np.bincount(ids, minlength=256)
    return bool(counts[:32].sum() == counts[list(b"\t\n\r")].sum() and counts[32] > len(ids) // 20)


def _check_ids(file: IndexedDataset, tokenizer: Any, has_text: bool) -> None:
    if not (sample := _sample_documents(file)):
        return
    documents = list(sample.values())
    ids = np.concatenate(documents)
    if ids.min() < 0 or ids.max().item() >= tokenizer.vocab_size:
        for sequence in sample:
            file.check_ids(sequence, tokenizer.vocab_size)
    if not has_text:
        return
    if _looks_like_bytes(ids) and tokenizer.detokenize(b"a a") != "a a":
        raise InputError(
            f"{file.path_prefix}.bin holds ByteTokenizer's ids, but the tokenizer is {tokenizer}: {_REMEDY}"
        )
    if (end := _apparent_eod(documents)) not in (None, tokenizer.eod):
        text = tokenizer.detokenize([end])
        is_special = tokenizer.piece(end).startswith(("<", "["))  # a chat model's eos differs from its base model's
        if not is_special and any(letter.isalnum() or letter == "\ufffd" for letter in text):
            raise InputError(
                f"the documents of {file.path_prefix}.bin end in id {end}, which {tokenizer} reads as {text!r}, "
                f"so another tokenizer made them: {_REMEDY}"
            )


def check_tokenizer(files: Sequence[IndexedDataset], tokenizer: Any, needs_eod: bool = False) -> None:
    """Raises InputError if another tokenizer made one of the files. If `tokenizer` is None or gives its ids no
    text, the files need only agree with each other."""
    base = getattr(tokenizer, "base", tokenizer)
    has_text = isinstance(base, Tokenizer) and base.has_text
    extends = cache(lambda fingerprint: base.extends(fingerprint))
    if not has_text:
        known = [file for file in files if file.origin.tokenizer]
        for file in known[1:]:
            _check_same_tokenizer(known[0], file)
    for file in with_progress(files if tokenizer else (), "checking token files"):
        origin = file.origin
        if has_text and origin.tokenizer and not extends(origin.tokenizer):
            raise InputError(
                f"{file.path_prefix}.bin was made by another tokenizer, {origin.tokenizer_name}, whose ids are not "
                f"those of {base}: {_REMEDY}. To train on these ids regardless, "
                f"delete {file.path_prefix}{ORIGIN_SUFFIX}"
            )
        if needs_eod and origin.eod not in (None, tokenizer.eod):
            raise InputError(
                f"the documents of {file.path_prefix}.bin end in id {origin.eod}, but the flags that reset or mask at "
                f"the end of a document look for {tokenizer.eod}: {_REMEDY}"
            )
        _check_ids(file, tokenizer, has_text and not origin.tokenizer)


def _check_same_tokenizer(first: IndexedDataset, second: IndexedDataset) -> None:
    """Both origins must name a tokenizer."""
    one, other = (Fingerprint.parse(str(file.origin.tokenizer)) for file in (first, second))
    if one.vocab != other.vocab or (one.library == other.library and one.rules != other.rules):
        raise InputError(
            f"{first.path_prefix}.bin and {second.path_prefix}.bin were made by different tokenizers, "
            f"{first.origin.tokenizer_name} and {second.origin.tokenizer_name}: preprocess both with one"
        )


def common_origin(files: Iterable[IndexedDataset]) -> Origin:
    """Returns what is known about the tokenizer of these files, and raises InputError if they have several."""
    dtype, known, eod = None, None, None
    ends: dict[int, str] = {}
    for file in files:
        if file.dtype != (dtype := file.dtype if dtype is None else dtype):
            raise InputError(f"{file.path_prefix}.bin holds {file.dtype} ids, but those before it hold {dtype}")
        if file.origin.tokenizer:
            _check_same_tokenizer(known := file if known is None else known, file)
        end = file.origin.eod
        if end is not None:
            eod = end
        elif not file.origin.tokenizer:
            end = _apparent_eod(list(_sample_documents(file).values()))
        if end is not None:
            ends.setdefault(end, f"those of {file.path_prefix}.bin in id {end}")
        if len(ends) > 1:
            found = " and ".join(ends.values())
            raise InputError(f"documents end differently, {found}: preprocess both with one tokenizer")
    return replace(Origin() if known is None else known.origin, eod=eod)
