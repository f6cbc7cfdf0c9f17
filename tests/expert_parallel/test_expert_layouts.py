"""Jobs under expert parallelism against one process: losses, gradients and their norm, with dropout on."""

from itertools import combinations

import pytest
from support.jobs import TINY, words
from support.ranks import needs_mpi
from support.simulator import needs_gpu_ranks

from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = needs_mpi

JOB = """--num-experts 4 --moe-ffn-hidden-size 32 --moe-router-load-balancing-type aux_loss seq_aux_loss
    --moe-aux-loss-coeff 0.5 0.3 --moe-z-loss-coeff 0.1 --optimizer sgd --seq-length 15 --micro-batch-size 1"""
DEEPSEEK = """--moe-shared-expert-intermediate-size 8 --moe-latent-size 8 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05 --mtp-num-layers 1 --swiglu
    --position-embedding-type rope --multi-latent-attention --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4
    --v-head-dim 8 --moe-expert-capacity-factor 1 --calculate-per-token-loss"""
HYBRID = "--hybrid-layer-pattern ME*E --num-layers 4 --mamba-head-dim 8 --mamba-state-dim 4 --mamba-num-groups 2"
GLM = """--position-embedding-type rope --length-per-sample 96 --gpt-prob 0.3 --deepnorm --glu-activation geglu
    --seq-length 128 --max-position-embeddings 128"""
MUON = "--optimizer muon --muon-fp32-matmul-prec high --adam-eps 0.01"

EP, ETP = "--expert-model-parallel-size 2", "--expert-tensor-parallel-size 2"
WHOLE_EXPERTS = "--expert-tensor-parallel-size 1"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SP, ALL_TO_ALL = f"{TP} --sequence-parallel", "--moe-token-dispatcher-type alltoall"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"


def case(layout, flags="", family="gpt"):
    return Comparison(script_of(family), words(TINY, JOB, flags), layout)


def assert_train_alike(cases, ranks, **options):
    found = compare_layouts(cases, ranks, **{"steps": 2} | options)
    assert {
        f"{i}: {each.layout}": wrong[:3] for i, (each, wrong) in enumerate(zip(cases, found, strict=True)) if wrong
    } == {}


def test_on_two_ranks():
    cases = [
        case(f"{EP} {ALL_TO_ALL} --zero-stage 3 {RECOMPUTED}", DEEPSEEK),
        case(f"{ETP} --zero-stage 2"),
        case(f"{EP} {WHOLE_EXPERTS} {TP}"),
    ]
    assert_train_alike(cases, 2)


def test_the_norm_counts_every_expert_once_when_expert_and_tensor_parallelism_meet():
    """Megatron's once missed experts here. Each comparison includes the gradient's norm."""
    assert_train_alike([case(f"{EP} {SP} {ALL_TO_ALL}")], 4, steps=1)


@pytest.mark.long
@needs_gpu_ranks
def test_over_nccl():
    flags = "--device cuda --num-layers 1 --global-batch-size 2"
    assert_train_alike([case(f"{EP} {ALL_TO_ALL}", flags)], 2, steps=1)


FEATURES = {
    "EP": EP,
    "ETP": ETP,
    "TP+SP": SP,
    "PP": PP,
    "DP": "",
    "ZeRO": "--zero-stage 3",
    "recomputation": RECOMPUTED,
}
FP8 = "--bf16 --fp8-format hybrid --fp8-recipe"


def layout_of(features):
    """Returns the flags, and the fewest ranks on which the experts have all the features."""
    flags = [FEATURES[name] for name in features] + [WHOLE_EXPERTS] * ("EP" in features and "ETP" not in features)
    has = set(features).intersection
    sharding = 2 ** (bool(has(["EP"])) + bool(has(["ETP"]))) if has(["EP", "ETP"]) else 1 + bool(has(["TP+SP"]))
    return " ".join(flags), sharding * (1 + bool(has(["DP", "ZeRO"]))) * (1 + bool(has(["PP"])))


def cases_of(groups, ranks, flags=""):
    layouts = [layout for layout, needed in map(layout_of, groups) if max(needed, 2) == ranks]
    return [case(each, flags) for each in layouts + [f"{each} {ALL_TO_ALL}" for each in layouts if EP in each]]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_pair_of_features(ranks):
    assert_train_alike(cases_of(combinations(FEATURES, 2), ranks), ranks)


@pytest.mark.long
def test_other_models_and_optimizers():
    cases = [
        case(f"{EP} {WHOLE_EXPERTS} {SP} --zero-stage 2"),
        case(f"{WHOLE_EXPERTS} {TP} --zero-stage 1"),
        case(f"{EP} {ETP} {TP} {ALL_TO_ALL} {RECOMPUTED}", DEEPSEEK),
        case(f"{EP} {INTERLEAVED} {ALL_TO_ALL} --zero-stage 2", f"{DEEPSEEK} --num-layers 4"),
        case(f"{EP} {INTERLEAVED} --zero-stage 3 --use-tp-pp-dp-mapping", "--num-layers 4"),
        case(f"--expert-model-parallel-size 4 {WHOLE_EXPERTS} {SP} {ALL_TO_ALL}", HYBRID, "mamba"),
        case(f"--expert-tensor-parallel-size 4 {SP}", HYBRID, "mamba"),
        case(f"{EP} {ALL_TO_ALL} --zero-stage 2", GLM, "glm"),
        case(f"{EP} {SP} --zero-stage 1", GLM, "glm"),
        case(f"{EP} --zero-stage 3 {ALL_TO_ALL}", MUON),
        case(f"{EP} {ETP}", f"{MUON} --swiglu"),
        case(f"{EP} {ETP} {ALL_TO_ALL}", "--moe-router-topk 1 --moe-router-pre-softmax --moe-apply-probs-on-input"),
    ]
    assert_train_alike(cases, 4)


@pytest.mark.long
@needs_gpu_ranks
def test_with_zero_and_the_pipeline_over_nccl():
    layouts = [f"{EP} --zero-stage 3 {RECOMPUTED}", f"{EP} {PP} --zero-stage 2", f"{EP} {SP}"]
    cases = [case(f"{each} {more}", "--device cuda") for each in layouts for more in ("", ALL_TO_ALL)]
    assert_train_alike(cases, 4, steps=1)


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed --fp8-param-gather", "blockwise"])
def test_fp8_with_each_feature(recipe):
    """Ranks scale their own shards, so layouts agree only within FP8's rounding: an eighth, in e5m2's gradients.

    Every token takes every expert here, since that rounding would otherwise change some choices.
    """
    width = 256 if recipe == "blockwise" else 64
    flags = f"{FP8} {recipe} --moe-router-topk 4 --hidden-size {width} --moe-ffn-hidden-size {width} --zero-stage 1"
    assert_train_alike(cases_of(combinations(FEATURES, 1), 2, flags), 2, tolerance=1 / 8)
