"""FP8 under each parallel layout, and the bugs that other implementations have had. The ranks share one launch."""

import numpy as np
import pytest
from support.jobs import curve, example, train
from support.ranks import needs_mpi, on_ranks

import megac
from megac import mpu
from megac.model import ModelConfig
from megac.tensor_parallel import ColumnParallelLinear

pytestmark = needs_mpi

# Layouts sum the gradient norm in different orders, so clipping by it would change the rounding.
JOB = """--bf16 --fp8-format hybrid --fp8-amax-history-len 4 --fp8-amax-compute-algo max --lr 1e-3 --num-layers 4
    --micro-batch-size 1 --seq-length 15 --clip-grad 0"""
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
LAYOUTS = {
    "tensor": TENSOR,
    "sequence": f"{TENSOR} --sequence-parallel",
    "pipeline": PIPELINE,
    "interleaved": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1 {RECOMPUTE}",
    **{f"zero {stage}": f"--zero-stage {stage}" for stage in (0, 3)},
}
RECIPES = ["delayed", "tensorwise", "blockwise"]
FORWARD_STEP = example()["forward_step"]


def job(*flags):
    """Returns each step's loss and gradient norm, and this rank's delayed scales with their history."""
    trainers = []

    def forward_step(*args):
        trainers.append(megac.global_vars.current_trainer())
        return FORWARD_STEP(*args)

    history = train(JOB, *flags, forward_step=forward_step).history
    scaling = trainers[0].optimizer.fp8.scaling
    return curve(history, ("lm loss", "grad norm")), scaling and scaling.state_dict()


def sequence_parallel_linear(recipe, sequence_parallel):
    """The second rank's tokens are the larger, so a scale from a rank's own shard would be wrong for the whole."""
    mpu.initialize_model_parallel(2)
    sizes = {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 1,
        "vocab_size": 8,
        "max_position_embeddings": 8,
    }
    fp8 = {"params_dtype": megac.bfloat16, "fp8": "hybrid", "fp8_recipe": recipe}
    layer = ColumnParallelLinear(32, 64, config=ModelConfig(**sizes, **fp8, sequence_parallel=sequence_parallel))
    norm, rng = megac.nn.RMSNorm(32, dtype=megac.bfloat16), np.random.default_rng(0)
    layer.weight.assign(rng.normal(size=(64, 32)).astype(np.float32))
    norm.finds_amax = True
    x = rng.uniform(-1, 1, size=(12, 32))
    x[6:, 0] = 50
    x = np.split(x, 2)[mpu.get_tensor_model_parallel_rank()] if sequence_parallel else x
    y = layer(norm(megac.tensor(x).bfloat16()))[0]
    (y * y).sum().backward()
    mpu.destroy_model_parallel()
    return y.numpy(), layer.weight.grad.numpy()


def jobs_on_two_ranks(folder):
    found = {name: job(flags) for name, flags in LAYOUTS.items()}
    for recipe in RECIPES[1:]:
        found[recipe] = [job("--fp8-recipe", recipe, LAYOUTS[name])[0] for name in ("sequence", "zero 3")]
    found["linear"] = [[sequence_parallel_linear(recipe, on) for on in (False, True)] for recipe in RECIPES]
    job(LAYOUTS["sequence"], "--exit-interval 2 --save", folder)
    found["resumed"] = {name: job(LAYOUTS[name], "--load", folder) for name in ("sequence", "interleaved")}
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, jobs_on_two_ranks, tmp_path_factory.mktemp("fp8") / "saved")


@pytest.fixture(scope="module")
def alone():
    megac.set_device("cpu")
    return job()


def assert_near(found, expected):
    for column, tolerance in enumerate((2e-3, 0.05)):
        np.testing.assert_allclose(np.array(found)[:, column], np.array(expected)[:, column], rtol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_follows_one_rank_with_the_same_scales(ranks, alone, layout):
    assert_near(ranks[0][layout][0], alone[0])
    scales = ranks[0][layout][1] | ranks[1][layout][1]
    assert scales.keys() == alone[1].keys()
    data_parallel = 1  # a rank's gradients are averaged over its own micro-batches
    data_parallel += layout.startswith("zero")
    for path, table in scales.items():
        np.testing.assert_allclose(table[-1] / [1, 1, data_parallel], alone[1][path][-1], rtol=0.2)


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_the_recipes_without_state_follow_one_rank(ranks, recipe):
    expected = job("--fp8-recipe", recipe)[0]
    for found in ranks[0][recipe]:
        assert_near(found, expected)


def test_a_run_resumes_to_the_bit_and_under_another_layout(ranks):
    for rank in ranks:
        (whole, scales), resumed = rank["sequence"], rank["resumed"]
        assert resumed["sequence"][0] == whole[2:]
        assert_near(resumed["interleaved"][0], whole[2:])
        for path, table in resumed["interleaved"][1].items():
            np.testing.assert_array_equal(table[-2:], scales[path][-2:])  # the amaxes of the saved steps


# ---- Known bugs ----


@pytest.mark.parametrize("layout", ["tensor", "sequence", "zero 0"])
def test_amaxes_are_reduced_over_tensor_parallel_ranks_as_well_as_replicas(ranks, alone, layout):
    """https://github.com/NVIDIA/Megatron-LM/pull/442"""
    first, second = (rank[layout][1] for rank in ranks)
    for path, table in first.items():
        np.testing.assert_array_equal(table, second[path])
        assert table[-1, 1] == alone[1][path][-1, 1]  # the amax of the whole initial weight


def test_a_pipeline_with_recomputation_never_reads_a_weight_that_was_not_cast(ranks, alone):
    """https://github.com/NVIDIA/TransformerEngine/issues/539"""
    found = np.array(ranks[0]["interleaved"][0])
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found[:, 0], np.array(alone[0])[:, 0])
    np.testing.assert_allclose(found, ranks[0]["pipeline"][0], rtol=1e-5)


def test_a_cached_weight_keeps_its_scale_in_later_micro_batches():
    """https://github.com/NVIDIA/TransformerEngine/issues/1047. Every micro-batch here is the same."""
    tokens, seen = np.arange(15)[None], []

    def forward_step(iterator, model):
        seen.append(loss := model(tokens, labels=tokens).mean())
        return loss, lambda loss: (loss, {"lm loss": loss})

    train(JOB, "--hidden-dropout 0 --attention-dropout 0 --lr 3e-2", forward_step=forward_step)
    steps = np.array([loss.item() for loss in seen]).reshape(4, 4)
    assert (steps == steps[:, :1]).all()
    assert len(set(steps[:, 0])) == 4


def test_gradient_scales_are_updated_under_recomputation(alone):
    """https://github.com/NVIDIA/TransformerEngine/issues/1190"""
    for path, table in job(RECOMPUTE)[1].items():
        np.testing.assert_array_equal(table, alone[1][path])
        assert len(set(table[1:, 2])) > 1
        assert table[0, 2] == np.float32(57344) / table[1:, 2].max()


def test_under_sequence_parallelism_the_tensor_that_is_cast_is_the_one_multiplied(ranks):
    """https://github.com/NVIDIA/TransformerEngine/pull/738"""
    for whole, sharded in (pair for rank in ranks for pair in rank["linear"]):
        for expected, found in zip(whole, sharded, strict=True):
            np.testing.assert_array_equal(found, expected)
