"""Attention over a split batch gives the whole batch's output, dq, dk and dv, and the ranks' work is balanced."""

import os

import numpy as np
import pytest
from support.attention import causal, documents, padded, prefix, window
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_gpu_ranks

import megac
from megac import mpu
from megac.nn.functional import attention
from megac.nn.split_batch import SplitBatch, zigzag_owners

# The first are longer than a kernel's tile of keys. In the last, some ranks have no token.
MASKS = {
    "causal": causal(1, 601),
    "window": window(333, 20),
    "documents": documents(130, 1, 7, 200, 2),
    "prefix": prefix(150, [100, 3]),
    "padding": padded(150, [21, 0, 150], bidirectional=True),
    "one token": causal(1, 1),
}


def error_of_split(mask, heads, groups, qk_size, v_size, parts, p, dtype):
    """The largest difference from the whole batch's results, relative to the largest of those."""
    whole, rng = MASKS[mask].batch(), np.random.default_rng(0)
    split = SplitBatch.of(whole, mpu.get_context_parallel_group(), parts)
    shapes = (heads, qk_size), (groups, qk_size), (groups, v_size), (heads * v_size,)
    arrays = [megac.tensor(rng.normal(size=(whole.tokens, *shape))).to(dtype) for shape in shapes]
    results = []
    for batch in whole, split:
        *qkv, d_out = (batch.own_tokens(x).detach() for x in arrays)
        out = attention(*(x.requires_grad_() for x in qkv), batch, dropout_p=p, first_head=1)
        out.backward(d_out.view(out.shape))
        results.append([batch.gather_tokens(x.detach()).float().numpy() for x in (out, *(x.grad for x in qkv))])
    return max(np.abs(a - b).max() / max(np.abs(a).max(), 1) for a, b in zip(*results, strict=True))


def errors_on_this_rank(device, ranks, cases):
    megac.set_device(device)
    mpu.initialize_model_parallel(context_parallel_size=ranks)
    errors = {}
    for kernel, *case in cases:
        os.environ["MEGAC_CUDA_ATTENTION"] = kernel
        errors[kernel, *case] = error_of_split(*case, megac.float32 if device == "cpu" else megac.bfloat16)
    return errors


def assert_within(tolerance, device, ranks, cases):
    for errors in on_ranks(ranks, errors_on_this_rank, device, ranks, cases):
        assert {case: error for case, error in errors.items() if not error <= tolerance} == {}


@needs_mpi
def test_every_mask_and_number_of_heads_on_three_ranks():
    shapes = (2, 1, 16, 16, 2, 0.3), (5, 5, 12, 8, 1, 0.3), (4, 2, 8, 8, 2, 0)
    assert_within(1e-5, "cpu", 3, [("", mask, *shape) for mask in MASKS for shape in shapes])


@needs_gpu_ranks
@pytest.mark.cuda
@pytest.mark.long
def test_the_tensor_core_kernels_over_nccl():
    """The tolerance is a few roundings of bf16."""
    cases = [
        ("hopper", "causal", 2, 1, 64, 64, 2, 0.3),
        ("hopper", "documents", 2, 2, 128, 128, 1, 0),
        ("hopper", "window", 1, 1, 192, 128, 1, 0.3),
        ("mma", "prefix", 2, 1, 32, 32, 2, 0.3),
        ("mma", "documents", 2, 2, 32, 32, 1, 0),
    ]
    assert_within(2**-6, "cuda", 2, cases)


def test_a_row_is_divided_as_in_megatron():
    assert zigzag_owners(np.zeros(8, np.int64), 2).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("mask", [causal(1, 4096), documents(3001, 50, 999, *[3] * 15), padded(4096, [1500, 2777])])
def test_the_ranks_have_equal_tokens_and_query_key_pairs(mask, ranks):
    batch = mask.batch()
    owners, (lo, hi, *_) = zigzag_owners(batch.starts.numpy(), ranks), batch.ranges.numpy()
    for work in np.bincount(owners), np.bincount(owners, hi - lo):
        assert work.max() < 1.01 * work.mean()
