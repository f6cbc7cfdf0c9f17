"""FP8 casts by their definition, with ml_dtypes, and the arguments that make a kernel do the same."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from support.kernels import E4M3

PER_TENSOR, BLOCKS_1D, BLOCKS_2D = range(3)
F32 = np.dtype(np.float32)


class Cast(NamedTuple):
    q: np.ndarray  # bytes, with their padding
    scale_inv: np.ndarray  # in cuBLASLt's layout
    values: np.ndarray  # q / s, without the padding


def to_bytes(x, format):
    """ml_dtypes rounds to nearest even, but does not saturate."""
    largest = float(ml_dtypes.finfo(format).max)
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(x), 0x7F, np.clip(x, -largest, largest).astype(format).view(np.uint8)).astype(np.uint8)


def scale_of(amax, format, power_of_two=False):
    with np.errstate(all="ignore"):
        scale = np.minimum(np.float32(ml_dtypes.finfo(format).max) / amax, np.finfo(F32).max)
    scale = np.where(np.isfinite(amax) & (amax > 0), scale, 1).astype(F32)
    return np.ldexp(np.float32(0.5), np.frexp(scale)[1]) if power_of_two else scale


def padded(x, rows, cols):
    return np.pad(x, [(0, -len(x) % rows), (0, -x.shape[1] % cols)])


def amax_of(x):
    return np.abs(x.astype(F32)).max().reshape(1)


def reference(x, format=E4M3, scaling=PER_TENSOR, scale=None):
    """The cast of x for a GEMM that sums over its columns."""
    rows, cols = x.shape
    x = padded(x.astype(F32), 1 if scaling == PER_TENSOR else 16, 16)
    if scaling == PER_TENSOR:
        each = scales = scale_of(amax_of(x), format) if scale is None else scale
    else:
        height = 1 if scaling == BLOCKS_1D else 128
        blocks = padded(x, height, 128)
        scales = scale_of(np.abs(blocks.reshape(len(blocks) // height, height, -1, 128)).max((1, 3)), format, True)
        each = scales.repeat(height, 0).repeat(128, 1)[: len(x), : x.shape[1]]
    with np.errstate(over="ignore", invalid="ignore"):
        q, scale_inv = to_bytes(x * each, format), 1 / scales
        values = (q.view(format).astype(F32) * (1 / each))[:rows, :cols]
    scale_inv = scale_inv.T if scaling == BLOCKS_1D else padded(scale_inv, 1, 4) if scaling == BLOCKS_2D else scale_inv
    return Cast(np.ascontiguousarray(q), np.ascontiguousarray(scale_inv), values)


def outputs_for(shape, format, scaling, wanted=("q", "transposed")):
    """A cast's arguments, with its outputs full of garbage."""
    found = {"format": format, "scaling": scaling}
    for name, scales, zeros in (
        ("q", "scale_inv", np.zeros(shape)),
        ("transposed", "transposed_scale_inv", np.zeros(shape).T),
    ):
        if name in wanted:
            like = reference(zeros, format, scaling)
            found |= {name: np.full_like(like.q, 0x55), scales: np.full_like(like.scale_inv, -1)}
    return found


def assert_is_cast_of(x, outputs, scale=None):
    for name, scales, values in ("q", "scale_inv", x), ("transposed", "transposed_scale_inv", x.T):
        if name in outputs:
            expected = reference(values, outputs["format"], outputs["scaling"], scale)
            np.testing.assert_array_equal(outputs[scales], expected.scale_inv, err_msg=scales)
            np.testing.assert_array_equal(outputs[name], expected.q, err_msg=name)


def varied(rng, shape, dtype):
    """Rows and columns of different sizes, so that a scale from the wrong block shows."""
    sizes = 2.0 ** rng.uniform(-4, 4, (shape[0], 1)) * 2.0 ** rng.uniform(-4, 4, shape[1])
    return (rng.normal(size=shape) * sizes).astype(dtype)
