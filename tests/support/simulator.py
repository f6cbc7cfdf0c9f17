"""Reads the CUDA simulator's counters, and marks the tests that need it."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

LIBRARY = Path(__file__).parents[2] / "build" / "sim" / "cuda.so"
ON_A_GPU = os.environ.get("MEGAC_TEST_GPU") == "1"

needs_simulator = pytest.mark.skipif(ON_A_GPU or not LIBRARY.exists(), reason="needs the simulator: run make sim")
needs_gpu_ranks = pytest.mark.skipif(not ON_A_GPU and not LIBRARY.exists(), reason="needs a GPU, or make sim")


def take_counts():
    """Returns and resets the counts of kernel launches, costly driver calls and bytes copied. A GPU counts nothing."""
    if ON_A_GPU:
        return {}
    take = ctypes.CDLL(LIBRARY).cudasim_take_counts
    take.restype = ctypes.c_char_p
    return {name: int(count) for count, name in (line.split(" ", 1) for line in take().decode().splitlines())}


class Concurrency(NamedTuple):
    most_in_flight: int  # blocks that had fetched a tile from an atomic counter, and had not ended
    waits: int  # polls of global memory that failed
    handovers: int  # accesses to a word that another block of the same launch wrote


def take_concurrency():
    """Returns and resets the counts of each kernel whose blocks have communicated."""
    take = ctypes.CDLL(LIBRARY).cudasim_take_concurrency
    take.restype = ctypes.c_char_p
    rows = (line.split(" ", 3) for line in take().decode().splitlines())
    return {name: Concurrency(*map(int, numbers)) for *numbers, name in rows}


def run_python(*arguments, **environment):
    """Runs Python in a new process, since the simulator reads its environment once. The process must succeed."""
    path = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
