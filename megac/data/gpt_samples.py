"""Samples for next-token prediction: windows of seq_length + 1 tokens over shuffled, joined sequences."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac import _C
from megac.data.gpt_config import GPTDatasetConfig
from megac.data.index_cache import cached, digest
from megac.data.indexed_dataset import IndexedDataset
from megac.data.progress import Progress
from megac.errors import InputError

_SHUFFLED_AT_ONCE = 1 << 20  # between chances to act on Ctrl-C


def _shuffle(items: NDArray[Any], random: np.random.RandomState, task: str) -> None:
    """As `random.shuffle(items)`, which cannot be interrupted."""
    if len(items) > 2**32:  # NumPy takes wider random words there
        return random.shuffle(items)
    left, progress = len(items), Progress(task, len(items))
    while left > 1:
        progress.report(len(items) - left)
        words = random.randint(2**32, size=min(left - 1, _SHUFFLED_AT_ONCE), dtype=np.uint32)
        left = _C.shuffle(words, items[:left], items.itemsize)


def _item(text: NDArray[np.int64], boundaries: Any, config: GPTDatasetConfig) -> dict[str, NDArray[Any]]:
    """`boundaries` are the columns at which a sequence of the file starts. In place of an [s, s] mask, an item whose
    attention restarts has `document_starts`: the first column that each token sees."""
    tokens, labels = text[:-1], text[1:]
    columns, loss_mask = np.arange(len(tokens)), np.ones(len(tokens), np.float32)

    def starts(at_eod: bool) -> NDArray[np.int64]:
        is_first = np.zeros(len(text), bool)
        is_first[1:] = at_eod and tokens == config.tokenizer.eod
        is_first[boundaries] |= config.inter_document_masking
        return np.maximum.accumulate(columns * is_first[:-1])

    item: dict[str, NDArray[Any]] = {"text": text, "tokens": tokens, "labels": labels}
    item |= {"loss_mask": loss_mask, "position_ids": columns}
    if config.reset_position_ids or config.inter_document_masking:
        item["position_ids"] = columns - starts(config.reset_position_ids)
    if config.reset_attention_mask or config.inter_document_masking:
        item["document_starts"] = starts(config.reset_attention_mask)
    if config.eod_mask_loss:
        loss_mask[tokens == config.tokenizer.eod] = 0
    if (pad := getattr(config.tokenizer, "pad", None)) is not None:
        loss_mask[labels == pad] = 0
        item["tokens"], item["labels"] = np.where(tokens == pad, 0, tokens), np.where(labels == pad, 0, labels)
    return item


def samples_in_an_epoch(file: IndexedDataset, sequences: range, sequence_length: int) -> int:
    return (int(file.sequence_lengths[sequences.start : sequences.stop].sum(dtype=np.int64)) - 1) // sequence_length


class GPTDataset:
    """At least `num_samples` samples from some of a file's sequences, in whole epochs; one epoch for None.

    `fingerprint` changes whenever the order of the samples does.
    """

    def __init__(
        self, file: IndexedDataset, sequences: range, num_samples: int | None, config: GPTDatasetConfig
    ) -> None:
        self.dataset, self.sequences, self.num_samples, self.config = file, sequences, num_samples, config
        lengths = file.sequence_lengths[sequences.start : sequences.stop]
        tokens, stride, wanted = int(lengths.sum(dtype=np.int64)), config.sequence_length, num_samples or 0
        if tokens == 0:
            raise InputError(f"{file.path_prefix} has no tokens in sequences {sequences.start} to {sequences.stop}")
        self.num_epochs = (wanted * stride + tokens) // tokens
        count, places = (self.num_epochs * tokens - 1) // stride, self.num_epochs * len(sequences)
        # A last epoch of which training reads less than 80% is shuffled apart, so that the others are read whole.
        earlier = ((self.num_epochs - 1) * tokens - 1) // stride
        is_apart = self.num_epochs > 1 and wanted - earlier < int(0.8 * ((tokens - 1) // stride))

        def fill(place: NDArray[Any], shuffle: NDArray[Any], offset: NDArray[Any], order: NDArray[Any]) -> None:
            random = np.random.RandomState(config.random_seed)
            order.reshape(self.num_epochs, -1)[:] = np.arange(len(sequences), dtype=np.int32)
            for first in range(0, count, _SHUFFLED_AT_ONCE):
                shuffle[first:][:_SHUFFLED_AT_ONCE] = np.arange(first, min(first + _SHUFFLED_AT_ONCE, count))
            for name, array, cut in (("sequences", order, places - len(sequences)), ("samples", shuffle, earlier)):
                for part in (array[:cut], array[cut:]) if is_apart else (array,):
                    _shuffle(part, random, f"shuffling the {name} of {file.path_prefix}")
            _C.find_windows(lengths.copy(), order, stride, place, offset)  # the copy is aligned

        key = digest("gpt", lengths, stride, config.random_seed, self.num_epochs, is_apart)
        layout = [(np.int64, count + 1), (np.int64, count), (np.int32, count + 1), (np.int32, places)]
        folder = config.cache_folder(file.path_prefix, count + places)
        self._place, self.shuffle_index, self._offset, self._order = cached(folder, key, layout, fill)
        self.fingerprint = digest(key, sequences, file.tokens[:4096], file.tokens[-4096:])

    def keep_first(self, count: int) -> None:
        """Frees the index of the other samples, if they are most of it and it is in memory. A blend may read only a
        few samples of each member, though they come from a shuffle of all."""
        if 4 * count > len(self) or not self._order.flags.writeable:
            return
        edges = (self.shuffle_index[:count, None] + [0, 1]).ravel()
        firsts, lasts = self._place[edges].reshape(-1, 2).T
        sizes = lasts + 1 - firsts
        starts = sizes.cumsum() - sizes
        self._order = self._order[np.arange(sizes.sum()) + np.repeat(firsts - starts, sizes)]
        self._place, self._offset = np.stack([starts, starts + sizes - 1], 1).ravel(), self._offset[edges]
        self.shuffle_index = np.arange(0, 2 * count, 2)

    @property
    def document_index(self) -> NDArray[np.int32]:
        return self._order + self.sequences.start

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        window, file = self.shuffle_index.item(index), self.dataset
        members = self._order[self._place[window] : self._place[window + 1] + 1] + self.sequences.start
        pieces = [file.get(member) for member in members.tolist()]
        pieces[-1] = pieces[-1][: self._offset.item(window + 1) + 1]
        pieces[0] = pieces[0][self._offset.item(window) :]
        text = np.concatenate(pieces).astype(np.int64)
        vocab_size = self.config.tokenizer.vocab_size if self.config.tokenizer else 2**31
        if text.min() < 0 or text.max() >= vocab_size:
            for member in members.tolist():
                file.check_ids(member, vocab_size)
        return _item(text, np.cumsum([len(piece) for piece in pieces[:-1]], dtype=np.int64), self.config)


class MockGPTDataset:
    """Needs no files. Its documents count upwards from a random id, so a model can learn them."""

    def __init__(self, split: str, num_samples: int, config: GPTDatasetConfig) -> None:
        if config.tokenizer is None:
            raise InputError("--mock-data needs a tokenizer, for the size of the vocabulary")
        self.num_samples, self.config = num_samples, config
        self.fingerprint = digest(
            "mock", split, config.random_seed, config.sequence_length, config.tokenizer.vocab_size
        )

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng([int(self.fingerprint, 16), range(len(self))[index]])
        tokenizer, length = self.config.tokenizer, self.config.sequence_length
        text = (random.integers(tokenizer.vocab_size) + np.arange(length + 1)) % tokenizer.vocab_size
        end = random.integers(length)
        text[end] = tokenizer.eod
        return _item(text, [end + 1], self.config)
