"""Provides MPI to ranks that `megac launch` has already started.

mpiexec is started only when the ranks import MPI, so GPU ranks never depend on it. It runs mpi_proxy.py once for each
rank, and the rank takes over its proxy's connection.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import IO

from megac.distributed import mpi_proxy

LOOPBACK_LIBRARY = Path(__file__).parents[1] / "lib" / "loopback.so"
_MPIEXEC_VARIABLES = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_RMK": "user",
    "HYDRA_LOCALHOST": "127.0.0.1",
    # Open MPI would refuse root, and more ranks than cores. Version 4 reads the third, and version 5 the last.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# These allow only shared memory and loopback. By default, UCX, libfabric and Open MPI listen on every interface.
_RANK_VARIABLES = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


def find_mpiexec() -> str | None:
    """Prefers the mpiexec beside this Python, where the [mpi] extra installs it, to those on PATH."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def start_mpiexec(mpiexec: str, job_id: str, count: int, log: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Runs in the launcher. The variables of Slurm or an outer MPI job would lead mpiexec to other nodes."""
    outer = ("SLURM_", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "OMPI_COMM_WORLD_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    folders = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(LOOPBACK_LIBRARY.parent)]))
    # LD_PRELOAD cannot hold a path with spaces, so the library is found by its name.
    preload = {"LD_LIBRARY_PATH": folders, "LD_PRELOAD": LOOPBACK_LIBRARY.name}
    return subprocess.Popen(
        [mpiexec, "-n", str(count), sys.executable, "-I", "-S", mpi_proxy.__file__, job_id],
        env=environment | _MPIEXEC_VARIABLES | preload,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def attach_to_mpiexec(job_id: str, rank: str, on_listening: Callable[[], None]) -> None:
    """Runs in a rank. Afterwards, MPI takes this process for one that mpiexec started."""
    with socket.create_server(mpi_proxy.socket_address(job_id, rank), family=socket.AF_UNIX) as listener:
        on_listening()
        while not mpi_proxy.is_same_user(proxy := listener.accept()[0]):
            proxy.close()
    descriptors = socket.recv_fds(proxy, 1, 1)[1]
    with proxy.makefile("rb") as reader:
        os.environ |= json.loads(reader.readline()) | _RANK_VARIABLES
    if descriptors:
        os.environ["PMI_FD"] = str(descriptors[0])
    proxy.detach()  # the socket stays open until this process ends, which keeps the proxy alive
