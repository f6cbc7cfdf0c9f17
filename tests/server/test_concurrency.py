"""Sixteen concurrent clients, which also send bad requests and disconnect."""

import os
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.decoding import small_model
from support.ranks import needs_mpi
from support.serving import as_command, in_process

import megac
from megac.tokenizer import ByteTokenizer

CLIENTS = 16
BAD = [
    ("PUT", "/api", b'{"prompts": ["a'),
    ("PUT", "/api", b" " * 2**21),
    ("PUT", "/api", {"prompts": [""]}),
    ("PUT", "/api", {"prompts": ["x" * 300]}),
    ("POST", "/v1/completions", {"prompt": [999]}),
]
DISCONNECTING = [
    ("PUT", "/api", {"prompts": ["a", "b"], "tokens_to_generate": 200}),
    ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 200, "stream": True}),
]


def hybrid():
    model = small_model("hybrid", vocab_size=257)
    model.tokenizer = ByteTokenizer()
    return model


def good_calls():
    for seed in range(6):
        text, count = "A prompt of some length, café. "[: 1 + 6 * seed] * (1 + seed % 3), 4 + 3 * seed
        common = {"prompts": [text], "tokens_to_generate": count, "logprobs": True, "no_log": True}
        for more in (
            {"top_k": 1},
            {"prompts": [text, "b" + text], "top_p": 0.9, "random_seed": seed},
            {"beam_width": 3},
        ):
            yield "PUT", "/api", common | more
        yield "POST", "/v1/completions", {"prompt": text, "seed": seed, "n": 2, "logprobs": 2, "stop": "e"}


def answer(client, call):
    status, reply = client.ask(*call)
    assert status == 200, reply
    return reply | {"id": None, "created": None}


def run_clients(client, seconds, seed=0):
    """Log-probabilities are compared bit for bit. Returns how many calls there were of each kind."""
    alone = [(call, answer(client, call)) for call in good_calls()]
    deadline = time.monotonic() + seconds

    def run_client(number):
        rng, counts = np.random.default_rng([seed, number]), Counter()
        while time.monotonic() < deadline or counts["good"] < 2:
            counts[kind := str(rng.choice(["good", "bad", "disconnecting"], p=[0.6, 0.25, 0.15]))] += 1
            if kind == "good":
                call, expected = alone[rng.integers(len(alone))]
                assert answer(client, call) == expected
            elif kind == "bad":
                assert client.ask(*BAD[rng.integers(len(BAD))])[0] in (400, 413)
            else:
                with closing(client.send(*DISCONNECTING[rng.integers(len(DISCONNECTING))])):
                    time.sleep(rng.random() / 20)
        return counts

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(run_client, range(CLIENTS)), Counter())


def test_each_client_gets_the_answer_that_it_gets_alone():
    with in_process(hybrid(), max_body_bytes=2**20) as client:
        assert run_clients(client, 0).keys() == {"good", "bad", "disconnecting"}


def footprint(pid):
    """Resident megabytes, threads and open files, once the last connections have closed."""
    time.sleep(2)
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "Threads"))
    return resident / 1024, threads, len(os.listdir(f"/proc/{pid}/fd"))


@pytest.fixture
def saved(tmp_path):
    megac.checkpoint.save(tmp_path / "hybrid", 1, model := hybrid(), tokenizer=model.tokenizer)
    return tmp_path / "hybrid"


@pytest.mark.long
def test_memory_threads_and_open_files_do_not_grow_in_a_minute_of_load(tmp_path, saved, tally):
    with as_command(tmp_path, "--load", saved) as client:
        run_clients(client, 30, seed=1)
        before = footprint(client.process.pid)
        counts = run_clients(client, 60)
        after = footprint(client.process.pid)
    tally((counts, before, after))
    assert after[0] < 1.05 * before[0] and after[1:] == before[1:]


@needs_mpi
@pytest.mark.long
def test_two_ranks_serve_concurrent_clients(tmp_path, saved, tally):
    with as_command(tmp_path, "--load", saved, ranks=2) as client:
        tally(run_clients(client, 20))
