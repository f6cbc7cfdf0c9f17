"""Ranks that die, freeze, disagree or are told to stop."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import TINY, curve, train, words
from support.ranks import eventually, family_of, is_alive, launch_command, needs_mpi, on_ranks

from megac import mpu
from megac.distributed.mpi_startup import find_mpiexec

pytestmark = needs_mpi

SCRIPT = Path(__file__).with_name("faulty_script.py")
JOB = words(TINY, "--global-batch-size 8 --train-iters 6")
TWO_BY_TWO = "--pipeline-model-parallel-size 2"


def start(folder, *flags, launcher=None, ranks=4, **fault):
    environment = os.environ | {"FAULT": json.dumps({"folder": str(folder), **fault})}
    command = [
        *(launcher or launch_command(ranks)),
        SCRIPT,
        *words(JOB, "--save-interval 2 --save", folder / "saved", *flags),
    ]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def pids(folder):
    return {int(path.stem): int(path.read_text()) for path in folder.glob("*.pid")}


def wait_for_exit(job, folder):
    """The exit code and stderr, once no rank is left."""
    errors = job.communicate(timeout=120)[1]
    eventually(lambda: not any(map(is_alive, pids(folder).values())))
    return job.returncode, errors


def resumed(folder, *flags):
    return train("--load", folder / "saved", *flags, base=JOB).history


FAULTS = {
    "kill": "rank 2 was killed by SIGKILL",
    "raise": "ZeroDivisionError: the script's own bug",
    "exit": "rank 2 exited with status 3",
    "out of memory": "rank 2 failed: out of memory",
    "stop": "rank 2 is frozen",
    "sleep": f'rank 2 is stuck at File "{SCRIPT}"',
}
QUICK = [("kill", "save"), ("raise", "step"), ("exit", "start"), ("out of memory", "step"), ("sleep", "step")]
ALL = [(fault, moment) for fault in FAULTS for moment in ("start", "step", "save") if (fault, moment) not in QUICK]


@pytest.mark.parametrize(
    "fault, moment",
    QUICK + [pytest.param(*case, marks=pytest.mark.long) for case in ALL if case != ("out of memory", "start")],
)
def test_one_failing_rank_ends_the_job_which_then_resumes(tmp_path, fault, moment):
    timeout = "--distributed-timeout-minutes 0.1" if fault in ("stop", "sleep") else ""
    job = start(tmp_path, TWO_BY_TWO, timeout, rank=2, fault=fault, moment=moment)
    status, errors = wait_for_exit(job, tmp_path)
    assert status != 0
    assert FAULTS[fault] in errors
    assert "rank 2" in errors
    assert errors.count("Traceback") == (fault == "raise")
    if moment != "start":
        uninterrupted = train(base=JOB).history[2:]
        assert [step["lm loss"] for step in resumed(tmp_path)] == pytest.approx(
            [s["lm loss"] for s in uninterrupted], 1e-4
        )


@pytest.mark.parametrize("fault", ["raise", "out of memory"])
def test_a_failing_rank_ends_a_job_that_mpiexec_started(tmp_path, fault):
    job = start(tmp_path, launcher=[find_mpiexec(), "-n", "2", sys.executable], rank=1, fault=fault, moment="step")
    status, errors = wait_for_exit(job, tmp_path)
    assert status != 0
    assert "rank 1" in errors


def test_no_rank_outlives_a_killed_launcher(tmp_path):
    job = start(tmp_path, ranks=2, rank=0, fault="sleep", moment="start")
    eventually(lambda: len(pids(tmp_path)) == 2)
    job.kill()
    assert wait_for_exit(job, tmp_path)[0] == -signal.SIGKILL


def two_rank_curve(*flags):
    return curve(train(*flags, base=JOB).history)


@pytest.mark.parametrize("target", ["launcher", "rank", pytest.param("all", marks=pytest.mark.long)])
def test_a_stop_signal_saves_one_step_on_all_ranks(tmp_path, target):
    job = start(tmp_path, "--exit-signal-handler --zero-stage 1", ranks=2, rank=1, fault="await SIGTERM", moment="step")
    eventually((tmp_path / "waiting").exists)
    for pid in {"launcher": [job.pid], "rank": [pids(tmp_path)[1]], "all": family_of(job.pid)}[target]:
        os.kill(pid, signal.SIGTERM)
    assert wait_for_exit(job, tmp_path) == (0, "")
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text().strip() == "4"
    again, uninterrupted = on_ranks(2, resumed_and_uninterrupted, tmp_path)[0]
    assert again == uninterrupted[4:]


def resumed_and_uninterrupted(folder):
    return curve(resumed(folder, "--zero-stage 1")), two_rank_curve("--zero-stage 1")


def test_a_layout_that_cannot_work_is_refused_once(tmp_path):
    status, errors = wait_for_exit(start(tmp_path, "--num-layers 6 --pipeline-model-parallel-size 4"), tmp_path)
    assert status == 1
    assert len(errors.splitlines()) == 1
    assert "6 layers" in errors
    assert "4 pipeline stages" in errors


def with_an_infinite_gradient_on_the_first_stage():
    import megac
    from megac.model import GPTModel

    class Overflow(megac.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad * (float("inf") if megac.get_args().curr_iteration == 1 else 1.0)

    class Model(GPTModel):
        def forward(self, *args, **keywords):
            output = super().forward(*args, **keywords)
            return Overflow.apply(output) if mpu.is_pipeline_first_stage() else output

    flags = TWO_BY_TWO, "--bf16 --no-check-for-nan-in-loss-and-grad --zero-stage 1 --eval-iters 3 --eval-interval 2"
    history = train(*flags, base=JOB, model_provider=Model).history
    return repr(curve(history)), [step["grad norm"] is not None for step in history], history.evaluations


def test_an_overflow_on_one_stage_makes_all_ranks_skip_the_step():
    first, *others = on_ranks(4, with_an_infinite_gradient_on_the_first_stage)
    assert first[1] == [True, False, True, True, True, True]
    assert all(other == first for other in others)
