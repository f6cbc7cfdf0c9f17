"""The program that mpiexec starts in place of a rank, which is already running: mpi_proxy.py JOB_ID.

It passes its MPI environment variables and its connection to mpiexec on to that rank, and exits when the rank does. It
is run as a file, and imports nothing of megac.
"""

import json
import os
import signal
import socket
import struct
import sys
from contextlib import suppress

MPI_VARIABLE_PREFIXES = ("PMI", "MPI", "I_MPI_", "HYDRA_", "OMPI_", "OPAL_", "ORTE_", "PRTE_")


def socket_address(job_id: str, rank: str) -> str:
    return f"\0megac-{job_id}-{rank}"  # an abstract Unix socket, which has no file


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def main(job_id: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):  # a scheduler sends them to every process
        signal.signal(number, signal.SIG_IGN)
    env = os.environ
    variables = {name: value for name, value in env.items() if name.startswith(MPI_VARIABLE_PREFIXES)}
    with socket.socket(socket.AF_UNIX) as rank, suppress(ConnectionError):
        rank.connect(socket_address(job_id, env.get("OMPI_COMM_WORLD_RANK") or env["PMI_RANK"]))
        if is_same_user(rank):
            socket.send_fds(rank, [b"."], [int(env["PMI_FD"])] if "PMI_FD" in env else [])
            rank.sendall(json.dumps(variables).encode() + b"\n")
            rank.recv(1)


if __name__ == "__main__":
    main(sys.argv[1])
