"""Muon and Lion against Megatron's and PyTorch's steps and their definitions, and the flags that choose them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.checkpoints import tensors_in
from support.jobs import TINY, curve, train, words
from support.models import tiny_gpt
from support.optimizers import QUINTIC, last_tensors, muon_update, relative_error

import megac
from megac import nn, optim
from megac.flags import parse_args

RECORDED = np.load(Path(__file__).parents[1] / "data" / "muon_steps.npz")
PYTORCH = {"coefficient_type": "simple", "split_qkv": False}
POLAR = {"coefficient_type": "polar_express", "num_ns_steps": 9, "scale_mode": "unit_rms_norm", "nesterov": True}
CASES = {
    "torch_default": PYTORCH | {"momentum": 0.95, "nesterov": True, "scale_mode": "shape_scaling"},
    "torch_rms": PYTORCH | {"extra_scale_factor": 0.2},
    "megatron_default": {},
    "megatron_fp32": {"fp32_matmul_prec": "high"},
    "megatron_polar": POLAR | {"momentum": 0.95, "extra_scale_factor": 0.5, "fp32_matmul_prec": "high"},
}


def step(optimizer, grads, scale=1.0):
    optimizer.zero_grad()
    for parameter, grad in zip(optimizer.parameters, grads, strict=True):
        parameter.grad = megac.tensor(grad)
    return optimizer.step(scale)


@pytest.mark.parametrize("case", CASES)
def test_steps_match_the_recorded_ones(device, case):
    model = tiny_gpt(num_layers=1, hidden_size=12, num_attention_heads=4, num_query_groups=2, kv_channels=4)
    qkv = model.decoder.layers[0].self_attention.linear_qkv.weight
    qkv.assign(RECORDED["qkv.weight"])
    weights = {name: nn.Parameter(RECORDED[f"{name}.weight"]) for name in ("wide", "tall", "square")} | {"qkv": qkv}
    weights = {name: weight for name, weight in weights.items() if f"{case}.{name}" in RECORDED}
    optimizer = optim.Muon(list(weights.values()), 0.02, weight_decay=0.1, **CASES[case])
    assert "qkv" in weights or case not in ("megatron_default", "megatron_fp32")
    tolerance = 1e-4 if "fp32_matmul_prec" in CASES[case] else 5e-2
    for number in range(3):
        step(optimizer, [RECORDED[f"{name}.grads"][number] for name in weights])
        for name, weight in weights.items():
            assert (
                relative_error(weight.numpy(), RECORDED[f"{case}.{name}"][number], RECORDED[f"{name}.weight"])
                < tolerance
            )
    for name, weight in weights.items() if case == "torch_default" else ():
        assert_allclose(optimizer.read(weight, "muon_momentum").numpy(), RECORDED[f"{case}.{name}.momentum"], atol=1e-6)


CANS = [(8.4703, -25.1081, 18.6293), (4.1828, -3.1087, 0.5806), (3.9619, -2.9541, 0.5630), (3.2866, -2.4647, 0.5074)]
AOL = [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)]
ITERATIONS = {
    "quintic": QUINTIC + QUINTIC[:1],
    "cans": CANS + [(2.2737, -1.6447, 0.4162)] * 2,
    "aol": AOL + AOL[:1],
    "deepseekv4": [(3.4445, -4.7750, 2.0315)] * 8 + [(2, -1.5, 0.5)] * 3,
}


@pytest.mark.parametrize("name", ITERATIONS)
def test_each_set_of_coefficients_continues_past_its_end(rng, name):
    weight, grad = nn.Parameter(np.zeros((9, 14))), rng.normal(size=(9, 14))
    options = {"coefficient_type": name, "num_ns_steps": len(ITERATIONS[name]), "fp32_matmul_prec": "high"}
    step(optim.Muon([weight], 1, **options), [grad])
    assert relative_error(-weight.numpy(), muon_update(grad, ITERATIONS[name])) < 1e-4


@pytest.mark.parametrize("shape", [(3, 16, 8), (35, 3, 4)])
def test_each_of_stacked_matrices_is_orthogonalized_alone(device, rng, shape):
    """One has no gradient, as an expert that got no tokens."""
    weight, grad = nn.Parameter(np.zeros(shape)), rng.normal(size=shape) * np.arange(shape[0])[:, None, None]
    step(optim.Muon([{"params": weight, "use_muon": True}], 1, fp32_matmul_prec="high"), [grad])
    assert relative_error(-weight.numpy(), np.stack(list(map(muon_update, grad)))) < 1e-4


def test_one_norm_over_both_kinds_of_parameter_clips_both(device, rng):
    matrix, vector = nn.Parameter(np.zeros((5, 6))), nn.Parameter(np.zeros(7))
    optimizer, grads = optim.Muon([matrix, vector], clip_grad=1), [rng.normal(size=(5, 6)), rng.normal(size=7)]
    assert not np.isfinite(step(optimizer, [grads[0], grads[1] * np.inf]))
    assert_array_equal(matrix.numpy(), 0)
    norm = np.sqrt(sum(np.sum(grad**2) for grad in grads))
    assert step(optimizer, grads, 0.5) == pytest.approx(norm / 2)
    assert_allclose(optimizer.read(matrix, "muon_momentum").numpy(), 0.1 * grads[0] / norm, rtol=1e-5)
    assert_allclose(optimizer.read(vector, "exp_avg").numpy(), 0.1 * grads[1] / norm, rtol=1e-5)


def test_lion_matches_its_definition(device, rng):
    start = [rng.normal(size=(130, 3)), rng.normal(size=5)]
    optimizer = optim.Lion([nn.Parameter(values) for values in start], 0.01, (0.8, 0.9), 0.1)
    weights, momenta = start, [0, 0]
    for _ in range(3):
        grads = [rng.normal(size=values.shape) * (rng.random(values.shape) < 0.7) for values in start]
        step(optimizer, grads)
        for i, parameter in enumerate(optimizer.parameters):
            weights[i] = weights[i] * (1 - 0.001 * (i == 0)) - 0.01 * np.sign(0.8 * momenta[i] + 0.2 * grads[i])
            momenta[i] = 0.9 * momenta[i] + 0.1 * grads[i]
            assert_allclose(parameter.numpy(), weights[i], atol=1e-6)


def test_muon_takes_the_parameters_that_megatron_gives_it(tmp_path):
    hybrid = "--num-layers 3 --hybrid-layer-pattern M*- --mamba-head-dim 8 --mamba-state-dim 4 --mamba-num-groups 2"
    flags = "--optimizer muon --muon-scalar-optimizer lion --train-iters 1 --untie-embeddings-and-output-weights"
    train(hybrid, flags, "--save", tmp_path, family="mamba")
    keys = tensors_in(tmp_path)
    by_muon, by_lion = ({k.split("/")[1] for k in keys if k.startswith(kind)} for kind in ("muon_", "lion_"))
    expected = {"position_embeddings", "out_proj", "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}
    assert sorted(name.split(".")[-2:] for name in by_muon) == sorted([name, "weight"] for name in expected)
    assert by_lion == {key for key in keys if "/" not in key} - by_muon


def test_a_custom_models_embedding_table_is_left_to_adamw():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    optimizer = optim.Muon(model.parameters())
    assert [optimizer.state_names_of(p)[1] for p in model.parameters()] == ["exp_avg", "muon_momentum", "exp_avg"]


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon --muon-nesterov --fp16 --initial-loss-scale 1e6 --hysteresis 1 --decoupled-lr 3e-2",
        "--optimizer muon --bf16 --use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8",
        "--optimizer lion",
    ],
)
def test_resuming_is_bit_identical(tmp_path, flags):
    whole = train(flags, "--train-iters 6 --save", tmp_path / "whole").history
    train(flags, "--train-iters 6 --exit-interval 4 --save", tmp_path / "parts")
    resumed = train(flags, "--train-iters 6 --save", tmp_path / "parts", "--load", tmp_path / "parts").history
    assert_equal(curve(resumed), curve(whole)[4:])
    assert np.isfinite(whole[3]["grad norm"])
    assert_equal(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))
    with pytest.raises(megac.InputError, match="another kind of optimizer"):
        train(flags, "--train-iters 6 --optimizer sgd --load", tmp_path / "parts")


@pytest.mark.parametrize("tied", [False, True])
def test_the_decoupled_rate_is_that_of_the_word_embedding_and_the_head(tmp_path, tied):
    """Without weight decay, Lion moves a weight by exactly its learning rate."""
    flags = words("--optimizer lion --weight-decay 0 --train-iters 2 --min-lr 1e-3")
    flags += words(
        "--decoupled-lr 0.05 --decoupled-min-lr 0.03", "" if tied else "--untie-embeddings-and-output-weights"
    )
    train(flags, "--save-interval 1 --save", tmp_path)
    first, second = (megac.checkpoint.find(tmp_path, iteration).tensors() for iteration in (1, 2))
    for name in first:
        expected = 0.04 if "word_embeddings" in name or "output_layer" in name else 0.0055
        assert np.abs(second[name][...] - first[name][...]).max() == pytest.approx(expected, rel=1e-4), name
    with pytest.raises(megac.InputError, match=r"schedule differs .* decoupled_lr 0\.05 \(not 0\.06\)"):
        train(flags, "--decoupled-lr 0.06 --load", tmp_path)


def test_every_flag_of_muon_and_lion_changes_the_weights():
    settings = """--muon-momentum=0.5 --muon-use-nesterov --muon-num-ns-steps=3 --muon-coefficient-type=simple
        --muon-scale-mode=shape_scaling --muon-extra-scale-factor=0.2 --muon-no-split-qkv --muon-fp32-matmul-prec=high
        --muon-scalar-optimizer=lion --adam-beta2=0.5"""
    jobs = ["--optimizer muon", *(f"--optimizer muon {flag}" for flag in settings.split())]
    jobs += [f"--optimizer lion {flag}" for flag in ("", "--lion-beta1 0.5", "--lion-beta2 0.5")]
    assert len({train(job, "--num-layers 1 --train-iters 3").history[-1]["lm loss"] for job in jobs}) == len(jobs)


def test_dist_muon_is_muon_with_the_distributed_optimizer():
    args = parse_args(words(TINY, "--optimizer dist_muon"), world_size=2)
    assert (args.optimizer, args.zero_stage) == ("muon", 1)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--optimizer muon --muon-num-ns-steps 101", "the limit is 100"),
        ("--decoupled-lr 1e-4 --min-lr 1e-3", "--decoupled-lr 0.0001 is below 0.001"),
    ],
)
def test_invalid_flags_are_refused(flags, message):
    with pytest.raises(megac.InputError, match=message):
        parse_args(words(TINY, flags))


def test_invalid_settings_are_refused():
    with pytest.raises(ValueError, match="is not a matrix"):
        optim.Muon([{"params": nn.Linear(2, 2), "use_muon": True}])
    with pytest.raises(ValueError, match="scale_mode is 'rms', expected one of spectral"):
        optim.Muon(nn.Linear(2, 2), scale_mode="rms")
