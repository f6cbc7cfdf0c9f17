"""Long runs, many runs and interrupted runs leave the process as they found it."""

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
# A leak of one reference in a step would show on these, which C code hands out all the time.
SHARED = (None, True, False, (), _C.Tensor, _C.Batch, _C.Bucket, megac.float32, megac.int64, megac.bool)


def levels():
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


def assert_level(before, after, repeats):
    """The last three counts wobble. They get less room than a leak of one object in each repeat would take."""
    room = Counter({"Python's blocks": repeats - 1, "references": repeats - 1, "resident bytes": 2 << 20})
    assert not after - before - room


def test_2000_steps_stay_level():
    marks = {}

    def forward_step(iterator, model):
        if (iteration := megac.get_args().curr_iteration) in (200, 2200):
            marks[iteration] = levels()
        return GPT["forward_step"](iterator, model)

    train(SMALLEST, FAMILIES["gpt"], "--train-iters 2201 --log-interval 200", forward_step=forward_step)
    assert_level(marks[200], marks[2200], 2000)


def test_20_calls_stay_level(tmp_path):
    flags = words(SMALLEST, "--train-iters 2 --eval-iters 1 --async-save --overwrite --save", tmp_path)
    flags += words("--metrics-file", tmp_path / "metrics")

    def after(calls):
        for family in itertools.islice(itertools.cycle(FAMILIES), calls):
            train(flags, FAMILIES[family], family=family)
        return levels()

    assert_level(after(5), after(20), 20)  # both end on one family, whose blocks are still cached


def interrupted(call, at):
    """Raises KeyboardInterrupt as the `at`-th function of megac's starts, where Python would. Counts them."""
    calls, package = 0, os.path.dirname(megac.__file__)

    def watch(frame, event, arg):
        nonlocal calls
        calls += frame.f_code.co_filename.startswith(package)
        if calls == at:
            raise KeyboardInterrupt

    sys.settrace(watch)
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
        counts = levels()
        modes = megac.is_grad_enabled(), megac.mpu.model_parallel_is_initialized(), megac.global_vars.current_args()
        return counts["tensors"], counts["threads"], modes, _C.get_random_state(), random.getstate()

    first = curve(job().history)
    before, calls = state(), interrupted(job, -1)
    for at in np.linspace(1, 0.95 * calls, 15, dtype=int):  # the last calls are the tidying itself
        with pytest.raises(KeyboardInterrupt) as kept:
            interrupted(job, at)
        assert state() == before, kept.value
    assert curve(job().history) == first


def test_a_step_by_hand_can_be_interrupted_and_taken_again(rng):
    tokens = rng.integers(50, size=(2, 9))

    def start():
        megac.manual_seed(5)
        model = tiny_gpt(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
        optimizer = megac.optim.AdamW(model)
        return lambda: train_step(model, optimizer, tokens)

    step = start()
    calls, expected = interrupted(start(), -1), [step(), step()]
    for at in range(1, calls + 1):
        step = start()
        with pytest.raises(KeyboardInterrupt):
            interrupted(step, at)
        assert [step(), step()] == expected
