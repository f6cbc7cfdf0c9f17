"""Running one side of a comparison in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
# Either side chooses its own kernels and takes every core.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "MEGAC_NUM_THREADS")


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
    return {"LD_PRELOAD": f"{batched} {library}", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def run_side(python: str, script: str, *arguments: object, **environment: str) -> dict[str, Any]:
    """The JSON on the script's last line, with the seconds from the command to the end of step 1."""
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
    command, started = [python, str(HERE / script), *map(str, arguments)], time.time()
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SideFailed(f"{' '.join(command)} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    if "first_step_ended" in result:
        result["first_step_s"] = result.pop("first_step_ended") - started
    return result


def run_megac(*arguments: object, **environment: str) -> dict[str, Any]:
    return run_side(sys.executable, "megac_side.py", *arguments, **environment)


def run_torch(*arguments: object, **environment: str) -> dict[str, Any]:
    return run_side(PEER_PYTHON, "torch_side.py", *arguments, **environment)
