"""Start a script on several ranks, and end them all if one fails."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from megac.distributed.launcher import Nodes, launch
from megac.errors import InputError

MOST_RANKS_ON_A_NODE = 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megac launch", description=__doc__, allow_abbrev=False)

    def add(name: str, **options: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)

    add("nproc-per-node", type=int, default=1, help="ranks on this node")
    add("nnodes", type=int, default=1, help="several are for GPU ranks; run this command on each")
    add("node-rank", type=int, help="by default, Slurm's SLURM_NODEID")
    add("master-addr", help="the address of node 0")
    add("master-port", type=int)
    add("rdzv-endpoint", help="HOST[:PORT], in place of the last two")
    add("rdzv-id", help="names the job, so that two on one port cannot mix")
    add("rdzv-backend", help="has no effect")
    add("standalone", action="store_true", help="has no effect")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    return parser


def _nodes(args: argparse.Namespace) -> Nodes:
    if not 1 <= args.nproc_per_node <= MOST_RANKS_ON_A_NODE:
        raise InputError(f"--nproc-per-node is {args.nproc_per_node}, expected 1 to {MOST_RANKS_ON_A_NODE}")
    address, port = args.master_addr, args.master_port
    if args.rdzv_endpoint:
        address, _, digits = args.rdzv_endpoint.partition(":")
        if digits and not digits.isdecimal():
            raise InputError(f"--rdzv-endpoint is {args.rdzv_endpoint}, expected HOST or HOST:PORT")
        port = int(digits) if digits else port
    number = args.node_rank
    if number is None:
        number = 0 if args.nnodes == 1 else int(os.environ.get("SLURM_NODEID", -1))
    if not 0 <= number < args.nnodes:
        raise InputError(f"--nnodes {args.nnodes} needs a --node-rank of at least 0, and below that")
    if args.nnodes > 1 and not address:
        raise InputError(f"--nnodes {args.nnodes} needs --master-addr, the address of node 0")
    return Nodes(args.nproc_per_node, args.nnodes, number, address or "127.0.0.1", port, args.rdzv_id)


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if not args.module and not os.path.exists(args.script):
        raise InputError(f"there is no script {args.script}")
    if status := launch(_nodes(args), [*["-m"] * args.module, args.script, *args.flags]):
        sys.exit(status)
