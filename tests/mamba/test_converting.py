"""Import of the two Mamba architectures' config keys, and which hybrids can be exported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import edit_json, run, tensors_in
from support.mixers import hybrid

import megac

RECORDED = Path(__file__).parents[1] / "data" / "huggingface"


def copy_of(architecture, folder, **changes):
    source = shutil.copytree(RECORDED / architecture, folder / architecture)
    edit_json(source / "config.json", **changes)
    return source


def test_nemotrons_older_key_names_import(tmp_path, capsys):
    older = {"layers_block_type": None, "hybrid_override_pattern": "M*-M", "mamba_n_groups": 2, "n_groups": 8}
    source = copy_of("nemotron_h", tmp_path, **older, tie_word_embeddings=True, time_step_limit=[0, float("inf")])
    tensors = {name.replace("backbone.", "model."): value for name, value in tensors_in(source).items()}
    save_file(tensors | {"mtp.0.weight": np.ones(2, "f")}, source / "model.safetensors")
    run("import", source, tmp_path / "ours")
    assert "tensors named mtp.* are dropped" in capsys.readouterr().out
    logits = megac.load(tmp_path / "ours", dtype=megac.float32)([range(0, 60, 5)]).numpy()
    np.testing.assert_allclose(logits, np.load(source / "logits.npy"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "change", "message"),
    [
        ("mamba2", {"use_bias": True}, "use_bias is True"),
        ("mamba2", {"expand": 3}, "num_heads x head_dim is 64"),
        ("mamba2", {"time_step_limit": [0.1]}, "time_step_limit: Expected `array` of length 2"),
        ("mamba2", {"time_step_limit": [0, 10**400]}, "time_step_limit: Number out of range"),
        ("mamba2", {"n_groups": 3}, "8 Mamba heads do not divide"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe"]}, "lacks the tensor backbone.layers.1.mixer.experts"),
        ("nemotron_h", {"layers_block_type": ["conv"]}, "layers_block_type has 'conv'"),
        ("nemotron_h", {"mamba_conv_bias": False}, "use_conv_bias is False"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, architecture, change, message):
    with pytest.raises(SystemExit, match=message):
        run("import", copy_of(architecture, tmp_path, **change), tmp_path / "ours")


@pytest.mark.parametrize(
    ("architecture", "groups", "message"), [("gpt2", 1, "no Mamba layer"), ("mamba2", 5, "64 channels do not divide")]
)
def test_norm_groups_that_do_not_fit_the_model_are_refused(tmp_path, architecture, groups, message):
    with pytest.raises(SystemExit, match=message):
        run("import", RECORDED / architecture, tmp_path / "ours", "--mamba-norm-groups", groups)
    assert not (tmp_path / "ours").exists()


def exported(folder, pattern, **settings):
    megac.checkpoint.save(folder / "ours", 0, hybrid(pattern, **{"add_bias_linear": False, "size": 8} | settings))
    run("export", folder / "ours", folder / "theirs")
    return json.loads((folder / "theirs" / "config.json").read_text())


@pytest.mark.parametrize(
    ("pattern", "settings", "model_type"),
    [
        ("MM", {}, "mamba2"),
        ("MM", {"add_bias_linear": True, "position_embedding_type": "rope"}, "mamba2"),
        ("MM", {"size": 6}, "nemotron_h"),
        ("M*|M-", {}, "nemotron_h"),
    ],
)
def test_an_export_takes_an_architecture_that_fits(tmp_path, pattern, settings, model_type):
    assert exported(tmp_path, pattern, **settings)["model_type"] == model_type


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position_embedding_type": "rope"}, r"position_embedding_type none \(not rope\)"),
        ({"gate": "first"}, "gate None"),
        ({"normalization": "LayerNorm"}, "normalization RMSNorm"),
        ({"add_qkv_bias": True}, "add_qkv_bias False"),
        ({"mamba_norm_groups": 1}, r"mamba_norm_groups 2 \(not 1\)"),
        ({"norm_epsilon": 1e-6}, r"mamba_norm_epsilon 1e-06 \(not 1e-05\)"),
    ],
)
def test_a_hybrid_with_no_equivalent_architecture_is_refused(tmp_path, settings, message):
    with pytest.raises(SystemExit, match=f"the nearest, nemotron_h, has .*{message}"):
        exported(tmp_path, "M*M-", **settings)
