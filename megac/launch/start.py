"""Starts a node's keepers: through mpiexec where that can serve, so that the ranks may use MPI or NCCL."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megac.launch.watch import Watch

KEEPER = Path(__file__).with_name("keeper.py")
SECONDS_TO_END = 10


@dataclass(frozen=True)
class Nodes:
    ranks_each: int
    count: int = 1
    number: int = 0  # of this one
    master_address: str = "127.0.0.1"
    master_port: int | None = None
    job_id: str | None = None


def find_mpiexec() -> str | None:
    """The one that was installed beside this Python, as the [mpi] extra's is, before any other."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _environment(nodes: Nodes) -> dict[str, str]:
    """torchrun's variables, but for each rank's own numbers."""
    is_alone = nodes.count == 1
    settings = {
        "WORLD_SIZE": nodes.count * nodes.ranks_each,
        "LOCAL_WORLD_SIZE": nodes.ranks_each,
        "GROUP_RANK": nodes.number,
        "MASTER_ADDR": nodes.master_address,
        "MASTER_PORT": nodes.master_port or (_free_port() if is_alone else 29500),
        "TORCHELASTIC_RUN_ID": nodes.job_id or (uuid.uuid4() if is_alone else os.environ.get("SLURM_JOB_ID", "none")),
    }
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")}
    return inherited | {name: str(value) for name, value in settings.items()}


def _commands(nodes: Nodes, keeper: list[str]) -> list[tuple[list[str], dict[str, str]]]:
    shared, each = _environment(nodes), nodes.ranks_each
    if nodes.count == 1 and each > 1 and find_spec("mpi4py") and (mpiexec := find_mpiexec()):
        return [([mpiexec, "-n", str(each), *keeper], shared | {"HYDRA_LAUNCHER": "fork", "HYDRA_RMK": "user"})]
    return [(keeper, shared | {"RANK": str(nodes.number * each + i), "LOCAL_RANK": str(i)}) for i in range(each)]


def _end(starter: "subprocess.Popen[bytes]") -> None:
    try:
        starter.wait(SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(starter.pid, signal.SIGKILL)


def launch(nodes: Nodes, program: Sequence[str]) -> int:
    """Runs `python PROGRAM...` on this node's ranks. Returns the job's status, after naming the first failure."""
    with tempfile.TemporaryDirectory(prefix="megac-") as folder, open(Path(folder) / "log", "w+") as log:
        address, starters = str(Path(folder) / "socket"), []
        (Path(folder) / "program").write_text(json.dumps(list(program)))  # mpiexec would take a ":" for its own
        try:
            with Watch(address, nodes.ranks_each) as watch:
                for command, environment in _commands(nodes, [sys.executable, "-P", str(KEEPER), folder]):
                    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                    starters.append(subprocess.Popen(command, env=environment, start_new_session=True, **streams))
                status, explanation = watch.wait(starters)
        finally:
            for starter in starters:
                _end(starter)
        if explanation:
            started = len(watch.ranks) == nodes.ranks_each
            print(explanation if started else f"{Path(log.name).read_text()}{explanation}", file=sys.stderr)
    return status
