"""What lm-evaluation-harness asks of the server, and the harness itself."""

import json
import math
import os
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest
from support.decoding import full_pass, small_model
from support.serving import in_process, reciting, recorded_model, tokenizer_with_bos

import megac
from megac.evaluation import evaluate

SCORING = {"model": "any", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


def test_scoring_gives_an_entry_for_each_token_and_one_more_even_if_that_is_eos():
    model, prompts = reciting([*b"abc", 256]), [list(b"abc"), list(b"c"), list(b"axbc")]
    with in_process(model) as client:
        status, reply = client.ask("POST", "/v1/completions", SCORING | {"prompt": prompts})
    assert status == 200 and [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    model.tokenizer, greedy = None, []
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        (first, *found), (_, *tops) = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
        targets = [*prompt[1:], 256]
        expected = full_pass(model, prompt[:1], prompt[1:])[range(len(targets)), targets]
        assert first is None and found == pytest.approx(expected, abs=1e-5)
        greedy.append([logprob == max(top.values()) for logprob, top in zip(found, tops, strict=True)])
    assert greedy[:2] == [[True] * 3, [True]] and not greedy[2][0]


def tokens(client, prompt, **fields):
    status, reply = client.ask("POST", "/tokenize", {"prompt": prompt, **fields})
    assert status == 200 and reply["count"] == len(reply["tokens"])
    return reply["tokens"]


def test_the_tokenizer_routes_give_special_tokens_their_ids(server, tmp_path):
    tokenizer, end = server.engine.model.tokenizer, "<|endoftext|>"
    info = {"eos_token": end, "bos_token": end, "pad_token": None, "chat_template": None}
    assert server.ask("GET", "/tokenizer_info") == (200, info)
    assert tokens(server, end, add_special_tokens=False) == [tokenizer.eod]
    assert (ids := tokens(server, "The café")) == tokenizer.tokenize("The café")
    assert server.ask("POST", "/detokenize", {"tokens": ids}) == (200, {"prompt": "The café"})
    assert server.ask("POST", "/detokenize", {"tokens": [330]})[0] == 400

    model = small_model("llama", vocab_size=330)
    model.tokenizer = tokenizer_with_bos(tmp_path)
    with in_process(model) as client:
        info = client.ask("GET", "/tokenizer_info")[1]
        assert [tokens(client, info[f"{name}_token"], add_special_tokens=False) for name in ("bos", "eos")] == [
            [1],
            [2],
        ]
        assert tokens(client, "the") == [1, *tokens(client, "the", add_special_tokens=False)]


def test_health_is_ok_until_the_engine_stops():
    with in_process(recorded_model()) as client:
        assert client.ask("GET", "/health") == (200, {"status": "ok"})
        client.engine.stop()
        assert client.ask("GET", "/health")[0] == 503


RECORDS = [
    {"start": "The green", "endings": ["the lantern", "otter", "mends a café"], "text": "The tall heron. " * 12},
    {"start": "The small heron", "endings": ["heron", "counts the", "The"], "text": "A naïve otter 🙂 mends it."},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_text": "start", "doc_to_choice": "endings", "doc_to_target": 0}
    | {"metric_list": [{"metric": "acc"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
    "writing": {"output_type": "generate_until", "doc_to_text": "start", "doc_to_target": "start"}
    | {"generation_kwargs": {"until": ["."], "max_gen_toks": 10}, "metric_list": [{"metric": "exact_match"}]},
}


def run_harness(port, folder):
    """Returns the results by task, and each task's responses by record."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("lm_eval", path=search)):
        pytest.skip("the harness comes with the dependency group lm-eval")
    (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "records.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    model = f"base_url=http://127.0.0.1:{port}/v1/completions,model=tiny,max_length=32"
    command = [program, "--model", "local-completions", "--model_args", model, "--batch_size", "2", "--log_samples"]
    command += ["--tasks", ",".join(f"{name}.yaml" for name in TASKS), "--output_path", "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder), "no_proxy": "127.0.0.1"}
    ended = subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    samples = {name: next(folder.glob(f"out/*/samples_{name}_*")).read_text().splitlines() for name in TASKS}
    responses = {name: [json.loads(line)["filtered_resps"] for line in lines] for name, lines in samples.items()}
    return json.loads(next(folder.glob("out/*/results_*")).read_text())["results"], responses


@pytest.mark.long
def test_the_harness_gets_the_scores_that_the_model_gives_directly(tmp_path):
    model = recorded_model()
    with in_process(model) as client:
        results, responses = run_harness(client.port, tmp_path)
    tokenizer, hits = model.tokenizer, []
    score = evaluate(model, [record["text"] for record in RECORDS], seq_length=30)
    assert results["rolling"]["bits_per_byte,none"] == pytest.approx(score.bits_per_byte, rel=1e-6)
    assert math.isfinite(score.nll) and score.tokens > 60
    model.tokenizer = None
    for record, choices, (written,) in zip(RECORDS, responses["choice"], responses["writing"], strict=True):
        start, sums = tokenizer.tokenize(record["start"]), []
        for ending, (found, is_greedy) in zip(record["endings"], choices, strict=True):
            ids = tokenizer.tokenize(f"{record['start']} {ending}")[len(start) :]
            logprobs = full_pass(model, start, ids)[:-1]
            sums.append(logprobs[range(len(ids)), ids].sum())
            assert float(found) == pytest.approx(sums[-1], abs=1e-4)
            assert str(is_greedy) == str(logprobs.argmax(1).tolist() == ids)
        hits.append(np.argmax(sums) == 0)
        (ids,) = megac.generate(model, [start], 10)
        assert written == tokenizer.detokenize(ids[len(start) :]).partition(".")[0]
    assert results["choice"]["acc,none"] == np.mean(hits)
