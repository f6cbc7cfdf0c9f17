"""Two network namespaces, joined by one virtual cable, serve as the nodes of a job that mpiexec starts."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from support.jobs import TINY, train, words
from support.ranks import needs_mpi

from megac.launch.mpi import find_mpiexec

pytestmark = [needs_mpi, pytest.mark.long]

ADDRESSES = ("198.18.0.1", "198.18.0.2")  # reserved for tests, and reachable only inside the two namespaces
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
            ip("-n", name, "address", "add", f"{address}/30", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        deadline = time.monotonic() + 30
        while any(link(name)["operstate"] != "UP" for name in names):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_nodes_train_as_one_process_does(nodes, tmp_path):
    """Pitfall 21: each node has an index cache of its own. The data ranks of each stage lie on different nodes."""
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
