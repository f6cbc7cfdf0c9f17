"""How rank 0 hands a few bytes, NCCL's id, to the other ranks: where it listens, and the exchange."""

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

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_REQUEST = struct.Struct("!32sI")  # a digest of the job's name, and the rank
_WELCOME, _OTHER_JOB, _RANK_TAKEN = b"megac id", b"megac no", b"megac 2x"
_FIRST_EPHEMERAL_PORT = 32768
_RETRY_SECONDS = 0.05
_EXCHANGE_SECONDS = 30


class Place(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def first_host(nodes: str) -> str:
    """Of a list as Slurm writes it, such as gpu[07-12,15],big1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]


def _port(name: str, text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65535:
        raise DeviceError(f"{name} is {text!r}, expected a number from 1 to 65534")
    return int(text)


def _quiet_port(number: int) -> int:
    """One that the system never gives to an outgoing connection."""
    return 15000 + number % 14000


def meeting_place() -> Place | None:
    """Where rank 0 listens, or None if the environment does not say."""
    env = os.environ
    if env.get("NCCL_COMM_ID"):
        name, _, digits = env["NCCL_COMM_ID"].rpartition(":")
        return Place(name.strip("[]"), _port("NCCL_COMM_ID's port", digits))
    host, default_port = env.get("MASTER_ADDR"), 29500
    if env.get("SLURM_STEP_NUM_TASKS") == str(launch_env.size()):  # srun started these ranks, with or without MPI
        host = host or first_host(env.get("SLURM_STEP_NODELIST", ""))
        default_port = _quiet_port(int(env.get("SLURM_JOB_ID", "0")) * 16 + int(env.get("SLURM_STEP_ID", "0")))
    if not host:
        return None
    port = _port("MASTER_PORT", env.get("MASTER_PORT", str(default_port)))
    if "TORCHELASTIC_USE_AGENT_STORE" in env and port >= _FIRST_EPHEMERAL_PORT:
        port = _quiet_port(port)  # the system chose torchrun's port, and may have given the next one away
    return Place(host, port + 1)  # torchrun holds the port itself


def _job() -> bytes:
    return hashlib.sha256(repr([launch_env.size(), *map(os.environ.get, _JOB_VARIABLES)]).encode()).digest()


def _local_address(place: Place) -> str:
    """The ranks of one node need no port. This is a Unix socket without a file."""
    return f"\0megac-{place.port}-{_job().hex()}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(place: Place) -> socket.socket:
    if launch_env.is_one_node():
        return socket.create_server(_local_address(place), family=socket.AF_UNIX, backlog=launch_env.size())
    found = socket.getaddrinfo(*place, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: _is_loopback(str(entry[4][0])))
    if launch_env.is_one_node() is False and _is_loopback(str(address[0])) and not _is_loopback(place.host):
        raise OSError(f"on its own node that name means {address[0]}, which the other nodes cannot reach")
    return socket.create_server(address, family=family, backlog=launch_env.size())


def _connect(place: Place, seconds: float) -> socket.socket:
    if not launch_env.is_one_node():
        return socket.create_connection(place, seconds)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        connection.connect(_local_address(place))
    except OSError:
        connection.close()
        raise
    return connection


def _answer(connection: socket.socket, payload: bytes, missing: set[int]) -> None:
    with connection, connection.makefile("rb") as reader, suppress(OSError, struct.error):
        connection.settimeout(_EXCHANGE_SECONDS)
        job, rank = _REQUEST.unpack(reader.read(_REQUEST.size))
        if job != _job() or rank not in missing:
            connection.sendall(_OTHER_JOB if job != _job() else _RANK_TAKEN)
        else:
            connection.sendall(_WELCOME + payload)
            missing.discard(rank)


def hand_out(payload: bytes, place: Place, timeout: float) -> None:
    """On rank 0. Returns once every other rank has fetched it."""
    deadline, missing = time.monotonic() + timeout, set(range(1, launch_env.size()))
    try:
        listener = _listen(place)
    except OSError as error:
        raise DeviceError(
            f"rank 0 cannot listen at {place}: {error.strerror or error}. Set MASTER_ADDR (--master-addr) on its node "
            "to an IP address of that node, and MASTER_PORT (--master-port) to one that no other job uses"
        ) from None
    with listener:
        listener.settimeout(_RETRY_SECONDS)
        while missing and time.monotonic() < deadline:
            with suppress(TimeoutError, ConnectionError):  # a thread each, so that a silent caller holds up no rank
                threading.Thread(target=_answer, args=(listener.accept()[0], payload, missing), daemon=True).start()
    if late := sorted(missing):
        ranks = f"{late[:8]}" + (f" and {len(late) - 8} more" if len(late) > 8 else "")
        raise DeviceError(f"no answer from ranks {ranks} within {timeout:g} s, in start-up")


def fetch(size: int, place: Place, timeout: float) -> bytes:
    """On the other ranks. Rank 0 may start later, and its name may not resolve until then."""
    deadline, cause = time.monotonic() + timeout, ""
    while (left := deadline - time.monotonic()) > 0:
        try:
            with _connect(place, min(left, _EXCHANGE_SECONDS)) as connection, connection.makefile("rb") as reader:
                connection.sendall(_REQUEST.pack(_job(), launch_env.rank()))
                verdict, payload = reader.read(len(_WELCOME)), reader.read(size)
        except OSError as error:
            cause = error.strerror or str(error)
        else:
            if verdict == _WELCOME and len(payload) == size:
                return payload
            if verdict in (_OTHER_JOB, _RANK_TAKEN):
                who = "ranks of different jobs" if verdict == _OTHER_JOB else f"two ranks numbered {launch_env.rank()}"
                raise DeviceError(
                    f"{who} met at {place}: give each job its own MASTER_PORT, and each of its nodes the same number "
                    "of ranks and its own --node-rank"
                )
            cause = "another program listens there"
        time.sleep(_RETRY_SECONDS if launch_env.is_one_node() else 10 * _RETRY_SECONDS)
    where = "" if launch_env.is_one_node() else f", at {place}: {cause}"
    raise DeviceError(f"no answer from rank 0 within {timeout:g} s, in start-up{where}")
