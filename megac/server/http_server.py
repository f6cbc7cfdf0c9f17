"""Runs the application under waitress, on background threads. The main thread stays with the model.

`waitress.serve` is given a listening socket of ours. Two things that it has no setting for are done
in that socket's `accept`: closing an idle connection when there are too many, and stopping the server.
"""

import ipaddress
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import waitress

from megac.core.files import allow_many_open_files
from megac.server.app import create_app
from megac.server.handler import RequestHandler

_SPARE_CONNECTIONS = 261  # besides those of a full queue: idle ones, slow ones, and those being refused
_GRACE_SECONDS = 5  # for the requests in progress when the server stops
_DRAINED_BODY_FACTOR = 16  # a body of up to this many times the limit is read, so that its client sees the 413


class _Listener(socket.socket):
    """A listening socket that keeps at most `max_connections` open. To accept one more, it shuts down the connection
    that has gone longest without a request in progress, so idle or stalled clients cannot lock the others out."""

    def __init__(self, bound: socket.socket, max_connections: int) -> None:
        super().__init__(fileno=bound.dup().detach())
        self._max_connections, self._is_stopping, self._lock = max_connections, False, threading.Lock()
        # Both are keyed by the client's address and port. The first idle connection has been idle for longest.
        self._idle: dict[tuple[str, int], socket.socket] = {}
        self._active: dict[tuple[str, int], socket.socket] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        if self._is_stopping:
            sys.exit()  # waitress ends its loop on SystemExit, and shuts its dispatcher down
        connection, address = super().accept()
        with self._lock:
            if len(self._idle) + len(self._active) >= self._max_connections:
                self._idle = {client: each for client, each in self._idle.items() if each.fileno() >= 0}
            if self._idle and len(self._idle) + len(self._active) >= self._max_connections:
                with suppress(OSError):  # waitress sees the end of the stream, and closes the socket
                    self._idle.pop(next(iter(self._idle))).shutdown(socket.SHUT_RDWR)
            self._idle.pop(address[:2], None)  # an earlier connection from the same port
            self._idle[address[:2]] = connection
        return connection, address

    def track_requests(self, app: WSGIApplication) -> WSGIApplication:
        """WSGI middleware that marks a connection as active until its response has been produced."""

        def tracked(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            client = environ["REMOTE_ADDR"], int(environ["REMOTE_PORT"])
            with self._lock:
                if client in self._idle:
                    self._active[client] = self._idle.pop(client)
            try:
                response: Any = app(environ, start_response)
                with closing(response):
                    yield from response
            finally:
                with self._lock:
                    if client in self._active:
                        self._idle.setdefault(client, self._active.pop(client))

        return tracked

    def stop(self) -> None:
        """Makes the next `accept` end the server, and connects so that there is one."""
        self._is_stopping = True
        with socket.socket(self.family) as wakeup:
            wakeup.settimeout(1)  # it waits only if the backlog is full, and then there is an `accept` anyway
            wakeup.connect_ex(self.getsockname())

    def close_all(self) -> None:
        self.close()
        with self._lock:
            for connection in (*self._idle.values(), *self._active.values()):
                connection.close()


class _ThreadPerRequest:
    """Replaces waitress's thread pool. A request's thread sleeps while the engine works on it, so a pool would need
    hundreds of threads, and memory would keep rising as malloc's cache in each one filled.

    Waitress does not document this interface, so pyproject.toml pins its version.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def add_task(self, task: Any) -> None:
        with self._lock:
            thread = threading.Thread(target=task.service, daemon=True)
            thread.start()
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def shutdown(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


@contextmanager
def serve_in_background(
    bound: socket.socket, handler: RequestHandler, max_body_bytes: int, host: str = "localhost"
) -> Iterator[None]:
    """Answers requests on a listening socket, which was bound to the name `host`, until the block ends. If the server
    fails, it stops the engine, and the end of the block raises its error."""
    allow_many_open_files()
    is_loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
    app = create_app(handler, max_body_bytes, host if is_loopback else None)
    max_requests = handler.engine.max_requests
    listener, errors = _Listener(bound, max_requests + _SPARE_CONNECTIONS), []

    def serve() -> None:
        try:
            waitress.serve(
                listener.track_requests(app),
                sockets=[listener],
                _dispatcher=_ThreadPerRequest(),
                connection_limit=2 * (max_requests + _SPARE_CONNECTIONS),  # the listener's own limit comes first
                asyncore_use_poll=True,  # select() takes only 1,024 files
                max_request_body_size=_DRAINED_BODY_FACTOR * max_body_bytes,
                outbuf_high_watermark=sys.maxsize,  # a client that does not read blocks no thread
                channel_request_lookahead=1,  # without it, waitress does not notice that a client has disconnected
                log_socket_errors=False,
                ident="megac",
            )
        except Exception as error:
            errors.append(error)
            handler.engine.stop()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        listener.stop()
        thread.join(2 * _GRACE_SECONDS)
        listener.close_all()
    if errors:
        raise errors[0]
