"""GPU ranks match one process, with the CUDA kernels and the NCCL backend. The simulator has a stand-in for NCCL."""

import pytest
from support.jobs import TINY, words
from support.simulator import needs_gpu_ranks

from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = [pytest.mark.cuda, needs_gpu_ranks]

JOB = words(TINY, "--device cuda --adam-eps 1e-2 --clip-grad 0.5 --init-method-std 0.1 --seq-length 15")
JOB += words("--hidden-dropout 0.2 --attention-dropout 0.2")
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 1"
GLM = "--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --deepnorm --position-embedding-type rotary"
HYBRID = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --hybrid-override-pattern M*"
TWO_RANKS = {
    "tensor": [
        ("gpt", LLAMA, f"{TENSOR} --sequence-parallel"),
        ("glm", GLM, TENSOR),
        ("mamba", HYBRID, f"{TENSOR} --sequence-parallel"),
    ],
    "pipeline": [
        ("gpt", "--reset-attention-mask", PIPELINE),
        ("gpt", "--num-layers 4", f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
    ],
    "data": [("gpt", "", f"--zero-stage {stage}") for stage in range(4)],
}


def assert_all_match(cases, ranks):
    comparisons = [Comparison(script_of(family), words(JOB, flags), layout) for family, flags, layout in cases]
    found = compare_layouts(comparisons, ranks, steps=2)
    assert dict(zip(cases, found, strict=True)) == {case: [] for case in cases}


@pytest.mark.parametrize("axis", TWO_RANKS)
def test_two_ranks_match_one_process(axis):
    assert_all_match(TWO_RANKS[axis], 2)


@pytest.mark.long
def test_four_ranks_match_one_process():
    cases = [
        ("gpt", "", f"{TENSOR} {PIPELINE} --sequence-parallel"),
        ("gpt", LLAMA, f"{TENSOR} --zero-stage 3"),
        ("glm", GLM, f"{PIPELINE} --zero-stage 2"),
        ("gpt", "--num-layers 4", "--pipeline-model-parallel-size 4"),
    ]
    assert_all_match(cases, 4)
