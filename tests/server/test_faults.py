"""No request hangs the server, and the next good one succeeds."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support.faults import ODD_VALUES
from support.serving import in_process, reciting, recorded_model, until

GOOD = {"prompts": ["The green"], "tokens_to_generate": 2, "top_k": 1}
ENDLESS = [
    ("PUT", "/api", {"prompts": ["a"], "tokens_to_generate": 4000, "top_k": 1}),
    ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 4000, "temperature": 0}),
    ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 4000, "temperature": 0, "stream": True}),
]
API_FIELDS = """prompts tokens_to_generate logprobs add_BOS stop_on_eol stop_on_double_eol prevent_newline_after_colon
    no_log temperature top_k top_p top_p_decay top_p_bound random_seed beam_width stop_token length_penalty"""
COMPLETION_FIELDS = """model prompt max_tokens temperature top_p top_k n seed stop echo logprobs stream_options best_of
    presence_penalty frequency_penalty repetition_penalty logit_bias"""


def assert_works(client):
    assert client.api(**GOOD)["text"] == ["The green the lantern"]


def spy(client):
    """The answers that the engine returns from now on."""
    answers, submit = [], client.engine.submit
    client.engine.submit = lambda requests: answers.extend(found := submit(requests)) or found
    return answers


@pytest.mark.parametrize("method, path", [("PUT", "/api"), ("POST", "/v1/completions")])
@pytest.mark.parametrize(
    "body, status, message",
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompts": ["a"', 400, "not valid JSON"),
        (b'{"prompts": ["\xff"]}', 400, "not valid JSON"),
        (b"[" * 60000, 400, "not valid JSON"),
        (b'{"top_k": ' + b"9" * 60000 + b"}", 400, "not valid JSON"),
        (b'["a"]', 400, "expected an object"),
        (b" " * 2**16 + b"{}", 413, "limit of 65536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_with_its_cause(server, method, path, body, status, message):
    found, reply = server.ask(method, path, body)
    assert found == status and message in reply["message"]
    assert_works(server)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saves_it_is_read_whatever_its_content_type(server, encoding):
    body = (json.dumps(GOOD, indent=1).replace("\n", "\r\n") + "\r\n").encode(encoding)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.ask("PUT", "/api", body, **form) == (200, server.api(**GOOD))


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with closing(server.send("PUT", "/api", b"", **{"Content-Length": str(10**10)})) as connection:
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    "method, path, fields, good",
    [
        ("PUT", "/api", API_FIELDS, GOOD | {"top_k": 0, "top_p": 0.9}),
        ("PUT", "/api", "prompts tokens_to_generate stop_token length_penalty", GOOD | {"beam_width": 2}),
        ("POST", "/completions", COMPLETION_FIELDS, {"prompt": "The", "max_tokens": 2}),
        ("POST", "/tokenize", "prompt add_special_tokens", {"prompt": "The"}),
        ("POST", "/detokenize", "tokens", {}),
    ],
)
def test_any_value_in_any_field_is_answered_or_refused(server, method, path, fields, good):
    for name in fields.split():
        for value in (*ODD_VALUES, -(10**400), 5e-324, ["\ud800"], [10**30], [-1]):
            status, reply = server.ask(method, path, good | {name: value})
            assert status == 200 or (status == 400 and reply["message"]), (name, value, reply)
    assert_works(server)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"logprobs": 1}, "logprobs must be a boolean value"),
        ({"no_log": "yes"}, "no_log must be a boolean value"),
        ({"prompts": ["a", 1]}, "prompts is not a list of strings"),
        ({"tokens_to_generate": 2.0}, "tokens_to_generate must be an integer greater than or equal to 0"),
        ({"temperature": True}, "temperature must be a positive number less than or equal to 100.0"),
        ({"top_p": 0}, "top_p must be a positive float less than or equal to 1.0"),
        ({"random_seed": 2**64}, "random_seed must be a positive integer"),
        ({"length_penalty": 11}, "length_penalty is 11 (Expected `float` <= 10.0)"),
    ],
)
def test_a_field_of_the_wrong_type_or_range_is_named(server, fields, message):
    status, reply = server.ask("PUT", "/api", GOOD | fields)
    assert status == 400 and reply["message"].endswith(message)


def test_nesting_close_to_pythons_limit_is_refused(server):
    for depth in range(970, 1000):
        body = b'{"prompts": ["a"], "length_penalty": %b}' % (b"[" * depth + b"]" * depth)
        assert server.ask("PUT", "/api", body)[0] == 400


def test_other_paths_methods_and_browsers_are_refused(server):
    for status, method, path in ((404, "GET", "/"), (405, "POST", "/api"), (404, "POST", "/v1/embeddings")):
        found, reply = server.ask(method, path)
        assert found == status and "PUT /api" in reply["message"]
    assert server.ask("PUT", "/api", GOOD, Origin="null")[0] == 403


def test_on_loopback_only_local_names_are_answered(server):
    for host in ("localhost", "LocalHost.:80", "127.0.0.1:5000", "[::1]:5000", "[::1]"):
        assert server.ask("GET", "/v1/models", Host=host)[0] == 200
    for host in ("page.example", "localhost.example:5000", "127.0.0.1.example", "192.0.2.1", ""):
        status, reply = server.ask("GET", "/v1/models", Host=host)
        assert status == 403 and "Host header" in reply["message"]


@pytest.mark.parametrize("sent", [b"", b"PUT /api HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"], ids=["idle", "half sent"])
def test_at_the_connection_limit_the_longest_idle_is_closed_and_a_waiting_request_is_not(sent, monkeypatch):
    monkeypatch.setattr("megac.server.http_server._SPARE_CONNECTIONS", 3)
    with in_process(recorded_model(), max_queue=2, is_running=False) as client, ExitStack() as stack:
        answers = spy(client)
        waiting = stack.enter_context(closing(client.send("PUT", "/api", GOOD)))
        until(lambda: answers)
        stalled = []
        for _ in range(20):
            stalled.append(stack.enter_context(socket.create_connection(("127.0.0.1", client.port))))
            stalled[-1].sendall(sent)
        assert client.ask("GET", "/v1/models")[0] == 200
        # Of the 5 connections that may be open, one was the waiting request's and one the last request's.
        until(lambda: len(select.select(stalled, [], [], 0)[0]) >= 17)
        assert select.select(stalled, [], [], 0)[0] == stalled[:17]
        client.start()
        assert waiting.getresponse().status == 200


def test_a_request_that_fills_the_kv_cache_blocks_no_other():
    """Its client reads nothing, either."""
    with in_process(reciting(b"aba"), max_tokens=4001, is_running=False) as client:
        answers = spy(client)
        with closing(client.send(*ENDLESS[2])):
            until(lambda: answers)
            with closing(client.send("PUT", "/api", GOOD | {"prompts": ["a"]})) as short:
                until(lambda: len(answers) == 2)
                client.start()
                assert short.getresponse().status == 200 and not answers[0].ending


def test_the_tokens_of_a_request_are_limited():
    with in_process(recorded_model(), max_tokens=40) as client:
        for more in ({"prompts": ["The green", "The"]}, {"beam_width": 2}):
            status, reply = client.ask("PUT", "/api", GOOD | {"tokens_to_generate": 19} | more)
            assert (status, reply["message"]) == (400, "Too many tokens.  42 is greater than 40")
        assert len(client.api(prompts=["The green", "The"], tokens_to_generate=18)["text"]) == 2


def test_a_full_queue_gives_429_and_the_queued_requests_are_answered():
    with in_process(recorded_model(), max_queue=3, is_running=False) as client, ThreadPoolExecutor(3) as pool:
        answers = spy(client)
        waiting = [pool.submit(assert_works, client) for _ in range(3)]
        until(lambda: len(answers) == 3)
        with closing(client.send("PUT", "/api", GOOD)) as connection:
            response = connection.getresponse()
        client.start()
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        for each in waiting:
            each.result()
        assert_works(client)


@pytest.mark.parametrize("call", ENDLESS)
def test_a_client_that_disconnects_frees_its_cache_slot(call):
    """The cache has room for only one such request."""
    with in_process(reciting(b"aba"), max_tokens=4001, is_running=False) as client:
        answers = spy(client)
        with closing(client.send(*call)):
            until(lambda: answers)
        until(lambda: answers[0].is_aborted)
        client.start()
        assert client.api(prompts=["a"], tokens_to_generate=3, top_k=1)["text"] == ["abab"]
        assert answers[0].ending == "abort"


@pytest.mark.parametrize("call", ENDLESS)
def test_stopping_sends_an_error_to_the_waiting_clients(call):
    with in_process(reciting(b"aba"), is_running=False) as client:
        answers = spy(client)
        with closing(client.send(*call)) as connection:
            until(lambda: answers)
            client.engine.stop()
            client.start()
            response = connection.getresponse()
            assert response.status == (200 if "stream" in call[2] else 503) and b"has stopped" in response.read()


def test_shutdown_answers_the_requests_in_progress_and_leaves_no_thread_or_connection():
    before = set(threading.enumerate())
    with ExitStack() as stack:
        with in_process(reciting(b"aba"), max_queue=20, is_running=False) as client:
            answers = spy(client)
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", client.port), 60))
            waiting = [stack.enter_context(closing(client.send(*ENDLESS[n % 3]))) for n in range(20)]
            until(lambda: len(answers) == 20)
            client.engine.stop()
            client.start()
        assert all(b"has stopped" in connection.getresponse().read() for connection in waiting)
        assert idle.recv(1) == b""
    until(lambda: set(threading.enumerate()) <= before)


def test_a_server_that_cannot_start_stops_the_engine_and_raises(monkeypatch):
    def serve(*args, **settings):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("waitress.serve", serve)
    with pytest.raises(RuntimeError, match="new thread"), in_process(recorded_model(), is_running=False) as client:
        client.engine.run()


def test_diverged_weights_give_500():
    model = recorded_model()
    model.load_state_dict({name: value * np.nan for name, value in model.state_dict().items()})
    with in_process(model) as client:
        for call in (("PUT", "/api", GOOD), ("POST", "/v1/completions", {"prompt": "The"})):
            status, reply = client.ask(*call)
            assert status == 500 and "not finite" in reply["message"]
