"""Attention's values and gradients against its float64 definition, for every kernel."""

import numpy as np
import pytest
from support.attention import Problem, assert_accurate, causal, documents, padded, prefix, window
from support.simulator import ON_A_GPU

import megac
from megac import _C, bfloat16, float16, float32


def on(*cases):
    return pytest.mark.parametrize("kernel, dtype", cases, indirect=["kernel"], ids=str)


every_kernel = on(("cpu", float32), ("cpu", bfloat16), ("plain", float32), ("mma", bfloat16), ("hopper", bfloat16))
tensor_cores = pytest.mark.parametrize("kernel", ["mma", "hopper"], indirect=True)
long_without_a_gpu = (lambda test: test) if ON_A_GPU else pytest.mark.long

# Tiles are 32, 64, 128 or 256 tokens long: the masks put their edges on, beside and far from those.
MASKS = {
    "one token": causal(1, 1),
    "causal": causal(1, 300),
    "causal, whole tiles": causal(2, 128),
    "causal, short samples": causal(20, 7),
    "padded": padded(140, [129, 0, 1, 63]),
    "padded, bidirectional": padded(270, [3, 270], bidirectional=True),
    "documents": documents(1, 126, 1, 1, 140, 33),
    "prefix": prefix(150, [140, 3]),
    "window": window(400, 70),
    "window of one": window(130, 0),
}


@every_kernel
@pytest.mark.parametrize("mask", MASKS)
def test_each_mask(kernel, dtype, mask, rng):
    heads = (1, 1, 8 if kernel == "plain" else 64)
    problem = Problem(rng, MASKS[mask], heads, dtype)
    if problem.mask.seen().sum(1).max() > 1:
        problem.check()
        return
    # A query with one key copies its value. The other gradients are the rounding of a difference of equal sums.
    results = problem.run()
    np.testing.assert_allclose(results["out"], problem.qkv[:, :, -1:], rtol=1e-6)
    np.testing.assert_allclose(results["dv"], problem.d_out, rtol=1e-5)
    np.testing.assert_allclose([results["dq"], results["dk"]], 0, atol=1e-5)


@tensor_cores
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
@pytest.mark.parametrize("size", [8, 32, 40, 64, 80, 96, 104, 128])
def test_each_head_size(kernel, dtype, size, rng):
    Problem(rng, causal(1, 150), (1, 1, size), dtype).check()


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16], ids=str)
@pytest.mark.parametrize("size", [1, 5, 36, 264, 1024])
def test_odd_and_large_heads(device, dtype, size, rng):
    Problem(rng, causal(2, 13), (2, 2, size), dtype).check()


@every_kernel
@pytest.mark.parametrize("heads", [(2, 1, 4), (2, 3, 4), (2, 3, 64), (1, 5, 128), (3, 1, 72)], ids=str)
def test_grouped_query_attention(kernel, dtype, heads, rng):
    """Two groups of three heads, of 4 and of 64 channels, are where a split of the fused projection has gone wrong."""
    Problem(rng, causal(2, 20 if kernel == "plain" else 70), heads, dtype).check()


@pytest.mark.parametrize("kernel", ["mma"], indirect=True)
def test_more_heads_than_fit_in_the_l2_cache(kernel, rng):
    """Tiles start one section of heads at a time. These heads make two sections, of unequal sizes."""
    Problem(rng, window(130, 2), (7, 37, 8), bfloat16).check()


@long_without_a_gpu
@tensor_cores
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("mask", [causal(2, 2048), prefix(1500, [700, 90]), window(3000, 511)])
def test_long_sequences(kernel, size, mask, rng):
    """On a GPU, many blocks then wait for the semaphore of one tile of dq."""
    problem = Problem(rng, mask, (1, 2, size), bfloat16)
    results = problem.run()
    assert_accurate(results, problem.dense, bfloat16)
    np.testing.assert_equal(problem.run(), results)


@every_kernel
@pytest.mark.parametrize("size, legacy_mask", [(64, False), (128, False), (64, True)])
def test_dropout_is_a_function_of_sample_column_and_head(kernel, dtype, size, legacy_mask, rng):
    """The backward pass replays the mask, and heads and samples have masks of their own."""
    heads = (1, 2, size // 16 if kernel == "plain" else size)
    Problem(rng, padded(150, [21, 150, 5]), heads, dtype, p=0.3, legacy_mask=legacy_mask).check()


@on(("cpu", float32), ("plain", float32), ("mma", float16), ("hopper", float16))
def test_scores_far_apart_do_not_overflow(kernel, dtype, rng):
    problem = Problem(rng, window(200, 150), (1, 1, 64), dtype, spread=6)
    if dtype != float32:
        problem.check()
        return
    for (name, got), want in zip(problem.run().items(), problem.dense().values(), strict=True):
        assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want), name  # a score near 100 is rounded by 4e-6


@every_kernel
def test_a_document_does_not_see_the_one_before(kernel, dtype, rng):
    """No kernel's fast path may ignore the document boundaries."""
    problem = Problem(rng, documents(70, 90), (1, 1, 64), dtype)
    before = problem.run()
    problem.qkv[:70] *= -2
    for name, after in problem.run().items():
        np.testing.assert_array_equal(after[70:], before[name][70:], name)
        assert (after[:70] != before[name][:70]).any()


@every_kernel
def test_a_rerun_gives_the_same_bits(kernel, dtype, rng):
    """With one seed, two runs must not differ."""
    problem = Problem(rng, causal(1, 270), (1, 2, 8 if kernel == "plain" else 64), dtype, p=0.1)
    np.testing.assert_equal(problem.run(), problem.run())


def test_a_batch_of_only_padding_gives_no_rows(device):
    qkv = megac.zeros(0, 3 * 64, dtype=bfloat16).requires_grad_()
    out = _C.fused_qkv_attention(qkv, padded(4, [0, 0]).batch(), (1, 1, 64))
    out.backward(out.detach())
    assert (out.shape, qkv.grad.shape) == ((0, 64), qkv.shape)


def test_an_unknown_kernel_is_refused(cuda, monkeypatch, rng):
    monkeypatch.setenv("MEGAC_CUDA_ATTENTION", "flash")
    with pytest.raises(ValueError, match="MEGAC_CUDA_ATTENTION is 'flash', expected hopper, mma or plain"):
        Problem(rng, causal(1, 4), (1, 1, 8), float32).run()
