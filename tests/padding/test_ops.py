"""Unpad, Repad, SeqLenInfo and AttnMaskType."""

import numpy as np
import pytest

import megac
from megac.glm import build_mask_matrix
from megac.padding import AttnMaskType, Repad, SeqLenInfo, Unpad

KEEP = np.array([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1]])


@pytest.mark.parametrize("trailing", [(), (5,), (2, 3)])
@pytest.mark.parametrize("indices", [[9, 0, 4], [], range(12)], ids=["some", "none", "all"])
def test_unpad_and_repad_are_each_others_gradient(device, rng, trailing, indices):
    indices = np.array(indices, np.int64)
    cells = rng.normal(size=(12, *trailing)).astype(np.float32)
    tokens = rng.normal(size=(len(indices), *trailing)).astype(np.float32)
    spread = np.zeros_like(cells)
    spread[indices] = tokens

    padded = megac.tensor(cells.reshape(3, 4, *trailing), requires_grad=True)
    dropped = Unpad.apply(padded, indices)
    dropped.backward(tokens)
    np.testing.assert_array_equal(dropped.numpy(), cells[indices], strict=True)
    np.testing.assert_array_equal(padded.grad.numpy(), spread.reshape(padded.shape), strict=True)

    packed = megac.tensor(tokens, requires_grad=True)
    restored = Repad.apply(packed, indices, 3, 4)
    restored.backward(cells)
    np.testing.assert_array_equal(restored.numpy(), spread, strict=True)
    np.testing.assert_array_equal(packed.grad.numpy(), cells[indices], strict=True)


def test_nan_in_padding_reaches_no_output_or_gradient(device):
    """Lengths 0, 1, 0 and 6 in a buffer of NaN; unused slots get zero output and zero gradient."""
    keep = np.arange(16) < np.array([[0], [1], [0], [6]])
    info = SeqLenInfo.materialize(keep)
    x = megac.tensor(np.where(keep, 2.0, np.nan)[..., None], requires_grad=True)
    out = Repad.apply(megac.square(Unpad.apply(x, info.indices)), info.indices, 4, 16)
    out.backward(np.where(keep, 1.0, np.nan).reshape(64, 1))
    np.testing.assert_array_equal(out.numpy().reshape(4, 16), 4 * keep)
    np.testing.assert_array_equal(x.grad.numpy()[..., 0], 4 * keep)
    assert info.cu_seqlens.tolist() == [0, 0, 1, 1, 7]


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([1, 3, 1], ValueError, "index 1 is repeated, at positions 0 and 2"),
        ([0, 1, 6], IndexError, r"index 6 at position 2 is outside \[0, 6\)"),
        ([0, -1, 2], IndexError, "index -1 at position 1"),
        ([[0, 1, 2]], ValueError, r"indices have shape \[1, 3\]"),
        ([0.0, 1.0, 2.0], TypeError, "not a float32"),
    ],
)
def test_bad_indices_are_named(indices, error, message):
    with pytest.raises(error, match=message):
        Unpad.apply(megac.zeros(2, 3, 4), indices)
    with pytest.raises(error, match=message):
        Repad.apply(megac.zeros(3, 4), indices, 2, 3)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"shape \[6\], expected \[b, s, ...\]"):
        Unpad.apply(megac.zeros(6), [0])
    with pytest.raises(ValueError, match="a row for each of the 2 indices"):
        Repad.apply(megac.zeros(3, 4), [0, 1], 2, 3)
    with pytest.raises(ValueError, match="a batch of -2 x 3"):
        Repad.apply(megac.zeros(1, 4), [0], -2, 3)


@pytest.mark.parametrize("mask", [KEEP, KEEP != 0, KEEP * 7, KEEP * -0.5], ids=["int", "bool", "sevens", "float"])
def test_lengths_count_the_non_zeros(mask):
    info = SeqLenInfo.materialize(megac.tensor(mask))
    assert (info.seqlens, info.indices.tolist(), info.cu_seqlens.tolist()) == ([2, 0, 2], [0, 1, 9, 11], [0, 2, 2, 4])
    assert (type(info.max_seqlen), info.max_seqlen) == (int, 2)
    assert (info.indices.dtype, info.cu_seqlens.dtype) == (megac.int64, megac.int32)


def test_a_size_alone_works_on_the_device_named_in_the_call(device):
    info = SeqLenInfo.materialize(size=(2, 3), device=device)
    assert (info.seqlens, info.cu_seqlens.tolist(), info.max_seqlen) == ([3, 3], [0, 3, 6], 3)
    assert info.indices.device == info.cu_seqlens.device == device
    assert Unpad.apply(megac.arange(6.0).view(2, 3, 1), info.indices).view(-1).tolist() == list(range(6))


def test_an_empty_batch_has_no_tokens():
    info = SeqLenInfo.materialize(size=(0, 3))
    assert (info.seqlens, info.indices.tolist(), info.cu_seqlens.tolist(), info.max_seqlen) == ([], [], [0], 0)


def test_materialize_says_what_it_needs():
    with pytest.raises(ValueError, match="needs attn_mask, or a size"):
        SeqLenInfo.materialize()
    with pytest.raises(ValueError, match=r"shape \[4\], expected \[b, s\]"):
        SeqLenInfo.materialize(KEEP[0])


def test_a_mask_of_hidden_keys_is_not_taken_for_one_of_kept_tokens():
    with pytest.raises(ValueError, match=r"shape \[1, 1, 4, 4\], expected \[b, s\]"):
        SeqLenInfo.materialize(build_mask_matrix([2], 1, 4))
    with pytest.raises(ValueError, match="build_mask_matrix"):
        AttnMaskType.prefix.mask(KEEP)
    assert [kind.value for kind in (AttnMaskType.padding, AttnMaskType.causal, AttnMaskType.paddedcausal)] == [1, 2, 3]


def test_each_mask_type_sees_what_its_name_says():
    real, earlier = (KEEP[:, :, None] & KEEP[:, None]) != 0, np.tri(4, dtype=bool)
    for kind, seen in (("padding", real), ("causal", np.stack([earlier] * 3)), ("paddedcausal", real & earlier)):
        np.testing.assert_array_equal(~AttnMaskType[kind].mask(KEEP).numpy()[:, 0], seen)
