"""Heads wider than 128 on the tensor cores: 192 with values of 128, and 256."""

import numpy as np
import pytest
from support.attention import Problem, causal, check_separate, documents, prefix, window
from support.simulator import needs_simulator, run_python, take_counts

from megac import bfloat16, float16

long = pytest.mark.long
MMA = {"attention", "attention's dq", "attention's dk and dv"}
HOPPER = {"Hopper attention", "Hopper attention's dq", "Hopper attention's dk and dv"}


@pytest.mark.parametrize("kernel", ["mma", "hopper"], indirect=True)
@pytest.mark.parametrize(
    "mask, heads, dtype, p",
    [
        (prefix(140, [20]), (1, 1, 192, 128), bfloat16, 0.3),
        pytest.param(causal(1, 70), (1, 1, 256, 256), bfloat16, 0.3, marks=long),
        pytest.param(documents(1, 290, 40), (2, 2, 192, 128), bfloat16, 0, marks=long),
        pytest.param(window(300, 70), (1, 2, 136, 40), float16, 0.3, marks=long),
        pytest.param(documents(1, 290, 40), (2, 2, 256, 256), bfloat16, 0, marks=long),
        pytest.param(window(300, 70), (1, 2, 200, 136), float16, 0.3, marks=long),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "seen") else str(value),
)
def test_values_and_gradients_match_the_definition(kernel, mask, heads, dtype, p, rng):
    check_separate(rng, mask, heads, dtype, p=p)


@needs_simulator
@pytest.mark.parametrize(
    "sizes, expected",
    [((192, 128), HOPPER), pytest.param((256, 256), MMA - {"attention"} | {"Hopper attention"}, marks=long)],
)
def test_the_hopper_kernels_run_where_the_registers_allow(cuda, sizes, expected, rng):
    for _ in range(2):  # the first call may run the self-check
        take_counts()
        check_separate(rng, causal(1, 9), (1, 1, *sizes), bfloat16)
    assert take_counts().keys() & (MMA | HOPPER) == expected


@long
@pytest.mark.parametrize("order", ["reverse", "random:1"])
def test_the_order_of_warps_and_blocks_changes_no_bit(cuda, monkeypatch, order):
    def results():
        return check_separate(np.random.default_rng(0), causal(1, 300), (1, 2, 192, 128), bfloat16, p=0.1)

    expected = results()
    monkeypatch.setenv("CUDASIM_ORDER", order)
    np.testing.assert_equal(results(), expected)


@pytest.mark.parametrize("kernel", ["mma"], indirect=True)
def test_a_fused_projection_with_heads_of_256(kernel, rng):
    Problem(rng, causal(1, 70), (1, 1, 256), bfloat16, p=0.3).check()


ON_THE_SMALLEST_GPU = """
import numpy, megac
from support.attention import causal, check_separate
megac.set_device("cuda")
for sizes in [(192, 128), (256, 256)]:
    check_separate(numpy.random.default_rng(0), causal(1, 9), (1, 1, *sizes), megac.bfloat16)
"""


@needs_simulator
def test_the_tiles_fit_in_99_kb_of_shared_memory(cuda):
    run_python("-c", ON_THE_SMALLEST_GPU, CUDASIM_MAJOR="8", CUDASIM_SHARED_KB="99")
