"""Large blends: their order, their progress log, and the memory of their indices."""

from itertools import count

import numpy as np
import pytest

from megac.data import blending, gpt_dataset, progress
from megac.data.gpt_dataset import BlendedMegatronDatasetBuilder, GPTDataset, GPTDatasetConfig
from megac.data.indexed_dataset import IndexedDatasetBuilder

WEIGHTS = {
    "random": lambda rng, n: rng.random(n),
    "equal": lambda rng, n: np.ones(n),
    "small integers": lambda rng, n: rng.integers(1, 8, n),
    "tenths": lambda rng, n: rng.integers(1, 10, n) * 0.1,
    "last bits": lambda rng, n: 1 + rng.integers(4, size=n) * 2.0**-52,
    "nearly equal": lambda rng, n: 1 + rng.random(n) * 1e-13,
    "lopsided": lambda rng, n: 10.0 ** rng.uniform(-9, 0, n),
}


def by_definition(weights, counts, size):
    first, datasets = int(counts.sum()), []
    for draw in range(first, first + size):
        datasets.append(dataset := int(np.argmax(weights * max(draw, 1) - counts)))
        counts[dataset] += 1
    return datasets


@pytest.mark.parametrize("datasets", [1, 3, 257, 600])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_sample_comes_from_the_dataset_with_the_largest_deficit(kind, datasets, rng, monkeypatch):
    monkeypatch.setattr(blending, "_SAMPLES_PER_CALL", 700)
    blend = blending.BlendedDataset([], WEIGHTS[kind](rng, datasets), 2000)
    assert blend.dataset_index.tolist() == by_definition(blend.weights, np.zeros(datasets, np.int64), 2000)
    late = (blend.weights * 1e11).astype(np.int64)  # where rounding is coarser
    expected, drawn = by_definition(blend.weights, late.copy(), 1000), np.empty(1000, np.int32)
    blend._build_indices(late, np.empty(1000, np.int64), drawn)
    assert drawn.tolist() == expected


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("size", [0, 1, 2, 64, 65, 5000])
def test_the_shuffle_is_numpys_and_takes_as_many_random_words(size, dtype, monkeypatch):
    monkeypatch.setattr(gpt_dataset, "_ITEMS_PER_CALL", 100)
    ours, numpys, items = np.random.RandomState(size), np.random.RandomState(size), np.arange(size, dtype=dtype)
    gpt_dataset._shuffle(items, ours, "shuffling")
    assert (items.tolist(), ours.rand()) == (numpys.permutation(size).tolist(), numpys.rand())


@pytest.fixture
def prefix(tmp_path, rng):
    builder, lengths = IndexedDatasetBuilder(tmp_path / "data.bin"), rng.integers(20, size=500)
    builder.add_many(np.arange(lengths.sum()), lengths, [1] * 500)
    builder.finalize(tmp_path / "data.idx")
    return str(tmp_path / "data")


def blended(words, cls=GPTDataset):
    config = GPTDatasetConfig(1, 8, blend=words, split="1", inter_document_masking=True)
    return BlendedMegatronDatasetBuilder(cls, [60, 0, 0], config).build()[0]


@pytest.mark.parametrize("words", ["{0} {0}", "1 {0} 2 {0} 0.00001 {0}"])
def test_a_blended_dataset_keeps_the_indices_of_only_the_samples_that_are_read(prefix, words):
    class Untrimmed(GPTDataset):
        pass

    ours, untrimmed = (blended(words.format(prefix).split(), cls) for cls in (GPTDataset, Untrimmed))
    assert list(map(len, ours.datasets)) == ours.sample_counts.tolist() and len(untrimmed.datasets[0]) > 500
    assert ours.fingerprint == untrimmed.fingerprint
    np.testing.assert_equal(list(ours), list(untrimmed))


def test_only_slow_work_reports_progress(prefix, capsys, monkeypatch):
    blended([prefix] * 4)
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(progress, "monotonic", count(step=10).__next__)
    blended([prefix] * 4)
    log = capsys.readouterr().out
    assert "> blending: 0%" in log and "datasets: 75%" in log and f"> shuffling the samples of {prefix}" in log
