"""Multi-token prediction in jobs: its flags, logs, checkpoints and parallel layouts."""

import numpy as np
import pytest
from support.jobs import TINY, curve, example, train, words
from support.ranks import needs_mpi, on_ranks

import megac
from megac.commands.pretrain import script_of
from megac.flags import parse_args
from megac.testing.layouts import Comparison, compare_layouts

GPT = "--position-embedding-type rope --mtp-num-layers 2"
HYBRID = "--position-embedding-type none --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2"
HYBRID += " --hybrid-layer-pattern M-/*-/M"
EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"
KEYS = "lm loss", "mtp_1 loss", "mtp_2 loss", "grad norm"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
UNTIED, DETACHED, REPEATED = "--untie-embeddings-and-output-weights", "--mtp-detach-heads", "--mtp-use-repeated-layer"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@pytest.mark.parametrize(("family", "flags"), [("gpt", GPT), ("mamba", HYBRID)], ids=["gpt", "hybrid"])
def test_a_job_logs_each_depth_and_resumes_bit_for_bit(family, flags, tmp_path):
    _, whole = train(flags, "--eval-iters 1", family=family)
    assert all(whole[-1][key] < whole[0][key] for key in KEYS[:3])
    assert not any("mtp_1 loss" in evaluation for evaluation in whole.evaluations)
    train(flags, "--exit-interval 2 --save", tmp_path, family=family)
    model, resumed = train(flags, "--load", tmp_path, "--save", tmp_path, family=family)
    assert curve(resumed, KEYS) == curve(whole, KEYS)[2:]
    np.testing.assert_equal(megac.load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("family", "flags"), [("gpt", GPT), ("mamba", HYBRID)], ids=["gpt", "hybrid"])
def test_the_example_scripts_pass_their_loss_mask(family, flags):
    script = example(family)
    get_batch = script["get_batch"]

    def masked_batch(iterator):
        tokens, labels, mask, *others = get_batch(iterator)
        return tokens, labels, mask * megac.tensor(np.arange(16) < 2).to(mask.device), *others

    script["forward_step"].__globals__["get_batch"] = masked_batch
    _, (step,) = train(flags, "--train-iters 1", family=family, forward_step=script["forward_step"])
    assert step["mtp_1 loss"] > 0 == step["mtp_2 loss"]


def test_each_flag_changes_the_job():
    extras = "", "--mtp-loss-scaling-factor 1", DETACHED, REPEATED, "--bf16", "--fp16 --loss-scale 8"
    assert len({train(GPT, "--train-iters 1", extra)[1][0]["grad norm"] for extra in extras}) == len(extras)


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_a_repeated_layer_in_fp8_is_recomputed_to_the_same_bits(recipe):
    flags = GPT, REPEATED, "--bf16 --train-iters 3"
    bf16, fp8 = (curve(train(*flags, more)[1], KEYS) for more in ("", f"--fp8-format hybrid --fp8-recipe {recipe}"))
    assert fp8 != bf16
    np.testing.assert_allclose(fp8, bf16, rtol=0.1)
    assert curve(train(*flags, f"--fp8-format hybrid --fp8-recipe {recipe}", RECOMPUTE)[1], KEYS) == fp8


def test_a_curriculum_truncates_the_loss_mask():
    model = megac.model.GPTModel(parse_args(words(TINY, GPT)).model_config)
    context = megac.model.forward_context
    with context.set_forward_context(context.ForwardContext(curriculum_seqlen=4)):
        assert model(np.ones((1, 6), int), labels=np.ones((1, 6), int), loss_mask=np.ones((1, 6))).shape == (1, 4)


def test_a_script_without_labels_is_refused():
    def forward_step(iterator, model):
        return model(next(iterator)["tokens"]), lambda logits: (logits.mean(), {})

    with pytest.raises(ValueError, match="multi-token prediction needs the tokens and the labels"):
        train(GPT, forward_step=forward_step)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mtp-num-layers 1", "needs --position-embedding-type rope or none"),
        (f"{GPT} --glm --length-per-sample 12", "does not work with GLM's objective"),
        (f"{GPT} --mtp-hsm", "--mtp-hsm"),
        (f"{GPT} --mtp-num-layers 99999", "expected 0 to 10000"),
        (f"{HYBRID} --mtp-num-layers 1", "has 2 depths"),
        (f"{HYBRID} --hybrid-layer-pattern M- --mtp-num-layers 1", "after a slash"),
        (f"{HYBRID} {REPEATED}", "the same layers after each slash"),
        *((f"{HYBRID} --hybrid-layer-pattern {pattern}", "needs layers after it") for pattern in ("M-/", "M-/M|M")),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(megac.InputError, match=message):
        parse_args(words(TINY, flags))


def assert_layouts_match(cases, ranks):
    common = words(TINY, "--seq-length 15 --adam-eps 1e-2 --init-method-std 0.1 --mtp-loss-scaling-factor 1")
    scripts = (script_of("mamba" if "pattern" in flags else "gpt") for flags, _ in cases)
    comparisons = [
        Comparison(s, words(common, flags), layout) for s, (flags, layout) in zip(scripts, cases, strict=True)
    ]
    found = compare_layouts(comparisons, ranks, steps=2)
    assert [(case, differences[:3]) for case, differences in zip(cases, found, strict=True) if differences] == []


@needs_mpi
def test_two_ranks_match_one_process():
    cases = [
        (f"{HYBRID} --micro-batch-size 1 --reset-attention-mask", f"{TENSOR} --sequence-parallel {RECOMPUTE}"),
        (f"{GPT} {UNTIED} --calculate-per-token-loss --eod-mask-loss", PIPELINE),
        (f"{GPT} {REPEATED} {DETACHED}", f"--zero-stage 3 {RECOMPUTE}"),
    ]
    assert_layouts_match(cases, 2)


@pytest.mark.long
@needs_mpi
def test_further_layouts_of_two_ranks_match_one_process():
    cases = [
        (f"{GPT} {DETACHED}", TENSOR),
        (f"{HYBRID} --hybrid-layer-pattern M|-/*/M {DETACHED}", PIPELINE),
        (f"{GPT} {UNTIED} --num-layers 4", f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"),
        (f"{GPT} {EXPERTS} {REPEATED}", f"{TENSOR} --sequence-parallel {RECOMPUTE}"),
        (f"{HYBRID} {EXPERTS} --hybrid-layer-pattern M-/*E/E", PIPELINE),
        *((f"{GPT} {REPEATED}", f"--zero-stage {stage}") for stage in (1, 2)),
        (f"{HYBRID} {UNTIED} {DETACHED}", "--zero-stage 3"),
    ]
    assert_layouts_match(cases, 2)


@pytest.mark.long
@needs_mpi
def test_four_ranks_match_one_process():
    layouts = [f"{PIPELINE} --zero-stage {stage} {RECOMPUTE * (stage % 2)}" for stage in range(4)]
    layouts += [f"{TENSOR} --sequence-parallel {PIPELINE}", f"{TENSOR} --sequence-parallel --zero-stage 3"]
    models = f"{GPT} {REPEATED} --calculate-per-token-loss", f"{GPT} {UNTIED} {DETACHED}", f"{HYBRID} {UNTIED}"
    assert_layouts_match([(model, layout) for model in models for layout in layouts], 4)


def resume_on_other_layouts(folder):
    flags = GPT, UNTIED, "--adam-eps 1e-2 --load", folder, "--save", folder
    return [curve(train(*flags, layout)[1], KEYS) for layout in (f"{PIPELINE} --exit-interval 2", TENSOR)]


@pytest.mark.long
@needs_mpi
def test_a_checkpoint_reshards(tmp_path):
    pipelined, sharded = on_ranks(2, resume_on_other_layouts, tmp_path)[-1]
    expected = curve(train(GPT, UNTIED, "--adam-eps 1e-2")[1], KEYS)
    np.testing.assert_allclose(pipelined + sharded, expected, rtol=1e-4)
