"""Latent attention under each parallel layout, against one process and with dropout on."""

import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.jobs import TINY, words
from support.latent import DEEPSEEK
from support.ranks import needs_mpi, on_ranks

from megac import mpu
from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = needs_mpi

COMMON = words(TINY, "--adam-eps 1e-2 --init-method-std 0.2 --hidden-dropout 0.2 --attention-dropout 0.2")
COMMON += words("--multi-latent-attention --kv-lora-rank 7 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 6")
LOW_RANK = "--q-lora-rank 9 --qk-layernorm --mla-bias --sandwich-norm --rotary-scaling-factor 4 --mscale-all-dim 1"
GLM = """--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --gpt-prob 0.4 --deepnorm
    --position-embedding-type rotary --rotary-embedding-2d"""
HYBRID = "--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 4 --hybrid-layer-pattern M+"
TENSOR, SEQUENCE = "--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
ODD = "--seq-length 15 --micro-batch-size 1"  # so that sequence parallelism pads a shard
CASES = [
    ("gpt", LOW_RANK, TENSOR),
    ("gpt", "--qk-layernorm", f"{TENSOR} {RECOMPUTED}"),
    ("gpt", f"{LOW_RANK} {ODD}", SEQUENCE),
    ("gpt", f"{ODD} --reset-attention-mask --reset-position-ids", f"{SEQUENCE} {RECOMPUTED}"),
    ("gpt", LOW_RANK, "--zero-stage 3"),
    ("glm", f"{LOW_RANK} {GLM}", SEQUENCE),
    ("mamba", HYBRID, "--pipeline-model-parallel-size 2"),
]


@pytest.mark.parametrize(
    "cases", [CASES[:1], pytest.param(CASES[1:], marks=pytest.mark.long)], ids=["tensor", "others"]
)
def test_each_layout_gives_the_gradients_of_one_process(cases):
    """Without sequence parallelism, Megatron has left the shared key's gradient unsummed over the tensor ranks."""
    comparisons = [Comparison(script_of(family), words(COMMON, flags), layout) for family, flags, layout in cases]
    assert compare_layouts(comparisons, 2, steps=2) == [[]] * len(cases)


SETTINGS, PROMPTS = DEEPSEEK | {"num_query_groups": None}, prompts_of("llama", [1, 5, 18])


def decode_on_two_tensor_ranks():
    mpu.initialize_model_parallel(2, 1)
    return [decoded(small_model("llama", **SETTINGS, sequence_parallel=each), PROMPTS, 4) for each in (False, True)]


@pytest.mark.long
def test_tensor_ranks_decode_as_one_process_does():
    first, second = on_ranks(2, decode_on_two_tensor_ranks)
    assert first == second
    for answers in first:
        assert assert_steps_match(small_model("llama", **SETTINGS), PROMPTS, answers, 1e-4) == 12
