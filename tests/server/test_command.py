"""`megac serve` as a process: its flags, its log, its ranks and its shutdown."""

import json
import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
from support.checkpoints import run
from support.jobs import DATA, MEGATRON, TOKENIZER, words
from support.ranks import needs_mpi, on_ranks
from support.serving import as_command, until

import megac
from megac.commands.serve import _parser
from megac.generation.loading import model_from_flags

CASES = json.loads((MEGATRON / "api.json").read_text())
# The flags from a bug report in which Megatron's server failed with rotary positions.
REPORTED = """--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --num-layers 2 --hidden-size 1024
    --num-attention-heads 16 --max-position-embeddings 1024 --position-embedding-type rope --no-position-embedding
    --fp16 --micro-batch-size 1 --seq-length 1024 --use-mcore-models --micro-batch-size 2 --global-batch-size 8
    --lr 0.00015 --train-iters 50 --lr-decay-iters 320000 --lr-decay-style cosine --min-lr 1.0e-5 --weight-decay 1e-2
    --lr-warmup-fraction .01 --clip-grad 1.0 --seed 42"""


def test_a_training_jobs_flags_serve_random_weights(tmp_path):
    with as_command(tmp_path, REPORTED, TOKENIZER, DATA[:2]) as client:
        reply = client.api(prompts=["I am"], tokens_to_generate=10, random_seed=1)
        client.api(prompts=["unlogged"], tokens_to_generate=1, no_log=True)
        client.ask("PUT", "/api", {"prompts": "two\nlines \x1b[0m"})
    prompt = ["I", " ", "a", "m"]
    assert (
        reply["text"][0].startswith("I am") and reply["segments"][0][:4] == prompt and len(reply["segments"][0]) == 14
    )
    log = client.log.read_text()
    assert "the weights are random" in log and '"I am"' in log and "unlogged" not in log
    assert log.count("127.0.0.1 PUT '/api' 200") == 2 and r'"two\nlines \u001b[0m"' in log


@needs_mpi
@pytest.mark.parametrize(
    "ranks, layout",
    [(2, ""), *(pytest.param(n, "--pipeline-model-parallel-size 2", marks=pytest.mark.long) for n in (2, 4))],
)
def test_several_ranks_survive_idling_and_bad_requests(tmp_path, saved, ranks, layout):
    """The server is idle for longer than the collectives' timeout."""
    with as_command(tmp_path, "--load", saved, layout, "--distributed-timeout-minutes 0.1", ranks=ranks) as client:
        time.sleep(7)
        assert client.ask("PUT", "/api", b"{")[0] == 400
        client.send("PUT", "/api", {"prompts": ["The"] * 100, "tokens_to_generate": 30}).close()
        for case in CASES[::-1]:
            status, reply = client.ask("PUT", "/api", case["request"])
            assert status == 400 if isinstance(case["body"], str) else reply["text"] == case["body"]["text"]


def serve_until_signaled(saved):
    def signal_once_handled():
        until(lambda: callable(signal.getsignal(signal.SIGTERM)))
        os.kill(os.getpid(), signal.SIGTERM)

    if is_first := os.environ["RANK"] == "0":
        threading.Thread(target=signal_once_handled, daemon=True).start()
    run("serve", "--load", saved, "--port", 0, "--device", "cpu")
    if not is_first:
        signal.raise_signal(signal.SIGTERM)
    return "ended"


@needs_mpi
def test_a_rank_exits_cleanly_if_its_signal_comes_after_rank_0_has_stopped_it(saved):
    assert on_ranks(2, serve_until_signaled, saved) == ["ended"] * 2


def loaded(*flags):
    try:
        return model_from_flags(*_parser().parse_known_args(words("--device cpu", *flags)))
    finally:
        megac.mpu.destroy_model_parallel()


def test_megatrons_flags_load_a_checkpoint_and_must_agree_with_it(saved, capsys):
    flags = words(json.loads((MEGATRON / "tiny_gpt.json").read_text())["flags"], TOKENIZER, "--load", saved)
    model = loaded(flags, "--padded-vocab-in-softmax --top_p 0.9 --out-seq-length 1024")
    assert "--top_p, --out-seq-length\n" in capsys.readouterr().out
    np.testing.assert_equal(model.state_dict(), megac.load(saved).state_dict())
    with pytest.raises(megac.InputError, match=r"num_layers 2 \(not 3\)"):
        loaded(flags, "--num-layers 3")


def test_flags_give_a_tokenizer_to_a_checkpoint_without_one(tmp_path):
    run("import", MEGATRON / "tiny_llama_ckpt", tmp_path)
    model = loaded("--load", tmp_path, TOKENIZER, "--bf16")
    assert (model.tokenizer.vocab_size, model.config.softmax_vocab_size, model.config.params_dtype) == (
        330,
        352,
        megac.bfloat16,
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "--load must be given"),
        ("--load typo", "no checkpoint at typo"),
        ("--load '' --hidden-size 8", "no checkpoint at"),
        ("--load {} --num-layer 2", "--num-layer is not a flag"),
        ("--load {} --port 65536", "--port is 65536"),
        ("--load {} --host ''", "cannot listen on --host ''"),
        ("--load {} --tensor-model-parallel-size 2", "must be the number of ranks"),
    ],
)
def test_bad_flags_are_refused_by_name(saved, flags, message):
    with pytest.raises(SystemExit, match=f"megac: error: .*{message}"):
        run("serve", "--port", 0, "--device", "cpu", *words(flags.format(saved)))


def test_a_port_in_use_is_refused_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="already in use"):
        run("serve", "--load", "typo", "--port", taken.getsockname()[1])
