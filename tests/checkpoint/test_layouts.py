"""A job that was saved under one parallel layout resumes under another, on real ranks."""

import itertools

import numpy as np
import pytest
from support.checkpoints import assert_same_tensors, tensors_in
from support.jobs import curve, train, words
from support.ranks import needs_mpi, on_ranks

from megac import checkpoint

pytestmark = needs_mpi

TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
GQA = "--swiglu --group-query-attention --num-query-groups 2 --normalization RMSNorm --disable-bias-linear"
MAMBA = "--hybrid-layer-pattern M*M- --mamba-state-dim 4 --mamba-head-dim 8 --mamba-num-groups 4"
RUN = "--num-layers 4 --micro-batch-size 1 --lr 1e-3 --lr-warmup-iters 3 --adam-eps 1e-4 --lr-decay-iters 10"
FAMILIES = {
    "gpt": RUN,
    "gpt llama": f"{RUN} {GQA} --position-embedding-type rope --untie-embeddings-and-output-weights",
    "mamba": f"{RUN} {GQA} {MAMBA} --position-embedding-type none",
}
# Layouts of four ranks. One run takes a step under each in turn.
LAYOUTS = [
    "--zero-stage 3 --async-save",
    f"{TENSOR} 4",
    f"{PIPELINE} 2 --num-virtual-stages-per-pipeline-rank 2 --zero-stage 2",
    f"{TENSOR} 2 --zero-stage 1 --async-save",
    f"{PIPELINE} 4 --decoder-first-pipeline-num-layers 0 --decoder-last-pipeline-num-layers 2",
    f"{TENSOR} 2 {PIPELINE} 2 --sequence-parallel",
]
KEYS = ("iteration", "consumed samples", "learning rate", "lm loss", "grad norm")


def run_jobs(family, *jobs):
    """Returns the jobs' histories, concatenated."""
    return [record for job in jobs for record in train(FAMILIES[family], job, family=family.split()[0]).history]


def resuming(folder, *flags):
    return words("--load", folder, "--save", folder, *flags)


def one_step_each(folder, families, layouts):
    step = f"--exit-interval 1 --train-iters {len(LAYOUTS) + 2}"
    return [run_jobs(family, *(resuming(folder / family, step, layout) for layout in layouts)) for family in families]


@pytest.mark.parametrize("families", [("gpt", "mamba"), pytest.param(("gpt llama",), marks=pytest.mark.long)])
def test_a_run_that_changes_its_layout_at_every_step_matches_an_uninterrupted_one(tmp_path, families):
    """At the end, a hybrid with SwiGLU and GQA goes from TP 2 x PP 2 to two data-parallel ranks."""
    phases = [one_step_each(tmp_path, families, [""])]
    phases += on_ranks(4, one_step_each, tmp_path, families, LAYOUTS)[:1]
    phases += on_ranks(2, one_step_each, tmp_path, families, [""])[:1]
    for family, histories in zip(families, zip(*phases, strict=True), strict=True):
        uninterrupted = tmp_path / f"uninterrupted {family}"
        expected = run_jobs(family, words("--train-iters", len(LAYOUTS) + 2, "--save", uninterrupted))
        np.testing.assert_allclose(curve(itertools.chain(*histories), KEYS), curve(expected, KEYS), rtol=1e-5)
        found, wanted = (tensors_in(checkpoint.find(run).folder) for run in (tmp_path / family, uninterrupted))
        assert sorted(found) == sorted(wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-4 * np.abs(value).max(), err_msg=name)


def run_at_once_and_in_halves(folder, cases):
    results = []
    for number, (family, flags) in enumerate(cases):
        at_once, halves = (
            resuming(folder / f"{name}-{number}", "--train-iters 10", flags) for name in ("at_once", "halves")
        )
        results.append((run_jobs(family, at_once), run_jobs(family, *[words(halves, "--exit-interval 5")] * 2)))
    return results


SCALED = "--fp16 --initial-loss-scale 1048576 --loss-scale-window 2 --hysteresis 2"
EXACT = [("gpt", f"{PIPELINE} 2 {SCALED} --eval-iters 1 --eval-interval 2"), ("mamba", f"{PIPELINE} 2 --bf16")]
MORE_EXACT = [
    (family, f"{layout} {precision}") for family in FAMILIES for layout in LAYOUTS for precision in (SCALED, "--bf16")
]


@pytest.mark.parametrize("ranks, cases", [(2, EXACT), pytest.param(4, MORE_EXACT, marks=pytest.mark.long)])
def test_under_the_same_layout_a_resumed_run_is_identical(tmp_path, ranks, cases):
    """10 steps against 5 + 5, with dropout, warm-up, mixed precision and a pipeline."""
    results = on_ranks(ranks, run_at_once_and_in_halves, tmp_path, cases)[0]
    for number, (at_once, halves) in enumerate(results):
        assert curve(halves, (*KEYS, "loss scale")) == curve(at_once, (*KEYS, "loss scale")), cases[number]
        found, expected = (tmp_path / f"{name}-{number}" / "iter_0000010" for name in ("halves", "at_once"))
        assert_same_tensors(tensors_in(found), tensors_in(expected))
        assert (found / "checkpoint.json").read_text() == (expected / "checkpoint.json").read_text()
        assert "master/decoder.final_layernorm.weight" in tensors_in(found)
    assert len({record["loss scale"] for record in results[0][0][5:]}) > 1


def test_under_zero_a_fresh_optimizer_starts_from_the_loaded_weights(tmp_path):
    """At stage 3 the optimizer exists before the weights are loaded."""
    run_jobs("mamba", words("--bf16 --no-save-optim --save", tmp_path / "first"))
    job = words("--bf16 --finetune --lr 1e-30 --load", tmp_path / "first", "--no-save-optim --save")
    on_ranks(2, run_jobs, "mamba", *(words(job, tmp_path / str(stage), "--zero-stage", stage) for stage in (1, 3)))
    for stage in "13":
        assert_same_tensors(tensors_in(tmp_path / stage), tensors_in(tmp_path / "first"))
