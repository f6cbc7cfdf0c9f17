"""The AVX-512 build on any processor: its 16 lanes in generic vectors, its bf16 instructions in a software model."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megac.core import devices

pytestmark = pytest.mark.long

TESTS, MODEL = Path(__file__).parents[1], Path(__file__).with_name("avx512_model")
FLAGS = "-std=gnu11 -O1 -fPIC -shared -pthread -fopenmp-simd -Wno-psabi -D_GNU_SOURCE -D__AVX512F__ -I."
RUN = "import sys, megac, pytest; print(megac.describe_device('cpu')); sys.exit(pytest.main(['-q', *sys.argv[1:]]))"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A folder with a copy of megac whose CPU backend is the model."""
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(TESTS.parent / "kernels", folder / "kernels")
    shutil.copytree(devices.LIBRARIES.parent, folder / "megac", ignore=shutil.ignore_patterns("cuda.so"))
    shutil.copy(MODEL / "x86.h", folder / "kernels/cpu/gemm")
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS.split(), f"-I{MODEL}", '-DMG_VECTOR_LEVEL="model"']
    sources = folder.glob("kernels/cpu/**/*.c")
    subprocess.run(
        [*command, *sources, "-lm", "-o", f"megac/lib/cpu_{devices._cpu_level()}.so"], cwd=folder, check=True
    )
    return folder


@pytest.mark.parametrize(
    ("processor", "description", "tests"),
    [
        ("amd", "model vectors and bf16 instructions", ["ops/test_cpu_gemm.py", "attention"]),
        ("intel", "model vectors and AMX", ["ops/test_cpu_gemm.py"]),
        ("faulty", "model vectors (AMX failed its check, and is not used)", ["ops/test_cpu_gemm.py"]),
    ],
)
def test_the_kernels_are_right(package, processor, description, tests):
    command = [sys.executable, "-c", RUN, *(TESTS / name for name in tests), "-k", "cpu and not cuda"]
    environment = os.environ | {"MODEL_PROCESSOR": processor, "MEGAC_NUM_THREADS": "3"}
    done = subprocess.run(command, cwd=package, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert description in done.stdout
