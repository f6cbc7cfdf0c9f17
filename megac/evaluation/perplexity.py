"""Scores every token of some documents once: cuts them into windows, packs those, and sums their losses in float64."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from megac import _C, mpu
from megac._C import Tensor
from megac.core.masks import AttentionMask
from megac.core.textfiles import FilePath
from megac.data.preprocessing import FORMATS
from megac.errors import InputError
from megac.evaluation.documents import Document, DocumentReader
from megac.generation.engine import max_model_length
from megac.generation.generation_config import bos_ids
from megac.generation.model_runner import sampled_vocab_size
from megac.glm import GLMTokenizer
from megac.model import LanguageModel
from megac.model.forward_context import get_forward_context, set_forward_context
from megac.tokenizer import NullTokenizer
from megac.training.forward_backward import run_micro_batches

MAX_DEFAULT_LENGTH = 2048
_MICRO_BATCH_TOKENS = 2048  # shorter windows are packed up to this many
_MICRO_BATCHES_PER_STAGE = 8  # in one run of the pipeline's schedule


@dataclass(frozen=True)
class Score:
    """`nll` is the negative log-likelihood of all the tokens, in nats. `bytes` is None if the ids have no text."""

    documents: int
    tokens: int
    bytes: int | None
    nll: float
    seq_length: int
    stride: int

    @property
    def loss(self) -> float:
        return self.nll / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf

    @property
    def bits_per_byte(self) -> float | None:
        return self.nll / math.log(2) / self.bytes if self.bytes else None


class _Window(NamedTuple):
    ids: NDArray[np.int64]  # the model reads all but the last
    scored: int  # how many of the last ids; those before them are context


def _windows(document: Document, start: Sequence[int], length: int, stride: int) -> Iterator[_Window]:
    """Windows end after `length` tokens, then every `stride`, and at the document's end. All reach back as far as
    `length` allows."""
    ids, done = np.array(start, np.int64), len(start)  # the first `done` ids need no more scoring
    for chunk in document:
        ids = np.concatenate([ids, chunk])
        while (end := length + 1 if done <= length else done + stride) <= len(ids):
            yield _Window(ids[end - length - 1 : end], end - done)
            ids, done = ids[end - length - 1 :], length + 1
    if done < len(ids):
        yield _Window(ids[-length - 1 :], len(ids) - done)


def _packed(windows: Iterable[_Window]) -> Iterator[list[_Window]]:
    batch: list[_Window] = []
    tokens = 0
    for window in windows:
        if batch and tokens + len(window.ids) - 1 > _MICRO_BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(window)
        tokens += len(window.ids) - 1
    if batch:
        yield batch


def _forward_step(batches: Iterator[list[_Window]], model: LanguageModel) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The windows are packed into one sample, in which none sees another."""
    windows = next(batches)
    lengths, scored = np.array([(len(window.ids) - 1, window.scored) for window in windows]).T
    tokens = np.concatenate([window.ids[:-1] for window in windows])[None]
    labels = np.concatenate([window.ids[1:] for window in windows])[None]
    starts = np.repeat(lengths.cumsum() - lengths, lengths)[None]
    positions = np.arange(tokens.size) - starts

    def loss_func(losses: Tensor) -> tuple[Any, ...]:
        values = losses.numpy()[positions >= np.repeat(lengths - scored, lengths)]
        return losses, {"nll": (values.sum(dtype=np.float64), values.size)}

    # As in generation, experts have no capacity. With one, a token's loss would depend on later tokens.
    with set_forward_context(get_forward_context()._replace(is_scoring=True)):
        mask = AttentionMask(1, tokens.size, lo=Tensor(starts))
        return model(tokens, positions, mask, labels=labels), loss_func


@contextmanager
def _evaluation_mode(chunks: Sequence[LanguageModel]) -> Iterator[None]:
    training = [module for chunk in chunks for module in chunk.modules() if module.training]
    random_state = _C.get_random_state()
    try:
        for module in training:
            module.training = False
        yield
    finally:
        _C.set_random_state(*random_state)
        for module in training:
            module.training = True


def _sum_losses(chunks: Sequence[LanguageModel], windows: Iterable[_Window]) -> tuple[float, int]:
    """Data-parallel ranks take micro-batches in turn. All run equally many, since a layer may need the others."""
    dp, stages = mpu.get_data_parallel_group(), mpu.get_pipeline_model_parallel_world_size()
    batches, empty, nll, tokens = _packed(windows), [_Window(np.zeros(2, np.int64), 0)], 0.0, 0
    count = 1 if stages == 1 else _MICRO_BATCHES_PER_STAGE * stages
    is_hidden = None if mpu.get_world_group().rank == 0 else True  # None shows the bar only on a terminal
    with _evaluation_mode(chunks), tqdm(unit=" tokens", disable=is_hidden, leave=False, delay=2) as progress:
        while taken := list(islice(batches, count * dp.size)):
            own = (taken + [empty] * (-len(taken) % dp.size))[dp.rank :: dp.size]
            iterators = [iter(own) for _ in chunks]
            losses = run_micro_batches(_forward_step, chunks, iterators, count=len(own), size=1, seed=0, step=0)
            total, scored = losses.totals()["nll"]
            if not math.isfinite(total):
                raise InputError("the model's loss is not finite: its weights have diverged, or overflow their dtype")
            nll, tokens = nll + total, tokens + int(scored)
            progress.update(int(scored))
    return nll, tokens


def _window_sizes(model: LanguageModel, seq_length: int | None, stride: int | None) -> tuple[int, int]:
    limit = max_model_length(model)
    if seq_length is None and model.config.has_rope and not model.config.max_position_embeddings:
        raise InputError("the model has no max_position_embeddings, so --seq-length must say how far it was trained")
    seq_length = min(limit, MAX_DEFAULT_LENGTH) if seq_length is None else seq_length
    if not 1 <= seq_length <= limit:
        raise InputError(f"--seq-length is {seq_length}, expected 1 to the model's {limit} positions")
    if stride is not None and not 1 <= stride <= seq_length:
        raise InputError(f"--stride is {stride}, expected 1 to the --seq-length of {seq_length}")
    return seq_length, stride or seq_length


def _start_ids(model: LanguageModel, start_token: int | None) -> list[int]:
    """The context of a document's first token."""
    tokenizer = model.tokenizer
    if start_token is None:
        if not (tokenizer and (ids := tokenizer.prefix_and_suffix[0] or bos_ids(tokenizer))):
            raise InputError("the model has no tokenizer, so --start-token must give the id that precedes a document")
        return ids
    if not 0 <= start_token < (vocab_size := sampled_vocab_size(model)):
        raise InputError(f"--start-token is {start_token}, outside the model's vocabulary of {vocab_size}")
    return [start_token]


def _evaluate(
    model: Any,
    read: Callable[[DocumentReader], Iterator[Document]],
    seq_length: int | None = None,
    stride: int | None = None,
    start_token: int | None = None,
    append_eod: bool = False,
) -> Score:
    chunks = model if isinstance(model, list) else [model]
    if not isinstance(first := chunks[0], LanguageModel):
        raise InputError(f"the model is a {type(first).__name__}; evaluation takes a GPTModel or a MambaModel")
    if isinstance(first.tokenizer, GLMTokenizer) or first.config.position_axes == 2:
        raise InputError(
            "a GLM model fills blanks, and gives a text no left-to-right likelihood; for the loss of its own "
            "objective, run `megac pretrain glm` with --skip-train --full-validation"
        )
    if append_eod and not first.tokenizer:
        raise InputError("--append-eod needs a model with a tokenizer")
    (seq_length, stride), start = _window_sizes(first, seq_length, stride), _start_ids(first, start_token)
    tokenizer = first.tokenizer or NullTokenizer(first.config.vocab_size)
    reader, documents = DocumentReader(tokenizer, sampled_vocab_size(first), append_eod), 0

    def windows() -> Iterator[_Window]:
        nonlocal documents
        for document in read(reader):
            for number, window in enumerate(_windows(document, start[-seq_length:], seq_length, stride)):
                documents += number == 0
                yield window

    with first._own_process_groups():
        nll, tokens = _sum_losses(chunks, windows())
    if not tokens:
        raise InputError("there is nothing to evaluate: no document has a token")
    return Score(documents, tokens, reader.bytes if tokenizer.has_text else None, nll, seq_length, stride)


def evaluate(model: Any, documents: Iterable[str | Sequence[int]], **settings: Any) -> Score:
    """Scores texts or lists of ids. The settings are `seq_length`, `stride`, `start_token` and `append_eod`.

    `model` is this rank's part, or the list of its chunks. Every rank makes the same call, and gets the result.
    """
    if isinstance(documents, str | os.PathLike):
        raise InputError("documents is one string or path, expected a list of texts; evaluate_files reads files")
    return _evaluate(model, lambda reader: reader.read(documents), **settings)


def evaluate_files(
    model: Any,
    paths: FilePath | Iterable[FilePath],
    *,
    input_format: str | None = None,
    json_key: str = "text",
    **settings: Any,
) -> Score:
    """Scores text, JSON Lines, Parquet or token files, as `megac eval` does. The settings are those of `evaluate`."""
    if input_format not in (None, *FORMATS):
        raise InputError(f"input_format is {input_format!r}, expected one of {', '.join(FORMATS)}")
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return _evaluate(model, lambda reader: reader.read_files(names, json_key, input_format), **settings)
