"""Each variant of the layers under each parallel layout, against one process and with dropout on."""

import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.families import GATED_FLAGS, GEMMA2_FLAGS, NEOX_FLAGS, OLMO2_FLAGS, VARIANTS
from support.jobs import TINY, words
from support.ranks import needs_mpi, on_ranks

from megac import mpu
from megac.commands.pretrain import script_of
from megac.testing.layouts import Comparison, compare_layouts

pytestmark = needs_mpi

COMMON = words(TINY, "--adam-eps 1e-2 --init-method-std 0.2 --hidden-dropout 0.2 --attention-dropout 0.2")
MODELS = GEMMA2_FLAGS, OLMO2_FLAGS, NEOX_FLAGS, GATED_FLAGS
TENSOR, SEQUENCE = "--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE, CONTEXT = "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
ODD = "--seq-length 15 --micro-batch-size 1"  # so that sequence parallelism pads a shard
ONE_KEY_HEAD = "--group-query-attention --num-query-groups 1"  # which both ranks then hold
MUON = "--optimizer muon --muon-fp32-matmul-prec high"
PACKED = "--reset-attention-mask --reset-position-ids"


def assert_as_one_process(cases, ranks=2):
    comparisons = [Comparison(script_of("gpt"), words(COMMON, flags), layout) for flags, layout in cases]
    assert compare_layouts(comparisons, ranks, steps=2) == [[]] * len(cases)


def test_layouts_give_the_gradients_of_one_process():
    shared = [(f"{flags} {ONE_KEY_HEAD} {ODD}", SEQUENCE) for flags in (OLMO2_FLAGS, GATED_FLAGS)]
    windows = [(f"{GEMMA2_FLAGS} {PACKED}", layout) for layout in (f"{SEQUENCE} {RECOMPUTED}", CONTEXT)]
    assert_as_one_process([*shared, *windows, (NEOX_FLAGS, SEQUENCE), (f"{GATED_FLAGS} {MUON}", TENSOR)])


@pytest.mark.long
@pytest.mark.parametrize("layout", [TENSOR, f"{SEQUENCE} {RECOMPUTED}", PIPELINE, CONTEXT, "--zero-stage 3"])
def test_every_variant_under_every_layout(layout):
    others = (
        "",
        f"--mtp-num-layers 1 --num-experts 2 {PACKED}",
        f"{MUON} {ONE_KEY_HEAD}",
    )
    assert_as_one_process([(f"{flags} {other}", layout) for flags in MODELS for other in others])


@pytest.mark.long
def test_windows_under_context_and_sequence_parallelism_at_once():
    assert_as_one_process([(f"{GEMMA2_FLAGS} {PACKED} --mtp-num-layers 1", f"{CONTEXT} {SEQUENCE}")], 4)


PROMPTS = prompts_of("llama", [1, 5, 18])


def decode_on_two_ranks(layout):
    mpu.initialize_model_parallel(*layout)
    models = (small_model("llama", **each, sequence_parallel=layout[0] > 1) for each in VARIANTS.values())
    return [decoded(model, PROMPTS, 4) for model in models]


@pytest.mark.long
@pytest.mark.parametrize("layout", [(2, 1), (1, 2)], ids=str)
def test_ranks_decode_as_one_process_does(layout):
    first, second = on_ranks(2, decode_on_two_ranks, layout)
    assert first == second
    for settings, answers in zip(VARIANTS.values(), first, strict=True):
        assert assert_steps_match(small_model("llama", **settings), PROMPTS, answers, 1e-4) == 12
