"""Loss curves of whole runs, compared with Megatron's and with each other."""

import json
import math

import numpy as np
import pytest
from support.jobs import DATA, MEGATRON, TINY, TOKENIZER, curve, example, recorded_weights, train, words
from support.ranks import needs_mpi, on_ranks

import megac

RECOMPUTE = [
    "--recompute-granularity selective",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
]
HYBRID = "--hybrid-layer-pattern M* --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --bf16"


def starting_from(weights):
    def model_provider(**ends):
        model = example()["model_provider"](**ends)
        model.load_state_dict(weights(model))
        return model

    return model_provider


def assert_identical(first, second):
    assert curve(first.history) == curve(second.history)
    np.testing.assert_equal(first.model.state_dict(), second.model.state_dict())


def recorded_case(name):
    return json.loads((MEGATRON / f"{name}.json").read_text())


def history_of(name, layout=""):
    case = recorded_case(name)
    padding = f"--padded-vocab-in-softmax --padded-vocab-size {case['padded_vocab_size']}"
    weights = recorded_weights(case["weights"])
    provider = starting_from(lambda model: {key: weights[key] for key, _ in model.named_parameters()})
    flags = words(TOKENIZER, DATA, "--device cpu", layout, padding)
    return train(flags, base=words(case["flags"]), model_provider=provider).history


def assert_matches_megatron(history, name):
    case = recorded_case(name)
    for ours, theirs in (("lm loss", "lm_loss"), ("grad norm", "grad_norm"), ("params norm", "params_norm")):
        np.testing.assert_allclose([r[ours] for r in history], [r[theirs] for r in case["train"]], rtol=0, atol=1e-4)
    assert [record["learning rate"] for record in history] == [record["logged_lr"] for record in case["train"]]
    evaluations = [record["lm loss"] for record in history.evaluations]
    np.testing.assert_allclose(evaluations, list(case["eval"].values()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["tiny_gpt", "tiny_llama"])
def test_twenty_steps_match_megatrons(name):
    assert_matches_megatron(history_of(name, "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"), name)


def runs_on_four_ranks(folder):
    flags = "--pipeline-model-parallel-size 2 --bf16 --train-iters 6 --lr-warmup-iters 4"
    whole, _ = train(flags), train(flags, "--exit-interval 3 --save", folder)
    resumed = train(flags, "--load", folder)
    del whole.history[:3]
    assert_identical(whole, resumed)
    return history_of("tiny_llama"), history_of("tiny_gpt")


@needs_mpi
def test_four_ranks_match_megatron_and_resume_identically(tmp_path):
    """On two stages. The Llama runs on 2 x 2 ranks, as it did in Megatron, and the GPT on 4 DP ranks."""
    for llama, gpt in on_ranks(4, runs_on_four_ranks, tmp_path):
        assert_matches_megatron(llama, "tiny_llama")
        assert_matches_megatron(gpt, "tiny_gpt")


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_a_rerun_and_every_recompute_are_identical_with_dropout(precision):
    """Recomputation replays the masks, and one seed gives one run."""
    flags = f"--num-layers 3 --hidden-dropout 0.5 --attention-dropout 0.5 {precision}"
    plain = train(flags)
    for other in ["", *RECOMPUTE]:
        assert_identical(plain, train(flags, other))
    assert curve(plain.history) != curve(train(flags, "--hidden-dropout 0 --attention-dropout 0").history)


def test_a_hybrid_job_repeats_bit_for_bit(device):
    """Fused attention and Mamba, with dropout."""
    base = words(TINY, HYBRID, "--train-iters 2 --global-batch-size 2 --device", device)
    first, again, other = (curve(train(f"--seed {seed}", family="mamba", base=base).history) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "flags",
    [
        "--train-iters 10 --lr-warmup-iters 3",
        "--train-iters 10 --lr-warmup-iters 7 --bf16 --async-save --dataloader-type cyclic",
        "--train-iters 10 --fp16 --initial-loss-scale 2097152 --loss-scale-window 2 --optimizer sgd",
        "--train-iters 10 --fp16 --initial-loss-scale 4 --loss-scale-window 3",  # stops between two doublings
        "--train-samples 52 --rampup-batch-size 2 2 30 --global-batch-size 8 --skip-train-iteration-range 2-3 8-8",
    ],
)
def test_a_resumed_run_is_identical(flags, tmp_path):
    """Weights, master weights, moments, rate, loss scale and both positions in the data carry over."""
    flags = words("--train-iters 0", flags, "--eval-iters 1 --eval-interval 2")
    whole = train(flags)
    first = train(flags, "--exit-interval 5 --save", tmp_path, "--load", tmp_path)
    second = train(flags, "--load", tmp_path)
    assert len(first.history) == 5 < len(whole.history)
    assert first.history.evaluations + second.history.evaluations == whole.history.evaluations
    second.history[:0] = first.history
    assert_identical(whole, second)


@pytest.mark.parametrize("length, micro_batch, head_size", [(512, 1, 4), (2048, 2, 64)])
def test_gqa_trains_at_shapes_where_splitting_the_fused_qkv_is_error_prone(length, micro_batch, head_size):
    """Two groups, with one query head each, and with three."""
    for heads in (2, 6) if length == 512 else (2,):
        flags = f"""--num-layers 1 --seq-length {length} --max-position-embeddings {length} --kv-channels {head_size}
            --num-attention-heads {heads} --hidden-size 24 --group-query-attention --num-query-groups 2
            --micro-batch-size {micro_batch} --global-batch-size {micro_batch} --train-iters 2 --split 1,0,0"""
        plain = train(flags)
        assert plain.history[1]["lm loss"] < plain.history[0]["lm loss"]
        assert_identical(plain, train(flags, RECOMPUTE[1]))


@pytest.mark.parametrize("flags, classes", [("", 330), ("--padded-vocab-in-softmax", 384)])
def test_padding_rows_stay_out_of_the_softmax_unless_asked(flags, classes):
    """With an output matrix of zeros, the loss is the log of the vocabulary's size."""
    provider = starting_from(lambda model: model.state_dict() | {"output_layer.weight": np.zeros((classes, 32))})
    _, history = train(flags, "--untie-embeddings-and-output-weights --train-iters 1", model_provider=provider)
    assert history[0]["lm loss"] == pytest.approx(math.log(classes), abs=1e-5)


def test_per_token_loss_does_not_depend_on_the_micro_batches():
    """Samples with 0, 1, 5 and 30 scored tokens. A count of zero gives no NaN under either rule."""
    text = np.random.default_rng(0).integers(300, size=(4, 33))
    samples = [
        {
            "tokens": row[:-1],
            "labels": row[1:],
            "position_ids": np.arange(32),
            "loss_mask": np.float32(np.arange(32) < n),
        }
        for row, n in zip(text, (0, 1, 5, 30), strict=True)
    ]

    def first_step(*flags):
        provider = {"train_valid_test_datasets_provider": lambda sizes: (samples, None, None)}
        record = train("--seq-length 32 --train-iters 1", *flags, **provider).history[0]
        return record["lm loss"], record["grad norm"]

    whole = first_step("--micro-batch-size 4")
    for size in (1, 2, 4):
        assert first_step(f"--micro-batch-size {size} --calculate-per-token-loss") == pytest.approx(whole, rel=1e-5)
    by_micro_batch = first_step("--micro-batch-size 1")
    assert np.isfinite(by_micro_batch).all()
    assert by_micro_batch != pytest.approx(whole, rel=1e-2)


def test_cuda_matches_the_cpu(cuda):
    flags = "--num-layers 1 --train-iters 2 --global-batch-size 2 --eval-iters 1 --log-throughput"
    on_cuda = train(flags, "--device cuda")
    assert megac.get_device() == on_cuda.model.output_layer.weight.device == "cuda"
    np.testing.assert_allclose(curve(on_cuda.history), curve(train(flags).history), rtol=1e-4)
