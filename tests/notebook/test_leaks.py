"""Long runs, many runs and interrupted runs leak no memory, references, threads or files."""

import gc
import itertools
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.jobs import TINY, curve, example, train, words
from support.models import tiny_gpt, train_step

import megac
from megac import _C, training

GPT = example()
SMALLEST = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --global-batch-size 2"
FAMILIES = {
    "gpt": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "glm": "--glm --length-per-sample 36 --seq-length 48 --max-position-embeddings 48 --split 3,1,0 --bf16",
    "mamba": "--hybrid-layer-pattern M --mamba-head-dim 4 --mamba-state-dim 4 --mamba-num-groups 1",
}
# A leak of one reference in a step would show on these, which C code returns all the time.
SHARED = (None, True, False, (), _C.Tensor, _C.Batch, _C.Bucket, megac.float32, megac.int64, megac.bool)


def resource_counts():
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    stats = megac.memory_stats()
    return Counter(
        {
            "tensor bytes": stats["allocated"],
            "tensors": stats["allocations"],
            "reserved bytes": stats["reserved"],
            "threads": len(os.listdir("/proc/self/task")),
            "files": len(os.listdir("/proc/self/fd")),
            "Python's blocks": sys.getallocatedblocks(),
            "references": sum(map(sys.getrefcount, SHARED)),
            "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        }
    )


def assert_no_growth(before, after, repeats):
    """The last three counts fluctuate. Their slack is less than a leak of one object per repeat would add."""
    slack = Counter({"Python's blocks": repeats - 1, "references": repeats - 1, "resident bytes": 2 << 20})
    assert not after - before - slack


def test_2000_steps_leak_nothing():
    counts = {}

    def forward_step(iterator, model):
        if (iteration := megac.get_args().curr_iteration) in (200, 2200):
            counts[iteration] = resource_counts()
        return GPT["forward_step"](iterator, model)

    train(SMALLEST, FAMILIES["gpt"], "--train-iters 2201 --log-interval 200", forward_step=forward_step)
    assert_no_growth(counts[200], counts[2200], 2000)


def test_20_pretrain_calls_leak_nothing(tmp_path):
    flags = words(SMALLEST, "--train-iters 2 --eval-iters 1 --async-save --overwrite --save", tmp_path)
    flags += words("--metrics-file", tmp_path / "metrics")

    def after(calls):
        for family in itertools.islice(itertools.cycle(FAMILIES), calls):
            train(flags, FAMILIES[family], family=family)
        return resource_counts()

    assert_no_growth(after(5), after(20), 20)  # both end on one family, whose blocks are still cached


def interrupted(call, at):
    """Raises KeyboardInterrupt on entry to the `at`-th call of a megac function. Returns the number of calls."""
    calls, package = 0, os.path.dirname(megac.__file__)

    def trace(frame, event, arg):
        nonlocal calls
        # Python ignores an exception from closing a generator expression that `any` has left early.
        calls += frame.f_code.co_filename.startswith(package) and frame.f_code.co_name != "<genexpr>"
        if calls == at:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return calls


def test_an_interrupt_anywhere_in_a_job_leaves_nothing_behind():
    functions = GPT["train_valid_test_datasets_provider"], GPT["model_provider"], GPT["forward_step"]

    def job():
        return training.pretrain(*functions, argv=words(TINY, SMALLEST, "--train-iters 2 --eval-iters 1"))

    def state():
        counts = resource_counts()
        modes = megac.is_grad_enabled(), megac.mpu.model_parallel_is_initialized(), megac.global_vars.current_args()
        return counts["tensors"], counts["threads"], modes, _C.get_random_state(), random.getstate()

    first = curve(job().history)
    before, calls = state(), interrupted(job, -1)
    for at in np.linspace(1, 0.95 * calls, 15, dtype=int):  # the last calls are the clean-up itself
        with pytest.raises(KeyboardInterrupt) as caught:
            interrupted(job, at)
        assert state() == before, caught.value
    assert curve(job().history) == first


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
def test_a_step_of_a_custom_loop_can_be_interrupted_and_repeated(rng, stride):
    tokens = rng.integers(50, size=(2, 9))

    def start():
        megac.manual_seed(5)
        model = tiny_gpt(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
        optimizer = megac.optim.AdamW(model)
        return lambda: train_step(model, optimizer, tokens)

    step = start()
    calls, expected = interrupted(start(), -1), [step(), step()]
    for at in range(1, calls + 1, stride):
        step = start()
        with pytest.raises(KeyboardInterrupt):
            interrupted(step, at)
        assert [step(), step()] == expected
