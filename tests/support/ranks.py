"""Runs a function of a test module on real ranks."""

import inspect
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from megac.distributed.mpi_startup import find_mpiexec

needs_mpi = pytest.mark.skipif(
    not (find_spec("mpi4py") and find_mpiexec()), reason="several CPU ranks need the [mpi] extra"
)


def launch_command(ranks):
    return [sys.executable, "-m", "megac", "launch", "--nproc-per-node", str(ranks)]


def with_support(**variables):
    """An environment in which `support` can be imported."""
    folders = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | variables


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def family_of(pid):
    """The process and all its descendants."""
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return [pid, *(member for child in children for member in family_of(child))]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def on_ranks(ranks, function, *args):
    """Launches the ranks, and returns each one's result of `function(*args)`."""
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "call").write_bytes(pickle.dumps((inspect.getfile(function), function.__name__, args)))
        command = [*launch_command(ranks), "-m", "support.ranks", name]
        ended = subprocess.run(command, env=with_support(), capture_output=True, text=True, timeout=600)
        assert ended.returncode == 0, ended.stderr
        return [pickle.loads((Path(name) / str(rank)).read_bytes()) for rank in range(ranks)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    path, name, args = pickle.loads((folder / "call").read_bytes())
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(runpy.run_path(path)[name](*args)))
