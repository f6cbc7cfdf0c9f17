"""Answer Megatron's PUT /api and OpenAI's /v1/completions with a model."""

import argparse
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from megac import launch_env, mpu
from megac.errors import InputError
from megac.flags.types import FlagGroup, nonneg_int, pos_int
from megac.generation.async_engine import AsyncEngine
from megac.generation.loading import add_model_flags, model_from_flags, open_model
from megac.server.handler import RequestHandler

LONGEST_QUEUE = 4096


def _parser() -> argparse.ArgumentParser:
    others = "Any other flag is read as Megatron's, which `megac pretrain gpt -h` lists."
    parser = argparse.ArgumentParser("megac serve", description=__doc__, epilog=others, allow_abbrev=False)
    add_model_flags(parser, needs_checkpoint=False)
    add = FlagGroup(parser, "server")
    add.value("--host", str, "127.0.0.1", "%(default)s; 0.0.0.0 lets in anyone, with no password", metavar="ADDRESS")
    add.value("--port", nonneg_int, 5000, "%(default)s; 0 takes a free one")
    add.value("--max-tokens-to-oom", pos_int, 12000, "tokens in the cache, and so in one request: %(default)s")
    add.value("--inference-max-requests", pos_int, 16, "sequences that are decoded together: %(default)s")
    add.value("--max-queue", pos_int, 256, "prompts that may be unanswered: %(default)s")
    add.value("--max-body-bytes", pos_int, 2**20, "of one request: %(default)s")
    return parser


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {host!r} --port {port}: {error}") from None


def _stop_on_signals(service: AsyncEngine, stack: ExitStack) -> None:
    """A second signal ends rank 0 at once. The others stop when it tells them to, which may be before their own
    signal arrives, so they ignore signals for good."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        service.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        if launch_env.rank() == 0:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        else:
            signal.signal(number, signal.SIG_IGN)


def _open_to_clients(args: argparse.Namespace, listener: socket.socket, service: AsyncEngine, stack: ExitStack) -> None:
    from megac.server.app import LOG, answering

    LOG.setLevel(logging.INFO)
    LOG.addHandler(handler := logging.StreamHandler(sys.stdout))
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    stack.callback(LOG.removeHandler, handler)
    name = Path(args.load).resolve().name if args.load else "random"
    stack.enter_context(answering(listener, RequestHandler(service, name), args.max_body_bytes, args.host))
    host, port = listener.getsockname()[:2]
    print(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)


def main(argv: Sequence[str]) -> None:
    args, flags = _parser().parse_known_args(argv)
    for name, value, most in (("--port", args.port, 65535), ("--max-queue", args.max_queue, LONGEST_QUEUE)):
        if value > most:
            raise InputError(f"{name} is {value}, expected at most {most}")
    if not (find_spec("flask") and find_spec("waitress")):
        raise InputError("serving needs Flask and waitress: pip install 'megac[serve]'")
    with ExitStack() as stack:
        stack.callback(mpu.destroy_model_parallel)
        listener = stack.enter_context(_listen(args.host, args.port)) if launch_env.rank() == 0 else None
        model = open_model(args) if args.load and not flags else model_from_flags(args, flags)
        service = AsyncEngine(model, args.inference_max_requests, args.max_tokens_to_oom, args.max_queue)
        _stop_on_signals(service, stack)
        if listener:
            _open_to_clients(args, listener, service, stack)
        service.run()
