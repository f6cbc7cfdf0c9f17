"""The kernels that write a linear layer's operands also find their amax, and the activation also casts them."""

import numpy as np
import pytest
from support.fp8_casts import (
    BLOCKS_1D,
    F32,
    PER_TENSOR,
    amax_of,
    assert_is_cast_of,
    outputs_for,
    reference,
    scale_of,
    varied,
)
from support.kernels import BF16, E4M3, E5M2, backend_of

from megac._C import Activation, Gate

F16 = np.dtype(np.float16)
each_shape = pytest.mark.parametrize(("rows", "cols", "dtype"), [(37, 272, BF16), (5, 21, F16), (3, 1040, F32)])


def amax_from(device, kernel, **arguments):
    amax = np.zeros(1, F32)
    backend_of(device)(kernel, amax=amax, **arguments)
    assert amax > 0
    return amax


@each_shape
def test_a_norm_finds_the_amax_of_what_it_stores(device, rng, rows, cols, dtype):
    x, dy = (varied(rng, (rows, cols), dtype) for _ in range(2))
    y, dx, d_branch = (np.zeros_like(x) for _ in range(3))
    shape = {"dtype": dtype, "rows": rows, "cols": cols}
    norm = shape | {"x": x, "weight": rng.normal(size=cols).astype(dtype), "rstd": np.zeros(rows, F32)}
    assert amax_from(device, "add_norm_forward", y=y, **norm) == amax_of(y)
    backward = norm | {"dy": dy, "dx": dx, "d_weight": np.zeros(cols, F32)}
    assert amax_from(device, "add_norm_backward", **backward) == amax_of(dx)
    assert amax_from(device, "add_norm_backward", dx=dx, **shape) == amax_of(dx)
    for arguments in backward, shape | {"dx": dx}:
        dropout = {"threshold": 2**30, "scale": 4 / 3}
        found = amax_from(device, "add_norm_backward", d_branch=d_branch, dropout=dropout, **arguments)
        assert found == amax_of(d_branch) != amax_of(dx)


@each_shape
@pytest.mark.parametrize("gate", Gate)
def test_an_activation_finds_the_amax_of_what_it_stores(device, rng, rows, cols, dtype, gate):
    x, y = rng.normal(size=(rows, 2 * cols if gate else cols)).astype(dtype), np.zeros((rows, cols), dtype)
    arguments = {"dtype": dtype, "function": Activation.SILU, "gate": gate, "rows": rows, "cols": cols, "x": x, "y": y}
    assert amax_from(device, "activation_forward", **arguments) == amax_of(y)
    for sums in None, np.zeros(x.shape[1], F32) if device == "cuda" else None:
        assert amax_from(device, "activation_backward", dx_sums=sums, **arguments) == amax_of(x)


@each_shape
def test_the_gated_norm_finds_the_amax_of_what_it_stores(device, rng, rows, cols, dtype):
    y, z, out = (rng.normal(size=(rows, 2 * cols)).astype(dtype) for _ in range(3))
    shape = {"dtype": dtype, "tokens": rows, "channels": 2 * cols, "group_size": cols, "stride": 2 * cols}
    assert amax_from(device, "gated_norm_forward", y=y, z=z, weight=y[0].copy(), out=out, **shape) == amax_of(out)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "blockwise"])
@pytest.mark.parametrize(
    ("rows", "cols", "dtype", "function", "gate"),
    [
        (133, 256, BF16, Activation.SILU, Gate.GATE_FIRST),
        (21, 144, BF16, Activation.GELU, Gate.GATE_SECOND),
        (137, 144, BF16, Activation.SQUARED_RELU, Gate.UNGATED),
        (9, 32, F32, Activation.GELU_TANH, Gate.GATE_FIRST),
    ],
)
def test_the_fused_activation_gives_the_bits_of_separate_kernels(
    device, rng, recipe, rows, cols, dtype, function, gate
):
    run, shape = backend_of(device), {"dtype": dtype, "function": function, "gate": gate, "rows": rows, "cols": cols}
    x = (varied(rng, (rows, 2 * cols if gate else cols), F32) / 16).astype(dtype)
    dy, y = rng.normal(size=(rows, cols)).astype(dtype), np.zeros((rows, cols), dtype)
    kept = reference(x.reshape(-1, cols), E4M3, BLOCKS_1D)
    dx, recomputed = kept.values.reshape(x.shape).astype(dtype), dy.copy()
    run("activation_forward", x=x, y=y, **shape)
    run("activation_backward", x=dx, y=recomputed, **shape)

    def cast_for(values, format, wanted=("q", "transposed")):
        if recipe == "blockwise":
            return outputs_for(values.shape, format, BLOCKS_1D, wanted)
        state = {"scale": 2 * scale_of(amax_of(values), format), "amax": np.zeros(1, F32)}
        return outputs_for(values.shape, format, PER_TENSOR, wanted) | state

    def check(values, cast):
        assert_is_cast_of(values, cast, cast.get("scale"))
        assert recipe == "blockwise" or cast["amax"] == amax_of(values)

    saved = {"saved": np.full_like(kept.q, 0x7F), "saved_scale_inv": np.full_like(kept.scale_inv, np.nan)}
    sums = np.zeros(x.shape[1], F32) if device == "cuda" else None
    if recipe == "tensorwise":
        stored, amax = np.zeros_like(y), np.zeros(1, F32)
        run("fp8_activation_forward", activation=shape | {"x": x, "y": stored, "amax": amax}, **saved)
        np.testing.assert_array_equal(stored, y)
        assert amax == amax_of(y)
        stored, amax = np.zeros_like(x), np.zeros(1, F32)
        outputs = {"x": stored, "y": dy, "amax": amax, "dx_sums": sums}
        run("fp8_activation_backward", activation=shape | outputs, dy=dy, **saved)
        np.testing.assert_array_equal(stored, dx)
        np.testing.assert_array_equal(dy, recomputed)
        assert amax == amax_of(dx)
    else:
        for saving in {}, saved:
            run("fp8_activation_forward", activation=shape | {"x": x}, y_cast=(cast := cast_for(y, E4M3)), **saving)
            check(y, cast)
        casts = {"dx_cast": cast_for(dx, E5M2), "y_cast": cast_for(recomputed, E4M3, ["transposed"])}
        run("fp8_activation_backward", activation=shape | {"dx_sums": sums}, dy=dy, **saved, **casts)
        check(dx, casts["dx_cast"])
        check(recomputed, casts["y_cast"])
    if sums is not None:
        exact = dx.astype(float)
        assert (abs(sums - exact.sum(0)) <= 1e-6 * abs(exact).sum(0)).all()
