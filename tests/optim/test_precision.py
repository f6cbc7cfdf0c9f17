"""The precision-aware optimizer: its formats, its rounding, its memory and its checkpoints."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.jobs import TINY, curve, train, words
from support.optimizers import last_tensors

import megac
from megac import _C, nn, optim
from megac.optim import Precision

LOWEST = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
FORMATS = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp8": ml_dtypes.float8_e4m3fn}


def step(optimizer, grad):
    optimizer.zero_grad()
    optimizer.parameters[0].grad = megac.tensor(grad)
    return optimizer.step()


def make(values, dtype=megac.bfloat16, lr=1e-3, eps=1e-8, **dtypes):
    weight = nn.Parameter(megac.tensor(values, dtype))
    return weight, optim.AdamW([weight], lr, eps=eps, weight_decay=0, precision=Precision(**dtypes))


def test_the_remainder_keeps_every_bit_of_the_master_weights(device, rng):
    start = rng.normal(size=(7, 61))
    weight, optimizer = make(start)
    plain = optim.AdamW([nn.Parameter(megac.tensor(start, megac.bfloat16))], weight_decay=0)
    for grad in rng.normal(size=(3, 7, 61)):
        assert step(optimizer, grad) == step(plain, grad)
    assert_array_equal(optimizer.read(weight, "master").numpy(), plain.read(plain.parameters[0], "master").numpy())

    bits = rng.integers(0, 0x7F000000, (7, 61), np.uint32) | rng.integers(0, 2, (7, 61), np.uint32) << 31
    bits[0, :6] = 0x3F808000, 0xBF808000, 0x3F807FFF, 0, 0x80000001, 0x00008000
    optimizer.write(weight, "master", megac.tensor(bits.view(np.float32)))
    assert_array_equal(optimizer.read(weight, "master").numpy().view(np.uint32), bits)
    assert_array_equal(weight.numpy().view(np.uint16), (bits + 0x8000) >> 16)


@pytest.mark.parametrize("main_params", ["fp32", "fp16"])
def test_master_weights_follow_a_write_to_the_weights(rng, main_params):
    weight, optimizer = make(rng.normal(size=(3, 50)), main_params=main_params)
    step(optimizer, rng.normal(size=(3, 50)))
    values = rng.integers(-2, 3, (3, 50)).astype(np.float32)
    with megac.no_grad():
        weight.copy_(megac.tensor(values))
    assert_allclose(optimizer.read(weight, "master").numpy(), values, rtol=2**-8, atol=1e-38)


@pytest.mark.parametrize("name", FORMATS)
def test_a_moment_is_one_of_the_two_nearest_values_and_reloads_exactly(device, rng, name):
    """Each block of 128 has its own range, and the values within it span more than FP8 does."""
    grad = rng.normal(size=(4, 128)) * 2.0 ** rng.integers(-20, 1, (4, 128)) * [[1e-9], [1], [1e6], [0]]
    weight, optimizer = make(np.ones((4, 128)), exp_avg=name, exp_avg_sq=name)
    step(optimizer, grad)
    for state, exact in ("exp_avg", 0.1 * grad), ("exp_avg_sq", 0.001 * grad**2):
        found, info = optimizer.read(weight, state).numpy(), ml_dtypes.finfo(FORMATS[name])
        top = 2 ** np.ceil(np.log2(np.abs(exact).max(1, keepdims=True) + 1e-300))
        scale = 1 if name == "bf16" else top / (2**8 if name == "fp8" else 2**15)
        assert_array_equal((found / scale).astype(FORMATS[name]).astype(np.float64), found / scale)
        assert np.all(
            np.abs(found - exact) <= np.maximum(info.eps * np.abs(exact), scale * float(info.smallest_subnormal))
        )
        optimizer.write(weight, state, megac.tensor(found))
        assert_array_equal(optimizer.read(weight, state).numpy(), found)
    assert_array_equal(found > 0, grad != 0)


@pytest.mark.parametrize("name", FORMATS)
def test_the_second_moment_decays_at_a_beta2_of_0_999(device, name):
    """Rounding to nearest would leave it at 1 in bf16 and FP8, and make it decay too fast or too slowly in fp16."""
    shape, steps = (16, 256), 1000 if device == "cpu" else 20
    weight, optimizer = make(np.ones(shape), exp_avg_sq=name)
    optimizer.write(weight, "exp_avg_sq", megac.ones(*shape))
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step()
    lost = 1 - optimizer.read(weight, "exp_avg_sq").numpy().mean()
    assert lost == pytest.approx(1 - 0.999**steps, rel=0.01 if device == "cpu" else 0.1)


def test_a_second_moment_far_below_its_neighbors_never_enlarges_an_update(rng):
    """If it were flushed to zero, the update would be the first moment divided by about eps."""
    sizes = 10.0 ** rng.uniform(-6, 0, (4, 128))
    weight, optimizer = make(np.zeros((4, 128)), megac.float32, lr=1, eps=1e-15, exp_avg_sq="fp8")
    for number in range(10):
        before = weight.numpy()
        step(optimizer, sizes * (number < 5))
        assert np.abs(weight.numpy() - before).max() < 1.5


def test_fp16_master_weights_add_up_updates_that_are_too_small_to_store():
    weight, optimizer = make(np.ones((8, 128)), lr=1e-4, main_params="fp16")
    for _ in range(200):
        step(optimizer, np.ones((8, 128)))
    master = optimizer.read(weight, "master").numpy()
    assert 1 - master.mean() == pytest.approx(0.02, rel=0.02)
    assert_array_equal(weight.numpy(), master.astype(megac.bfloat16))


def test_the_gpu_rounds_as_the_cpu_does(cuda, rng):
    start, grads, found = rng.normal(size=(9, 77)), rng.normal(size=(3, 9, 77)), []
    for device in "cpu", "cuda":
        megac.set_device(device)
        weight, optimizer = make(start, main_grads="bf16", main_params="fp16", exp_avg="bf16", exp_avg_sq="fp8")
        norms = [step(optimizer, grad) for grad in grads]
        assert_allclose(norms, np.linalg.norm(grads, axis=(1, 2)), rtol=1e-3)
        assert not np.isfinite(step(optimizer, grads[0] * np.inf))
        found.append(np.stack([optimizer.read(weight, state).numpy() for state in optimizer.state_names]))
        assert optimizer.parameter_norm() == pytest.approx(np.linalg.norm(found[-1][0]))
    assert np.mean(found[0] != found[1]) < 0.005  # a fused multiply-add may tip a rounding


@pytest.mark.parametrize(
    "dtypes, expected",
    [
        (None, 18),
        ({}, 16),
        ({"main_grads": "bf16", "exp_avg": "bf16", "exp_avg_sq": "bf16"}, 10),
        ({"main_grads": "bf16", "exp_avg": "fp8", "exp_avg_sq": "fp8"}, 8 + 2 / 32),
        ({"main_params": "fp16", "exp_avg": "fp16", "exp_avg_sq": "fp16"}, 12 + 3 / 32),
    ],
)
def test_bytes_per_parameter(dtypes, expected):
    weight = nn.Parameter(megac.zeros(256, 256, dtype=megac.bfloat16))
    before = _C.memory_stats()["allocated"] - 2 * weight.numel()
    optimizer = optim.AdamW([weight], precision=None if dtypes is None else Precision(**dtypes))
    optimizer.step()
    assert (_C.memory_stats()["allocated"] - before) / weight.numel() == expected


def test_megac_plan_counts_the_formats_and_muons_single_moment():
    """Nearly all of this model's weights are matrices, whose state ZeRO-1 shards over 4 ranks."""
    flags = words(TINY, LOWEST, "--bf16 --optimizer dist_muon --hidden-size 2048 --global-batch-size 8 --world-size 4")
    plan = subprocess.run(
        [sys.executable, "-m", "megac", "plan", "gpt", *flags, "--json"], capture_output=True, check=True
    )
    stage = json.loads(plan.stdout)["job"]["stages"]["0"]
    assert stage["state"] / stage["parameters"] == pytest.approx(2 + 2 + (2 + 1 + 1 / 32) / 4, rel=2e-3)


def test_bf16_gradients_accumulate_over_micro_batches_and_both_uses_of_a_tied_weight(device):
    flags = f"--bf16 --train-iters 1 --num-layers 1 --device {device} --use-precision-aware-optimizer"
    fp32, bf16 = (train(flags, "--main-grads-dtype", dtype).history[0]["grad norm"] for dtype in ("fp32", "bf16"))
    assert fp32 != bf16 == pytest.approx(fp32, rel=2e-3)


@pytest.mark.parametrize(
    "flags",
    [
        f"--bf16 {LOWEST}",
        "--fp16 --loss-scale 64 --use-precision-aware-optimizer --main-params-dtype fp16 --exp-avg-dtype fp16 "
        "--exp-avg-sq-dtype bf16",
    ],
)
def test_resuming_is_bit_identical(tmp_path, flags):
    whole = train(flags, "--save", tmp_path / "whole").history
    train(flags, "--exit-interval 2 --save", tmp_path / "parts")
    resumed = train(flags, "--save", tmp_path / "parts", "--load", tmp_path / "parts").history
    assert curve(resumed) == curve(whole)[2:]
    assert_equal(last_tensors(tmp_path / "parts"), last_tensors(tmp_path / "whole"))


@pytest.mark.parametrize("first, second", [("", LOWEST), (LOWEST, "")])
def test_a_checkpoint_moves_between_precisions(tmp_path, first, second):
    whole = train("--bf16", first, "--save-interval 2 --save", tmp_path).history
    resumed = train("--bf16", second, "--ckpt-step 2 --load", tmp_path).history
    assert_allclose([r["lm loss"] for r in resumed], [r["lm loss"] for r in whole][2:], rtol=1e-3)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--exp-avg-dtype fp8", "--exp-avg-dtype fp8 needs --use-precision-aware-optimizer"),
        ("--use-precision-aware-optimizer --main-params-dtype fp16", "needs --bf16 or --fp16"),
    ],
)
def test_dtype_flags_that_cannot_take_effect_are_refused(flags, message):
    with pytest.raises(megac.InputError, match=message):
        train(flags)
