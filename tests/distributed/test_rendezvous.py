"""How the other ranks get NCCL's id from rank 0. Ranks are threads here, and real processes in test_two_nodes.py."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.ranks import with_support

from megac import DeviceError
from megac.distributed import backends, rendezvous
from megac.distributed.rendezvous import Endpoint

ID = bytes(range(128))
TWO = {"WORLD_SIZE": 2, "RANK": 1}
SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_PROCID": 9, "SLURM_JOB_ID": 100, "SLURM_STEP_NODELIST": "gpu[07-12,15],big1"}


def set_variables(monkeypatch, variables):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    "variables, endpoint",
    [
        (TWO | {"MASTER_ADDR": "node0", "MASTER_PORT": 6000}, "node0:6001"),
        (TWO | {"MASTER_ADDR": "::1"}, "[::1]:29501"),
        (TWO | {"MASTER_ADDR": "node0", "NCCL_COMM_ID": "[::1]:7"}, "[::1]:7"),
        (TWO | {"MASTER_ADDR": "node0", "MASTER_PORT": 44299}, "node0:44300"),
        (TWO | {"MASTER_ADDR": "node0", "MASTER_PORT": 44299, "TORCHELASTIC_USE_AGENT_STORE": True}, "node0:17300"),
        (SRUN, "gpu07:16601"),
        (SRUN | {"SLURM_STEP_ID": 1, "SLURM_STEP_NODELIST": "rack[1-2]n[03-04]"}, "rack1n03:16602"),
        (SRUN | {"MASTER_ADDR": "node0", "MASTER_PORT": 6000}, "node0:6001"),
        ({"PMI_SIZE": 2, "PMI_RANK": 1}, "None"),
    ],
)
def test_each_launcher_gives_an_endpoint(monkeypatch, variables, endpoint):
    set_variables(monkeypatch, variables)
    assert str(rendezvous.find_endpoint()) == endpoint


@pytest.mark.parametrize("port", ["", "http", "0", "65535"])
def test_a_bad_port_is_named(monkeypatch, port):
    set_variables(monkeypatch, {"MASTER_ADDR": "node0", "MASTER_PORT": port})
    with pytest.raises(DeviceError, match=f"MASTER_PORT is '{port}'"):
        rendezvous.find_endpoint()


@pytest.mark.parametrize("local_size, interface", [(2, "lo"), (1, "eth0"), ("", "eth0")])
def test_nccl_gets_no_address_and_on_one_node_only_loopback(monkeypatch, local_size, interface):
    given = {"LOCAL_WORLD_SIZE": local_size, "NCCL_SOCKET_IFNAME": "eth0", "NCCL_COMM_ID": "node0:7"}
    set_variables(monkeypatch, TWO | given)
    backends._set_nccl_variables()
    assert (os.environ.get("NCCL_COMM_ID"), os.environ["NCCL_SOCKET_IFNAME"]) == (None, interface)


@pytest.mark.parametrize("is_typed, size", [(True, 1), (False, 16)])
def test_a_command_typed_into_sruns_shell_runs_alone(is_typed, size):
    """The shell is srun's task, and leads a session. With job control, as on a terminal, a command leads a group."""
    show = "from megac import launch_env; print(launch_env.size())"
    task = "import os, subprocess, sys; os.environ['SLURM_TASK_PID'] = str(os.getpid())\n"
    task += f"subprocess.run([sys.executable, '-c', {show!r}], process_group={0 if is_typed else None})"
    environment = with_support(SLURM_PTY_PORT="1", **{name: str(value) for name, value in SRUN.items()})
    assert int(subprocess.check_output([sys.executable, "-c", task], env=environment, start_new_session=True)) == size


class Job:
    """Three ranks on as many nodes, with a port of their own on loopback."""

    def __init__(self, monkeypatch, pool):
        self.pool, self.own = pool, threading.local()
        set_variables(monkeypatch, {"WORLD_SIZE": 3, "RANK": 0, "LOCAL_WORLD_SIZE": 1})
        monkeypatch.setattr("megac.launch_env.rank", lambda: self.own.rank)
        monkeypatch.setattr(rendezvous, "_job_digest", lambda: getattr(self.own, "job", b"a").ljust(32))
        self.reserved_socket = socket.socket()  # bound but not listening, so no other program gets the port
        self.reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reserved_socket.bind(("127.0.0.1", 0))
        self.endpoint = Endpoint(*self.reserved_socket.getsockname())

    def start(self, rank, timeout=60, job=b"a"):
        def run():
            self.own.rank, self.own.job = rank, job
            return (
                rendezvous.fetch(128, self.endpoint, timeout) if rank else rendezvous.serve(ID, self.endpoint, timeout)
            )

        return self.pool.submit(run)


@pytest.fixture
def job(monkeypatch):
    with ThreadPoolExecutor(4) as pool, (job := Job(monkeypatch, pool)).reserved_socket:
        yield job


@pytest.mark.parametrize("local_size", ["1", "3"])
def test_ranks_may_start_in_any_order(job, local_size):
    os.environ["LOCAL_WORLD_SIZE"] = local_size
    assert [rank.result() for rank in [job.start(2), job.start(0), job.start(1)]] == [ID, None, ID]


def test_other_clients_get_no_id_and_delay_no_rank(job):
    first = job.start(0)
    assert job.start(1).result() == ID
    with socket.create_connection(job.endpoint), socket.create_connection(job.endpoint) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n".ljust(36))
        assert browser.recv(1000) == b"megac no"
        with pytest.raises(DeviceError, match=f"ranks of different jobs met at {job.endpoint}"):
            job.start(2, job=b"b").result()
        with pytest.raises(DeviceError, match="two ranks numbered 1 met at"):
            job.start(1).result()
        assert (job.start(2, timeout=20).result(), first.result()) == (ID, None)


def test_jobs_differ_by_name_and_by_size(monkeypatch):
    names = set()
    for variables in ({}, {"WORLD_SIZE": 3}, {"TORCHELASTIC_RUN_ID": "b"}, {"SLURM_JOB_ID": 7}, {"RANK": 0}):
        set_variables(monkeypatch, TWO | variables)
        names.add(rendezvous._job_digest())
    assert len(names) == 4


def test_a_timeout_names_the_missing_ranks(job):
    with pytest.raises(DeviceError, match=f"no answer from rank 0 within 0.1 s, .* {job.endpoint}: Connection refused"):
        job.start(1, timeout=0.1).result()
    with pytest.raises(DeviceError, match=r"no answer from ranks \[1, 2\] within 0.1 s"):
        job.start(0, timeout=0.1).result()


def test_a_port_that_is_taken_is_refused_at_once(job):
    job.reserved_socket.listen()
    with pytest.raises(DeviceError, match=f"cannot listen at {job.endpoint}: Address already in use.*MASTER_PORT"):
        job.start(0).result()


def test_a_name_that_other_nodes_cannot_reach_is_refused_at_once(job, monkeypatch):
    """Debian's /etc/hosts gives a machine's own name this address."""
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.1.1", job.endpoint.port))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    job.endpoint = Endpoint("node0", job.endpoint.port)
    with pytest.raises(DeviceError, match=r"that name means 127\.0\.1\.1.*Set MASTER_ADDR"):
        job.start(0).result()
