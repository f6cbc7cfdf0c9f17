"""Whole training steps on CUDA: parity with the CPU, determinism, and the launches and driver calls that they make.

Run as a script, this file prints what three steps did in the simulator.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.ranks import with_support
from support.simulator import needs_simulator, take_counts
from support.steps import GPT, LLAMA, MICRO_BATCHES, ODD, QK_NORM, SIZES, Run

import megac


@pytest.mark.parametrize("settings", [GPT, LLAMA, QK_NORM, ODD], ids=["gpt", "llama", "qk-norm", "odd"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(megac.float32, 2e-5), (megac.bfloat16, 2**-5)], ids=["f32", "bf16"])
def test_every_gradient_matches_the_cpu(cuda, settings, dtype, tolerance):
    want, got = (Run(device, **settings, params_dtype=dtype).named_gradients() for device in ("cpu", cuda))
    for name in want:
        assert np.linalg.norm(got[name] - want[name]) <= tolerance * np.linalg.norm(want[name]), name


def test_three_steps_match_the_cpu(cuda):
    np.testing.assert_allclose(Run(cuda, **GPT).curve(3), Run("cpu", **GPT).curve(3), rtol=1e-5)


@pytest.mark.parametrize("settings", [GPT, QK_NORM], ids=["gpt", "qk-norm"])
def test_a_rerun_and_every_kind_of_recompute_give_the_same_bits(cuda, settings):
    full = {"recompute_granularity": "full", "recompute_num_layers": 1}
    kinds = [{}, {}, {"recompute_granularity": "selective"}]
    kinds += [full | {"recompute_method": "uniform"}, full | {"recompute_method": "block"}]
    results = set()
    for kind in kinds:
        run = Run(cuda, **settings, **kind, params_dtype=megac.bfloat16)
        results.add((*run.curve(1), run.digest()))
    assert len(results) == 1


def observe():
    run = Run("cuda", **LLAMA, params_dtype=megac.bfloat16)
    run.curve(2)
    take_counts()
    run.gradients()
    passes = take_counts()
    run.optimizer.step()
    return {"passes": passes, "update": take_counts(), "digest": run.digest()}


@pytest.fixture(scope="module")
def observed():
    """With the caching allocator, under each of the simulator's orders of blocks, warps and lanes."""
    orders = [with_support(CUDASIM_ORDER=o, MEGAC_CUDA_UNCACHED="0") for o in ("forward", "reverse", "random")]
    return [json.loads(subprocess.check_output([sys.executable, __file__], env=order)) for order in orders]


@needs_simulator
def test_the_order_in_which_threads_run_changes_no_bit(observed):
    assert observed[0] == observed[1] == observed[2]


@needs_simulator
def test_a_warm_step_waits_once_at_its_end_and_allocates_and_plans_nothing(observed):
    def driver_calls(counts):
        queued = ("cudaMemcpyAsync", "cudaMemsetAsync", "cublasLtMatmul")
        return {
            name: count for name, count in counts.items() if name.startswith(("cu", "waits")) and name not in queued
        }

    assert driver_calls(observed[0]["passes"]) == {}
    assert driver_calls(observed[0]["update"]) == {"waits for kernels": 1}


@needs_simulator
def test_a_micro_batch_launches_one_kernel_for_each_fused_op(observed):
    counts = {name: count / MICRO_BATCHES for name, count in observed[0]["passes"].items() if "bytes" not in name}
    layers = SIZES["num_layers"]
    assert counts["cublasLtMatmul"] == 3 * (4 * layers + 1)
    assert counts["add_norm_backward"] == 2 * layers + 1
    assert counts["add_norm_forward"] == 2 * layers + 1
    assert counts["activation"] == 2 * layers
    assert counts["rotary"] == layers  # attention rotates its own gradients
    assert sum(counts.values()) <= 32 * layers + 25, counts


@needs_simulator
def test_only_the_gradients_of_norm_weights_and_the_embedding_are_zeroed(observed):
    assert observed[0]["passes"]["map_packs"] == 2 * SIZES["num_layers"] + 1 + 1


if __name__ == "__main__":
    print(json.dumps(observe()))
