"""AttentionMask and the Batch's key ranges, against random dense masks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import megac
from megac import _C, AttentionMask, Batch


def random_mask(rng, samples, columns):
    """Documents, each with a bidirectional prefix, and holes of padding. Returns seen[b, i, j] and keep."""
    document = np.cumsum(rng.random((samples, columns)) < 0.2, axis=1)
    in_prefix = rng.random((samples, columns)) < 0.6
    for column in range(1, columns):
        in_prefix[:, column] &= in_prefix[:, column - 1] | (document[:, column] != document[:, column - 1])
    keep = rng.random((samples, columns)) < rng.choice([0.6, 1])
    seen = (document[:, :, None] == document[:, None]) & (np.tri(columns, dtype=bool) | in_prefix[:, None])
    return seen & keep[:, :, None] & keep[:, None], keep


def as_dense(lo, hi):
    return (lo[:, None] <= np.arange(len(lo))) & (np.arange(len(lo)) < hi[:, None])


@pytest.mark.parametrize("seed", range(40))
def test_a_dense_mask_converts_to_equivalent_key_ranges(seed):
    rng = np.random.default_rng(seed)
    samples, columns = map(int, rng.integers(1, [4, 14]))
    seen, keep = random_mask(rng, samples, columns)
    mask, width = AttentionMask.of(~seen[:, None]), int(rng.integers(1, columns + 1))
    assert_array_equal(mask.numpy()[:, 0], ~seen)
    assert_array_equal(mask[:, :, :width, :width].numpy()[:, 0], ~seen[:, :width, :width])
    assert_array_equal(AttentionMask.stack([mask, mask]).numpy()[samples:, 0], ~seen)

    batch = Batch(samples, columns, None, mask.lo, mask.hi, mask.keep)
    sample, column = np.nonzero(keep)
    expected = (sample[:, None] == sample) & seen[sample[:, None], column[:, None], column]
    lo, hi, query_lo, query_hi = batch.ranges.numpy()
    assert_array_equal(as_dense(lo, hi), expected)
    assert_array_equal(as_dense(query_lo, query_hi), expected.T)
    assert_array_equal(batch.starts.numpy(), lo)
    assert_array_equal(batch.positions.numpy()[0], column)

    x = rng.normal(size=(samples, columns, 3)).astype(np.float32)
    assert_array_equal(batch.pack(x).numpy(), x[keep])
    assert_array_equal(batch.unpack(batch.pack(x)).numpy(), x * keep[..., None])


def test_a_sliding_window_shortens_key_ranges_but_starts_no_sequence():
    batch = Batch(2, 4, window=1)
    assert batch.ranges.tolist()[:2] == [[0, 0, 1, 2, 4, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8]]
    assert batch.starts.tolist() == [0, 0, 0, 0, 4, 4, 4, 4]


def test_a_document_starts_after_each_eod():
    assert _C.document_starts([[9, 1, 9, 9], [1, 1, 9, 1]], 9).tolist() == [[0, 1, 1, 3], [0, 0, 0, 3]]


@pytest.mark.parametrize(
    "mask, message",
    [
        (np.tri(3, dtype=bool)[None, None], "no token sees itself"),
        (np.array([[[[0, 1, 1], [1, 0, 1], [0, 1, 0]]]]), "column 2 of sample 0 does not see one contiguous range"),
        (np.zeros((1, 2, 3, 3), bool), r"expected \[b, s\] or \[b, 1, s, s\]"),
    ],
)
def test_a_mask_that_key_ranges_cannot_express_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        AttentionMask.of(mask)


@pytest.mark.parametrize("runs", [{"lo": [[0, 1, 0]]}, {"hi": [[3, 2, 3]]}, {"lo": [[0, 2, 2]]}, {"hi": [[1, 2, 4]]}])
def test_key_ranges_that_move_back_or_miss_their_token_are_refused(runs):
    with pytest.raises(ValueError, match="a token must see itself, and neither end"):
        Batch(1, 3, **runs)


def kept(seed=1, step=0, sample=0, site=0, samples=1, keep=None):
    _C.set_random_state(seed, step, sample)
    batch = Batch(samples, 16, keep=keep)
    return batch.unpack(_C.residual_add(None, megac.ones(batch.tokens, 250), 0.25, batch, site)).numpy()


def test_dropout_is_a_function_of_global_coordinates(device):
    """Samples, sites, steps and seeds get different masks, which do not depend on batching or padding."""
    first, keep = kept(), np.arange(16)[None] % 3 > 0
    assert set(np.unique(first)) == {0, np.float32(4 / 3)}
    assert abs((first == 0).mean() - 0.25) < 0.025
    assert_array_equal(kept(samples=2), np.concatenate([first, kept(sample=1)]))
    assert_array_equal(kept(keep=keep), first * keep[..., None])
    for other in (kept(seed=2), kept(step=1), kept(sample=1), kept(site=1), np.roll(first, 1, 1), np.roll(first, 1, 2)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.06


def test_random_tensors_have_their_distribution_and_depend_on_the_seed(device):
    normal, uniform = megac.randn(20_001).numpy(), megac.rand(20_001).numpy()
    np.testing.assert_allclose([normal.mean(), normal.std(), (np.abs(normal) > 1.96).mean()], [0, 1, 0.05], atol=0.02)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [0, 0.25, 1], atol=0.01)
    megac.manual_seed(1234)
    assert_array_equal(megac.randn(20_001).numpy(), normal)
