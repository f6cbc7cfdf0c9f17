"""Running a service under waitress. The model keeps the main thread, and HTTP has threads of its own."""

import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from waitress import wasyncore
from waitress.server import create_server

from megac.serving.desk import Desk
from megac.serving.routes import application

_SPARE_THREADS = 8  # each waiting request holds a thread, and these refuse the ones that find the queue full
_SPARE_CONNECTIONS = 256
# An oversized body of up to this many times the limit is read, so that its sender gets to read the refusal.
_READ_ANYWAY = 16


@contextmanager
def answering(listener: socket.socket, desk: Desk, max_body_bytes: int) -> Iterator[None]:
    """On leaving, requests in progress have five seconds to send their last words."""
    threads, sockets = desk.service.max_requests + _SPARE_THREADS, dict[int, Any]()
    server: Any = create_server(
        application(desk, max_body_bytes, is_private=ipaddress.ip_address(listener.getsockname()[0]).is_loopback),
        sockets,
        sockets=[listener],
        threads=threads,
        connection_limit=threads + _SPARE_CONNECTIONS,
        asyncore_use_poll=True,
        max_request_body_size=_READ_ANYWAY * max_body_bytes,
        channel_request_lookahead=1,  # without it, waitress does not notice a client that leaves
        log_socket_errors=False,
        ident="megac",
    )
    loop = threading.Thread(target=server.run, name="http", daemon=True)
    loop.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(sockets))
        loop.join()
