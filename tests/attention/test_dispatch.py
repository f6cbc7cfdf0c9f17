"""Which CUDA kernel runs, and what happens when the Hopper kernels are wrong."""

import numpy as np
import pytest
from support.attention import Problem, causal
from support.simulator import needs_simulator, run_python, take_counts

import megac
from megac import _C, bfloat16, float16, float32

pytestmark = needs_simulator


def launches(work):
    """The launches of attention kernels, by name, when `work` runs for the second time."""
    work()
    take_counts()
    work()
    return {name: count for name, count in take_counts().items() if "attention" in name}


PLAIN = {"plain attention": 1, "plain attention's dq": 1, "plain attention's dk and dv": 1}
MMA = {"attention": 1, "attention backward preprocess": 1, "attention's dq": 1, "attention's dk and dv": 1}
HOPPER = {"Hopper attention": 1, "attention backward preprocess": 1, "Hopper attention's gradients": 1}


@pytest.mark.parametrize(
    "kernel, dtype, size, expected",
    [
        ("hopper", bfloat16, 64, HOPPER),
        ("hopper", float16, 80, HOPPER),
        ("hopper", bfloat16, 128, HOPPER),
        ("hopper", bfloat16, 32, MMA),
        ("hopper", bfloat16, 36, PLAIN),
        ("hopper", bfloat16, 264, PLAIN),
        ("hopper", float32, 64, PLAIN),
        ("mma", bfloat16, 64, MMA),
        ("plain", bfloat16, 64, PLAIN),
    ],
    indirect=["kernel"],
)
def test_the_most_specialized_kernel_allowed_is_used(kernel, dtype, size, expected, rng):
    assert launches(Problem(rng, causal(1, 9), (1, 1, size), dtype).run) == expected


@pytest.mark.parametrize(
    "queries, expected", [(4, {"attention decode": 1, "attention combine": 1}), (5, {"Hopper attention": 1})]
)
def test_a_few_queries_over_a_kv_cache_use_the_decode_kernel(cuda, queries, expected):
    q, cache = megac.zeros(queries, 1, 64, dtype=bfloat16), megac.zeros(200, 1, 64, dtype=bfloat16)
    batch, caches = megac.Batch(1, queries), (cache, cache.clone())
    batch.set_kv_cache_ranges(np.array([[0] * queries, 190 + np.arange(queries)]), True)
    assert launches(lambda: _C.attention_with_kv_cache(q, q, q, batch, *caches)) == expected


TWO_PROBLEMS = """
import numpy, megac
from support.attention import Problem, causal
megac.set_device("cuda")
for tokens in (20, 140):
    Problem(numpy.random.default_rng(0), causal(1, tokens), (1, 2, 64), megac.bfloat16).check()
"""


def run_two_problems(**environment):
    return run_python("-c", TWO_PROBLEMS, **environment).stderr


@pytest.mark.parametrize("fault", ["swizzle", "tensor-map"])
def test_a_failed_self_check_gives_one_message_and_right_results(cuda, fault):
    assert run_two_problems(CUDASIM_FAULT=fault).count("megac: Hopper attention (bf16, head size 64) disagrees") == 1


@pytest.mark.parametrize("order", ["reverse", "random:1", "random:2"])
def test_the_self_check_passes_in_any_order_of_warps(cuda, order):
    assert run_two_problems(CUDASIM_ORDER=order) == ""
