"""The Flask application: its routes, the status code of each kind of failure, and the request log."""

import ipaddress
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from flask import Flask, Response, g, request
from werkzeug.exceptions import Forbidden, HTTPException, NotFound, RequestEntityTooLarge, TooManyRequests

from megac.errors import InputError
from megac.generation.async_engine import EngineUnavailable
from megac.server import tokenizer_api
from megac.server.chat_completions import ChatCall
from megac.server.completions import CompletionCall
from megac.server.handler import ClientDisconnected, GenerationFailed, RequestHandler, parse_json_body
from megac.server.megatron_api import GenerateCall
from megac.server.openai_api import OpenAICall

LOG = logging.getLogger("megac.requests")
_LOGGED_CHARACTERS = 1000
_STATUS_CODES: dict[type[Exception], int] = {
    InputError: 400,
    RecursionError: 400,  # a body that is nested almost too deeply to parse
    ClientDisconnected: 499,
    GenerationFailed: 500,
    EngineUnavailable: 503,
}

Call = TypeVar("Call", GenerateCall, CompletionCall, ChatCall)


def create_app(handler: RequestHandler, max_body_bytes: int, loopback_name: str | None) -> Flask:
    """`loopback_name` is the --host of a server that listens on loopback, and None for any other."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = max_body_bytes
    app.after_request(_finish_request)
    app.register_error_handler(HTTPException, _error_response)
    for kind in _STATUS_CODES:
        app.register_error_handler(kind, _error_response)

    @app.before_request
    def start_request() -> None:
        g.start = time.monotonic()
        if loopback_name is not None:
            _refuse_browsers(loopback_name)

    def submit(kind: type[Call], fields: dict[str, Any]) -> Call:
        try:
            call = kind(fields, handler)
        except EngineUnavailable as error:
            raise TooManyRequests(str(error), retry_after=1) from None
        g.answers = call.answers
        return call

    @app.put("/api")
    def api() -> Response:
        fields = parse_json_body(request.get_data())
        if not fields.get("no_log"):
            g.logged_body = " " + json.dumps(fields)[:_LOGGED_CHARACTERS]
        return _json_response(submit(GenerateCall, fields).response(_disconnect_check()))

    @app.post("/completions")
    @app.post("/v1/completions")
    def completions() -> Response:
        return _openai_response(submit(CompletionCall, parse_json_body(request.get_data())))

    @app.post("/chat/completions")
    @app.post("/v1/chat/completions")
    def chat_completions() -> Response:
        return _openai_response(submit(ChatCall, parse_json_body(request.get_data())))

    @app.get("/tokenizer_info")
    def tokenizer_info() -> Response:
        return _json_response(tokenizer_api.tokenizer_info(handler))

    @app.post("/tokenize")
    def tokenize() -> Response:
        return _json_response(tokenizer_api.tokenize(parse_json_body(request.get_data()), handler))

    @app.post("/detokenize")
    def detokenize() -> Response:
        return _json_response(tokenizer_api.detokenize(parse_json_body(request.get_data()), handler))

    @app.get("/health")
    def health() -> Response:
        if handler.engine.is_stopping:
            raise EngineUnavailable("the engine is stopping")
        return _json_response({"status": "ok"})

    model = {"id": handler.model_name, "object": "model", "created": int(time.time()), "owned_by": "megac"}

    @app.get("/v1/models")
    def list_models() -> Response:
        return _json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/<path:name>")
    def retrieve_model(name: str) -> Response:
        if name != handler.model_name:
            raise NotFound(f"there is no model {name!r:.80}; this server has {handler.model_name!r}")
        return _json_response(model)

    return app


def _refuse_browsers(loopback_name: str) -> None:
    """Any web page that the user opens could reach a server on loopback through the browser. Such a request has an
    Origin header or, after DNS rebinding, the page's own name as its Host."""
    if not _is_loopback(host := request.headers.get("Host", "localhost"), loopback_name):
        raise Forbidden(f"the Host header is {host!r:.80}; a server on loopback answers to localhost or its address")
    if request.origin:
        raise Forbidden("a server on loopback answers no web page; the request must have no Origin header")


def _is_loopback(host_header: str, loopback_name: str) -> bool:
    name = re.sub(r":\d*$", "", host_header.lower()).removesuffix(".")
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name in ("localhost", loopback_name.lower())


def _disconnect_check() -> Callable[[], bool]:
    """Waitress provides this function when its `channel_request_lookahead` is set."""
    return request.environ["waitress.client_disconnected"]


def _finish_request(response: Response) -> Response:
    """Logs the request. However its response ends, the engine then stops working on it."""
    for answer in g.get("answers", ()):
        response.call_on_close(answer.abort)
    line = f"{request.remote_addr} {request.method[:10]} {request.path!a:.100} {response.status_code}"
    LOG.info("%s %.0f ms%s", line, 1000 * (time.monotonic() - g.start), g.get("logged_body", ""))
    return response


def _json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value) + "\n", status, mimetype="application/json")


def _openai_response(call: OpenAICall) -> Response:
    if not call.is_streamed:
        return _json_response(call.response(_disconnect_check()))
    events = _server_sent_events(call.chunks(_disconnect_check()))
    return Response(events, headers={"Cache-Control": "no-cache"}, mimetype="text/event-stream")


def _server_sent_events(chunks: Iterator[dict[str, Any]]) -> Iterator[str]:
    """A failure becomes an event too, because the status code has been sent by then."""
    try:
        for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    except (GenerationFailed, EngineUnavailable, ClientDisconnected) as error:
        yield f"data: {json.dumps(_error_body(str(error), 500))}\n\n"


def _error_body(message: str, status: int) -> dict[str, Any]:
    """Megatron's client reads `message`, and OpenAI's reads `error`."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"message": message, "error": {"message": message, "type": kind, "param": None, "code": None}}


def _error_response(error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        status = next(status for kind, status in _STATUS_CODES.items() if isinstance(error, kind))
        return _json_response(_error_body(str(error), status), status)
    message, status = error.description or error.name, error.code or 500
    if error is request.routing_exception:
        message = (
            "this server answers PUT /api; POST /v1/completions, /v1/chat/completions, /tokenize and /detokenize; "
            "and GET /v1/models, /tokenizer_info and /health"
        )
    elif isinstance(error, RequestEntityTooLarge):
        message = f"the body is longer than the limit of {request.max_content_length} bytes"
    response = _json_response(_error_body(message, status), status)
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response
