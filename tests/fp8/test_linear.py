"""One linear layer in FP8, beside a definition of each recipe in NumPy and ml_dtypes."""

import copy
from collections import Counter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import megac
from megac import _C, optim
from megac.model import ModelConfig
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INPUTS, OUTPUTS = 144, 160  # each has a whole block and a partial one


def build(kind=ColumnParallelLinear, inputs=INPUTS, outputs=OUTPUTS, **settings):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "vocab_size": 8}
    settings = {"fp8": "hybrid", "params_dtype": BF16, "position_embedding_type": "none"} | settings
    return kind(inputs, outputs, config=ModelConfig(**sizes, **settings))


def with_scale(x, dtype, scale):
    largest = float(ml_dtypes.finfo(dtype).max)
    return (x.astype(np.float32) * np.float32(scale)).clip(-largest, largest).astype(dtype).astype(float) / scale


def rounded(x, dtype, block=None):
    """Scales by the amax of the tensor, or by powers of two in blocks of this shape."""
    largest, x = np.float32(ml_dtypes.finfo(dtype).max), x.astype(np.float32)
    if block is None:
        return with_scale(x, dtype, largest / np.abs(x).max())
    out = np.empty(x.shape)
    for row in range(0, x.shape[0], block[0]):
        for col in range(0, x.shape[1], block[1]):
            part = np.s_[row : row + block[0], col : col + block[1]]
            out[part] = with_scale(
                x[part], dtype, 2 ** np.floor(np.log2(448 / float(np.abs(x[part]).max()) * largest / 448))
            )
    return out


def operands(rng, tokens, size=1.0):
    """Magnitudes vary by orders, so that the recipes give clearly different results."""
    x, dy = (rng.normal(size=(tokens, n)) * np.exp(2 * rng.normal(size=(tokens, 1))) for n in (INPUTS, OUTPUTS))
    return (size * x).astype(BF16), (size * 1e-6 * dy).astype(BF16)


def run(layer, x, dy):
    layer.zero_grad()
    leaf = megac.tensor(x, requires_grad=True)
    y = layer(leaf)[0]
    y.backward(megac.tensor(dy))
    grads = (None if p.grad is None else p.grad.numpy() for p in (leaf, layer.weight, layer.bias))
    return SimpleNamespace(**dict(zip(("y", "dx", "dw", "db"), (y.numpy(), *grads), strict=True)))


def assert_close(found, expected, tolerance):
    """FP8's own rounding is about 4% by this measure."""
    assert np.linalg.norm(found.astype(float) - expected) <= tolerance * np.linalg.norm(expected)


def kernels_of(function):
    _C.start_profile()
    function()
    return Counter((name, shape[:2]) for name, *_, shape in _C.stop_profile())


@pytest.mark.parametrize(
    "kind, recipe, format, tokens",
    [
        (ColumnParallelLinear, "tensorwise", "e4m3", 1),
        (RowParallelLinear, "tensorwise", "hybrid", 37),
        (ColumnParallelLinear, "blockwise", "hybrid", 5),
        (RowParallelLinear, "blockwise", "e4m3", 131),
    ],
)
def test_all_three_gemms_follow_the_recipe_at_any_token_count(device, rng, kind, recipe, format, tokens):
    layer, (x, dy) = build(kind, fp8=format, fp8_recipe=recipe), operands(rng, tokens)
    layer.bias.copy_(rng.normal(size=OUTPUTS))
    found, grad_type = run(layer, x, dy), E5M2 if format == "hybrid" else E4M3
    rows, columns, tiles = ((1, 128), (128, 1), (128, 128)) if recipe == "blockwise" else (None,) * 3
    weight = rounded(layer.weight.numpy(), E4M3, tiles)
    assert_close(found.y, rounded(x, E4M3, rows) @ weight.T + layer.bias.numpy().astype(float), 3e-3)
    assert_close(found.dx, rounded(dy, grad_type, rows) @ weight, 3e-3)
    assert_close(found.dw, rounded(dy, grad_type, columns).T @ rounded(x, E4M3, columns), 1e-3)
    assert_close(found.db, dy.astype(float).sum(0), 1e-5)


def test_without_fp8_wgrad_only_the_weights_gradient_is_that_of_bf16(device, rng):
    x, dy = operands(rng, 19)
    layer = build(fp8_recipe="tensorwise", fp8_wgrad=False)
    found = run(layer, x, dy)
    assert_close(found.dx, rounded(dy, E5M2) @ rounded(layer.weight.numpy(), E4M3), 3e-3)
    assert_close(found.dw, dy.astype(float).T @ x.astype(float), 1e-5)


def test_no_tokens_and_frozen_weights(device, rng):
    layer, (x, dy) = build(fp8_recipe="blockwise"), operands(rng, 3)
    assert not run(layer, x[:0], dy[:0]).dw.any()
    trained = run(layer, x, dy)
    frozen = run(layer.requires_grad_(False), x, dy)
    assert frozen.dw is None
    np.testing.assert_array_equal(frozen.dx, trained.dx)


@pytest.mark.parametrize("algorithm, margin", [("most_recent", 0), ("max", 2)])
def test_delayed_scales_come_from_the_amaxes_of_earlier_steps(device, rng, algorithm, margin):
    layer = build(fp8_amax_history_len=2, fp8_amax_compute_algo=algorithm, fp8_margin=margin)
    optimizer, history, largest = optim.SGD(layer, lr=0.1), [], np.float32([448, 448, 57344])
    for size in (1, 100, 1, 0.1, 1):
        (x, dy), weight = operands(rng, 9, size), layer.weight.numpy()
        tensors, amaxes = (x, weight, dy), np.float32([np.abs(t).max() for t in (x, weight, dy)])
        remembered = history[-2:] if algorithm == "max" else history[-1:]
        scales = largest / 2**margin / np.max(remembered, 0) if history else largest / amaxes
        x8, weight8, dy8 = map(with_scale, tensors, (E4M3, E4M3, E5M2), scales)
        found = run(layer, x, dy)
        assert_close(found.y, x8 @ weight8.T + layer.bias.numpy().astype(float), 3e-3)
        assert_close(found.dw, dy8.T @ x8, 1e-3)
        optimizer.step()
        history.append(amaxes)
    np.testing.assert_array_equal(optimizer.fp8.scaling.history.numpy()[:, 0], history[:-3:-1])


def test_skipped_steps_evaluation_and_zeros_leave_the_scales_alone(rng):
    layer, (x, dy) = build(fp8_amax_history_len=3), operands(rng, 9)
    optimizer = optim.SGD(layer, lr=0)

    def state_after_step(x, dy):
        run(layer, x, dy)
        optimizer.step()
        return optimizer.fp8.scaling.state_dict().get("fp8")

    assert state_after_step(x, dy * np.nan) is None
    first = state_after_step(x, dy)
    np.testing.assert_array_equal(state_after_step(x * BF16(8), dy * np.nan), first)
    layer.eval()(megac.tensor(x * BF16(8)))
    layer.train()
    np.testing.assert_array_equal(state_after_step(x, dy * 0)[0], first[0])


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_a_weight_is_cast_once_a_step_and_again_after_a_write(rng, recipe):
    layer, (x, dy) = build(fp8_recipe=recipe), operands(rng, 9)
    optimizer = optim.SGD(layer, lr=0.1)

    def weight_casts():
        return kernels_of(lambda: run(layer, x, dy))["FP8 cast", (OUTPUTS, INPUTS)]

    assert [weight_casts(), weight_casts()] == [1, 0]
    optimizer.step()
    assert [weight_casts(), weight_casts()] == [1, 0]
    layer.bias.zero_()
    layer.weight.zero_()
    assert not run(layer, x, dy).y.any()


def test_a_weight_that_another_library_can_write_is_never_stale(rng):
    layer, (x, dy) = build(fp8_recipe="tensorwise"), operands(rng, 9)
    run(layer, x, dy)
    layer.weight.detach().__dlpack__()
    assert all(kernels_of(lambda: run(layer, x, dy))["FP8 cast", (OUTPUTS, INPUTS)] for _ in range(2))


@pytest.mark.parametrize("order", ["0101", "0000", "1100"])
def test_two_optimizers_of_one_layer_never_scale_by_amaxes_that_they_did_not_see(rng, order):
    """Scales of 1 would flush these gradients to zero."""
    layer, (x, dy) = build(), operands(rng, 8, 1e-4)
    model = megac.nn.ModuleList([layer])
    optimizers = [optim.SGD([parameter], lr=0) for parameter in model.parameters()]
    first = run(layer, x, dy)
    for number in order:
        optimizers[int(number)].step()
        np.testing.assert_array_equal(run(layer, x, dy).dx, first.dx)


def test_the_input_is_saved_in_fp8(rng):
    def saved_bytes(layer):
        x = megac.tensor(operands(rng, 1024)[0])
        layer(x)
        before = _C.memory_stats()["allocated"]
        y = layer(x * 2)[0]
        return _C.memory_stats()["allocated"] - before - 2 * y.numel()

    assert saved_bytes(build(fp8=None)) == 2 * 1024 * INPUTS
    assert saved_bytes(build(fp8_recipe="tensorwise")) == pytest.approx(1024 * INPUTS, rel=0.01)


def test_eval_mode_runs_in_bf16_and_a_copy_keeps_the_recipe(rng):
    layer, (x, dy) = build(fp8_recipe="blockwise"), operands(rng, 9)
    np.testing.assert_array_equal(run(clone := copy.deepcopy(layer), x, dy).y, run(layer, x, dy).y)
    assert clone.fp8.weight is clone.weight
    expected = megac.nn.functional.linear(megac.tensor(x), layer.weight, layer.bias).numpy()
    np.testing.assert_array_equal(run(layer.eval(), x, dy).y, expected)


@pytest.mark.parametrize(
    "settings, error, message",
    [({"outputs": 24}, ValueError, "multiples of 16"), ({"params_dtype": np.float32}, TypeError, "bfloat16")],
)
def test_a_layer_that_does_not_fit_is_refused_by_the_optimizer_and_by_the_op(settings, error, message):
    layer = build(**settings)
    with pytest.raises(megac.InputError, match=message):
        optim.AdamW(layer)
    with pytest.raises(error, match=message):
        layer(megac.zeros(2, INPUTS, dtype=layer.weight.dtype))
