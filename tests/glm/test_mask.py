import numpy as np
import pytest
from support.glm import by_name, recorded

import megac
from megac.glm import build_mask_matrix


def rows_of(mask):
    return [["".join(map(str, row.astype(int))) for row in sample[0]] for sample in mask.numpy()]


@pytest.mark.parametrize("case", recorded("mask_matrix")["cases"], ids=by_name)
def test_masks_are_the_recorded_ones(case):
    mask = build_mask_matrix(megac.tensor(case["separator"]), case["batch_size"], case["seq_length"]).to(megac.bool)
    assert list(mask.numpy().shape) == case["shape"]
    assert rows_of(mask) == case["blocked"]


def test_lengths_mark_each_slots_padding():
    mask = build_mask_matrix([[2, 9]], 1, 6, lengths=[[3, 2]])
    assert rows_of(mask) == [["001111", "001111", "000111", "111001", "111001", "111111"]]


def test_a_truncated_mask_clips_the_slots_and_keeps_the_separators():
    mask = build_mask_matrix([[2, 3], [4, 1]], 2, 8)
    np.testing.assert_array_equal(mask.truncate(6).numpy(), mask.numpy()[:, :, :6, :6])


def test_a_mask_of_a_million_columns_stays_small():
    before = megac.memory_stats("cpu")["allocated"]
    mask = build_mask_matrix([1000], 1, 2**20)
    assert megac.memory_stats("cpu")["allocated"] - before < 16 * mask.size(-1)


@pytest.mark.parametrize(
    ("separator", "lengths", "message"),
    [
        (3, None, r"shape \[\], expected \[1\]"),
        ([[[[3]]]], None, r"shape \[1, 1, 1, 1\]"),
        ([3, 3], None, r"shape \[2\], expected \[1\]"),
        ([[1, 1, 1]], None, "8 columns do not divide into 3 slots"),
        ([-1], None, "separator -1"),
        ([[[1, 1], [4, 3]]], None, "cover 7 of its 8 columns"),
        ([[[1, 1], [4, 2**62]]], [[1, 1]], "wider than its 8 columns"),
        ([[1, 1]], [[5, 1]], "length 5 and width 4"),
        ([[1, 1]], [2, 2], r"lengths have shape \[2\], expected \[1, 2\]"),
        ([1.5], None, "expected integers"),
    ],
)
def test_bad_separators_are_named(separator, lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_mask_matrix(separator, 1, 8, lengths)
