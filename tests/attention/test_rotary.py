"""Attention with RoPE, whose backward kernel on Hopper also rotates the gradients."""

import numpy as np
import pytest
from support.attention import Mask, Problem, causal, dense_attention, documents, prefix, rounding, split
from support.simulator import needs_simulator, take_counts

from megac import _C, bfloat16, float16, float32


class RotaryProblem(Problem):
    """Each token has random positions, so that a wrong row of them shows."""

    def __init__(self, rng, mask, heads, dtype, pairs, axes=1, interleaved=False):
        positions = rng.integers(500, size=(mask.samples, axes, mask.columns))
        arrays = mask.arrays | {"positions": positions if axes == 2 else positions[:, 0]}
        super().__init__(rng, Mask(mask.samples, mask.columns, arrays), heads, dtype)
        frequencies, (sample, column) = 0.8 ** np.arange(pairs), mask.coords()
        self.options["rotary"] = _C.Rotary(tuple(frequencies), interleaved, axes)
        self.angles = (positions[sample, :, column][..., None] * frequencies).reshape(self.tokens, 1, 1, -1)
        channels = np.arange(2 * axes * pairs).reshape(axes, *((pairs, 2) if interleaved else (2, pairs)))
        self.first, self.second = (channels.take(half, 2 if interleaved else 1).ravel() for half in (0, 1))

    def rotated(self, x, sign, dtype):
        y, rotated = x.copy(), (x[..., self.first] + 1j * x[..., self.second]) * np.exp(sign * 1j * self.angles)
        y[..., self.first], y[..., self.second] = rotated.real, rotated.imag
        return rounding(dtype)(y)

    def dense(self, dtype=np.float64):
        q, k, v = split(self.qkv)
        q, k = (self.rotated(x, 1, dtype) for x in (q, k))
        results = dense_attention(q, k, v, self.mask.seen(), self.d_out, dtype=dtype)
        return results | {name: self.rotated(results[name], -1, dtype) for name in ("dq", "dk")}


# Heads, then pairs, axes and interleaving. Hopper's kernels rotate multiples of 8 pairs themselves.
SHAPES = {
    "whole heads": ((2, 1, 128), 64, 1, False),
    "grouped": ((2, 2, 64), 32, 1, False),
    "grouped, interleaved, in part": ((1, 2, 80), 24, 1, True),
    "two axes": ((1, 1, 64), 16, 2, False),
    "two axes, interleaved, in part": ((1, 1, 128), 24, 2, True),
    "ten pairs": ((1, 2, 80), 10, 1, False),
}


@pytest.mark.parametrize(
    "kernel, dtype", [("cpu", float32), ("mma", bfloat16), ("hopper", bfloat16)], indirect=["kernel"], ids=str
)
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradients_match_the_definition(kernel, dtype, shape, rng):
    heads, *rotary = SHAPES[shape]
    RotaryProblem(rng, prefix(150, [140]) if kernel == "hopper" else causal(2, 9), heads, dtype, *rotary).check()


def test_the_plain_kernels_match_the_definition(cuda, rng):
    RotaryProblem(rng, causal(2, 9), (2, 2, 12), float32, 3, 2).check()


@needs_simulator
@pytest.mark.parametrize("shape, passes", [("whole heads", 1), ("grouped", 1), ("two axes", 2), ("ten pairs", 2)])
def test_hopper_fuses_rope_into_the_backward_kernel(cuda, shape, passes, rng):
    heads, *rotary = SHAPES[shape]
    problem = RotaryProblem(rng, causal(1, 9), heads, bfloat16, *rotary)
    problem.run()
    take_counts()
    problem.run()
    assert take_counts()["rotary"] == passes


@needs_simulator
@pytest.mark.parametrize("heads", [(1, 1, 128), (1, 2, 64)], ids=str)
def test_the_bits_do_not_depend_on_how_blocks_and_warps_interleave(cuda, monkeypatch, heads, rng):
    problem = RotaryProblem(rng, documents(270, 30), heads, float16, heads[2] // 2)
    expected = problem.run()
    for order, resident in [("reverse", 1), ("random:5", 6)]:
        monkeypatch.setenv("CUDASIM_ORDER", order)
        monkeypatch.setenv("CUDASIM_RESIDENT_BLOCKS", str(resident))
        np.testing.assert_equal(problem.run(), expected)
