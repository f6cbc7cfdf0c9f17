"""What a one-node job opens, what it leaves behind, and which MPI it needs."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.jobs import TINY, words
from support.ranks import eventually, family_of, is_alive, needs_mpi, with_support
from support.simulator import needs_gpu_ranks

# All-reduces the ranks' numbers, prints the sum, and then does what its second argument says.
SCRIPT = """
import os, sys, time, megac
from megac.distributed import backends
device, then = sys.argv[1:]
if then == "mpi4py alone":
    from mpi4py import MPI
    total = MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)
else:
    megac.set_device(device)
    group = backends.init_world(120)
    total = group.all_reduce(megac.tensor(group.rank + 1.0)).item()
os.write(1, b"%d\\n" % total)
if then == "rank 1 ends" and group.rank == 0:
    with group.with_timeout(1):
        group.barrier()
if then in ("sleep", "mpi4py alone"):
    time.sleep(1000)
"""
# The last rank hangs, and rank 0 gives up on it first. Rank 1 waits for both, in a collective or in MPI's startup.
HANGING = """
import os, sys, time
from megac.distributed import backends
rank = int(os.environ["RANK"])
if sys.argv[1] == "collective":
    backends.init_world(120)
open(f"{rank}.ready", "w").close()
if rank == 2:
    time.sleep(1000)
while rank == 0 and not (os.path.exists("1.ready") and os.path.exists("2.ready")):
    time.sleep(0.01)
backends.init_world(120 if rank else 1).barrier()
"""
WITH_MPIEXEC = """
import sys, megac.distributed.launcher, megac.commands.launch
megac.distributed.launcher.find_mpiexec = lambda: sys.argv[1]
megac.commands.launch.main(sys.argv[2:])
"""


@pytest.fixture
def launch(tmp_path):
    """Starts jobs whose temporary folder is tmp_path/"tmp"."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "tmp").mkdir()
    jobs = []

    def start(*program, mpiexec=None, ranks=2, **variables):
        launcher = ["-m", "megac", "launch"] if mpiexec is None else ["-c", WITH_MPIEXEC, mpiexec]
        command = [sys.executable, *launcher, "--nproc-per-node", str(ranks), *program]
        environment = with_support(TMPDIR=str(tmp_path / "tmp"), **variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        jobs.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        with job:
            job.kill()


def listening_addresses(pids):
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(path))
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    found = [row[1].partition(":")[0] for row in rows if row[3] in ("0A", "07") and f"socket:[{row[9]}]" in sockets]
    by_word = [[int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", text)] for text in found]
    return [ipaddress.ip_address(b"".join(parts)) for parts in by_word]


def shared_memory_files(pids):
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(map(Path, re.findall(r" (/dev/shm/\S+)", maps)))


def assert_loopback_only_and_no_leftovers(job, folder, ending, ranks=2):
    assert [job.stdout.readline() for _ in range(ranks)] == [f"{ranks * (ranks + 1) // 2}\n"] * ranks
    pids = family_of(job.pid)
    assert [address for address in listening_addresses(pids) if not address.is_loopback] == []
    files = shared_memory_files(pids)
    if ending == "all are killed":
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    else:
        job.send_signal(signal.Signals[ending])
    assert job.wait(120) != 0
    eventually(lambda: not any(map(is_alive, pids)))
    assert [path for path in (*files, *(folder / "tmp").iterdir()) if path.exists()] == []


def long(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.long, *marks])


@pytest.mark.parametrize(
    "device, then, ending",
    [
        pytest.param("cpu", "sleep", "all are killed", marks=needs_mpi),
        pytest.param("cpu", "mpi4py alone", "SIGKILL", marks=needs_mpi),
        *(long("cpu", "mpi4py alone", name, marks=[needs_mpi]) for name in ("SIGINT", "SIGTERM")),
        *(long("cpu", "sleep", name, marks=[needs_mpi]) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")),
        pytest.param("cuda", "sleep", "SIGKILL", marks=[needs_gpu_ranks, pytest.mark.cuda]),
    ],
)
def test_one_node_listens_on_loopback_and_leaves_no_file(launch, tmp_path, device, then, ending):
    assert_loopback_only_and_no_leftovers(launch("script.py", device, then), tmp_path, ending)


@needs_gpu_ranks
@pytest.mark.cuda
def test_gpu_ranks_start_without_mpiexec(launch):
    assert launch("script.py", "cuda", "end", mpiexec="false").communicate(timeout=120) == ("3\n3\n", "")


@needs_mpi
@pytest.mark.parametrize("mpiexec, cause", [("", "there is no mpiexec: pip install"), ("false", "mpiexec failed")])
def test_a_missing_or_failing_mpiexec_is_reported(launch, mpiexec, cause):
    job = launch("script.py", "cpu", "end", mpiexec=mpiexec)
    assert cause in job.communicate(timeout=120)[1]
    assert job.returncode == 1


@needs_mpi
def test_a_rank_that_finishes_early_is_named(launch):
    errors = launch("script.py", "cpu", "rank 1 ends").communicate(timeout=120)[1]
    assert "no answer from ranks [0, 1] within 1 s" in errors
    assert errors.endswith("megac launch: rank 1 had already reached the end of its program\n")


@needs_mpi
@pytest.mark.parametrize("moment", ["collective", "startup"])
def test_a_timeout_names_the_stuck_rank_and_not_the_waiting_one(launch, tmp_path, moment):
    (tmp_path / "hanging.py").write_text(HANGING)
    job = launch("hanging.py", moment, ranks=3)
    errors = job.communicate(timeout=120)[1]
    assert "no answer from" in errors
    assert re.findall(r"megac launch: rank (\d)", errors) == ["0", "2"]
    assert errors.endswith('rank 2 is stuck at File "hanging.py", line 9 in <module>\n')
    assert job.returncode == 1


@pytest.mark.parametrize(
    "exit_argument, reason",
    [(1, "exited with status 1"), ("no answer from the database", "failed: no answer from the database")],
)
def test_an_error_that_only_looks_like_a_timeout_blames_no_other_rank(launch, tmp_path, exit_argument, reason):
    program = f"import os, sys, time\nsys.exit({exit_argument!r}) if os.environ['RANK'] == '0' else time.sleep(1000)"
    (tmp_path / "exiting.py").write_text(program)
    assert launch("exiting.py").communicate(timeout=120)[1] == f"megac launch: rank 0 {reason}\n"


@pytest.fixture
def open_mpi():
    """Keywords for `launch`, with more ranks than Open MPI has slots."""
    if not (info := shutil.which("ompi_info")):
        pytest.skip("Open MPI is not on PATH")
    folder = Path(info).parent
    library = next(folder.parent.glob("lib/libmpi.so.40"), "libmpi.so.40")
    mpiexec = next(folder.glob("mpiexec.openmpi"), folder / "mpiexec")
    return {"mpiexec": str(mpiexec), "ranks": 4, "MPI4PY_LIBMPI": str(library)}


@needs_mpi
@pytest.mark.long
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_open_mpi_listens_on_loopback_and_leaves_no_file(launch, open_mpi, tmp_path, ending):
    assert_loopback_only_and_no_leftovers(
        launch("script.py", "cpu", "sleep", **open_mpi), tmp_path, ending, open_mpi["ranks"]
    )


@needs_mpi
@pytest.mark.long
def test_open_mpi_trains_as_mpich_does(launch, open_mpi):
    job = words("-m megac pretrain gpt", TINY, "--pipeline-model-parallel-size 2 --zero-stage 1")
    ended = [launch(*job, **keywords).communicate(timeout=300) for keywords in (open_mpi, {"ranks": 4})]
    losses = [re.findall(r"lm loss: (\S+)", output) for output, _ in ended]
    assert [errors for _, errors in ended] == ["", ""]
    assert len(losses[0]) == 4
    assert losses[0] == losses[1]
