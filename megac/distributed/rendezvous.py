"""The rendezvous of GPU ranks: rank 0 listens at an endpoint, and the other ranks fetch NCCL's unique id from it."""

import hashlib
import ipaddress
import os
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from megac import launch_env
from megac._C import DeviceError
from megac.distributed.comm import timeout_error

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_REQUEST = struct.Struct("!32sI")  # a digest of the job's name, and the rank
_ACCEPTED, _OTHER_JOB, _RANK_TAKEN = b"megac id", b"megac no", b"megac 2x"
_FIRST_EPHEMERAL_PORT = 32768
_RETRY_SECONDS = 0.05
_EXCHANGE_SECONDS = 30


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def first_host(nodes: str) -> str:
    """The first host of a Slurm node list, such as gpu[07-12,15],big1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]


def _port(name: str, text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65535:
        raise DeviceError(f"{name} is {text!r}, expected a number from 1 to 65534")
    return int(text)


def _non_ephemeral_port(number: int) -> int:
    """A port derived from `number`, in a range that the system never assigns to outgoing connections."""
    return 15000 + number % 14000


def find_endpoint() -> Endpoint | None:
    """Where rank 0 listens, or None if the environment does not say."""
    env = os.environ
    if env.get("NCCL_COMM_ID"):
        name, _, digits = env["NCCL_COMM_ID"].rpartition(":")
        return Endpoint(name.strip("[]"), _port("NCCL_COMM_ID's port", digits))
    host, default_port = env.get("MASTER_ADDR"), 29500
    if env.get("SLURM_STEP_NUM_TASKS") == str(launch_env.size()):  # srun started these ranks, with or without MPI
        host = host or first_host(env.get("SLURM_STEP_NODELIST", ""))
        default_port = _non_ephemeral_port(int(env.get("SLURM_JOB_ID", "0")) * 16 + int(env.get("SLURM_STEP_ID", "0")))
    if not host:
        return None
    port = _port("MASTER_PORT", env.get("MASTER_PORT", str(default_port)))
    if "TORCHELASTIC_USE_AGENT_STORE" in env and port >= _FIRST_EPHEMERAL_PORT:
        port = _non_ephemeral_port(port)  # the system chose torchrun's port, and may have assigned the next one too
    return Endpoint(host, port + 1)  # torchrun holds the port itself


def _job_digest() -> bytes:
    return hashlib.sha256(repr([launch_env.size(), *map(os.environ.get, _JOB_VARIABLES)]).encode()).digest()


def _local_address(endpoint: Endpoint) -> str:
    """The ranks of one node need no port. They meet at an abstract Unix socket, which has no file."""
    return f"\0megac-{endpoint.port}-{_job_digest().hex()}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(endpoint: Endpoint) -> socket.socket:
    if launch_env.is_one_node():
        return socket.create_server(_local_address(endpoint), family=socket.AF_UNIX, backlog=launch_env.size())
    found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: _is_loopback(str(entry[4][0])))
    if launch_env.is_one_node() is False and _is_loopback(str(address[0])) and not _is_loopback(endpoint.host):
        raise OSError(f"on its own node that name means {address[0]}, which the other nodes cannot reach")
    return socket.create_server(address, family=family, backlog=launch_env.size())


def _connect(endpoint: Endpoint, seconds: float) -> socket.socket:
    if not launch_env.is_one_node():
        return socket.create_connection(endpoint, seconds)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        connection.connect(_local_address(endpoint))
    except OSError:
        connection.close()
        raise
    return connection


def _handle_request(connection: socket.socket, payload: bytes, missing: set[int]) -> None:
    with connection, connection.makefile("rb") as reader, suppress(OSError, struct.error):
        connection.settimeout(_EXCHANGE_SECONDS)
        job, rank = _REQUEST.unpack(reader.read(_REQUEST.size))
        if job != _job_digest() or rank not in missing:
            connection.sendall(_OTHER_JOB if job != _job_digest() else _RANK_TAKEN)
        else:
            connection.sendall(_ACCEPTED + payload)
            missing.discard(rank)


def serve(payload: bytes, endpoint: Endpoint, timeout: float) -> None:
    """Runs on rank 0, and returns once every other rank has fetched the payload."""
    deadline, missing = time.monotonic() + timeout, set(range(1, launch_env.size()))
    try:
        listener = _listen(endpoint)
    except OSError as error:
        raise DeviceError(
            f"rank 0 cannot listen at {endpoint}: {error.strerror or error}. Set MASTER_ADDR (--master-addr) on its "
            "node to an IP address of that node, and MASTER_PORT (--master-port) to one that no other job uses"
        ) from None
    with listener:
        listener.settimeout(_RETRY_SECONDS)
        while missing and time.monotonic() < deadline:
            with suppress(TimeoutError, ConnectionError):
                # Each request gets a thread, so that a silent client delays no rank.
                threading.Thread(
                    target=_handle_request, args=(listener.accept()[0], payload, missing), daemon=True
                ).start()
    if late := sorted(missing):
        ranks = f"{late[:8]}" + (f" and {len(late) - 8} more" if len(late) > 8 else "")
        raise timeout_error(f"no answer from ranks {ranks} within {timeout:g} s, in startup")


def fetch(size: int, endpoint: Endpoint, timeout: float) -> bytes:
    """Runs on the other ranks. It retries, because rank 0 may start later and its name may not resolve until then."""
    deadline, cause = time.monotonic() + timeout, ""
    while (remaining := deadline - time.monotonic()) > 0:
        try:
            with (
                _connect(endpoint, min(remaining, _EXCHANGE_SECONDS)) as connection,
                connection.makefile("rb") as reader,
            ):
                connection.sendall(_REQUEST.pack(_job_digest(), launch_env.rank()))
                reply, payload = reader.read(len(_ACCEPTED)), reader.read(size)
        except OSError as error:
            cause = error.strerror or str(error)
        else:
            if reply == _ACCEPTED and len(payload) == size:
                return payload
            if reply in (_OTHER_JOB, _RANK_TAKEN):
                who = "ranks of different jobs" if reply == _OTHER_JOB else f"two ranks numbered {launch_env.rank()}"
                raise DeviceError(
                    f"{who} met at {endpoint}: give each job its own MASTER_PORT, and each of its nodes the same "
                    "number of ranks and its own --node-rank"
                )
            cause = "another program listens there"
        time.sleep(_RETRY_SECONDS if launch_env.is_one_node() else 10 * _RETRY_SECONDS)
    where = "" if launch_env.is_one_node() else f", at {endpoint}: {cause}"
    raise timeout_error(f"no answer from rank 0 within {timeout:g} s, in startup{where}")
