"""A DeepSeek-like model (experts, latent attention and multi-token prediction) where it meets other features."""

from itertools import combinations

import numpy as np
import pytest
from support.chat import conversation, write_lines
from support.decoding import decoded, prompts_of, small_model
from support.jobs import MODEL, RUN, TINY, curve, example, train, words
from support.latent import DEEPSEEK
from support.ranks import needs_mpi, on_ranks

import megac
from megac.commands.pretrain import script_of
from megac.model.experts import expert_layers
from megac.testing.layouts import Comparison, compare_layouts

RATE = 1 / 64
JOB = f"""--num-experts 4 --moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 32 --moe-latent-size 16
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate {RATE}
    --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.3 0 --moe-z-loss-coeff 0.1
    --multi-latent-attention --qk-layernorm --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 16
    --v-head-dim 8 --mtp-num-layers 1 --mtp-loss-scaling-factor 1 --position-embedding-type rope --swiglu
    --init-method-std 0.1 --adam-eps 1e-2"""
KEYS = "lm loss", "mtp_1 loss", "seq_load_balancing_loss", "z_loss", "grad norm"
EXPERT, PIPELINE = "--expert-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SEQUENCE = "--tensor-model-parallel-size 2 --sequence-parallel"
MUON = "--optimizer muon --muon-fp32-matmul-prec high"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
FP8 = "--bf16 --fp8-format hybrid --fp8-recipe"
ALL_TO_ALL = f"{EXPERT} --moe-token-dispatcher-type alltoall"
FEATURES = {
    "FP8": f"{FP8} delayed",
    "Muon": MUON,
    "precision": "--bf16 --use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --zero-stage 1",
    "SFT": "--sft --tokenizer-type ByteTokenizer --chat-template basic --seq-length 127 --max-position-embeddings 127",
}


def biases(model):
    return np.array([layer.router.expert_bias.numpy() for layer in expert_layers([model])])


def job_with(features, folder):
    """Returns all the flags. Packed conversations bring padding, and labels without a loss."""
    base = words(MODEL, RUN, "--device cpu --data-path", folder / "chat.jsonl") if "SFT" in features else TINY
    return words(base, JOB, *(FEATURES[name] for name in features), "--train-iters 3")


@pytest.fixture
def folder(tmp_path):
    write_lines(tmp_path / "chat.jsonl", map(conversation, range(12)))
    return tmp_path


def repeated_job(flags, saved):
    """Asserts that a recomputed rerun, which stops and resumes, has the same bits. Returns the curve."""
    model, history = train(base=flags)
    first = train(RECOMPUTED, "--exit-interval 2 --save", saved, base=flags).history
    resumed, later = train("--load", saved, base=flags)
    assert curve([*first, *later], (*KEYS, "expert load")) == curve(history, (*KEYS, "expert load"))
    np.testing.assert_equal(resumed.state_dict(), model.state_dict())
    assert np.isfinite(curve(history, KEYS)).all()
    return curve(history, KEYS)


@pytest.mark.parametrize(
    "features",
    [tuple(FEATURES), *(pytest.param(pair, marks=pytest.mark.long) for pair in combinations(FEATURES, 2))],
    ids=", ".join,
)
def test_recomputation_and_resuming_change_no_bit(features, folder):
    repeated_job(job_with(features, folder), folder / "saved")


def repeated_under_each_layout(flags, folder):
    layouts = ALL_TO_ALL, f"{EXPERT} --zero-stage 3", f"{SEQUENCE} {EXPERT} --expert-tensor-parallel-size 1", PIPELINE
    return [repeated_job(words(flags, each), folder / str(number)) for number, each in enumerate(layouts)]


@pytest.mark.long
@needs_mpi
def test_all_the_features_at_once_follow_one_process(folder):
    """Every token takes every expert, since ranks round differently in FP8, which would change some choices."""
    flags = words(job_with(FEATURES, folder), "--moe-router-topk 4 --lr 1e-3")
    expected = curve(train(base=flags).history, KEYS)
    for found in on_ranks(2, repeated_under_each_layout, flags, folder)[-1]:
        np.testing.assert_allclose(found, expected, rtol=2e-2)


def hooked_job(layout):
    """Hooks on every sublayer take the place of the fused ops."""

    def model_provider(*args, **options):
        model = example()["model_provider"](*args, **options)
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
        return model

    return curve(train(JOB, "--train-iters 2", layout, model_provider=model_provider).history, KEYS)


def hooked_under_each_layout():
    skewed = "--moe-router-topk 1 --moe-router-force-biased -100"  # so that a rank gets no token
    layouts = EXPERT, f"{ALL_TO_ALL} {RECOMPUTED} --zero-stage 3", SEQUENCE, "--expert-tensor-parallel-size 2"
    np.testing.assert_allclose(hooked_job(f"{ALL_TO_ALL} {skewed}"), hooked_job(skewed), rtol=1e-5)
    return [hooked_job(each) for each in layouts]


@pytest.mark.long
@needs_mpi
def test_hooks_change_only_the_rounding():
    expected = curve(train(JOB, "--train-iters 2").history, KEYS)
    for found in hooked_job(""), *on_ranks(2, hooked_under_each_layout)[-1]:
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.long
@pytest.mark.usefixtures("cuda")
def test_a_gpu_trains_as_the_cpu_does_and_decodes_by_graphs(folder):
    flags = words(job_with(["SFT", "Muon"], folder), "--train-iters 2 --num-layers 1 --global-batch-size 2")
    expected = curve(train(base=flags).history, KEYS)
    model, history = train("--device cuda", base=flags)
    np.testing.assert_allclose(curve(history, KEYS), expected, rtol=1e-4)
    texts = [megac.generate(model, [[1, 2, 3]], 6, cuda_graphs=each) for each in (False, True)]
    assert texts[0] == texts[1]


@pytest.mark.long
def test_fp16_gives_the_losses_and_the_gradients_of_fp32():
    """Every token takes every expert, since rounding would otherwise change some choices."""
    fp32, fp16 = (train(JOB, "--moe-router-topk 4", more).history for more in ("", "--fp16 --loss-scale 1024"))
    np.testing.assert_allclose(curve(fp16, KEYS), curve(fp32, KEYS), rtol=5e-3)


@pytest.mark.long
def test_the_bias_follows_skipped_steps_but_not_evaluation_and_is_rolled_back(tmp_path):
    flags = JOB, "--fp16 --initial-loss-scale 2097152 --hysteresis 1 --train-iters 6"
    model, history = train(*flags, "--eval-interval 1 --eval-iters 1 --save-interval 1 --save", tmp_path)
    is_skipped = [record["grad norm"] is None for record in history]
    assert is_skipped[0] and not is_skipped[-1]
    loads = np.array([list(record["expert load"].values()) for record in history])
    assert (loads.sum(2) == 4 * 16 * 2).all()
    np.testing.assert_array_equal(biases(model), RATE * np.sign(32 - loads).sum(0))
    again, later = train(*flags, "--ckpt-step 1 --load", tmp_path)
    np.testing.assert_equal(curve(later, KEYS), curve(history, KEYS)[1:])
    np.testing.assert_array_equal(biases(again), biases(model))
    tuned, (step,) = train(JOB, "--bf16 --finetune --train-iters 1 --load", tmp_path)
    moved = RATE * np.sign(32 - np.array(list(step["expert load"].values())))
    np.testing.assert_array_equal(biases(tuned), biases(model) + moved)


@pytest.mark.long
@pytest.mark.parametrize("more", ["", "--calculate-per-token-loss", f"{FP8} tensorwise", f"{FP8} delayed", RECOMPUTED])
def test_a_micro_batch_of_padding_alone_leaves_the_step_finite(more):
    calls = iter(range(100))

    def forward_step(iterator, model):
        tokens, labels, mask, *_ = example()["get_batch"](iterator)
        keep = np.full(tokens.shape, next(calls) % 2 == 0)
        mask = mask * megac.tensor(keep)
        return model(tokens, None, keep, labels, loss_mask=mask), lambda x: ((x * mask).sum(), mask.sum(), {})

    history = train(JOB, more, "--moe-aux-loss-coeff 0.3 0.3", forward_step=forward_step).history
    assert np.isfinite(curve(history, KEYS[1:])).all()
    assert all(sum(load) == 2 * 16 * 2 for record in history for load in record["expert load"].values())


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16], ids=str)
def test_a_clients_text_does_not_depend_on_the_others(dtype):
    """Long prompts share a prefill, and there are more sequences than one decode step takes."""
    sparse = {"num_experts": 8, "moe_latent_size": 16, "moe_expert_capacity_factor": 0.5}
    sparse |= {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
    model = small_model("llama", **DEEPSEEK | sparse | {"num_query_groups": None}, params_dtype=dtype)
    prompts = prompts_of("llama", [17, 150, 40, 200, *range(1, 16)])
    together = decoded(model, prompts, 3)
    assert [decoded(model, [prompt], 3)[0] for prompt in prompts[:6]] == together[:6]


@pytest.mark.long
@needs_mpi
def test_layouts_train_as_one_process_does():
    interleaved = f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"
    cases = [
        ("--num-layers 4", interleaved),
        *((MUON, each) for each in (EXPERT, SEQUENCE, f"{PIPELINE} --zero-stage 1", "--zero-stage 3")),
    ]
    comparisons = [Comparison(script_of("gpt"), words(TINY, JOB, flags), layout) for flags, layout in cases]
    assert compare_layouts(comparisons, 2, steps=2) == [[]] * len(cases)


def resume_under_each_layout(folder, optimizer):
    flags = JOB, optimizer, "--exit-interval 1 --load", folder, "--save", folder
    return [curve(train(*flags, each).history, KEYS)[0] for each in (SEQUENCE, EXPERT, PIPELINE, "--zero-stage 3")]


@pytest.mark.long
@needs_mpi
@pytest.mark.parametrize("optimizer", ["", MUON], ids=["adam", "muon"])
def test_a_checkpoint_reshards(optimizer, tmp_path):
    found, (model, history) = on_ranks(2, resume_under_each_layout, tmp_path, optimizer)[-1], train(JOB, optimizer)
    np.testing.assert_allclose(found, curve(history, KEYS), rtol=1e-4)
    np.testing.assert_array_equal(biases(megac.load(tmp_path)), biases(model))
