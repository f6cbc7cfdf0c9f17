"""--fp8-param-gather sends half the bytes, and changes no weight."""

import json

import pytest
from support.jobs import TINY, train, words
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_gpu_ranks, run_python

from megac import checkpoint

# The gradient norm sums the buckets in another order, so clipping by it would change the rounding.
JOB = """--bf16 --fp8-format hybrid --clip-grad 0 --hidden-size 48 --ffn-hidden-size 144 --micro-batch-size 1
    --train-iters 3 --eval-iters 1 --eval-interval 2 --check-weight-hash-across-dp-replicas-interval 1"""
QUICK = [("delayed", 1), ("tensorwise", 2), ("blockwise", 3)]
REST = [(recipe, stage) for recipe, _ in QUICK for stage in (1, 2, 3) if (recipe, stage) not in QUICK]


def outcome(folder, *flags):
    model, history = train(JOB, *flags, "--save", folder)
    saved = checkpoint.find(folder)
    weights = {name: stored[...].tobytes() for name, stored in saved.tensors().items()}
    in_memory = [
        p.numpy().tobytes() for p in model.parameters() if not (p.zero_bucket and p.zero_bucket.zero_stage == 3)
    ]
    return history[-1]["lm loss"], history.evaluations, weights, in_memory


def compare(folder, cases, layout):
    for recipe, stage in cases:
        flags, here = words("--fp8-recipe", recipe, "--zero-stage", stage, layout), folder / f"{recipe}{stage}"
        plain, gathered = outcome(here / "plain", flags), outcome(here / "fp8", flags, "--fp8-param-gather")
        assert plain == gathered, (recipe, stage)
    train(JOB, flags, "--fp8-param-gather --exit-interval 1 --save", folder / "stopped")
    assert outcome(folder / "resumed", flags, "--fp8-param-gather --load", folder / "stopped") == plain


@needs_mpi
@pytest.mark.parametrize(
    "ranks, cases, layout",
    [
        (2, QUICK[::-1], ""),
        pytest.param(
            2,
            REST,
            "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
            marks=pytest.mark.long,
        ),
        pytest.param(
            4,
            QUICK,
            "--hidden-size 64 --ffn-hidden-size 288 --tensor-model-parallel-size 2 --sequence-parallel",
            marks=pytest.mark.long,
        ),
        pytest.param(
            2, QUICK, "--device cuda --num-layers 1", marks=[pytest.mark.long, pytest.mark.cuda, needs_gpu_ranks]
        ),
        pytest.param(4, QUICK, "--pipeline-model-parallel-size 2", marks=pytest.mark.long),
    ],
)
def test_losses_evaluations_checkpoints_and_the_final_model_keep_their_bits(ranks, cases, layout, tmp_path):
    on_ranks(ranks, compare, tmp_path, cases, layout)


def test_the_weights_travel_as_one_byte_each():
    job = words(TINY, JOB, "--world-size 2 --global-batch-size 2 --hidden-size 256 --ffn-hidden-size 1024")
    program = """import sys; from megac import cli
for stage in "13":
    [cli.main([*sys.argv[1:], "--zero-stage", stage, *more]) for more in ([], ["--fp8-param-gather"])]"""
    lines = run_python("-c", program, "plan", "gpt", "--json", *job).stdout.splitlines()
    sent = [json.loads(line)["job"]["stages"]["0"]["sent"]["data"] for line in lines]
    shard = 2 * 12 * 256**2 // 2
    assert sent[0] - sent[1] == pytest.approx(shard, rel=0.01)
    assert sent[2] - sent[3] == pytest.approx(2 * shard, rel=0.01)  # forward and backward
