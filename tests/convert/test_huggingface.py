"""Import and export, against folders and logits that transformers wrote. tests/parity has every architecture."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import assert_same_tensors, edit_json, run, tensors_in
from support.faults import at_operation, before_each_file_operation, full_disk
from support.models import tiny_gpt

import megac
from megac.convert import weights

DATA = Path(__file__).parents[1] / "data"
LLAMA = {"normalization": "RMSNorm", "gate": "first", "position_embedding_type": "rope", "add_bias_linear": False}
UP = "model.layers.1.mlp.up_proj.weight"
BPE = ("vocab.json", "merges.txt")


@pytest.fixture
def llama(tmp_path):
    return shutil.copytree(DATA / "huggingface" / "llama", tmp_path / "llama")


def assert_imports(source, destination):
    run("import", source, destination)
    logits = megac.load(destination, dtype=megac.float32)([range(0, 60, 5)]).numpy()
    np.testing.assert_allclose(logits, np.load(source / "logits.npy"), rtol=0, atol=1e-4)


def assert_refused(command, source, message):
    destination = source.parent / "refused"
    with pytest.raises(SystemExit, match=f"megac: error: .*{message}"):
        run(command, source, destination)
    assert not destination.exists()


def rewrite(folder, changes):
    tensors = tensors_in(folder) | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mamba2", "nemotron_h", "mixtral", "deepseek_v3"])
def test_an_import_gives_the_recorded_logits_and_exports_unchanged(tmp_path, monkeypatch, model_type):
    """The Llama has GQA, and its own RoPE base and epsilon."""
    monkeypatch.setattr(weights, "SHARD_BYTES", 9000)
    source = DATA / "huggingface" / model_type
    assert_imports(source, tmp_path / "ours")
    run("export", tmp_path / "ours", tmp_path / "back")
    assert (tmp_path / "back" / "model.safetensors.index.json").exists()
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(source))
    shutil.copy(source / "logits.npy", tmp_path / "back")
    assert_imports(tmp_path / "back", tmp_path / "again")


def test_older_spellings_and_a_hand_edited_config_import(llama, tmp_path):
    edit_json(llama / "config.json", rope_parameters=None, rope_theta=300, rope_scaling=None, head_dim=None)
    text = json.dumps(json.loads((llama / "config.json").read_text()), indent=1)
    (llama / "config.json").write_text(f"\ufeff\n{text}\n\n", newline="\r\n")
    rewrite(llama, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)})
    assert_imports(llama, tmp_path / "ours")


def test_a_tied_output_layer_may_be_stored_but_must_be_the_embedding(tmp_path):
    gpt2 = shutil.copytree(DATA / "huggingface" / "gpt2", tmp_path / "gpt2")
    table = tensors_in(gpt2)["transformer.wte.weight"]
    rewrite(gpt2, {"lm_head.weight": table})
    assert_imports(gpt2, tmp_path / "ours")
    rewrite(gpt2, {"lm_head.weight": -table})
    assert_refused("import", gpt2, "lm_head.weight differs")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters lacks factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type is 'dynamic'"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config is not supported"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "'full_attention' has settings of its own"),
        ({"sliding_window": 4}, "sliding_window is 4"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types has 'sliding_attention'"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen2", "use_sliding_window": True, "layer_types": []}, "layer_types has 0 entries"),
        ({"num_key_value_heads": 4}, r"k_proj.weight is bfloat16 \[16, 32\].*\[32, 32\]"),
        ({"hidden_size": "32"}, "hidden_size is '32' \\(Expected `int`"),
        ({"vocab_size": 10**30}, "vocab_size is 1000.*limit is 2147483647"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps is 1000.*finite"),
        ({"num_hidden_layers": 1000}, "only 21 tensors"),
    ],
)
def test_a_setting_is_refused_by_name(llama, change, message):
    edit_json(llama / "config.json", **change)
    assert_refused("import", llama, message)


@pytest.mark.parametrize(
    "change, message",
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({"model.layers.0.router.weight": np.ones(2, "f")}, "unknown tensor model.layers.0.router.weight"),
        ({UP: np.ones((40, 32), np.int8)}, f"{UP} is of type I8"),
        ({"norm.weight": np.ones(32, "f")}, "model.norm.weight under two names"),
    ],
)
def test_a_tensor_is_refused_by_name(llama, change, message):
    rewrite(llama, change)
    assert_refused("import", llama, message)


def test_truncated_missing_and_foreign_files_are_refused(llama):
    os.truncate(path := llama / "model.safetensors", path.stat().st_size - 1)
    assert_refused("import", llama, "model.safetensors is truncated")
    path.rename(llama / "pytorch_model.bin")
    assert_refused("import", llama, "pytorch_model.bin is not supported")
    for file, message in (("../model.safetensors", "not a plain file name"), ("part.safetensors", "is missing")):
        (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: file}}))
        assert_refused("import", llama, message)
    assert_refused("import", llama / "typo", "no such folder")
    assert_refused("import", llama / "config.json", "is a file")


@pytest.mark.parametrize(
    "settings, message",
    [
        (LLAMA | {"rotary_percent": 0.5, "add_bias_linear": True}, r"llama, has rotary_percent 1.0 \(not 0.5\)"),
        (LLAMA | {"normalization": "LayerNorm"}, "normalization RMSNorm"),
        ({"num_query_groups": 2}, r"nearest, gpt2, has num_query_groups 4 \(not 2\)"),
        ({"deepnorm_alpha": 2.0}, "deepnorm_alpha"),
    ],
)
def test_a_model_with_no_equivalent_architecture_is_refused(tmp_path, settings, message):
    megac.checkpoint.save(tmp_path / "ours", 0, tiny_gpt(**settings))
    assert_refused("export", tmp_path / "ours", message)


def test_a_folder_in_use_is_left_alone(llama, tmp_path):
    run("import", llama, tmp_path / "ours")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for words in (("import", llama, tmp_path / "ours"), ("export", tmp_path / "ours", llama)):
        with pytest.raises(SystemExit, match="not an empty folder"):
            run(*words)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_second_run_into_one_folder_is_refused(llama, tmp_path):
    with weights.output_folder(tmp_path / "ours", "last") as staging:
        (staging / "last").write_text("kept")
        second = subprocess.run(
            [sys.executable, "-m", "megac", "import", llama, tmp_path / "ours"], capture_output=True
        )
    assert b"another job is saving" in second.stderr
    assert os.listdir(tmp_path / "ours") == ["last"]


@pytest.mark.parametrize("command, number", [("import", 20), ("export", 20), ("export", 28)])
def test_a_full_disk_leaves_nothing(llama, tmp_path, command, number):
    run("import", llama, tmp_path / "ours")
    with before_each_file_operation(at_operation(number, full_disk)):
        assert_refused(command, llama if command == "import" else tmp_path / "ours", "No space")


def test_the_tokenizer_is_imported_and_exported_with_the_weights(llama, tmp_path):
    for name in BPE:
        shutil.copy(DATA / "megatron" / name, llama)
    assert_refused("import", llama, r"the tokenizer has \d+ ids, but the embedding only 61 rows")
    edit_json(llama / "config.json", vocab_size=400)
    rewrite(llama, {name: np.ones((400, 32), "f") for name in ("lm_head.weight", "model.embed_tokens.weight")})
    run("import", llama, tmp_path / "ours")
    run("export", tmp_path / "ours", tmp_path / "back")
    (tmp_path / "back" / "chat_template.jinja").write_text("{{ messages }}")
    run("import", tmp_path / "back", tmp_path / "again")
    run("export", tmp_path / "again", tmp_path / "last")
    assert (tmp_path / "last" / "chat_template.jinja").read_text() == "{{ messages }}"
    first, last = (megac.checkpoint.find(tmp_path / name) for name in ("ours", "again"))
    assert last.tokenizer().tokenize("A café.") == first.tokenizer().tokenize("A café.")
    assert last.tokenizer().eod == first.tokenizer().eod
    assert (last.config.vocab_size, last.config.softmax_vocab_size) == (first.tokenizer().vocab_size, 400)
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(llama))


def test_saving_and_converting_hold_a_few_tensors_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(megac.core.textfiles, "MAX_CHARACTERS", 10**5)  # a read reserves that much
    model = tiny_gpt(num_layers=12, hidden_size=128, **LLAMA)
    size = sum(value.nbytes for value in model.state_dict().values())
    run("import", DATA / "huggingface" / "gpt2", tmp_path / "imports the modules")
    tracemalloc.start()
    try:
        megac.checkpoint.save(tmp_path / "ours", 1, model)
        run("export", tmp_path / "ours", tmp_path / "theirs")
        run("import", tmp_path / "theirs", tmp_path / "again")
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
