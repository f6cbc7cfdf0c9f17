"""Every layout gives the one-process loss, gradient norm and gradients, with dropout on, and keeps copies identical.

`compare_layouts` makes these checks in every case.
"""

import itertools
from functools import cache
from pathlib import Path

import pytest
from support.jobs import TINY, words
from support.ranks import needs_mpi

from megac.commands.pretrain import script_of
from megac.testing import check_layout
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = needs_mpi

# Two steps, so that the second shows the first one's update. A large epsilon keeps Adam from magnifying rounding.
COMMON = words(TINY, "--num-layers 4 --global-batch-size 8 --adam-eps 1e-2 --clip-grad 0.5 --init-method-std 0.1")
COMMON += words("--hidden-dropout 0.2 --attention-dropout 0.2")
MAMBA = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 4"
GLM = "--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --gpt-prob 0.4 --mask-prob 0.2"
FAMILIES = {
    "gpt": ("gpt", "--seq-length 15 --qk-layernorm"),
    "glm": ("glm", f"{GLM} --deepnorm --glu-activation geglu --position-embedding-type rotary"),
    "hybrid": ("mamba", f"{MAMBA} --hybrid-override-pattern M*-M --normalization RMSNorm --swiglu"),
}
FACTORS = {
    "family": list(FAMILIES),
    "tensor": [1, 2],
    "sequence": [False, True],
    "pipeline": [1, 2],
    "interleaved": [False, True],
    "data": [1, 2],
    "zero": [0, 1, 2, 3],
    "recompute": [None, "uniform", "block"],
    "packing": [False, True],
    "tied": [True, False],
}
TENSOR, SEQUENCE, PIPELINE = "--tensor-model-parallel-size", "--sequence-parallel", "--pipeline-model-parallel-size"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
USERS_SCRIPT = Path(__file__).with_name("users_script.py")


def ranks_of(case):
    return case["tensor"] * case["pipeline"] * case["data"]


def is_meaningful(case):
    needs = {"sequence": "tensor", "interleaved": "pipeline", "zero": "data"}
    return all(case[axis] > 1 for option, axis in needs.items() if case[option])


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


@cache
def pairwise_cases(sizes):
    """Cases on these numbers of ranks, chosen greedily until they hold every pair of values that any such case has."""
    cases = [dict(zip(FACTORS, values, strict=True)) for values in itertools.product(*FACTORS.values())]
    cases = [(case, pairs_in(case)) for case in cases if is_meaningful(case) and ranks_of(case) in sizes]
    missing, chosen = set().union(*(pairs for _, pairs in cases)), []
    while missing:
        case, pairs = max(cases, key=lambda entry: len(entry[1] & missing))
        chosen.append(case)
        missing -= pairs
    return chosen


def comparison(family, flags, layout):
    script, own = FAMILIES[family]
    return Comparison(script_of(script), words(COMMON, own, flags), layout)


def comparison_of(case):
    packing = "--aggregated-samples-per-sequence 2" if case["family"] == "glm" else "--reset-attention-mask"
    flags = [packing] * case["packing"] + ["--untie-embeddings-and-output-weights"] * (not case["tied"])
    layout = [f"{TENSOR} {case['tensor']} {PIPELINE} {case['pipeline']} --zero-stage {case['zero']}"]
    layout += [SEQUENCE] * case["sequence"] + [INTERLEAVED] * case["interleaved"]
    if case["recompute"]:
        layout.append(f"--recompute-granularity full --recompute-method {case['recompute']} --recompute-num-layers 1")
    return comparison(case["family"], " ".join(flags), " ".join(layout))


def assert_all_match(comparisons, ranks):
    found = compare_layouts(comparisons, ranks, steps=2)
    failures = [
        (" ".join(one.flags[len(COMMON) :]), one.layout, differences[:3])
        for one, differences in zip(comparisons, found, strict=True)
    ]
    assert comparisons
    assert [failure for failure in failures if failure[2]] == []


@pytest.mark.parametrize("ranks", [2, 4, pytest.param(8, marks=pytest.mark.long)])
def test_every_pair_of_features_matches_one_process(ranks):
    """GLM's batches drop their padding, so their tokens seldom divide."""
    cases = pairwise_cases((8,) if ranks == 8 else (2, 4))
    assert_all_match([comparison_of(case) for case in cases if ranks_of(case) == ranks], ranks)


def grouped(groups, micro_batch):
    flags = f"--hidden-size 64 --num-attention-heads 8 --kv-channels 12 --micro-batch-size {micro_batch}"
    return f"{flags} --num-layers 2 --group-query-attention --num-query-groups {groups} --position-embedding-type rope"


def test_uneven_layouts_on_two_ranks():
    recomputed = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 3"
    cases = [
        *(("gpt", grouped(groups, size), f"{TENSOR} 2") for groups, size in ((1, 1), (2, 2), (8, 1))),
        ("gpt", "--num-layers 5", f"{PIPELINE} 2 --decoder-first-pipeline-num-layers 1"),
        ("gpt", "", f"{PIPELINE} 2 --decoder-last-pipeline-num-layers 0"),
        ("gpt", "--global-batch-size 4", f"{PIPELINE} 2 {INTERLEAVED}"),
        ("gpt", "", f"{TENSOR} 2 {recomputed} --distribute-saved-activations"),
        ("gpt", "--optimizer sgd", f"{recomputed} --zero-stage 3"),
        ("glm", "--calculate-per-token-loss", "--zero-stage 2"),
        ("hybrid", "--hybrid-override-pattern M|*-|-|M --num-layers 5", f"{PIPELINE} 2"),
    ]
    assert_all_match([comparison(*case) for case in cases], 2)


def test_uneven_layouts_on_four_ranks():
    """With 128 rows each, the last tensor-parallel rank has only padding."""
    cases = [
        *(("gpt", grouped(groups, size), f"{TENSOR} 4 {SEQUENCE}") for groups, size in ((1, 2), (2, 1))),
        ("gpt", grouped(1, 2), f"{TENSOR} 2 --zero-stage 3"),
        ("hybrid", "--seq-length 1 --micro-batch-size 1", f"{TENSOR} 4 {SEQUENCE}"),
        *(("gpt", f"--global-batch-size {size}", f"{PIPELINE} 4") for size in (2, 6)),
        ("gpt", "--num-layers 8", f"{PIPELINE} 4 {INTERLEAVED}"),
        ("gpt", "--calculate-per-token-loss --eod-mask-loss", f"{PIPELINE} 2 --use-tp-pp-dp-mapping --zero-stage 1"),
    ]
    assert_all_match([comparison(*case) for case in cases], 4)


def test_users_own_layers_and_scripts():
    cases = [
        ("--variant own-layers", f"{TENSOR} 2"),
        ("--variant own-layers", f"{TENSOR} 2 {SEQUENCE}"),
        *(("--variant own-layers", f"--zero-stage {stage}") for stage in range(4)),
        ("--variant gathered-logits", f"{TENSOR} 2"),
        ("--variant split-logits", f"{TENSOR} 2 {SEQUENCE}"),
        ("--variant first-stage-has-the-batch --reset-attention-mask", f"{PIPELINE} 2 {INTERLEAVED}"),
        ("--variant own-model", f"{PIPELINE} 2"),
    ]
    assert_all_match([Comparison(USERS_SCRIPT, words(COMMON, flags), layout) for flags, layout in cases], 2)


def test_check_layout_finds_a_gradient_that_is_not_summed():
    with pytest.raises(AssertionError, match=r"gradient of decoder\.layers\.0\.gain is off"):
        check_layout(USERS_SCRIPT, words(COMMON, "--variant wrong-layers"), f"{TENSOR} 2 {SEQUENCE}", 2)
