"""The training loop: logs, counters, skipped steps, exit conditions and cleanup."""

import gc
import json
import math
import os
import random
import re
import signal
import struct
import sys
import threading
from argparse import Namespace

import numpy as np
import pytest
from support.jobs import MEGATRON, MODEL, RUN, TINY, curve, example, train, words

import megac
from megac import checkpoint, cli, training
from megac.training.trainer import LossScaler

GPT = example()


def forward_step_that(act):
    """`act(iteration)` runs in each training pass, and may return a factor for the losses."""

    def forward_step(iterator, model):
        losses, loss_func = GPT["forward_step"](iterator, model)
        factor = act(megac.get_args().curr_iteration + 1) if model.training else None
        return (losses if factor is None else losses * factor), loss_func

    return forward_step


def scalars_in(folder):
    from tensorboardX.proto.event_pb2 import Event

    data, found = next(folder.iterdir()).read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def test_log_lines_have_megatrons_format(capsys):
    train("--train-iters 20 --log-params-norm --eval-interval 10 --eval-iters 1")

    def forms(text):
        lines = [line for line in text.splitlines() if re.search(r"consumed samples|validation loss|^-{80}", line)]
        lines = [re.sub(r"^ \[.*?\]", "", line) for line in lines]
        return [re.sub(r" *\d+(\.\d+(E[-+]\d+)?)?", "N", line) for line in lines]

    assert forms(capsys.readouterr().out) == forms((MEGATRON / "tiny_gpt.log").read_text())


def test_the_metrics_file_holds_the_history_and_losses_are_averaged_over_the_log_interval(tmp_path):
    each = [record["lm loss"] for record in train("--train-iters 6").history]
    _, history = train("--train-iters 6 --log-interval 3 --log-throughput --metrics-file", tmp_path / "new" / "m")
    assert [json.loads(line) for line in (tmp_path / "new" / "m").read_text().splitlines()] == history
    assert curve(history, ("iteration", "lm loss")) == [(1, each[0]), (3, sum(each[:3]) / 3), (6, sum(each[3:]) / 3)]
    assert all(record[key] > 0 for record in history for key in ("step ms", "peak bytes", "grad norm", "tflops"))


def test_tensorboard_gets_single_steps_by_iteration_and_by_samples(tmp_path):
    pytest.importorskip("tensorboardX")
    flags = "--eval-iters 1 --log-validation-ppl-to-tensorboard --log-timers-to-tensorboard --timing-log-level 1"
    _, history = train(flags, "--log-memory-to-tensorboard --log-num-zeros-in-grad --tensorboard-dir", tmp_path)
    scalars = {name.replace("_", " "): points for name, points in scalars_in(tmp_path).items()}
    np.testing.assert_allclose(scalars["lm loss"], curve(history, ("iteration", "lm loss")), rtol=1e-6)
    assert [step for step, _ in scalars["grad-norm vs samples"]] == [4, 8, 12, 16]
    assert scalars["lm loss validation"] == [(4, pytest.approx(history.evaluations[0]["lm loss"]))]
    names = "learning-rate loss-scale batch-size num-zeros iteration-time optimizer-time mem-max-allocated-bytes"
    assert {*names.split(), "lm loss validation ppl"} <= scalars.keys()


def test_a_script_can_write_to_the_jobs_tensorboard_file(tmp_path):
    def write(iteration):
        megac.get_tensorboard_writer().add_scalar("mine", 2 * iteration, iteration)

    train("--train-iters 2 --global-batch-size 2 --tensorboard-dir", tmp_path, forward_step=forward_step_that(write))
    assert len(list(tmp_path.iterdir())) == 1
    assert scalars_in(tmp_path)["mine"] == [(1, 2), (2, 4)]


def test_args_mirrors_the_counters_and_overwriting_them_changes_nothing(tmp_path):
    names, seen = ("iteration", "curr_iteration", "consumed_train_samples", "consumed_valid_samples"), []

    def forward_step(iterator, model):
        args = megac.get_args()
        seen.append(tuple(getattr(args, name) for name in names))
        vars(args).update(dict.fromkeys((*names, "skipped_train_samples", "train_iters", "micro_batch_size"), 99))
        return GPT["forward_step"](iterator, model)

    flags = "--global-batch-size 2 --train-iters 3 --eval-iters 1 --eval-interval 2"
    train(flags, "--exit-interval 1 --save", tmp_path)
    resumed = train(flags, "--load", tmp_path, forward_step=forward_step).history
    # Step 2, a validation, step 3, the final validation and the test.
    assert seen == [(1, 1, 2, 0), (1, 1, 4, 0), (1, 2, 4, 2), (1, 2, 6, 2), (1, 2, 6, 4)]
    expected = train(flags).history
    assert (curve(resumed), resumed.evaluations) == (curve(expected[1:]), expected.evaluations)


@pytest.mark.parametrize("level, timers", [(0, []), (1, ["optimizer"]), (2, ["batch-generator", "optimizer"])])
def test_timers_run_up_to_the_level_asked_for(level, timers, capsys):
    train(f"--train-iters 1 --timing-log-level {level}")
    assert re.findall(r"    (optimizer|batch-generator) \.+: \([\d.]+, [\d.]+\)", capsys.readouterr().out) == timers


def test_the_progress_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    train()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train()
    assert "4/4" in capsys.readouterr().err


def test_batch_size_rampup_keeps_the_order_of_the_samples():
    seen = []

    def forward_step(iterator, model):
        batch = next(iterator)
        seen.append((training.get_num_microbatches(), batch["tokens"].tolist()))
        return GPT["forward_step"](iter([batch]), model)

    flags = "--train-iters 0 --train-samples 24 --global-batch-size 6"
    train(flags, forward_step=forward_step)
    _, history = train(flags, "--rampup-batch-size 2 2 8", forward_step=forward_step)
    assert [record["global batch size"] for record in history] == [2, 2, 4, 6, 6, 4]
    assert [count for count, _ in seen[12:]] == [1, 1, 2, 2, 3, 3, 3, 3, 3, 3, 2, 2]
    assert [tokens for _, tokens in seen[12:]] == [tokens for _, tokens in seen[:12]]


def test_skipped_iteration_ranges_advance_only_the_data():
    flags = "--lr 0 --hidden-dropout 0 --attention-dropout 0"
    plain = [record["lm loss"] for record in train(flags, "--train-iters 6").history]
    _, history = train(flags, "--skip-train-iteration-range 2-3")
    assert [record["lm loss"] for record in history] == [plain[0], *plain[3:]]
    assert history[-1]["consumed samples"] == 16


def test_dynamic_loss_scaling_matches_megatrons():
    settings = {"initial_loss_scale": 8, "min_loss_scale": 2, "loss_scale_window": 2, "hysteresis": 2}
    scale, values = LossScaler(Namespace(fp16=True, loss_scale=None, **settings)), []
    for outcome in "x.xxx..x..":
        scale.update(found_inf=outcome == "x")
        values.append(scale.scale)
    assert values == [8, 8, 4, 2, 2, 2, 4, 4, 4, 8]


def test_fp16_skips_steps_until_its_scale_fits_and_then_follows_fp32():
    flags = "--train-iters 1 --lr-decay-style constant"
    samples = GPT["train_valid_test_datasets_provider"]
    same_batch = {"train_valid_test_datasets_provider": lambda sizes: ([samples([4, 0, 0])[0][0]] * 99, None, None)}
    flags += " --hidden-dropout 0 --attention-dropout 0"
    _, history = train(flags, "--fp16 --train-iters 20", **same_batch)
    taken = [record for record in history if not record["skipped iterations"]]
    assert 5 < len(history) - len(taken) < 19
    assert (history[0]["lm loss"], history[0]["grad norm"], history[1]["loss scale"]) == (None, None, 2**31)
    keys = "lm loss", "grad norm"
    np.testing.assert_allclose(curve(taken[:1], keys), curve(train(flags, **same_batch).history, keys), rtol=5e-3)


def test_a_step_that_is_not_finite_stops_the_job_or_is_skipped_with_a_warning(capsys, tmp_path):
    """Every skipped step is logged, in bf16 too, and endless skipping ends the run."""
    second_fails = forward_step_that(lambda iteration: math.nan if iteration == 2 else None)
    with pytest.raises(megac.InputError, match="diverged at iteration 2: lm loss is nan"):
        train("--save-interval 1 --save", tmp_path, forward_step=second_fails)
    assert checkpoint.find(tmp_path).iteration == 1
    lenient = "--bf16 --no-check-for-nan-in-loss-and-grad --log-interval 4"
    _, history = train(lenient, forward_step=second_fails)
    assert "iteration 2 was skipped" in capsys.readouterr().out
    assert curve(history, ("skipped iterations", "nan iterations", "learning rate"))[-1] == (1, 1, 0.0025)
    assert math.isfinite(history[-1]["lm loss"])
    with pytest.raises(megac.InputError, match="not finite in 50 steps in a row"):
        train(lenient, "--train-iters 99", forward_step=forward_step_that(lambda iteration: math.inf))


@pytest.mark.parametrize(
    "flags, last", [("--exit-interval 3", 3), ("--exit-duration-in-mins 1e-9", 1), ("--exit-signal-handler", 2)]
)
def test_an_exit_flag_saves_and_stops_without_evaluating(flags, last, tmp_path):
    """A stop signal loses no work."""
    terminating = forward_step_that(
        lambda n: signal.raise_signal(signal.SIGTERM) if "signal" in flags and n == 2 else None
    )
    handler = signal.getsignal(signal.SIGTERM)
    _, history = train(flags, "--eval-iters 1 --save", tmp_path, forward_step=terminating)
    assert (history[-1]["iteration"], checkpoint.find(tmp_path).iteration, history.evaluations) == (last, last, [])
    assert signal.getsignal(signal.SIGTERM) == handler


def test_pretrain_leaks_no_memory_files_threads_or_state_even_when_interrupted(tmp_path):
    pytest.importorskip("tensorboardX")
    reached = []

    def interrupt(iteration):
        reached.append(iteration)
        if iteration == 3:
            signal.raise_signal(signal.SIGINT)

    def leftovers():
        gc.collect()
        allocated, files = megac.memory_stats()["allocated"], len(os.listdir("/proc/self/fd"))
        return allocated, files, threading.active_count(), random.getstate(), megac.initial_seed()

    flags = words("--seed 5 --eval-iters 1 --async-save --save-interval 2 --overwrite --save", tmp_path)
    flags += words("--tensorboard-dir", tmp_path / "board", "--metrics-file", tmp_path / "metrics")
    first, before = curve(train(flags).history), leftovers()
    with pytest.raises(KeyboardInterrupt):
        train(flags, forward_step=forward_step_that(interrupt))
    assert reached == [1, 1, 2, 2, 3]
    assert checkpoint.find(tmp_path).iteration == 2
    assert curve(train(flags).history) == first
    assert leftovers() == before
    assert not megac.mpu.model_parallel_is_initialized()
    with pytest.raises(RuntimeError, match="only while pretrain runs"):
        megac.get_args()


def test_megatrons_later_signature_works():
    functions = GPT["train_valid_test_datasets_provider"], GPT["model_provider"]
    kind, defaults = training.ModelType.encoder_or_decoder, {"log_params_norm": False, "exit_interval": 2}
    _, history = training.pretrain(*functions, kind, GPT["forward_step"], None, None, defaults, argv=TINY)
    assert curve(history) == curve(train().history)[:2]


def test_the_external_loader_uses_the_scripts_iterators():
    def provider(sizes):
        dataset = GPT["train_valid_test_datasets_provider"](sizes)[0]
        return (megac.data.loader.collate([dataset[i], dataset[i + 1]]) for i in range(0, 16, 2)), None, None

    external = train("--dataloader-type external", train_valid_test_datasets_provider=provider)
    assert curve(external.history) == curve(train().history)


def test_a_short_dataset_is_refused_at_once_unless_it_cycles():
    def provider(sizes):
        dataset = GPT["train_valid_test_datasets_provider"]([8, 0, 0])[0]
        return [dataset[i] for i in range(10)], [dataset[i] for i in range(6)], None

    with pytest.raises(megac.InputError, match="has 10 samples, but 4 iterations need 16"):
        train(train_valid_test_datasets_provider=provider)
    assert len(train("--dataloader-type cyclic", train_valid_test_datasets_provider=provider).history) == 4
    _, history = train("--train-iters 2 --eval-interval 1 --eval-iters 3", train_valid_test_datasets_provider=provider)
    assert history.evaluations[1] == history.evaluations[2]


def test_the_command_trains_on_mock_data(tmp_path, capsys):
    flags = words(
        MODEL, RUN, "--mock-data --tokenizer-type NullTokenizer --vocab-size 20 --device cpu --train-iters 30"
    )
    cli.main(["pretrain", "gpt", *words(flags, "--use-flash-attn --metrics-file", tmp_path / "m")])
    losses = [json.loads(line)["lm loss"] for line in (tmp_path / "m").read_text().splitlines()]
    assert losses[-1] < losses[0] - 1
    out = capsys.readouterr().out
    assert f"  hidden_size {'.' * 37} 32\n" in out
    assert "> these flags have no effect in megac: --use-flash-attn\n" in out
