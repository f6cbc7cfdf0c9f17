"""Runs the sides of a comparison, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
# Either side chooses its own kernels and takes every core.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "MEGAC_NUM_THREADS")
KEEPS_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}  # glibc's settings


class SideFailed(SystemExit):
    """Ends the section with the end of the failed side's output."""


@cache
def tuned_environment() -> dict[str, str] | None:
    """PyTorch as a careful user runs it on a CPU: its own BLAS is slow on AMD processors, and glibc hands each large
    tensor back to the kernel. OPENBLAS_PREFIX may name an OpenBLAS built with OpenMP; else conda-forge's is fetched."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    prefix = Path(os.environ.get("OPENBLAS_PREFIX", cache_home / "megac-peer-openblas"))
    library = prefix / "lib" / "libopenblas.so.0"
    if not library.exists() and shutil.which("micromamba"):
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "libopenblas=*=*openmp*"]
        subprocess.run(command, stdout=sys.stderr, check=False)
    if not library.exists():
        print(f"no tuned peer: {library} is missing; install micromamba or set OPENBLAS_PREFIX", file=sys.stderr)
        return None
    batched = cache_home / "megac-peer-sgemm-batch.so"  # -nostdlib leaves it OpenBLAS's OpenMP runtime
    flags = ["-O2", "-fopenmp", "-fPIC", "-shared", "-nostdlib", "-o", batched]
    cache_home.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", *flags, HERE / "sgemm_batch.c"], check=True)
    return {"LD_PRELOAD": f"{batched} {library}", **KEEPS_FREED_MEMORY}


class Side:
    """A script that runs in its own process, and prints its results as JSON on its last line."""

    def __init__(self, python: str, script: str, *arguments: object, **environment: str) -> None:
        self._command = [python, str(HERE / script), *map(str, arguments)]
        self._environment = {name: value for name, value in os.environ.items() if name not in UNSET} | environment

    def start(self, cleanup: ExitStack) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._stdout, self._stderr = (cleanup.enter_context((folder / name).open("w+")) for name in ("out", "err"))
        self._started = time.time()
        process = subprocess.Popen(self._command, env=self._environment, stdout=self._stdout, stderr=self._stderr)
        self._process = cleanup.enter_context(process)
        cleanup.callback(process.kill)

    def run_until_stopped(self) -> bool:
        """Lets the process run until it stops itself. Returns False once it has exited."""
        self._process.send_signal(signal.SIGCONT)
        if self._process.returncode is None:
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return self._process.poll() is None

    def result(self) -> dict[str, Any]:
        """The script's JSON, with the seconds from the command to the end of step 1."""
        status = self._process.wait()
        for file in self._stdout, self._stderr:
            file.seek(0)
        if status:
            raise SideFailed(f"{' '.join(self._command)} failed with status {status}:\n{self._stderr.read()[-2000:]}")
        result = json.loads(self._stdout.read().splitlines()[-1])
        if "first_step_ended" in result:
            result["first_step_s"] = result.pop("first_step_ended") - self._started
        return result


def run_in_lockstep(sides: list[Side], cleanup: ExitStack) -> None:
    """Runs one side at a time, each until it stops itself or exits, so that all meet the same load on the machine.

    A waiting side is stopped by a signal, because the idle threads of an OpenMP pool would go on spinning.
    """
    for side in sides:
        side.start(cleanup)
        side.run_until_stopped()
    while sides := [side for side in sides if side.run_until_stopped()]:
        pass


def run_side(python: str, script: str, *arguments: object, **environment: str) -> dict[str, Any]:
    side = Side(python, script, *arguments, **environment)
    with ExitStack() as cleanup:
        side.start(cleanup)
        return side.result()


def run_megac(*arguments: object, **environment: str) -> dict[str, Any]:
    return run_side(sys.executable, "megac_side.py", *arguments, **environment)
