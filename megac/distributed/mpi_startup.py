"""MPI for ranks that are running already. mpiexec starts only once they import it, so GPU ranks never depend on it."""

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
_MPIEXEC_SETTINGS = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_RMK": "user",
    "HYDRA_LOCALHOST": "127.0.0.1",
    # Open MPI would refuse root, and more ranks than cores. Version 4 reads the third, and version 5 the last.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# Shared memory, or loopback. Left to themselves, UCX, libfabric and Open MPI listen on every interface.
_RANK_SETTINGS = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


def find_mpiexec() -> str | None:
    """The one that was installed beside this Python, as the [mpi] extra's is, before any other."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def start_mpiexec(mpiexec: str, job: str, count: int, log: IO[bytes]) -> "subprocess.Popen[bytes]":
    """In the launcher. The variables of a Slurm job or of an outer MPI job would lead it to other nodes."""
    outer = ("SLURM_", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "OMPI_COMM_WORLD_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    folders = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(LOOPBACK_LIBRARY.parent)]))
    preload = {"LD_LIBRARY_PATH": folders, "LD_PRELOAD": LOOPBACK_LIBRARY.name}  # which cannot hold a path with spaces
    return subprocess.Popen(
        [mpiexec, "-n", str(count), sys.executable, "-I", "-S", mpi_proxy.__file__, job],
        env=environment | _MPIEXEC_SETTINGS | preload,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def take_over_from_proxy(job: str, rank: str, when_listening: Callable[[], None]) -> None:
    """In a rank. From here on, MPI takes this process for one that mpiexec started."""
    with socket.create_server(mpi_proxy.address_of(job, rank), family=socket.AF_UNIX) as listener:
        when_listening()
        while not mpi_proxy.is_same_user(proxy := listener.accept()[0]):
            proxy.close()
    descriptors = socket.recv_fds(proxy, 1, 1)[1]
    with proxy.makefile("rb") as reader:
        os.environ |= json.loads(reader.readline()) | _RANK_SETTINGS
    if descriptors:
        os.environ["PMI_FD"] = str(descriptors[0])
    proxy.detach()  # it stays open until this process ends, and so the proxy stays too
