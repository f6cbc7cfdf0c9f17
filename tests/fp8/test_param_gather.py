"""--fp8-param-gather sends half the bytes, and changes no weight."""

import copy
import json
from functools import partial

import numpy as np
import pytest
from support.jobs import TINY, train, words
from support.optimizers import PythonAdamW, RowNormalized
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_gpu_ranks, run_python

import megac
from megac import checkpoint, mpu, optim, zero
from megac.model import GPTModel, ModelConfig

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


SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 32, "max_position_embeddings": 8}
TOKENS = np.arange(8)[None]
LOWEST = optim.Precision(main_grads="bf16", exp_avg="fp8", exp_avg_sq="fp8")
LATENT = {"multi_latent_attention": True, "position_embedding_type": "rope", "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16}
# An optimizer, a ZeRO stage and a model.
COMBINATIONS = {
    "muon": (optim.Muon, 2, LATENT | {"fp8_recipe": "tensorwise"}),
    "low precision": (partial(optim.AdamW, precision=LOWEST), 3, {"fp8_recipe": "blockwise"}),
    "elementwise": (PythonAdamW, 1, {"num_experts": 2}),
    "whole": (RowNormalized, 1, {"mtp_num_layers": 1, "position_embedding_type": "rope"}),
    "tied": (optim.AdamW, 1, {}),
}


def own_loop(kind, stage, settings, gathers, ties=False):
    megac.manual_seed(1)
    model = GPTModel(
        ModelConfig(**SIZES, **settings, params_dtype=megac.bfloat16, fp8="e4m3", fp8_param_gather=gathers)
    )
    if ties:
        first, second = (layer.mlp.linear_fc1 for layer in model.decoder.layers)
        second.weight, second.fp8 = first.weight, None
    optimizer = kind(model, lr=0.01, weight_decay=0.1, zero_stage=stage)
    for _ in range(2):
        model(tokens := TOKENS + mpu.get_data_parallel_rank(), labels=tokens).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def own_loops():
    mpu.initialize_model_parallel()
    for name, case in COMBINATIONS.items():
        plain, gathered = (own_loop(*case, gathers, name == "tied")[0].state_dict() for gathers in (False, True))
        np.testing.assert_equal(gathered, plain, name)
    for stage in 1, 3:
        model, optimizer = own_loop(optim.AdamW, stage, {}, True)
        exact, weight = model.state_dict(), model.decoder.layers[0].mlp.linear_fc1.weight
        uses = [partial(model.eval(), TOKENS), partial(copy.deepcopy, weight), partial(weight.convert, np.float32)]
        for use in uses if stage == 1 else uses[:1]:
            with pytest.raises(RuntimeError, match="rounded to FP8"):
                use()
        with zero.GatheredParameters(weight):
            np.testing.assert_array_equal(weight.numpy(), exact[weight.name])
        if stage == 1:
            model.load_state_dict(exact)
            model(TOKENS)
        optimizer.step()
        optimizer.zero_grad()
        exact, _ = model.state_dict(), optim.AdamW(model)
        np.testing.assert_equal(model.state_dict(), exact)
    mpu.destroy_model_parallel()


def loops_and_a_job(folder):
    own_loops()
    compare(folder, QUICK[:1], "")


@needs_mpi
def test_only_fp8_gemms_see_the_rounded_weights_in_a_users_loop_and_in_a_job(tmp_path):
    on_ranks(2, loops_and_a_job, tmp_path)


@needs_mpi
@pytest.mark.parametrize(
    "ranks, cases, layout",
    [
        pytest.param(2, QUICK[1:], "", marks=pytest.mark.long),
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


@pytest.mark.long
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
