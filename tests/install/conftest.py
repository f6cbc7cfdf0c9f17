"""Builds the last commit as users get it, and installs each form in an environment of its own, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
PYTHON = os.environ.get("INSTALL_PYTHON", sys.executable)
# The tools of this environment come first, since auditwheel calls patchelf.
BUILDING = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
BUILDING["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def run(*command, cwd, **variables):
    ended = subprocess.run(command, cwd=cwd, env=BUILDING | variables, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def pip(venv, *arguments, **variables):
    if not venv.exists():
        run(PYTHON, "-m", "venv", venv, cwd=venv.parent)
    run(venv / "bin" / "python", "-m", "pip", "--quiet", *arguments, cwd=venv.parent, **variables)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="session")
def clone(folder):
    run("git", "clone", "--quiet", TOP, "clone", cwd=folder)
    return folder / "clone"


@pytest.fixture(scope="session")
def sdist(folder, clone):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", "sdist", clone, cwd=folder)
    return next(folder.glob("sdist/*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(folder, sdist):
    """What pip builds, and then installs, when it is given the sdist."""
    pip(folder / "sdist-venv", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", "wheel", sdist)
    return next(folder.glob("wheel/*.whl"))


@pytest.fixture(scope="session")
def audited(folder, wheel):
    repair = "auditwheel", "repair", "--exclude", "libcublasLt.so.13", "--wheel-dir", "audited"
    run(sys.executable, "-m", *repair, wheel, cwd=folder)
    return next(folder.glob("audited/*.whl"))


@pytest.fixture(scope="session")
def from_sdist(folder, wheel):
    pip(folder / "sdist-venv", "install", wheel)
    return folder / "sdist-venv"


@pytest.fixture(scope="session")
def with_cuda_extra(folder, audited):
    """Only for MEGAC_CUDA=1, which takes minutes, and a gigabyte of NVIDIA's wheels."""
    pip(folder / "wheel-venv", "install", f"{audited}[cuda]")
    return folder / "wheel-venv"


@pytest.fixture(scope="session")
def with_all_extras(folder, audited):
    pip(folder / "all-venv", "install", f"{audited}[all]")
    return folder / "all-venv"
