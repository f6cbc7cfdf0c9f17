"""Kernels whose blocks synchronize through semaphores give the same bits however the blocks interleave.

The simulator aborts at a race or a deadlock between blocks. tools/check_mutants.py shows what these tests catch.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import attention
from support.mixers import CHUNK, assert_small, config_of, scan, scan_errors
from support.simulator import needs_simulator, take_concurrency

import megac

pytestmark = needs_simulator

# The order in which blocks start and warps run, and how many blocks are resident.
ONE_AT_A_TIME = "reverse", 1
SCHEDULES = [("forward", 4), ("random:2", 3), ("random:3", 16)]


@pytest.fixture
def check_schedules(cuda, monkeypatch):
    """Compares work() on each schedule with one block at a time. Returns each schedule's counts."""

    def run(work, order, resident):
        monkeypatch.setenv("CUDASIM_ORDER", order)
        monkeypatch.setenv("CUDASIM_RESIDENT_BLOCKS", str(resident))
        take_concurrency()
        return work(), take_concurrency()

    def check(work):
        expected, alone = run(work, *ONE_AT_A_TIME)
        assert {counts.most_in_flight for counts in alone.values()} == {1}
        runs = [run(work, *schedule) for schedule in SCHEDULES]
        for results, _ in runs:
            np.testing.assert_equal(results, expected)
        return [counts for _, counts in runs]

    return check


def assert_blocks_waited(runs, kernel):
    counts = [run[kernel] for run in runs]
    assert any(c.most_in_flight >= 3 and c.waits and c.handovers for c in counts), counts


@pytest.mark.parametrize(
    ("mask", "heads"),
    [
        pytest.param(attention.causal(1, 760), (1, 1, 64), id="causal"),
        pytest.param(attention.documents(70, 270), (1, 2, 128), id="documents"),
        pytest.param(attention.prefix(260, [200]), (1, 2, 64), id="prefix"),
    ],
)
def test_attention_adds_to_dq_in_a_fixed_order(check_schedules, rng, mask, heads):
    """In fp16, whose rounding hides less of a change in an fp32 sum than bf16's."""
    problem = attention.Problem(rng, mask, heads, megac.float16)
    problem.check()
    runs = check_schedules(problem.run)
    assert_blocks_waited(runs, "Hopper attention's gradients")
    assert any(run["Hopper attention"].most_in_flight >= 2 for run in runs)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("float16", "scan's gradients"), ("float32", "plain scan's gradients")], ids=["mma", "plain"]
)
def test_the_scan_adds_to_db_and_dc_in_a_fixed_order(check_schedules, rng, dtype, kernel):
    config, lengths = config_of(heads=4, groups=1, size=8, state=16, dtype=dtype), [2 * CHUNK + 9, 4]
    assert_small(scan_errors(config, lengths, rng), config)
    assert_blocks_waited(check_schedules(lambda: scan(config, lengths)), kernel)


@pytest.mark.long
def test_these_tests_catch_every_mutant():
    subprocess.run([sys.executable, Path(__file__).parents[2] / "tools" / "check_mutants.py"], check=True)
