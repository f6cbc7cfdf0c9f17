"""--profile: its table, its trace, and the work that it counts."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from support.jobs import curve, train
from support.models import tiny_gpt, train_step

import megac
from megac import _C
from megac.errors import InputError
from megac.model.layer_spec import flops_per_sample
from megac.training import profiler
from megac.training.profiler import Span, record_spans


@pytest.fixture(autouse=True)
def _small_ceilings(monkeypatch, tmp_path):
    monkeypatch.setattr(profiler, "MATRIX_SIZES", [32, 64])
    monkeypatch.chdir(tmp_path)


def events_of(path, track):
    return [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X" and e["tid"] == track]


def test_a_profile_changes_nothing_and_gives_a_table_and_a_trace(tmp_path, capsys):
    plain = train().history
    profiled = train("--profile --profile-step-start 1 --profile-step-end 3").history
    assert curve(profiled) == curve(plain)
    lines = capsys.readouterr().out.partition("[Rank 0] a step, over iterations 2 to 3; the ceilings")[2].splitlines()
    assert lines[1].split()[:3] == ["op", "calls", "ms"]
    assert next(line for line in lines if line.startswith("attention backward")).split()[2] == "4"
    steps, kernels = (events_of(tmp_path / "profile" / "rank-0.json", track) for track in (1, 2))
    assert [step["name"] for step in steps] == ["iteration 2", "iteration 3"]
    assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-6 for one, other in pairwise(kernels))
    assert steps[0]["ts"] <= kernels[0]["ts"] < kernels[-1]["ts"] < steps[1]["ts"] + steps[1]["dur"]


def test_a_job_that_exits_early_reports_the_steps_profiled_so_far(tmp_path):
    mixer = "--hybrid-layer-pattern M- --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2"
    train(mixer, "--profile --profile-step-start 1 --exit-interval 2 --profile-dir there", family="mamba")
    calls = Counter(event["name"] for event in events_of(tmp_path / "there" / "rank-0.json", 2))
    assert (calls["scan"], calls["scan backward"], calls["gated norm"]) == (2, 2, 2)


def test_a_run_without_the_profiled_steps_is_refused_or_says_so(capsys):
    with pytest.raises(megac.InputError, match="--profile-step-start is 10, and the run has no more steps"):
        train("--profile")
    train("--profile --train-iters 12 --exit-interval 1")
    assert "nothing was profiled, as this run had none of iterations 11 to 12" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--profile-step-end 10", "10 is not above --profile-step-start 10"), ("--profile-ranks 0 1", "names rank 1")],
)
def test_impossible_settings_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        train("--profile", flags)


def test_the_counted_flops_and_bytes_match_the_model(device, rng):
    model, length = tiny_gpt(num_layers=1, vocab_size=128), 8
    optimizer, tokens = megac.optim.AdamW(model), rng.integers(128, size=(1, length + 1))
    with record_spans() as spans:
        train_step(model, optimizer, tokens)
    flops = {kind: sum(s.flops for s in spans if s.name.startswith(kind)) for kind in ("GEMM", "attention")}
    assert flops["GEMM"] == length * flops_per_sample(model.config, 1) - 6 * length * 32
    assert flops["attention"] == 7 * 2 * 32 * length * (length + 1) / 2
    parameters = sum(parameter.numel() for parameter in model.parameters())
    assert sum(span.bytes for span in spans if span.name == "optimizer step") == pytest.approx(
        28 * parameters, rel=0.05
    )
    assert 0 < sum(span.seconds for span in spans[1:]) < spans[0].seconds
    assert min(profiler.measure(megac.bfloat16)) > 0


def test_an_op_is_compared_with_the_compute_or_the_bandwidth_ceiling():
    calls = [Span("GEMM", 0, 2, 100e9, 1e9, ()), Span("norm", 2, 3, 0, 8e9, ())]
    step = profiler.ProfiledStep(1, 0, [Span("profile", 0, 4, 0, 0, ()), *calls])
    assert list(profiler.rows([step, step], profiler.Ceilings(100e9, 10e9))) == [
        ("GEMM", "1", "2,000.00", "50.0%", "50.0", "0.5", "50%", "FLOPs"),
        ("norm", "1", "1,000.00", "25.0%", "", "8.0", "80%", "bytes"),
        ("between kernels", "", "1,000.00", "25.0%", "", "", "", ""),
        ("step", "", "4,000.00", "100.0%", "25.0", "", "25%", "FLOPs"),
    ]


def test_an_fp8_gemm_is_compared_with_the_fp8_peak():
    calls = [Span("FP8 GEMM", 0, 1, 150e9, 0, ()), Span("GEMM", 1, 2, 50e9, 0, ())]
    step = profiler.ProfiledStep(1, 0, [Span("profile", 0, 2.5, 0, 0, ()), *calls])
    assert [row[-2] for row in profiler.rows([step], profiler.Ceilings(100e9, 10e9, 2))] == ["75%", "50%", "", "50%"]


def test_a_failing_block_ends_its_profile():
    with pytest.raises(RuntimeError, match="running already"), record_spans():
        _C.start_profile()
    with pytest.raises(RuntimeError, match="no profile is running"):
        _C.stop_profile()
