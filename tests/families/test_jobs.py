"""The variants of the layer in whole jobs: their flags, checkpoints, plans, FP8 and LoRA."""

import numpy as np
import pytest
from support.families import GATED_FLAGS, GEMMA2_FLAGS, NEOX_FLAGS, OLMO2_FLAGS
from support.jobs import TINY, curve, train, words
from support.simulator import run_python

import megac
from megac.flags import parse_args
from megac.model.layer_spec import flops_per_sample

MODELS = {"gemma2": GEMMA2_FLAGS, "olmo2": OLMO2_FLAGS, "gpt_neox": NEOX_FLAGS, "gated": GATED_FLAGS}
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_and_recomputed_job_repeats_the_plain_one(tmp_path, name):
    _, expected = train(MODELS[name], "--bf16")
    train(MODELS[name], "--bf16 --exit-interval 2 --save", tmp_path)
    _, resumed = train("--bf16 --use-checkpoint-args", RECOMPUTED, "--load", tmp_path)
    assert curve(resumed)[-2:] == curve(expected)[-2:]


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_fp8_stays_near_bf16(device, name):
    flags = words(MODELS[name], "--bf16 --ffn-hidden-size 64 --device", device)
    plain, fp8 = (
        [each["lm loss"] for each in train(flags, more)[1]]
        for more in ("", "--fp8-format hybrid --fp8-recipe tensorwise")
    )
    assert fp8 != plain
    np.testing.assert_allclose(fp8, plain, rtol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_merged_adapters_compute_what_they_did(name):
    model, tokens = train(MODELS[name], "--lora-rank 2 --lora-targets q_proj v_proj down_proj")[0].eval(), [[1, 2, 3]]
    adapted = model(tokens).numpy()
    assert model.decoder.layers[0].self_attention.linear_qkv.lora_B.numpy().any()
    np.testing.assert_allclose(megac.model.merge_lora(model)(tokens).numpy(), adapted, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_the_plan_counts_the_parameters(name):
    count = sum(value.size for value in train(MODELS[name], "--train-iters 1")[0].state_dict().values())
    assert f"{count:,}" in run_python("-m", "megac", "plan", "gpt", *words(TINY, MODELS[name])).stdout


def test_the_gate_counts_in_the_flops():
    plain, gated = (parse_args(words(TINY, flags)).model_config for flags in ("", "--attention-output-gate"))
    assert flops_per_sample(gated, 16) - flops_per_sample(plain, 16) == 6 * 16 * 2 * 32 * 32


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--no-rope-freq [0,1,0]", "--no-rope-freq has 3 entries, but --num-layers is 2"),
        ("--window-attn-skip-freq 0", "expected a number above 0"),
        ("--attention-output-gate --multi-latent-attention", "does not work with --attention-output-gate"),
        ("--qk-layernorm-across-heads", "needs --qk-layernorm and RMSNorm"),
        ("--reordered-norm --sandwich-norm", "--reordered-norm and --sandwich-norm exclude each other"),
        ("--parallel-residual --apply-residual-connection-post-layernorm", "exclude each other"),
        ("--final-logit-softcapping 1e-40", "--final-logit-softcapping is 1e-40"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(megac.InputError, match=message):
        parse_args(words(TINY, flags))
