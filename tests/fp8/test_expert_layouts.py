"""Experts in FP8 under the parallel layouts, recomputation and resuming."""

import numpy as np
import pytest
from support.jobs import curve, train
from support.ranks import needs_mpi, on_ranks

JOB = """--bf16 --fp8-format hybrid --lr 1e-3 --micro-batch-size 1 --train-iters 3 --clip-grad 0 --swiglu
    --hidden-size 128 --num-experts 3 --moe-ffn-hidden-size 256 --moe-aux-loss-coeff 1e-2 --fp8-recipe"""
LAYOUTS = ["--tensor-model-parallel-size 2 --sequence-parallel", "--pipeline-model-parallel-size 2", "--zero-stage 3"]


def losses(*flags):
    return np.ravel(curve(train(JOB, *flags).history, ("lm loss",))).tolist()


def on_two_ranks(recipe, folder):
    sharded = losses(recipe, "--zero-stage 1")
    losses(recipe, "--zero-stage 1 --fp8-param-gather --exit-interval 1 --save", folder)
    assert losses(recipe, "--zero-stage 1 --fp8-param-gather --load", folder) == sharded[1:]
    return [sharded, *(losses(recipe, layout) for layout in LAYOUTS)]


@needs_mpi
@pytest.mark.long
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_each_layout_follows_one_rank(recipe, tmp_path):
    alone = losses(recipe)
    assert losses(recipe, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1") == alone
    for found in on_ranks(2, on_two_ranks, recipe, tmp_path / "saved")[-1]:
        np.testing.assert_allclose(found, alone, rtol=2e-3)
