"""Start a script on several ranks, and end them all if one fails."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from megac.distributed.launcher import LaunchConfig, launch
from megac.errors import InputError

MAX_NPROC_PER_NODE = 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac launch", description=__doc__, allow_abbrev=False)

    def add(name: str, **options: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)

    add("nproc-per-node", type=int, default=1, help="ranks on this node")
    add("nnodes", type=int, default=1, help="the number of nodes, for GPU ranks; run this command on each")
    add("node-rank", type=int, help="by default, Slurm's SLURM_NODEID")
    add("master-addr", help="the address of node 0")
    add("master-port", type=int)
    add("rdzv-endpoint", help="HOST[:PORT], in place of --master-addr and --master-port")
    add("rdzv-id", help="a name for the job, which keeps two jobs on one port apart")
    add("rdzv-backend", help="has no effect")
    add("standalone", action="store_true", help="has no effect")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    return parser


def _config(args: argparse.Namespace) -> LaunchConfig:
    if not 1 <= args.nproc_per_node <= MAX_NPROC_PER_NODE:
        raise InputError(f"--nproc-per-node is {args.nproc_per_node}, expected 1 to {MAX_NPROC_PER_NODE}")
    address, port = args.master_addr, args.master_port
    if args.rdzv_endpoint:
        address, _, digits = args.rdzv_endpoint.partition(":")
        if digits and not digits.isdecimal():
            raise InputError(f"--rdzv-endpoint is {args.rdzv_endpoint}, expected HOST or HOST:PORT")
        port = int(digits) if digits else port
    node_rank = args.node_rank
    if node_rank is None:
        node_rank = 0 if args.nnodes == 1 else int(os.environ.get("SLURM_NODEID", -1))
    if not 0 <= node_rank < args.nnodes:
        raise InputError(f"--nnodes {args.nnodes} needs a --node-rank from 0 to {args.nnodes - 1}")
    if args.nnodes > 1 and not address:
        raise InputError(f"--nnodes {args.nnodes} needs --master-addr, the address of node 0")
    return LaunchConfig(args.nproc_per_node, args.nnodes, node_rank, address or "127.0.0.1", port, args.rdzv_id)


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if not args.module and not os.path.exists(args.script):
        raise InputError(f"there is no script {args.script}")
    if status := launch(_config(args), [*["-m"] * args.module, args.script, *args.flags]):
        sys.exit(status)
