"""Running a service under waitress. The model keeps the main thread, and HTTP has threads of its own."""

import ipaddress
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from waitress import wasyncore
from waitress.server import create_server

from megac.data.files import allow_many_open_files
from megac.serving.desk import Desk
from megac.serving.routes import application

_SPARE_CONNECTIONS = 264  # beyond those of a full queue: idle ones, slow ones, and those being refused
_LAST_WORDS_SECONDS = 5
# An oversized body of up to this many times the limit is read, so that its sender gets to read the refusal.
_READ_ANYWAY = 16


class _Dispatcher:
    """Gives each request a new thread, to wait for the model on. Waitress's pool would need a thread for each place in
    the queue, and uses them in turn, so memory would creep up as malloc's cache in each one filled."""

    def __init__(self) -> None:
        self._name = f"request-{id(self)}"

    def add_task(self, task: Any) -> None:
        threading.Thread(target=task.service, name=self._name, daemon=True).start()

    def shutdown(self) -> None:
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for thread in threading.enumerate():
            if thread.name == self._name and thread.is_alive():
                thread.join(deadline - time.monotonic())


def _keep_accepting(server: Any, sockets: dict[int, Any]) -> None:
    """At its limit of connections, waitress stops accepting. This closes the one whose client is most behind."""
    accept = server.handle_accept

    def handle_accept() -> None:
        accept()
        if len(sockets) >= server.adj.connection_limit:
            *older, _ = server.active_channels.values()
            if stalled := [channel for channel in older if channel.total_outbufs_len or not channel.requests]:
                min(stalled, key=lambda channel: channel.last_activity).handle_close()

    server.handle_accept = handle_accept


@contextmanager
def answering(listener: socket.socket, desk: Desk, max_body_bytes: int, host: str = "localhost") -> Iterator[None]:
    """`host` is the name by which the listener was asked for. On leaving, requests in progress have a few seconds to
    send their last words."""
    allow_many_open_files()
    is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    sockets, left_open = dict[int, Any](), dict[int, Any]()

    def end_loop() -> None:
        """Closes nothing, since it may run before the call that asks for it has written to the trigger."""
        left_open.update(sockets)
        sockets.clear()

    server: Any = create_server(
        application(desk, max_body_bytes, host if is_private else None),
        sockets,
        sockets=[listener],
        threads=0,
        connection_limit=desk.service.max_requests + _SPARE_CONNECTIONS,
        asyncore_use_poll=True,
        max_request_body_size=_READ_ANYWAY * max_body_bytes,
        channel_request_lookahead=1,  # without it, waitress does not notice a client that leaves
        log_socket_errors=False,
        ident="megac",
    )
    server.task_dispatcher = _Dispatcher()
    _keep_accepting(server, sockets)
    loop = threading.Thread(target=server.run, name="http", daemon=True)
    loop.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(end_loop)
        loop.join()
        wasyncore.close_all(left_open)
