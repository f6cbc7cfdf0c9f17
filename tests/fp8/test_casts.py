"""Each backend's FP8 bytes and scales are exactly those of ml_dtypes and NumPy, and so each other's."""

import numpy as np
import pytest
from support.fp8_casts import (
    BLOCKS_1D,
    BLOCKS_2D,
    F32,
    PER_TENSOR,
    amax_of,
    assert_is_cast_of,
    outputs_for,
    padded,
    reference,
    scale_of,
    to_bytes,
    varied,
)
from support.kernels import BF16, E4M3, E5M2, KernelError, backend_of

F16 = np.dtype(np.float16)
ONE = np.ones(1, F32)
each_format = pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
each_scaling = pytest.mark.parametrize("scaling", [PER_TENSOR, BLOCKS_1D, BLOCKS_2D])


def cast(device, x, **arguments):
    backend_of(device)("fp8_cast", dtype=x.dtype, rows=len(x), cols=x.shape[1], x=x, **arguments)


def edge_values(format):
    """Every FP8 value, every tie between two, the floats beside all those, and what lies beyond the largest."""
    values = np.arange(128, dtype=np.uint8).view(format).astype(F32)
    values = values[np.isfinite(values)]
    beyond = [2 * values[-1] - values[-2], 2 * values[-1], 1e30]
    values = np.concatenate([values, beyond], dtype=F32)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    special = [np.finfo(F32).max, np.inf, np.nan, 1e-45, 1e-38]
    sizes = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf), special], dtype=F32)
    return np.concatenate([sizes, -sizes])


@each_format
def test_every_value_tie_and_overflow_is_cast_as_by_ml_dtypes(device, format):
    x = edge_values(format)
    x = np.pad(x, (0, -len(x) % 16)).reshape(-1, 16)
    for wanted in ["q"], ["q", "transposed"]:
        outputs = outputs_for(x.shape, format, PER_TENSOR, wanted)
        cast(device, x, scale=ONE, **outputs)
        assert_is_cast_of(x, outputs, ONE)
    never = {0xFF} if format == E4M3 else {0x7C, 0x7D, 0x7E, 0xFC, 0xFD, 0xFE, 0xFF}  # infinities, and the other NaNs
    assert set(range(256)) - set(outputs["q"].flat) == never


@each_format
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_16_bit_value_is_cast_as_by_ml_dtypes(device, format, dtype):
    x, scale = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256), np.array([0.37], F32)
    outputs = outputs_for(x.shape, format, PER_TENSOR)
    cast(device, x, scale=scale, **outputs)
    with np.errstate(invalid="ignore"):
        assert_is_cast_of(x, outputs, scale)


@each_format
@pytest.mark.parametrize("count", [256, 255])
def test_every_byte_is_read_as_by_ml_dtypes(device, format, count):
    q, x = np.arange(count, dtype=np.uint8), np.zeros(count, F32)
    matrix = {"format": format, "data": q, "scale_inv": ONE}
    backend_of(device)("fp8_dequantize", q=matrix, rows=1, cols=count, dtype=F32, x=x)
    np.testing.assert_array_equal(x, q.view(format).astype(F32))
    assert np.signbit(x[0x80])


@each_scaling
@pytest.mark.parametrize(
    ("shape", "dtype", "format", "wanted"),
    [
        ((1, 16), BF16, E4M3, ["q", "transposed"]),
        ((149, 272), BF16, E5M2, ["q", "transposed"]),
        ((128, 128), F16, E4M3, ["transposed"]),
        ((37, 656), F16, E5M2, ["q"]),
        ((260, 48), F32, E4M3, ["q", "transposed"]),
    ],
)
def test_a_cast_has_the_recipes_scales_and_zero_padding(device, rng, scaling, shape, dtype, format, wanted):
    x, outputs = varied(rng, shape, dtype), outputs_for(shape, format, scaling, wanted)
    cast(device, x, scale_from_amax=amax_of(x) if scaling == PER_TENSOR else None, **outputs)
    assert_is_cast_of(x, outputs)

    expected, restored = reference(x, format, scaling), np.zeros_like(x)
    q = {"format": format, "scaling": scaling, "data": expected.q, "scale_inv": expected.scale_inv}
    backend_of(device)("fp8_dequantize", q=q, rows=shape[0], cols=shape[1], dtype=dtype, x=restored)
    np.testing.assert_array_equal(restored, expected.values.astype(dtype))


@each_format
def test_scales_at_the_limits(device, format):
    """An amax of 0 or that is not finite gives 1, a tiny one is capped, and 1.75 is where a power of two changes."""
    borders = np.ldexp(np.float32(1.75), [-126, -120, -119, -118, -112, -111, 0, 9, 127])
    amaxes = [0, np.inf, np.nan, 1e-45, 1e-38, np.finfo(F32).max, *borders, *np.nextafter(borders, np.inf)]
    x = np.array(amaxes, F32)[:, None] * np.linspace(-1, 1, 16, dtype=F32)
    outputs = outputs_for(x.shape, format, BLOCKS_1D)
    cast(device, x, **outputs)
    assert_is_cast_of(x, outputs)
    assert outputs["scale_inv"][0, :4].tolist() == [1, 1, 1, 2.0**-127]
    for row in x[:6, None]:
        outputs = outputs_for(row.shape, format, PER_TENSOR, ["q"])
        cast(device, row, scale_from_amax=amax_of(row), **outputs)
        assert_is_cast_of(row, outputs)


@pytest.mark.parametrize(("shape", "wanted"), [((130, 144), ["q", "transposed"]), ((130, 144), ["q"])])
def test_a_delayed_cast_uses_the_old_scale_and_records_the_new_amax(device, rng, shape, wanted):
    x, scale = varied(rng, shape, BF16), np.array([17], F32)
    for before in 0, 1e6:
        outputs, amax = outputs_for(shape, E4M3, PER_TENSOR, wanted), np.array([before], F32)
        cast(device, x, scale=scale, amax=amax, **outputs)
        assert_is_cast_of(x, outputs, scale)
        assert amax == max(before, amax_of(x)) and scale == 17
    assert (outputs["q"] == 0x7E).any()


def test_a_shard_of_any_length_is_cast(device, rng):
    x, q, amax = varied(rng, (1, 1237), F32), np.zeros((1, 1237), np.uint8), np.zeros(1, F32)
    cast(device, x, format=E4M3, q=q, scale=3 * ONE, amax=amax)
    np.testing.assert_array_equal(q, to_bytes(3 * x, E4M3))
    assert amax == amax_of(x)


def test_tiles_may_share_their_amaxes_between_ranks(device, rng):
    x = varied(rng, (144, 272), BF16)
    parts, amax = (
        [x * (np.arange(144) // 100 == rank)[:, None].astype(BF16) for rank in range(2)],
        np.zeros((2, 4), F32),
    )
    for part in parts:
        cast(device, part, format=E4M3, scaling=BLOCKS_2D, amax=amax)
    whole, outputs = reference(x, E4M3, BLOCKS_2D), outputs_for(x.shape, E4M3, BLOCKS_2D)
    np.testing.assert_array_equal(1 / scale_of(amax, E4M3, True)[:, :3], whole.scale_inv[:, :3])
    cast(device, parts[0], scale_from_amax=amax, **outputs)
    np.testing.assert_array_equal(outputs["q"][:100], whole.q[:100])
    np.testing.assert_array_equal(outputs["scale_inv"], whole.scale_inv)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("count", [1, 1001, 20000])
def test_the_amax_is_found_anywhere_and_nan_wins(device, rng, dtype, count):
    for at, value in (0, -9), (count - 1, 9), (count // 2, -np.inf), (count // 3, np.nan):
        x, amax = rng.uniform(-8, 8, count).astype(dtype), ONE.copy()
        x[at] = value
        backend_of(device)("fp8_amax", dtype=dtype, n=count, x=x, amax=amax)
        np.testing.assert_array_equal(amax, [abs(value)])


@pytest.mark.parametrize("shape", [(3, 16), (200, 144)])
def test_bytes_are_transposed_and_padded(device, rng, shape):
    q = rng.integers(256, size=shape, dtype=np.uint8)
    transposed = np.full(padded(q.T, 1, 16).shape, 0x55, np.uint8)
    backend_of(device)("fp8_transpose", rows=shape[0], cols=shape[1], q=q, transposed=transposed)
    np.testing.assert_array_equal(transposed, padded(q.T, 1, 16))


def test_cuda_refuses_a_width_that_its_tiles_cannot_take(cuda):
    x = np.zeros((16, 24), BF16)
    with pytest.raises(KernelError, match="24 columns, expected a multiple of 16"):
        cast(cuda, x, **outputs_for(x.shape, E4M3, BLOCKS_1D))
