"""Serve a model over HTTP, with Megatron's PUT /api and OpenAI's completions and chat completions."""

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
from megac.generation.loading import add_model_flags, load_model, model_from_flags
from megac.server.handler import RequestHandler

_MAX_QUEUE = 4096


def _parser() -> argparse.ArgumentParser:
    others = "Any other flag is read as Megatron's, which `megac pretrain gpt -h` lists."
    parser = argparse.ArgumentParser("megac serve", description=__doc__, epilog=others, allow_abbrev=False)
    add_model_flags(parser, needs_checkpoint=False)
    add = FlagGroup(parser, "server")
    add.value("--host", str, "127.0.0.1", "%(default)s; 0.0.0.0 lets in anyone, with no password", metavar="ADDRESS")
    add.value("--port", nonneg_int, 5000, "%(default)s; 0 takes a free one")
    add.value("--max-tokens-to-oom", pos_int, 12000, "tokens in the KV cache, and in a request: %(default)s")
    add.value("--inference-max-requests", pos_int, 16, "sequences that are decoded together: %(default)s")
    add.value("--max-queue", pos_int, 256, "prompts that may be waiting or running: %(default)s")
    add.value("--max-body-bytes", pos_int, 2**20, "the size of a request's body: %(default)s")
    return parser


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {host!r} --port {port}: {error}") from None


def _stop_on_signals(engine: AsyncEngine, stack: ExitStack) -> None:
    """On rank 0 the first signal stops the engine, and a second kills the process. The other ranks stop when rank 0
    tells them to. Their own signal may arrive after that, so they ignore signals until they exit."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        engine.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        if launch_env.rank() == 0:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        else:
            signal.signal(number, signal.SIG_IGN)


def _start_http_server(
    args: argparse.Namespace, listener: socket.socket, engine: AsyncEngine, stack: ExitStack
) -> None:
    from megac.server.app import LOG  # these import the optional Flask and waitress
    from megac.server.http_server import serve_in_background

    LOG.setLevel(logging.INFO)
    LOG.propagate = False  # waitress gives the root logger a handler, which would print each line again
    logging.getLogger("waitress").setLevel(logging.ERROR)  # it warns of a request that comes while its threads start
    LOG.addHandler(log_handler := logging.StreamHandler(sys.stdout))
    log_handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    stack.callback(LOG.removeHandler, log_handler)
    name = Path(args.load).resolve().name if args.load else "random"
    stack.enter_context(serve_in_background(listener, RequestHandler(engine, name), args.max_body_bytes, args.host))
    host, port = listener.getsockname()[:2]
    print(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)


def main(argv: Sequence[str]) -> None:
    args, flags = _parser().parse_known_args(argv)
    for name, value, limit in (("--port", args.port, 65535), ("--max-queue", args.max_queue, _MAX_QUEUE)):
        if value > limit:
            raise InputError(f"{name} is {value}, expected at most {limit}")
    if not (find_spec("flask") and find_spec("waitress")):
        raise InputError("serving needs Flask and waitress: pip install 'megac[serve]'")
    with ExitStack() as stack:
        stack.callback(mpu.destroy_model_parallel)
        listener = stack.enter_context(_listen(args.host, args.port)) if launch_env.rank() == 0 else None
        model = load_model(args) if args.load and not flags else model_from_flags(args, flags)
        limits = args.inference_max_requests, args.max_tokens_to_oom, args.max_queue
        engine = AsyncEngine(model, *limits, cuda_graphs=args.cuda_graph_impl != "none")
        _stop_on_signals(engine, stack)
        if listener:
            _start_http_server(args, listener, engine, stack)
        engine.run()
