"""Servers on a free port of loopback, as a command or in this process, and a plain client."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import sentencepiece
from support.jobs import MEGATRON, recorded_weights, words
from support.models import tiny_gpt
from support.ranks import launch_command

from megac.generation.async_engine import AsyncEngine
from megac.server.handler import RequestHandler
from megac.tokenizer import ByteTokenizer
from megac.tokenizer.huggingface import GPT2BPETokenizer
from megac.tokenizer.sentencepiece import Llama2Tokenizer

TIMEOUT_SECONDS = 120


def recorded_model():
    """The GPT with which Megatron's server gave the responses in api.json."""
    tokenizer = GPT2BPETokenizer(MEGATRON / "vocab.json", MEGATRON / "merges.txt")
    padding = {"padded_vocab_size": 336, "padded_vocab_in_softmax": True}
    model = tiny_gpt(vocab_size=tokenizer.vocab_size, max_position_embeddings=32, **padding)
    model.load_state_dict(recorded_weights("tiny_gpt.safetensors"))
    model.tokenizer = tokenizer
    return model


def tokenizer_with_bos(folder):
    """It has 330 tokens, and drops the space at the start of a text."""
    options = {"vocab_size": 330, "model_type": "bpe", "byte_fallback": True, "num_threads": 1, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(input=MEGATRON / "corpus.jsonl", model_prefix=folder / "m", **options)
    return Llama2Tokenizer(folder / "m.model")


def reciting(tokens):
    """A byte-level model that predicts the next of these tokens after each, and 0 after any other token."""
    shape = {"num_layers": 1, "hidden_size": 264, "vocab_size": 257, "max_position_embeddings": 4096}
    plain = {"normalization": "RMSNorm", "position_embedding_type": "rope", "untie_embeddings_and_output_weights": True}
    model = tiny_gpt(**shape, **plain, ffn_hidden_size=8, kv_channels=2)
    weights = {name: np.zeros_like(value) for name, value in model.state_dict().items()}
    weights["embedding.word_embeddings.weight"][:] = np.eye(257, 264)
    weights["decoder.final_layernorm.weight"][:] = 1
    weights["output_layer.weight"][list(tokens[1:]), list(tokens[:-1])] = 2
    model.load_state_dict(weights)
    model.tokenizer = ByteTokenizer()
    return model


def _no_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Client(SimpleNamespace):
    def send(self, method, path, body=None, **headers):
        """Sends a request and returns the connection, without reading the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers)
        return connection

    def ask(self, method, path, body=None, **headers):
        """Returns the status code and the response's body, which must be UTF-8 and JSON."""
        with closing(self.send(method, path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read().decode(), parse_constant=_no_constant)

    def api(self, **fields):
        status, reply = self.ask("PUT", "/api", fields)
        assert status == 200, reply
        return reply

    def openai(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


def until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def in_process(model, max_tokens=12000, max_queue=128, max_body_bytes=2**16, is_running=True):
    """With `is_running=False`, requests wait until `client.start()` starts the engine."""
    from megac.server.http_server import serve_in_background  # a GPU machine may lack the [serve] extra

    engine = AsyncEngine(model, 16, max_tokens, max_queue)
    thread, handler = threading.Thread(target=engine.run), RequestHandler(engine, "tiny")
    with socket.create_server(("127.0.0.1", 0)) as listener, serve_in_background(listener, handler, max_body_bytes):
        try:
            is_running and thread.start()
            yield Client(port=listener.getsockname()[1], engine=engine, start=thread.start)
        finally:
            engine.stop()
            thread.ident and thread.join()


@contextmanager
def as_command(folder, *flags, ranks=1):
    """Runs `megac serve`, which must exit with status 0 on SIGTERM. `client.log` is the file with its output."""
    start = [sys.executable] if ranks == 1 else launch_command(ranks)
    with (log := folder / "server.log").open("w") as file:
        command = [*start, "-m", "megac", "serve", "--port", "0", "--device", "cpu", *words(*flags)]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        until(lambda: process.poll() is not None or "serving on" in log.read_text())
        address = re.search(r"serving on http://127\.0\.0\.1:(\d+)", log.read_text())
        assert address, log.read_text()
        yield Client(port=int(address[1]), process=process, log=log)
    finally:
        process.terminate()
        try:
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in log.read_text(), log.read_text()
