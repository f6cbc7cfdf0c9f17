"""A job follows its flags: --train-samples, and flags that meet a checkpoint's settings."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from support.jobs import DATA, MEGATRON, MODEL, RUN, TOKENIZER, curve, example, train, words

import megac
from megac import InputError, checkpoint
from megac.flags import parse_args

GPT = example()
BARE = words(DATA, RUN, "--device cpu --seq-length 16")
ROPE = "--position-embedding-type rope"


@pytest.mark.parametrize(
    "second, sizes",
    [
        ("--global-batch-size 16", [16, 16]),
        ("--global-batch-size 2", [2] * 16),
        ("--global-batch-size 20", [20, 12]),
        ("--global-batch-size 20 --micro-batch-size 20", [20, 12]),
    ],
)
def test_train_samples_is_reached_exactly_when_the_batch_size_changes_on_resuming(tmp_path, second, sizes):
    flags = words("--train-iters 0 --train-samples 40 --load", tmp_path, "--save", tmp_path)
    train(flags, "--exit-interval 2")
    history = train(flags, second, "--exit-interval 3").history + train(flags, second).history
    assert [record["global batch size"] for record in history] == sizes
    assert (history[-1]["consumed samples"], history[-1]["learning rate"]) == (40, 0)
    assert train(flags, second).history == []


@pytest.mark.parametrize(
    "batches, sizes",
    [("--global-batch-size 8", [8, 8, 3]), ("--step-batch-size-schedule '0:4 64:12'", [4, 12, 3])],
)
def test_a_partial_last_batch_ends_the_run_at_train_samples(tmp_path, batches, sizes):
    base = words(TOKENIZER, DATA, MODEL, "--device cpu --micro-batch-size 2 --lr 1e-2 --log-interval 1 --eval-iters 1")
    flags = words(batches, "--train-samples 19 --eval-interval 3 --load", tmp_path, "--save", tmp_path)
    whole = train(batches, "--train-samples 19 --eval-interval 3", base=base).history
    broken = train(flags, "--exit-interval 2", base=base).history + train(flags, base=base).history
    assert [record["global batch size"] for record in whole] == sizes
    assert (whole[-1]["consumed samples"], whole[-1]["learning rate"]) == (19, 0)
    assert curve(broken) == curve(whole)


def test_a_checkpoint_without_partial_batches_resumes_without_them(tmp_path):
    flags = words("--train-iters 0 --train-samples 18 --load", tmp_path, "--save", tmp_path)
    train(flags, "--exit-interval 1")
    record = json.loads((manifest := tmp_path / "iter_0000001" / "checkpoint.json").read_text())
    del record["state"]["cuts_last_batch"]
    manifest.write_text(json.dumps(record))
    history = train(flags, "--exit-interval 2").history + train(flags).history
    assert [record["consumed samples"] for record in history] == [8, 12, 16]


def test_the_progress_log_has_each_start_and_checkpoint(tmp_path):
    flags = words("--log-progress --save-interval 2 --load", tmp_path, "--save", tmp_path)
    train(flags, "--exit-interval 3 --async-save")
    train(flags)
    events = [line.split("\t", 3)[3] for line in (tmp_path / "progress.txt").read_text().splitlines()]
    saved = [f"Saved checkpoint\tIteration: {step}\tSamples: {4 * step}" for step in (2, 3, 4)]
    assert events == ["Starting job", *saved[:2], "Starting job", saved[2]]
    with pytest.raises(InputError, match="--record-memory-history is refused"):
        train("--record-memory-history")


def test_a_resumed_run_logs_the_same_as_an_uninterrupted_one(tmp_path):
    """With a skipped step before the interruption, and a script that uses Python's and NumPy's global RNGs."""

    def forward_step(iterator, model):
        losses, loss_func = GPT["forward_step"](iterator, model)
        is_bad = model.training and megac.get_args().curr_iteration == 4
        return losses * (math.nan if is_bad else random.gauss(1, 0.1) + np.random.rand()), loss_func

    def lines(name, *breaks):
        flags = "--train-iters 8 --log-interval 4 --no-check-for-nan-in-loss-and-grad --eval-iters 1 --eval-interval 3"
        files = "--load", tmp_path / name, "--save", tmp_path / name, "--metrics-file", tmp_path / f"{name}.jsonl"
        jobs = [train(flags, *files, more, forward_step=forward_step).history for more in (*breaks, "")]
        records = [json.loads(line) | {"step ms": 0, "peak bytes": 0} for line in files[-1].read_text().splitlines()]
        return records, [record for job in jobs for record in job.evaluations]

    retaining = "--save-interval 1 --save-retain-interval 100 --exit-interval 6"
    assert lines("broken", "--exit-interval 2", retaining) == lines("whole")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    flags = "--hidden-dropout 0 --attention-dropout 0.2 --rotary-base 500 --padded-vocab-in-softmax"
    train(ROPE, flags, "--exit-interval 1 --save", folder)
    return folder


def tuning(base, *flags):
    return parse_args(words(BARE, "--use-checkpoint-args --pretrained-checkpoint", base, *flags))


@pytest.mark.parametrize("start", ["--load", "--pretrained-checkpoint"])
@pytest.mark.parametrize("model", [["--use-checkpoint-args"], words(MODEL, ROPE)])
def test_a_flags_default_does_not_override_the_checkpoint(base, start, model):
    args = parse_args(words(BARE, model, start, base))
    assert args.model_config == checkpoint.find(base).config
    assert args.tokenizer.fingerprint == checkpoint.find(base).tokenizer().fingerprint
    config = parse_args(words(BARE, model, start, base, "--hidden-dropout 0.1")).model_config
    assert (config.hidden_dropout, config.attention_dropout) == (0.1, 0.2)


def test_a_scripts_default_overrides_the_checkpoint(base):
    flags = words(BARE, MODEL, ROPE, "--pretrained-checkpoint", base)
    config = parse_args(flags, lambda parser: parser.set_defaults(rotary_base=7), {"window_size": 3}).model_config
    assert (config.rotary_base, config.window_size, config.hidden_dropout) == (7, 3, 0)


def test_rerunning_a_finished_fine_tune_is_refused(base, tmp_path):
    flags = words(ROPE, "--train-iters 1 --pretrained-checkpoint", base, "--save", tmp_path)
    first = train(flags).history
    with pytest.raises(InputError, match="holds this fine-tune, which has finished"):
        train(flags)
    assert train(flags, "--load", tmp_path).history == []
    assert curve(train(flags, "--overwrite").history) == curve(first)


def test_a_fine_tune_can_lengthen_the_context(base, tmp_path):
    with pytest.raises(InputError, match="the checkpoint's 32 positions; --max-position-embeddings raises"):
        tuning(base, "--seq-length 64")
    flags = "--use-checkpoint-args --seq-length 64 --max-position-embeddings 64 --rotary-base 9000 --exit-interval 1"
    for _ in range(2):
        train(flags, "--pretrained-checkpoint", base, "--save", tmp_path, base=BARE)
    saved = checkpoint.find(tmp_path)
    assert (saved.iteration, saved.config.rotary_base, saved.config.max_position_embeddings) == (2, 9000, 64)
    with pytest.raises(InputError, match=r"asks for --rotary-base 9000.0, but .* has 500.0; --finetune lets"):
        train(flags, "--load", base, base=BARE)


@pytest.mark.parametrize(
    "flags",
    [
        *("--num-layers 3", "--hidden-size 64", "--ffn-hidden-size 8", "--swiglu", "--glu-activation geglu"),
        *("--no-bias-gelu-fusion", "--disable-bias-linear", "--normalization RMSNorm", "--norm-epsilon 1e-6"),
        *("--group-query-attention", "--num-query-groups 2", "--qk-layernorm", "--deepnorm", "--rotary-percent 0.5"),
        *("--position-embedding-type none", "--untie-embeddings-and-output-weights", "--hybrid-layer-pattern *-"),
        *("--padded-vocab-size 512", "--vocab-size 999", "--mamba-state-dim 4", "--rope-scaling-factor 4"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused(base, flags):
    with pytest.raises(InputError):
        tuning(base, flags)


def test_flags_that_agree_with_the_checkpoint_pass(base):
    flags = words(MODEL, TOKENIZER, ROPE, "--ffn-hidden-size 128 --kv-channels 8 --openai-gelu")
    assert tuning(base, flags).model_config.intermediate_size == 128


def vocabulary(folder, change):
    vocab = json.loads((MEGATRON / "vocab.json").read_text())
    (path := folder / "vocab.json").write_text(json.dumps(vocab | change(vocab)))
    return words(TOKENIZER, "--vocab-file", path)


@pytest.mark.parametrize("start", ["--load", "--pretrained-checkpoint"])
def test_a_changed_tokenizer_needs_replace_tokenizer(base, tmp_path, start):
    swapped = vocabulary(tmp_path, lambda vocab: {"a": vocab["b"], "b": vocab["a"]})
    for tokenizer in (swapped, "--tokenizer-type NullTokenizer --vocab-size 330"):
        flags = words(BARE, "--use-checkpoint-args", start, base, tokenizer)
        with pytest.raises(InputError, match=r"is not the one that .* was trained with"):
            parse_args(flags)
        assert parse_args([*flags, "--replace-tokenizer"]).tokenizer.vocab_size == 330


@pytest.mark.parametrize("model", [["--use-checkpoint-args"], MODEL])
def test_a_smaller_tokenizer_may_replace_the_checkpoints(tmp_path, model):
    train("--exit-interval 1 --save", tmp_path / "base")
    flags = words(model, "--pretrained-checkpoint", tmp_path / "base", "--exit-interval 1 --save", tmp_path / "tuned")
    for _ in range(2):
        train(flags, "--tokenizer-type ByteTokenizer --replace-tokenizer --mock-data --seq-length 16", base=RUN)
    tuned = checkpoint.find(tmp_path / "tuned")
    assert (tuned.iteration, tuned.config.vocab_size, tuned.config.softmax_vocab_size) == (2, 257, 330)


def test_added_tokens_train_if_the_embedding_has_rows_for_them(base, tmp_path):
    def with_added(count):
        tokenizer = vocabulary(tmp_path, lambda vocab: {f"<{n}>": 330 + n for n in range(count)})
        return words(tokenizer, "--use-checkpoint-args --pretrained-checkpoint", base)

    model, _ = train(with_added(2), base=BARE)
    assert (model.config.vocab_size, model([[331]]).shape[-1]) == (332, 384)
    with pytest.raises(InputError, match=r"the tokenizer has 385 ids, but the embedding .* only 384 rows"):
        train(with_added(55), base=BARE)


def test_a_step_that_does_not_repeat_points_to_the_hardware():
    calls = itertools.count()

    def forward_step(iterator, model):
        losses, loss_func = GPT["forward_step"](iterator, model)
        return losses * (math.nan if next(calls) == 2 else 1), loss_func

    with pytest.raises(InputError, match=r"diverged at iteration 2.* the hardware is at fault"):
        train(forward_step=forward_step)


def test_a_model_that_cannot_fit_is_refused_before_any_of_it_is_allocated():
    before = megac.memory_stats()["driver_calls"]
    with pytest.raises(MemoryError, match=r"the optimizer's state need 357,6.* GiB"):
        train("--hidden-size 1000000 --num-attention-heads 1000")
    assert megac.memory_stats()["driver_calls"] == before
