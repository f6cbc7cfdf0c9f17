"""Which CUDA kernel runs, and what happens when the Hopper kernels are wrong."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.attention import Problem, causal

import megac
from megac import _C, bfloat16, float16, float32

pytestmark = pytest.mark.skipif(os.environ.get("MEGAC_TEST_GPU") == "1", reason="asks the simulator")


def launches(work):
    """The launches of attention kernels, by name, when `work` runs for the second time."""
    take = ctypes.CDLL(os.environ["MEGAC_CUDA_LIBRARY"]).cudasim_take_counts
    take.restype = ctypes.c_char_p
    work()
    take()
    work()
    lines = (line.split(" ", 1) for line in take().decode().splitlines())
    return {name: int(count) for count, name in lines if "attention" in name}


PLAIN = {"plain attention": 1, "plain attention's dq": 1, "plain attention's dk and dv": 1}
MMA = {"attention": 1, "attention's deltas": 1, "attention's dq": 1, "attention's dk and dv": 1}
HOPPER = {"Hopper attention": 1, "attention's deltas": 1, "Hopper attention's gradients": 1, "attention's dq": 1}


@pytest.mark.parametrize(
    "kernel, dtype, size, expected",
    [
        ("hopper", bfloat16, 64, HOPPER),
        ("hopper", float16, 80, HOPPER),
        ("hopper", bfloat16, 128, HOPPER),
        ("hopper", bfloat16, 32, MMA),
        ("hopper", bfloat16, 36, PLAIN),
        ("hopper", bfloat16, 136, PLAIN),
        ("hopper", float32, 64, PLAIN),
        ("mma", bfloat16, 64, MMA),
        ("plain", bfloat16, 64, PLAIN),
    ],
    indirect=["kernel"],
)
def test_the_most_specialised_kernel_allowed_is_used(kernel, dtype, size, expected, rng):
    assert launches(Problem(rng, causal(1, 9), (1, 1, size), dtype).run) == expected


@pytest.mark.parametrize(
    "queries, expected", [(4, {"attention over a cache": 1, "attention's merge": 1}), (5, {"Hopper attention": 1})]
)
def test_a_few_queries_split_their_cache(cuda, queries, expected):
    qkv, cache = megac.zeros(queries, 3 * 64, dtype=bfloat16), megac.zeros(200, 1, 2, 64, dtype=bfloat16)
    runs = megac.tensor(np.array([[0] * queries, [200] * queries], np.int32), device="cpu")
    assert launches(lambda: _C.attend_cache(qkv, cache, runs, (1, 1, 64))) == expected


TWO_PROBLEMS = """
import numpy, megac
from support.attention import Problem, causal
megac.set_device("cuda")
for tokens in (20, 140):
    Problem(numpy.random.default_rng(0), causal(1, tokens), (1, 2, 64), megac.bfloat16).check()
"""


def run_two_problems(**environment):
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tests, tests.parent]))} | environment
    done = subprocess.run([sys.executable, "-c", TWO_PROBLEMS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("fault", ["swizzle", "tensor-map"])
def test_a_card_that_disagrees_gets_one_message_and_right_results(cuda, fault):
    assert run_two_problems(CUDASIM_FAULT=fault).count("megac: Hopper attention (bf16, head size 64) disagrees") == 1


@pytest.mark.parametrize("order", ["reverse", "random:1", "random:2"])
def test_the_first_use_check_passes_in_any_order_of_warps(cuda, order):
    assert run_two_problems(CUDASIM_ORDER=order) == ""
