"""What lm-evaluation-harness asks of the server, and the harness itself."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.decoding import full_pass, small_model
from support.serving import in_process, reciting, recorded_model, tokenizer_with_bos

import megac
from megac.evaluation import evaluate
from megac.generation import Conversation
from megac.tokenizer import ByteTokenizer, read_chat_template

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


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def run_harness(arguments, folder):
    """Returns the results by task, and each task's logged samples."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("lm_eval", path=search)):
        pytest.skip("the harness comes with the dependency group lm-eval")
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [program, *arguments, "--log_samples", "--output_path", out]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder), "no_proxy": "*"}
    ended = subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    results = json.loads(next(out.glob("*/results_*")).read_text())["results"]
    lines = {name: next(out.glob(f"*/samples_{name}_*")).read_text().removesuffix("\n").split("\n") for name in results}
    return results, {name: list(map(json.loads, each)) for name, each in lines.items()}


def run_own_tasks(port, folder):
    """Returns the results by task, and each task's responses by record."""
    write_records(folder / "records.jsonl", RECORDS)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "records.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    model = f"base_url=http://127.0.0.1:{port}/v1/completions,model=tiny,max_length=32"
    arguments = ["--model", "local-completions", "--model_args", model, "--batch_size", "2"]
    results, samples = run_harness([*arguments, "--tasks", ",".join(f"{name}.yaml" for name in TASKS)], folder)
    return results, {name: [sample["filtered_resps"] for sample in each] for name, each in samples.items()}


@pytest.mark.long
def test_the_harness_gets_the_scores_that_the_model_gives_directly(tmp_path):
    model = recorded_model()
    with in_process(model) as client:
        results, responses = run_own_tasks(client.port, tmp_path)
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


def write_stand_ins(folder):
    """The `datasets` library takes a folder with a dataset's name before the hub's dataset."""
    endings = ["pours the tea.", "eats the kettle.", "flies to the moon.", "folds the water."]
    story = {"activity_label": "Making tea", "ctx_a": "A man boils water.", "ctx_b": "he", "endings": endings}
    sums = [{"question": f"What is {n} + 2?", "answer": f"#### {n + 2}"} for n in range(6)]
    for name, records in {
        "Rowan/hellaswag/train": [story | {"label": "0"}],
        "Rowan/hellaswag/validation": [story | {"label": "0"}, story | {"ctx_b": "then a woman", "label": "0"}],
        "EleutherAI/lambada_openai/test": [{"text": "One, two, three, four"}, {"text": "They met in the café"}],
        "openai/gsm8k/train": sums[:5],
        "openai/gsm8k/test": sums[5:],
    }.items():
        write_records(folder / f"{name}.jsonl", records)
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": splits}]})
    (folder / "openai/gsm8k/README.md").write_text(f"---\n{card}\n---\n")


@pytest.mark.long
def test_the_manuals_commands_run_the_harnesss_own_tasks(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "evaluation.md").read_text().replace("\\\n", "")
    model, tokenizer = small_model("llama", vocab_size=257, max_position_embeddings=2048), ByteTokenizer()
    tokenizer.set_chat_template(read_chat_template("basic"))
    model.tokenizer, samples = tokenizer, {}
    write_stand_ins(tmp_path)
    with in_process(model) as client:
        for arguments in re.findall(r"^lm_eval (.*)", page.replace(":5000/", f":{client.port}/"), re.MULTILINE):
            samples |= run_harness(shlex.split(arguments), tmp_path)[1]
    assert set(samples) == {"hellaswag", "lambada_openai", "gsm8k"}

    conversation = Conversation(model, tokens_to_generate=256)
    *conversation.messages, question = json.loads(samples["gsm8k"][0]["arguments"]["gen_args_0"]["arg_0"][0])
    assert samples["gsm8k"][0]["resps"] == [[conversation.ask(question["content"])]]
    model.tokenizer = None
    for sample in (*samples["hellaswag"], *samples["lambada_openai"]):
        for request, (found, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
            context, ids = (tokenizer.tokenize(request[key]) for key in ("arg_0", "arg_1"))
            expected = full_pass(model, context, ids)[range(len(ids)), ids].sum()
            assert float(found) == pytest.approx(expected, abs=1e-4)
