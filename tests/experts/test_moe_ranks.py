"""Experts under tensor, sequence, pipeline and data parallelism, against Megatron's step and against one process."""

import numpy as np
import pytest
from support.jobs import TINY, words
from support.megatron_steps import (
    assert_all_close,
    assert_close,
    load_fixture,
    recorded_config,
    recorded_model,
    run_recorded_step,
    tensors_in,
)
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu, optim
from megac.commands.pretrain import script_of
from megac.model import GPTModel
from megac.model.experts import expert_layers
from megac.testing.layouts import Comparison, compare_layouts
from megac.training.forward_backward import run_micro_batches

pytestmark = needs_mpi
MODEL = load_fixture("softmax_model")
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def step(per_token_loss=False, **settings):
    return run_recorded_step(recorded_model(MODEL, **settings), MODEL, per_token_loss)


def biases_and_loads(**settings):
    megac.manual_seed(1)
    model = GPTModel(recorded_config(MODEL, **BIASED, **settings))
    run_recorded_step(model, MODEL)
    return [(layer.router.expert_bias.tolist(), layer.load.tolist()) for layer in expert_layers([model])]


def router_gradient_with_padding():
    """Under a per-token loss, of the global loss alone, on one sample of 8 tokens and one of 3."""
    model, replicas = (
        recorded_model(MODEL, moe_aux_loss_coeff=(0, 1), moe_z_loss_coeff=0),
        mpu.get_data_parallel_group(),
    )
    own = slice(replicas.rank, None, replicas.size)
    tokens, keep = MODEL["tokens"][0, own], (np.arange(8) < np.array([[8], [3]]))[own]

    def forward_step(iterator, model):
        return model(tokens, None, keep, tokens), lambda losses: (0 * losses.sum(), keep.sum(), {})

    optimizer, options = optim.SGD(model), {"count": 1, "size": len(tokens), "seed": 1, "step": 0}
    run_micro_batches(forward_step, [model], [None], optimizer=optimizer, per_token_loss=True, **options)
    return optimizer.read(model.decoder.layers[0].mlp.router.weight, "grad").numpy()


def steps_on_two_ranks():
    mpu.initialize_model_parallel(2)
    results = {
        "tensor": step(),
        "sequence": step(sequence_parallel=True),
        "per token": step(True, sequence_parallel=True),
        "counts": [biases_and_loads(sequence_parallel=True), biases_and_loads()],
    }
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel()
    results["counts"].append(biases_and_loads())
    return results | {"data": step(moe_aux_loss_coeff=(0.1, 0.2 / 2)), "padded": router_gradient_with_padding()}


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, steps_on_two_ranks)


@pytest.mark.parametrize(
    ("layout", "recorded"), [("tensor", "softmax_step"), ("sequence", "softmax_step"), ("data", "softmax_step_2_ranks")]
)
def test_a_step_matches_megatron(ranks, layout, recorded):
    """Megatron divides global_aux_loss by the data-parallel size, so megac matches it at half the coefficient."""
    for gradients, logged in (rank[layout] for rank in ranks):
        assert_all_close(gradients, tensors_in(load_fixture(recorded), "grad"))
        assert_all_close(logged, tensors_in(load_fixture(recorded), "log"))


def test_router_losses_do_not_shrink_with_tensor_parallelism_under_a_per_token_loss(ranks):
    assert_all_close(ranks[1]["per token"][0], step(True)[0])


def test_the_global_loss_has_its_full_weight_however_the_ranks_share_the_tokens(ranks):
    assert_close(ranks[1]["padded"], router_gradient_with_padding())


def test_the_bias_follows_the_global_batch(ranks):
    expected = biases_and_loads()
    assert np.any(expected[0][0]) and [rank["counts"] for rank in ranks] == [[expected] * 3] * 2


JOB = """--num-experts 4 --moe-ffn-hidden-size 16 --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05
    --moe-z-loss-coeff 0.1 --moe-input-jitter-eps 0.1 --optimizer sgd"""
LOCAL = """--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.5 0.3 --moe-latent-size 8
    --moe-expert-capacity-factor 1 --seq-length 15 --micro-batch-size 1"""
GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1 --micro-batch-size 4"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
LAYOUTS = [
    (LOCAL, "--tensor-model-parallel-size 2"),
    (LOCAL, f"--tensor-model-parallel-size 2 --sequence-parallel {RECOMPUTED}"),
    (f"{LOCAL} --num-layers 4", "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
    (f"{LOCAL} --calculate-per-token-loss", "--zero-stage 2"),
    # The global loss has its full weight: two ranks give what one gives with both their micro-batches in one.
    (GLOBAL, f"--micro-batch-size 2 --zero-stage 3 {RECOMPUTED}"),
]


@pytest.mark.long
def test_each_layout_trains_as_one_process_does():
    comparisons = [Comparison(script_of("gpt"), words(TINY, JOB, flags), layout) for flags, layout in LAYOUTS]
    assert compare_layouts(comparisons, 2, steps=2) == [[]] * len(LAYOUTS)


@pytest.mark.long
def test_pairs_of_layouts_train_as_one_process_does():
    tensor, stages = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
    sequence = f"{tensor} --sequence-parallel"
    layouts = [f"{sequence} {stages}", f"{stages} --zero-stage 1 {RECOMPUTED}"]
    layouts += [f"{each} --zero-stage {stage}" for each in (sequence, tensor) for stage in (1, 2, 3)]
    flags = words(TINY, JOB, LOCAL, "--mtp-num-layers 1 --position-embedding-type rope")
    assert compare_layouts([Comparison(script_of("gpt"), flags, each) for each in layouts], 4, steps=2) == [[]] * 8
