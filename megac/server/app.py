"""The web application: its paths, the status of each kind of failure, and the log.

Running a service under waitress. The model keeps the main thread, and HTTP has threads of its own.
"""

import ipaddress
import json
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, Response, g, request
from waitress import wasyncore
from waitress.server import create_server
from werkzeug.exceptions import Forbidden, HTTPException, NotFound, RequestEntityTooLarge, TooManyRequests

from megac.core.files import allow_many_open_files
from megac.errors import InputError
from megac.generation.async_engine import Busy
from megac.server.handler import ClientDisconnected, Failed, Fields, RequestHandler
from megac.server.megatron_api import Call
from megac.server.openai_api import Completion

LOG = logging.getLogger("megac.requests")
_LOGGED_CHARACTERS = 1000
_STATUSES: dict[type[Exception], int] = {
    InputError: 400,
    RecursionError: 400,
    ClientDisconnected: 499,
    Failed: 500,
    Busy: 503,
}


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value) + "\n", status, mimetype="application/json")


def _complaint(message: str, status: int) -> dict[str, Any]:
    """Megatron's client reads the first key, and OpenAI's the second."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"message": message, "error": {"message": message, "type": kind, "param": None, "code": None}}


def _refusal(error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return _json(_complaint(str(error), status), status)
    message, status = error.description or error.name, error.code or 500
    if error is request.routing_exception:
        message = "this server answers PUT /api, POST /v1/completions and GET /v1/models"
    elif isinstance(error, RequestEntityTooLarge):
        message = f"the body is longer than the limit of {request.max_content_length} bytes"
    response = _json(_complaint(message, status), status)
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


def _events(chunks: Iterator[dict[str, Any]]) -> Iterator[str]:
    """The status has been sent by the time of a failure, so that becomes an event too."""
    try:
        for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    except (Failed, Busy, ClientDisconnected) as error:
        yield f"data: {json.dumps(_complaint(str(error), 500))}\n\n"


def _has_left() -> Callable[[], bool]:
    return request.environ["waitress.client_disconnected"]


def _conclude(response: Response) -> Response:
    """However a request ends, the model stops working on it."""
    for answer in g.get("answers", ()):
        response.call_on_close(answer.close)
    line = f"{request.remote_addr} {request.method[:10]} {request.path!a:.100} {response.status_code}"
    LOG.info("%s %.0f ms%s", line, 1000 * (time.monotonic() - g.start), g.get("logged", ""))
    return response


def _is_local(header: str, own_name: str) -> bool:
    name = re.sub(r":\d*$", "", header.lower()).removesuffix(".")
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name in ("localhost", own_name.lower())


def application(handler: RequestHandler, max_body_bytes: int, loopback_name: str | None) -> Flask:
    """A server on loopback refuses browsers, through which any page that its user opens could reach it. A page's
    request has an Origin header or, after DNS rebinding, the page's own name for a Host."""
    app, started = Flask(__name__, static_folder=None), int(time.time())
    app.config["MAX_CONTENT_LENGTH"] = max_body_bytes
    app.after_request(_conclude)
    app.register_error_handler(HTTPException, _refusal)
    for kind in _STATUSES:
        app.register_error_handler(kind, _refusal)

    @app.before_request
    def admit() -> None:
        g.start = time.monotonic()
        if loopback_name is None:
            return
        if not _is_local(host := request.headers.get("Host", "localhost"), loopback_name):
            raise Forbidden(
                f"the Host header is {host!r:.80}; a server on loopback answers to localhost or its address"
            )
        if request.origin:
            raise Forbidden("a server on loopback answers no web page; the request must have no Origin header")

    def hand_in(kind: Any, fields: Fields) -> Any:
        try:
            call = kind(fields, handler)
        except Busy as error:
            raise TooManyRequests(str(error), retry_after=1) from None
        g.answers = call.answers
        return call

    @app.put("/api")
    def api() -> Response:
        fields = Fields(request.get_data())
        if not fields.switch("no_log"):
            g.logged = " " + json.dumps(fields.given)[:_LOGGED_CHARACTERS]
        return _json(hand_in(Call, fields).reply(_has_left()))

    @app.post("/completions")
    @app.post("/v1/completions")
    def completions() -> Response:
        completion = hand_in(Completion, Fields(request.get_data()))
        if not completion.is_streamed:
            return _json(completion.reply(_has_left()))
        headers = {"Cache-Control": "no-cache"}
        return Response(_events(completion.chunks(_has_left())), headers=headers, mimetype="text/event-stream")

    model = {"id": handler.name, "object": "model", "created": started, "owned_by": "megac"}

    @app.get("/v1/models")
    def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/<path:name>")
    def one_model(name: str) -> Response:
        if name != handler.name:
            raise NotFound(f"there is no model {name!r:.80}; this server has {handler.name!r}")
        return _json(model)

    return app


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
def answering(
    listener: socket.socket, handler: RequestHandler, max_body_bytes: int, host: str = "localhost"
) -> Iterator[None]:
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
        application(handler, max_body_bytes, host if is_private else None),
        sockets,
        sockets=[listener],
        threads=0,
        connection_limit=handler.service.max_requests + _SPARE_CONNECTIONS,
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
