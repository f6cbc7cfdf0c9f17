"""megac eval and megac.evaluation, against a full pass for each token."""

import gzip
import json
import math

import numpy as np
import pytest
from support.checkpoints import run
from support.decoding import small_model
from support.ranks import needs_mpi, on_ranks
from support.serving import recorded_model, tokenizer_with_bos

import megac
from megac import InputError, mpu
from megac.evaluation import documents, evaluate, evaluate_files, perplexity
from megac.tokenizer import ByteTokenizer

TEXTS = ["The café's owner counted 🙂 beans,\none by one.", "a", "", "Then home."]
EXPERTS = {"num_experts": 4, "moe_router_topk": 2, "moe_expert_capacity_factor": 0.5}


def byte_model(family="hybrid", **settings):
    model = small_model(family, vocab_size=257, **settings)
    model.tokenizer = ByteTokenizer()
    return model


def reference_nll(model, ids, length, stride):
    """Token i is in the first window that ends at or after it, and sees that window's tokens before it."""
    ends, total = [*range(length, len(ids) - 1, stride), len(ids) - 1], 0.0
    for i in range(1, len(ids)):
        first = max(next(end for end in ends if end >= i) - length, 0)
        with megac.no_grad():
            logits = model.eval()([ids[first:i]]).numpy()[0, -1].astype(np.float64)
        total += np.logaddexp.reduce(logits) - logits[ids[i]]
    return total


@pytest.mark.parametrize(
    "family, length, stride", [("gpt", 16, 16), ("llama", 16, 5), ("window", 7, 1), ("mamba", 1, 1), ("hybrid", 24, 24)]
)
def test_every_token_is_scored_once_with_its_windows_context(family, length, stride, monkeypatch):
    monkeypatch.setattr(perplexity, "_MICRO_BATCH_TOKENS", 40)
    monkeypatch.setattr("megac.tokenizer.base.CHUNK_LENGTH", 9)
    model = byte_model(family)
    score = evaluate(model, iter(TEXTS), seq_length=length, stride=stride)
    assert model.training and all(module.training for module in model.modules())
    size = len("".join(TEXTS).encode())
    assert (score.documents, score.tokens, score.bytes) == (3, size, size)
    expected = sum(reference_nll(model, [256, *text.encode()], length, stride) for text in TEXTS)
    assert score.nll == pytest.approx(expected, rel=1e-6)
    assert score.perplexity == pytest.approx(math.exp(expected / size), rel=1e-5)
    assert score.bits_per_byte == pytest.approx(expected / size / math.log(2), rel=1e-6)


def test_experts_drop_no_token():
    limited, unlimited = (byte_model("llama", **EXPERTS | {"moe_expert_capacity_factor": x}) for x in (0.5, None))
    assert evaluate(limited, TEXTS) == evaluate(unlimited, TEXTS)


def test_cuda_gives_the_cpus_score(cuda):
    found = evaluate(byte_model(), TEXTS, seq_length=16)
    megac.set_device("cpu")
    assert found.nll == pytest.approx(evaluate(byte_model(), TEXTS, seq_length=16).nll, rel=1e-5)


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(perplexity, "_MICRO_BATCH_TOKENS", 64)
    model, peaks = byte_model("llama"), []
    for size in (200, 200, 2000):
        megac.reset_peak_memory()
        evaluate(model, ["x" * size], seq_length=32)
        peaks.append(megac.memory_stats()["max_allocated"])
    assert peaks[2] == peaks[1]


@pytest.fixture
def scored(tmp_path, capsys, monkeypatch):
    """Runs the command in a folder with texts.jsonl."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))

    def command(*flags):
        capsys.readouterr()
        run("eval", "--load", "model", "--device=cpu", *flags)
        return json.loads(capsys.readouterr().out)

    return command


@pytest.mark.parametrize("has_bos", [False, True])
def test_a_corpus_scores_the_same_as_text_and_as_token_files(has_bos, tmp_path, scored, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK_TOKENS", 3)  # so that chunks end inside characters
    model = recorded_model()
    model.tokenizer = tokenizer = tokenizer_with_bos(tmp_path) if has_bos else model.tokenizer
    megac.checkpoint.save("model", 1, model, tokenizer=tokenizer)
    for flags in ([], ["--append-eod"]):
        run("preprocess", "--input=texts.jsonl", "--tokenizer-from=model", "--output-prefix=p", "--overwrite", *flags)
        found = scored("--input=texts.jsonl", *flags)
        assert found == scored("--input=p_text_document") == scored("--input=p_text_document.bin", *flags)
        ids = [[tokenizer.eod] * (not has_bos) + tokenizer.tokenize(text) for text in TEXTS if text]
        ids = [each + [tokenizer.eod] * len(flags) for each in ids]
        assert (found["tokens"], found["bytes"]) == (sum(map(len, ids)) - 3, len("".join(TEXTS).encode()))
        assert found["nll"] == pytest.approx(sum(reference_nll(model, each, 32, 32) for each in ids), rel=1e-6)


def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, scored):
    model = byte_model()
    megac.checkpoint.save("model", 1, model, tokenizer=model.tokenizer)
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    (tmp_path / "b.TXT.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfone\r\ntwo\r\n"))
    assert scored("--input=a.txt") == scored("--input=b.TXT.gz")
    assert evaluate_files(model, tmp_path / "a.txt") == evaluate(model, ["one\ntwo\n"])
    assert scored("--input=a.txt", "--input-format=lines")["nll"] == evaluate(model, ["one", "two"]).nll
    assert scored("--input", "a.txt", "*.gz")["documents"] == 2


def test_rope_without_a_limit_is_read_as_far_as_it_was_trained(scored):
    model = byte_model("llama", max_position_embeddings=None)
    megac.checkpoint.save("model", 1, model, None, {"seq_length": 12}, model.tokenizer)
    assert scored("--input=texts.jsonl")["nll"] == evaluate(model, TEXTS, seq_length=12).nll
    with pytest.raises(InputError, match="--seq-length must say"):
        evaluate(model, TEXTS)


def test_ids_without_a_tokenizer_need_a_start_token_and_have_no_bytes():
    model = small_model("llama")
    with pytest.raises(InputError, match="--start-token must give"):
        evaluate(model, [[1, 2]])
    score = evaluate(model, [[1, 2], np.array([3]), []], start_token=7)
    assert (score.tokens, score.bytes, score.bits_per_byte) == (3, None, None)
    assert score.nll == pytest.approx(sum(reference_nll(model, ids, 9, 9) for ids in ([7, 1, 2], [7, 3])), rel=1e-6)


@pytest.mark.parametrize(
    "given, settings, message",
    [
        ("text", {}, "expected a list of texts"),
        ([1, 2], {}, "document 0 is 1, expected a text or a list of token ids"),
        (["a", [257]], {}, "document 1: token id 257 is outside"),
        (["\ud800"], {}, "document 0: .*surrogates"),
        ([""], {}, "nothing to evaluate"),
        (["a"], {"seq_length": 257}, "--seq-length is 257, expected 1 to the model's 256"),
        (["a"], {"seq_length": 8, "stride": 9}, "--stride is 9"),
        (["a"], {"start_token": 257}, "--start-token is 257"),
    ],
)
def test_bad_input_is_named(given, settings, message):
    with pytest.raises(InputError, match=message):
        evaluate(byte_model("gpt"), given, **settings)


def test_glm_diverged_weights_and_bad_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="a GLM model fills blanks"):
        evaluate(small_model("glm"), [[1]])
    model = byte_model("gpt")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    for name, message in {"bad.jsonl": "line 2: there is no key 'text'", "none": "matches no file"}.items():
        with pytest.raises(InputError, match=message):
            evaluate_files(model, tmp_path / name)
    model.load_state_dict({name: value * np.nan for name, value in model.state_dict().items()})
    with pytest.raises(InputError, match="not finite"):
        evaluate(model, ["a"])


def scores_on_layouts(folder, layouts):
    """Three micro-batches, so that some data-parallel rank has none."""
    perplexity._MICRO_BATCH_TOKENS, scores = 24, []
    megac.set_device("cpu")
    for tensor, stages in layouts:
        mpu.initialize_model_parallel(tensor, stages)
        scores.append(evaluate(megac.load(folder), TEXTS, seq_length=24))
        mpu.destroy_model_parallel()
    return scores


@needs_mpi
def test_every_layout_gives_the_score_of_one_process(tmp_path):
    model = byte_model()
    megac.checkpoint.save(tmp_path, 1, model, tokenizer=model.tokenizer)
    expected = evaluate(model, TEXTS, seq_length=24)
    first, second = on_ranks(2, scores_on_layouts, tmp_path, [(1, 1), (2, 1), (1, 2)])
    assert first == second
    for score in first:
        assert (score.tokens, score.bytes, score.documents) == (expected.tokens, expected.bytes, 3)
        assert score.nll == pytest.approx(expected.nll, rel=1e-6)
