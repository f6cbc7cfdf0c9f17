"""Importing the checkpoint that Megatron wrote with TP 2 and PP 2. tests/parity has other layouts and models."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import assert_same_tensors, run, tensors_in
from support.jobs import DATA as CORPUS
from support.jobs import RUN, TOKENIZER, curve, recorded_weights, train, words

import megac
from megac.convert import torch_file
from megac.convert.architecture import ConfigReader
from megac.convert.megatron_args import config_from_args

DATA = Path(__file__).parents[1] / "data" / "megatron"


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(DATA / "tiny_llama_ckpt", tmp_path / "theirs")


def shard(source, ranks="01_001"):
    return source / "iter_0000060" / f"mp_rank_{ranks}" / "model_optim_rng.pt"


def edit_pickle(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, edit(data) if name.endswith("data.pkl") else data)


def assert_refused(source, message):
    with pytest.raises(SystemExit, match=f"megac: error: .*{message}"):
        run("import", source, source.parent / "ours")
    assert not (source.parent / "ours").exists()


@pytest.mark.parametrize("folder", ["", "iter_0000060"])
def test_the_shards_merge_to_the_recorded_weights(tmp_path, folder):
    run("import", DATA / "tiny_llama_ckpt" / folder, tmp_path, *TOKENIZER)
    assert_same_tensors(tensors_in(tmp_path), recorded_weights("tiny_llama.safetensors"))
    saved = megac.checkpoint.find(tmp_path)
    assert (saved.iteration, saved.has_optimizer) == (0, False)
    assert saved.config.vocab_size == saved.tokenizer().vocab_size < saved.config.softmax_vocab_size == 352


def test_fine_tuning_the_import_gives_megatrons_curve(tmp_path, monkeypatch):
    recorded = json.loads((DATA / "tiny_llama.json").read_text())
    run("import", DATA / "tiny_llama_ckpt", tmp_path / "ours")
    monkeypatch.chdir(DATA)
    alone = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --device cpu --data-cache-path"
    vocabulary = "--padded-vocab-size 352 --padded-vocab-in-softmax"
    _, history = train(alone, tmp_path, vocabulary, "--finetune --load", tmp_path / "ours", base=recorded["flags"])
    expected = [(step["lm_loss"], step["grad_norm"]) for step in recorded["train"]]
    np.testing.assert_allclose(curve(history, ("lm loss", "grad norm")), expected, rtol=1e-4)


def test_an_import_trains_under_its_own_settings_and_exports(tmp_path):
    run("import", DATA / "tiny_llama_ckpt", tmp_path / "ours", *TOKENIZER)
    saving = words("--use-checkpoint-args --load", tmp_path / "ours", "--save-interval 4 --save", tmp_path / "ours")
    model, history = train(saving, "--seq-length 32 --lr 1e-4 --device cpu", base=words(CORPUS, RUN))
    assert history[0]["iteration"] == 1 and history[0]["lm loss"] < 2.5  # random weights give 5.9
    run("export", tmp_path / "ours", tmp_path / "theirs")
    assert np.array_equal(tensors_in(tmp_path / "theirs")["lm_head.weight"], model.state_dict()["output_layer.weight"])


def test_a_corpus_is_tokenized_with_the_imported_tokenizer(tmp_path):
    corpus = words(
        "preprocess --append-eod --workers 1 --input", DATA / "corpus.jsonl", "--output-prefix", tmp_path / "c"
    )
    for name, flags in (("with", TOKENIZER), ("without", [])):
        run("import", DATA / "tiny_llama_ckpt", tmp_path / name, *flags)
    run(*corpus, "--tokenizer-from", tmp_path / "with")
    assert (tmp_path / "c_text_document.bin").read_bytes() == (DATA / "corpus_text_document.bin").read_bytes()
    for flags, message in (([], "holds no tokenizer"), (TOKENIZER, "exclude each other")):
        with pytest.raises(SystemExit, match=message):
            run(*corpus, "--tokenizer-from", tmp_path / "without", *flags)


def test_a_missing_truncated_or_changed_shard_is_named(source):
    data = shard(source).read_bytes()
    start = data.index(torch_file.load(shard(source))["model"]["language_model"]["output_layer"]["weight"].read().data)
    shard(source).write_bytes(data[:start] + bytes(4) + data[start + 4 :])
    assert_refused(source, "mp_rank_01_001.* is truncated or damaged, in")
    os.truncate(shard(source), len(data) - 100)
    assert_refused(source, "mp_rank_01_001.* is truncated")
    shard(source).unlink()
    assert_refused(source, "mp_rank_01_001.* is missing")


def test_a_missing_tensor_is_named(source):
    for ranks in ("00_001", "01_001"):
        edit_pickle(shard(source, ranks), lambda data: data.replace(b"0.input_norm.weight", b"0.other_norm.weight"))
    assert_refused(source, "lacks the tensor decoder.layers.1.input_layernorm.weight")


def test_an_unsupported_setting_is_named(source):
    edit_pickle(
        shard(source, "00_000"),
        lambda data: data.replace(b"num_classes", b"quick_geglu"),
    )
    assert_refused(source, "quick_geglu is 1000")


@pytest.mark.parametrize("file, name", [("__0_0.distcp", "torch_dcp"), ("mp_rank_00_model_states.pt", "DeepSpeed")])
def test_other_formats_are_refused_by_name(tmp_path, file, name):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / file).touch()
    assert_refused(tmp_path / "theirs", name)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_cannot_run_code(source, tmp_path, protocol):
    edit_pickle(shard(source), lambda _: pickle.dumps({"args": MakesFolder(tmp_path / "ran")}, protocol))
    assert_refused(source, r"asks for posix\.mkdir")
    assert not (tmp_path / "ran").exists()


def config_with(pattern=None, factor=None, **args):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "padded_vocab_size": 64}
    return config_from_args(
        ConfigReader(sizes | {"position_embedding_type": "rope"} | args, "args"), False, pattern, factor
    )


@pytest.mark.parametrize(
    "args, name, value",
    [
        ({"layernorm_zero_centered_gamma": True}, "apply_layernorm_1p", True),
        ({"layernorm_zero_centered_gamma": True, "apply_layernorm_1p": False}, "apply_layernorm_1p", True),
        ({"apply_layernorm_1p": True}, "apply_layernorm_1p", True),
        ({"layernorm_epsilon": 0.5}, "norm_epsilon", 0.5),
        ({"bias_gelu_fusion": False, "use_te_activation_func": True}, "activation", "gelu_tanh"),
        ({"window_size": (-1, 0)}, "window_size", None),
        ({"use_rope_scaling": True, "rope_scaling_factor": 8.0}, "rope_scaling_factor", 8),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0, "factor": 32}, "rope_scaling_factor", 32),
        ({"use_rope_scaling": True, "pattern": "*-"}, "rope_scaling_factor", None),
        ({"spec": ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"]}, "num_layers", 2),
        ({"position_embedding_type": "yarn", "yarn_beta_fast": 8.0}, "yarn_beta_fast", 8),
        ({"position_embedding_type": "yarn", "rotary_percent": 0.5}, "rotary_percent", 1),
        ({"position_embedding_type": "yarn", "pattern": "*-"}, "yarn_attention_factor", 1),
        ({"multi_latent_attention": True, "yarn_beta_fast": 8.0}, "yarn_beta_fast", 32),
        ({"multi_latent_attention": True, "rope_type": "rope"}, "has_yarn", False),
        ({"num_experts": 4, "moe_expert_capacity_factor": -1.0}, "moe_expert_capacity_factor", None),
    ],
)
def test_an_argument_that_changes_the_logits_is_honored(args, name, value):
    assert getattr(config_with(**args), name) == value


@pytest.mark.parametrize(
    "args",
    [
        {"spec": ["my_layers", "mamba_stack_spec"]},
        {"enable_mhc_connections": True},
        {"mtp_hsm": True},
        {"moe_mlp_glu_interleave_size": 32, "num_experts": 4},
        {"moe_router_load_balancing_type": "quantile_balancing", "num_experts": 4},
        {"hybrid_layer_pattern": "MG"},
        {"layernorm_epsilon": 0.5, "norm_epsilon": 0.25},
        {"rope_scaling_factor": 32.0, "use_rope_scaling": True},
        {"rotary_interleaved": True, "pattern": "*-"},
    ],
)
def test_an_argument_that_cannot_be_honored_is_named(args):
    with pytest.raises(megac.InputError, match=f"args: {next(iter(args))} "):
        config_with(**args)
