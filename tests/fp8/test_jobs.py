"""FP8 from the command line: flags, resuming, and moving a checkpoint between FP8 and bf16."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.jobs import TINY, curve, example, train, words
from support.simulator import needs_simulator, run_python, take_counts

import megac
from megac import InputError, checkpoint
from megac.flags import parse_args

FP8 = "--bf16 --fp8-format hybrid --fp8-amax-history-len 3 --fp8-amax-compute-algo max --train-iters 6"


def losses(*flags, **keywords):
    return curve(train(FP8, *flags, **keywords).history)


def stop_and_resume(folder, first, second):
    before = losses(first, "--exit-interval 3 --save", folder)
    return before + losses(second, "--load", folder)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--fp8-format e4m3", "--fp8-format needs --bf16"),
        ("--fp8-hybrid --fp16", "--fp8-format needs --bf16"),
        ("--bf16 --fp8-e4m3 --fp8-hybrid", "exclude each other"),
        (f"{FP8} --fp8-e4m3", "--fp8-e4m3 contradicts --fp8-format hybrid"),
        (f"{FP8} --fp8-recipe mxfp8", "--fp8-recipe mxfp8 is refused"),
        (f"{FP8} --fp8-recipe custom", "--fp8-recipe custom is refused"),
        (f"{FP8} --fp8-output-proj", "--fp8-output-proj is refused"),
        (f"{FP8} --fp8-margin 200", "--fp8-margin is 200, expected 0 to 30"),
        (f"{FP8} --fp8-amax-history-len 100000", "--fp8-amax-history-len is 100000"),
        (f"{FP8} --first-last-layers-bf16", "the first 1 and the last 1 of 2 layers"),
        (f"{FP8} --fp8-param-gather", "--fp8-param-gather needs --use-distributed-optimizer"),
        ("--bf16 --fp8-param-gather --zero-stage 1", "--fp8-param-gather needs --fp8-format"),
        (f"{FP8} --ffn-hidden-size 40", r"multiples of 16, but decoder.layers.0.mlp.linear_fc1.weight has 32 inputs"),
    ],
)
def test_bad_flags_are_refused_before_the_first_step(flags, message):
    with pytest.raises(InputError, match=message):
        train(flags, forward_step=pytest.fail)


def test_the_switches_of_2023():
    older = parse_args(words(TINY, "--bf16 --fp8-hybrid --fp8-interval 4 --transformer-impl transformer_engine"))
    assert older.model_config == parse_args(words(TINY, "--bf16 --fp8-format hybrid")).model_config
    assert older.ignored_flags == ["--fp8-interval", "--transformer-impl"]
    assert parse_args(words(TINY, "--bf16 --fp8-e4m3")).fp8 == "e4m3"


def test_each_flag_changes_the_losses():
    first_last = "--num-layers 4 --first-last-layers-bf16"
    variations = [
        *("", "--fp8-format e4m3", "--fp8-recipe tensorwise", "--fp8-recipe blockwise", "--fp8-margin 12"),
        *("--fp8-amax-history-len 2", "--fp8-amax-compute-algo most_recent", "--no-fp8-wgrad", "--num-layers 4"),
        *(first_last, f"{first_last} --num-layers-at-start-in-bf16 0", f"{first_last} --num-layers-at-end-in-bf16 2"),
    ]
    assert len({tuple(losses(flags)) for flags in variations}) == len(variations)


@pytest.mark.parametrize(
    "recipe", ["delayed", *(pytest.param(name, marks=pytest.mark.long) for name in ("tensorwise", "blockwise"))]
)
def test_resuming_and_evaluating_change_no_bit(recipe, tmp_path):
    flags = f"--fp8-recipe {recipe}"
    assert stop_and_resume(tmp_path, flags, f"{flags} --eval-iters 1 --eval-interval 1") == losses(flags)


@pytest.mark.long
def test_glm_resumes_too(tmp_path):
    flags = "--seq-length 64 --max-position-embeddings 64 --length-per-sample 48 --position-embedding-type rotary"
    whole = losses(flags, "--save-interval 3 --save", tmp_path, family="glm")
    assert losses(flags, "--ckpt-step 3 --load", tmp_path, family="glm") == whole[3:]


def test_a_checkpoint_moves_between_fp8_and_bf16_and_between_recipes(tmp_path):
    plain = curve(train("--bf16 --train-iters 6 --save-interval 3 --save", tmp_path / "bf16").history)
    losses("--exit-interval 3 --save", tmp_path / "fp8")
    continued = [
        losses("--ckpt-step 3 --load", tmp_path / "bf16"),
        curve(train("--bf16 --train-iters 6 --use-checkpoint-args --load", tmp_path / "fp8").history),
        losses("--fp8-recipe blockwise --load", tmp_path / "fp8"),
        losses("--fp8-format e4m3 --fp8-amax-history-len 2 --load", tmp_path / "fp8"),
        losses("--fp8-amax-history-len 9 --load", tmp_path / "fp8"),
    ]
    for found in continued:
        np.testing.assert_allclose([step[:2] for step in found], [step[:2] for step in plain[3:]], rtol=0.01)
        np.testing.assert_allclose([step[2] for step in found], [step[2] for step in plain[3:]], rtol=0.1)


def test_generation_runs_in_bf16(tmp_path):
    model = train(FP8, "--save", tmp_path).model
    loaded, tokens = checkpoint.load(tmp_path), np.arange(8)[None]
    assert loaded.config.fp8 is None
    np.testing.assert_array_equal(loaded(tokens).numpy(), model(tokens).numpy())
    outputs = [megac.generate(each, [[1, 2]], 9, top_k=1) for each in (loaded, model.train())]
    assert outputs[0] == outputs[1]


def test_damaged_scales_are_refused(tmp_path):
    losses("--exit-interval 3 --save", tmp_path)
    (path,) = tmp_path.rglob("buffers-*.safetensors")
    tables = load_file(path)
    assert [table.shape for table in tables.values()] == [(4, 3)] * 8
    save_file({key: -table for key, table in tables.items()}, path)
    with pytest.raises(InputError, match=r"fp8/decoder\.layers\.0.* is out of range"):
        losses("--load", tmp_path)


@pytest.mark.long
def test_the_plan_counts_the_smaller_activations():
    job = words(
        TINY, "--bf16 --swiglu --hidden-size 128 --num-layers 12 --micro-batch-size 512 --global-batch-size 512"
    )
    program = "import sys; from megac import cli; [cli.main([*sys.argv[1:], *more]) for more in ([], ['--fp8-hybrid'])]"
    lines = run_python("-c", program, "plan", "gpt", "--json", *job).stdout.splitlines()
    plain, fp8 = (json.loads(line)["job"]["stages"]["0"]["peak"] for line in lines)
    assert fp8 < 0.9 * plain


@needs_simulator
def test_the_log_divides_by_the_fp8_peak(cuda, monkeypatch):
    monkeypatch.setattr("megac.training.logging.peak_tflops", lambda *_: 100)
    (step,) = train(FP8, "--device cuda --num-layers 1 --train-iters 1 --global-batch-size 2 --log-throughput").history
    assert step["share of peak"] == step["tflops"] / 200


@needs_simulator
def test_a_step_waits_for_the_gpu_once(cuda):
    forward_step, waits = example()["forward_step"], []

    def counted(*args):
        waits.append(take_counts().get("waits for kernels", 0))
        return forward_step(*args)

    train(
        FP8,
        "--device cuda --num-layers 1 --train-iters 3 --micro-batch-size 1 --global-batch-size 2",
        forward_step=counted,
    )
    assert waits[-3:] == [0, 1, 0]


@needs_simulator
@pytest.mark.long
def test_a_gpu_without_fp8_is_refused_before_the_first_step():
    program = """import sys, pytest, megac, support.jobs
with pytest.raises(megac.InputError, match="compute capability 8.9 or later, and this one has 8.0"):
    support.jobs.train(*sys.argv[1:], "--device cuda", forward_step=pytest.fail)"""
    run_python("-c", program, FP8, CUDASIM_MAJOR="8", CUDASIM_MINOR="0")
