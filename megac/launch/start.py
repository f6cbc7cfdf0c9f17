"""Starts a node's ranks, each under a keeper, with torchrun's variables."""

import os
import socket
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from megac.launch.watch import Watch


@dataclass(frozen=True)
class Nodes:
    ranks_each: int
    count: int = 1
    number: int = 0  # of this one
    master_address: str = "127.0.0.1"
    master_port: int | None = None
    job_id: str | None = None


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
    return dict(os.environ) | {name: str(value) for name, value in settings.items()}


def launch(nodes: Nodes, program: Sequence[str]) -> int:
    """Runs `python PROGRAM...` on this node's ranks. Returns the job's status, after naming the first failure."""
    shared = _environment(nodes)
    with Watch(offers_mpi=nodes.count == 1 and nodes.ranks_each > 1) as watch:
        for local in range(nodes.ranks_each):
            rank = nodes.number * nodes.ranks_each + local
            watch.start(rank, program, shared | {"RANK": str(rank), "LOCAL_RANK": str(local)})
        status, explanation = watch.wait()
    if explanation:
        print(explanation, file=sys.stderr)
    return status
