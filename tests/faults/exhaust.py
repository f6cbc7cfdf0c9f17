"""exhaust.py WORK [FLAGS]: runs the work once for each allocation it makes, with that allocation failing.

The work is `ops`, `generation`, or a family's job with those flags. Each run must end in MemoryError or with the
results of an undisturbed one, and leave nothing behind. megac._C must be the copy that has failing_allocations.c in
it. Prints the counts as JSON.
"""

import ctypes
import gc
import json
import os
import shutil
import sys
import threading
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from ops.test_definitions import FUSED, SMALL, draw, results
from support.jobs import curve, example
from support.mixers import hybrid

import megac
from megac import _C
from megac.training import pretrain

SAVED = Path("checkpoint")
calls, first_failure, last_failure, failed_blocks, live = (
    ctypes.c_long.in_dll(ctypes.CDLL(_C.__file__), name)
    for name in ("calls", "first_failure", "last_failure", "failed_blocks", "live")
)


def resources():
    """Counts the memory blocks, threads and files that the process holds between runs."""
    gc.collect()
    megac.empty_cache()
    blocks = megac.memory_stats()["allocations"]
    return live.value, blocks, threading.active_count(), len(os.listdir("/proc/self/fd")), megac.is_grad_enabled()


def exhaust(work):
    def run(first=0, last=0):
        shutil.rmtree(SAVED, ignore_errors=True)
        calls.value, first_failure.value, last_failure.value = 0, first, last
        try:
            return work()
        except MemoryError:
            return None
        finally:
            last_failure.value = 0

    run()
    resources()
    expected, total, before = run(), calls.value, resources()
    gc.freeze()
    counts, failed_blocks.value = Counter(allocations=total), 0
    for number in range(1, total + 1):
        os.write(2, b"\r%d" % number)  # shows which allocation a crash followed
        # At an odd number only that allocation fails. At an even one all later ones do, so cleanup gets no memory.
        found = run(number, number if number % 2 else 2**62)
        assert found in (None, expected), f"allocation {number} failed silently"
        assert resources() == before, f"allocation {number}: {resources()} are held, and {before} were"
        if (SAVED / "latest_checkpointed_iteration.txt").exists():
            megac.load(SAVED)
        counts["refused" if found is None else "survived"] += 1
    assert run() == expected
    return counts | Counter(tensors=failed_blocks.value)


def ops():
    """Each case of test_definitions.py, forward and backward."""

    def work(case, arrays):
        return [array.tobytes() for array in results(case.op, arrays, megac.float32)]

    return [partial(work, case, draw(np.random.default_rng(0), case)) for case in (SMALL | FUSED).values()]


def generation():
    """One model serves every run, so a failure must leave it usable."""
    model = hybrid("M*-").eval()
    return [partial(megac.generate, model, [[1, 2, 3], [4]], 2, top_k=3, seed=1)]


def job(family, *flags):
    script = example(family)
    functions = [script[name] for name in ("train_valid_test_datasets_provider", "model_provider", "forward_step")]
    return [lambda: curve(pretrain(*functions, argv=[*flags, "--overwrite", "--save", SAVED]).history)]


if __name__ == "__main__":
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        works = job(*sys.argv[1:]) if sys.argv[2:] else {"ops": ops, "generation": generation}[sys.argv[1]]()
        counts = sum(map(exhaust, works), Counter())
    print(json.dumps(counts))
