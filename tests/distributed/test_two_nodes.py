"""Two network namespaces, joined by one virtual cable, serve as nodes. They share no subnet: each has a route."""

import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.jobs import TINY, train, words
from support.ranks import launch_command, needs_mpi, with_support

from megac.distributed.mpi_startup import find_mpiexec

pytestmark = pytest.mark.long

ADDRESSES = ("198.18.0.1", "198.19.0.2")  # reserved for tests, and reachable only inside the two namespaces
JOB = words(TINY, "--global-batch-size 8 --train-iters 6 --adam-eps 1e-2")


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


def link(node):
    return json.loads(ip("-n", node, "-j", "-s", "link", "show", "cable"))[0]


@pytest.fixture
def nodes():
    """Each namespace's name ends in its address."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root, and ip from iproute2")
    names = [f"megac-{os.getpid()}-{address}" for address in ADDRESSES]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/32", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        for name, other in zip(names, reversed(ADDRESSES), strict=True):
            ip("-n", name, "route", "add", other, "dev", "cable")
        deadline = time.monotonic() + 30
        while any(link(name)["operstate"] != "UP" for name in names):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@needs_mpi
def test_two_nodes_train_as_one_process_does(nodes, tmp_path):
    """Each node has an index cache of its own. A stage's data-parallel ranks are on different nodes."""
    remote_shell, rank = tmp_path / "remote-shell", tmp_path / "rank"
    remote_shell.write_text(f'#!/bin/sh\nhost=$2; shift 2\nexec ip netns exec megac-{os.getpid()}-"$host" sh -c "$*"\n')
    rank.write_text('#!/bin/sh\nexec "$@" --data-cache-path "$(dirname "$0")/cache-$(ip netns identify)"\n')
    for script in (remote_shell, rank):
        script.chmod(0o755)
    hosts = ",".join(f"{address}:2" for address in ADDRESSES)
    start = [find_mpiexec(), "-launcher", "ssh", "-launcher-exec", remote_shell, "-localhost", ADDRESSES[0]]
    layout = "--pipeline-model-parallel-size 2 --use-tp-pp-dp-mapping --zero-stage 1 --exit-interval 4"
    files = "--save", tmp_path / "saved", "--save-interval 4 --metrics-file", tmp_path / "metrics"
    job = [sys.executable, "-m", "megac", "pretrain", "gpt", *words(JOB, layout, *files)]
    command = ["ip", "netns", "exec", nodes[0], *start, "-hosts", hosts, "-n", "4", rank, *job]
    environment = os.environ | {"UCX_TLS": "tcp,self"}  # or the nodes would notice that they share memory
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr

    model, unbroken = train(base=JOB)
    on_nodes = [json.loads(line) for line in (tmp_path / "metrics").read_text().splitlines()]
    then_alone = train("--load", tmp_path / "saved", base=JOB).history
    assert [step["lm loss"] for step in (*on_nodes, *then_alone)] == pytest.approx(
        [step["lm loss"] for step in unbroken], rel=1e-5
    )
    assert all(any((tmp_path / f"cache-{node}").iterdir()) for node in nodes)
    gradients = 4 * sum(parameter.whole_size for parameter in model.parameters())
    assert link(nodes[1])["stats64"]["tx"]["bytes"] > len(on_nodes) * gradients


# megac's own startup, but for the two calls into the CUDA backend. NCCL makes an id without a GPU, and then listens
# at the address in it.
WITH_REAL_NCCL = """
import ctypes, json, os, socket, struct, time
from megac.distributed import backends, rendezvous
from megac.distributed.comm import ProcessGroup

def nccl_unique_id():
    made = ctypes.create_string_buffer(128)
    assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(made) == 0
    return made.raw

def init_nccl(unique_id, rank, *_):
    address = socket.inet_ntoa(unique_id[12:16]), *struct.unpack("!H", unique_id[10:12])
    if rank:
        socket.create_connection(address, 30).close()
        nccl_unique_id()  # NCCL looks for its interface, as ncclCommInitRank does first
    print(json.dumps({"id": unique_id.hex(), "host": address[0]}), flush=True)
    open(f"{rank}.done", "w").close()
    while not os.path.exists("1.done"):
        time.sleep(0.05)

ProcessGroup.nccl_unique_id, ProcessGroup.init_nccl = nccl_unique_id, init_nccl
backends.init_nccl(rendezvous.find_endpoint(), 60)
"""


def test_real_nccls_id_crosses_a_routed_network(nodes, tmp_path):
    folders = wheels.submodule_search_locations if (wheels := find_spec("nvidia")) else []
    if not any(any(Path(folder).glob("*/lib/libnccl.so.2")) for folder in folders):
        pytest.skip("needs NCCL's wheel")
    (tmp_path / "script.py").write_text(WITH_REAL_NCCL)
    launch = [*launch_command(1), "--nnodes", "2", "--master-addr", ADDRESSES[0], "--node-rank"]
    commands = [["ip", "netns", "exec", node, *launch, str(number), "script.py"] for number, node in enumerate(nodes)]
    jobs = [subprocess.Popen(command, cwd=tmp_path, env=with_support(), stdout=subprocess.PIPE) for command in commands]
    try:
        first, second = (json.loads(job.communicate(timeout=120)[0]) for job in jobs)
    finally:
        for job in jobs:
            job.kill()
    print(first, second, sep="\n")
    assert first == second == {"id": first["id"], "host": ADDRESSES[0]}
