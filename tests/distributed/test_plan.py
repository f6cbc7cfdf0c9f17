"""Compares `megac plan` with real ranks, and with formulas that it does not use."""

import json
import subprocess
import sys

import pytest
from support.jobs import TINY, train, words
from support.ranks import needs_mpi, on_ranks

from megac import _C, cli
from megac.training.plan import bubble_fraction

JOB = "--num-layers 8 --hidden-size 192 --bf16 --train-iters 2 --seq-length 64 --max-position-embeddings 64"
JOB += " --global-batch-size 8"
HYBRID = "--hybrid-override-pattern M*M-M*M- --mamba-head-dim 16 --mamba-state-dim 16 --mamba-num-groups 2"
LAYOUTS = [("gpt", f"--zero-stage {stage}") for stage in range(4)] + [
    ("gpt", "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --global-batch-size 16"),
    ("gpt", "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|t*4||t*3L --global-batch-size 18"),
    ("mamba", f"--tensor-model-parallel-size 2 --sequence-parallel {HYBRID}"),
]


RUN_COMMANDS = "import json, sys; from megac import cli; [cli.main(argv) for argv in json.load(sys.stdin)]"


def plan_command(family, *flags):
    return ["plan", family, "--json", *words(TINY, JOB, *flags)]


def run_plans(commands):
    """Runs them in one new process, because a plan takes the place of the CUDA device."""
    python = [sys.executable, "-c", RUN_COMMANDS]
    output = subprocess.run(python, input=json.dumps(commands), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def plan(*flags):
    return run_plans([plan_command("gpt", *flags)])[0]


def parameters_and_peak(family, flags):
    model = train(JOB, flags, family=family).model
    held = {
        id(p): p.local_size for chunk in (model if isinstance(model, list) else [model]) for p in chunk.parameters()
    }
    return sum(held.values()), _C.memory_stats()["max_allocated"]


def under_each_layout():
    return [parameters_and_peak(*layout) for layout in LAYOUTS]


@needs_mpi
def test_each_ranks_parameters_and_peak_memory_match_a_real_run():
    plans = run_plans([plan_command(family, "--world-size 2", flags) for family, flags in LAYOUTS])
    for (_, flags), found, *ranks in zip(LAYOUTS, plans, *on_ranks(2, under_each_layout), strict=True):
        stages = list(found["job"]["stages"].values())
        for (parameters, peak), planned in zip(ranks, (stages[0], stages[-1]), strict=True):
            assert planned["parameters"] == parameters
            assert planned["peak"] == pytest.approx(peak, rel=0.1), flags


@pytest.mark.parametrize("ranks, chunks, micro_batches", [(2, 1, 1), (4, 1, 3), (8, 1, 176), (2, 2, 4), (4, 3, 8)])
def test_the_bubble_of_equal_stages_matches_the_1f1b_formula(ranks, chunks, micro_batches):
    stages = ranks * chunks
    expected = (ranks - 1) / (chunks * micro_batches + ranks - 1)
    assert bubble_fraction([1.0] * stages, [2.0] * stages, ranks, micro_batches) == pytest.approx(expected)


def test_communication_is_a_ring_all_reduce_and_one_send_per_micro_batch():
    flags = "--pipeline-model-parallel-size 2 --untie-embeddings-and-output-weights --global-batch-size 256"
    job = plan("--world-size 8", flags)["job"]
    assert job["micro_batches"] == 32
    for stage in job["stages"].values():
        assert stage["sent"]["pipeline"] == 32 * 2 * 64 * 192 * 2
        assert stage["sent"]["data"] == pytest.approx(2 * 3 / 4 * 4 * stage["parameters"], rel=0.01)
        assert stage["sent"]["tensor"] == 0


def test_the_listed_layouts_fit_and_their_flags_reproduce_them():
    card_gib = 0.03
    found = plan(f"--world-size 4 --global-batch-size 16 --card-gib {card_gib}")
    assert found["job"]["stages"]["0"]["peak"] > card_gib * 2**30
    assert {(one["tensor"], one["pipeline"]) for one in found["layouts"]} >= {(4, 1), (2, 2), (1, 4)}
    for one in found["layouts"]:
        assert max(stage["peak"] for stage in one["stages"].values()) <= 0.9 * card_gib * 2**30
    chosen = found["layouts"][1]
    again = plan("--world-size 4 --global-batch-size 16", chosen["flags"])["job"]
    assert all(again["stages"][stage] == estimate for stage, estimate in chosen["stages"].items())


def test_a_layout_that_cannot_work_is_refused_as_training_refuses_it():
    with pytest.raises(SystemExit, match=r"^megac: error: --tensor-model-parallel-size 4 .* ranks, 6"):
        cli.main(plan_command("gpt", "--world-size 6 --tensor-model-parallel-size 4"))
