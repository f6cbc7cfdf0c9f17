"""The experts' tensor-core kernels: which one runs, whole and ragged tiles, and what a faulty GPU leads to."""

import numpy as np
import pytest
from support.experts_op import Problem, check_against_float64
from support.simulator import needs_simulator, run_python, take_counts

import megac

KERNELS = pytest.mark.parametrize("kernel", ["hopper", "mma"])


def check_kernel(kernel, problem, rng, dtype, ids):
    take_counts()
    check_against_float64(problem, rng, dtype, ids)
    launches = [
        name.split()[0].lower() for name, count in take_counts().items() if "grouped" in name for _ in range(count)
    ]
    if launches:  # a self-check launches the plain kernel and the one that it checks, once each
        assert launches.count(kernel) - launches.count("plain") == 6 and {*launches} <= {kernel, "plain"}


@KERNELS
def test_whole_and_ragged_tiles_match_float64(cuda, rng, monkeypatch, kernel):
    monkeypatch.setenv("MEGAC_CUDA_EXPERTS", kernel)
    ids = rng.choice(np.int32([-1, 0, 2]), (100, 2), p=[0.1, 0.15, 0.75])
    check_kernel(kernel, Problem(100, 136, 136, 3, 2, bias=True), rng, megac.bfloat16, ids)


@pytest.mark.long
@KERNELS
@pytest.mark.parametrize("dtype", [megac.bfloat16, megac.float16], ids=str)
@pytest.mark.parametrize("order", ["forward", "reverse", "random:3"])
@pytest.mark.parametrize(
    "problem",
    [Problem(1400, 136, 72, 3, 2, "gelu", "second", True), Problem(200, 264, 136, 70, 3, "squared_relu", None)],
    ids=["several bands", "more tiles than SMs"],
)
def test_large_problems_match_float64_in_any_order_of_warps(cuda, rng, monkeypatch, kernel, dtype, order, problem):
    monkeypatch.setenv("MEGAC_CUDA_EXPERTS", kernel)
    monkeypatch.setenv("CUDASIM_ORDER", order)
    ids = np.where(rng.random((problem.tokens, problem.top_k)) < 0.5, np.int32(1), problem.route(rng))
    check_kernel(kernel, problem, rng, dtype, ids)


@needs_simulator
@pytest.mark.parametrize("fault", ["swizzle", pytest.param("tensor-map", marks=pytest.mark.long)])
def test_a_faulty_hopper_kernel_is_replaced_with_a_warning(cuda, fault):
    program = """
import numpy as np, megac
from support.experts_op import Problem, check_against_float64
megac.set_device("cuda")
problem = Problem(70, 64, 64, 1, 1, gate=None)
check_against_float64(problem, np.random.default_rng(0), megac.bfloat16, np.zeros((70, 1), np.int32))
"""
    assert run_python("-c", program, CUDASIM_FAULT=fault).stderr.count("hopper kernel disagrees") == 6


def test_an_unknown_kernel_is_refused(cuda, rng, monkeypatch):
    monkeypatch.setenv("MEGAC_CUDA_EXPERTS", "fast")
    with pytest.raises(ValueError, match="MEGAC_CUDA_EXPERTS is 'fast', expected hopper, mma or plain"):
        check_against_float64(Problem(2, 8, 8, 1, 1), rng, megac.float32)
