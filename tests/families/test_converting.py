"""Gemma 2, Phi-3, OLMo 2, GPT-NeoX and SmolLM3, out and in again. tests/parity compares them with transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import assert_same_tensors, edit_json, run, tensors_in
from support.families import GATED, PHI3, VARIANTS
from support.models import tiny_gpt

import megac

TOKENS = np.arange(18).reshape(2, 9)
MODELS = {name: each for name, each in VARIANTS.items() if each is not GATED} | {"phi3": PHI3 | {"window_size": 3}}
MODELS["gpt_neox"] = MODELS["gpt_neox"] | {"rotary_percent": 0.5}


def exported(folder, settings):
    model, rng = tiny_gpt(**settings).eval(), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.assign(parameter.gather() + rng.normal(0, 0.2, parameter.whole_shape))
    megac.checkpoint.save(folder / "ours", 1, model)
    run("export", folder / "ours", folder / "theirs")
    return model


@pytest.mark.parametrize("model_type", MODELS)
def test_a_model_comes_back_unchanged(tmp_path, model_type):
    model = exported(tmp_path, MODELS[model_type])
    assert json.loads((tmp_path / "theirs" / "config.json").read_text())["model_type"] == model_type
    run("import", tmp_path / "theirs", tmp_path / "again")
    assert_same_tensors(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "ours"))
    np.testing.assert_equal(megac.load(tmp_path / "again")(TOKENS).numpy(), model(TOKENS).numpy())


def test_gated_attention_has_no_architecture(tmp_path):
    with pytest.raises(SystemExit, match=r"attention_output_gate False \(not True\)"):
        exported(tmp_path, GATED)


def test_the_buffers_in_older_gpt_neox_files_are_skipped(tmp_path):
    exported(tmp_path, MODELS["gpt_neox"])
    path, names = tmp_path / "theirs" / "model.safetensors", ("bias", "masked_bias", "rotary_emb.inv_freq")
    save_file(load_file(path) | {f"gpt_neox.layers.0.attention.{name}": np.ones(2, bool) for name in names}, path)
    run("import", tmp_path / "theirs", tmp_path / "again")
    assert_same_tensors(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "ours"))


@pytest.mark.parametrize("flags, factors, length", [([], (1, 2), 16), (["--long-context"], (3, 4), 64)])
def test_longrope_has_the_factors_of_its_length(tmp_path, capsys, flags, factors, length):
    exported(tmp_path, MODELS["phi3"])
    scaling = {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}
    edit_json(tmp_path / "theirs" / "config.json", rope_scaling=scaling, original_max_position_embeddings=16)
    run("import", tmp_path / "theirs", tmp_path / "again", *flags)
    config = megac.checkpoint.find(tmp_path / "again").config
    assert (config.longrope_factors, config.max_position_embeddings) == (factors, length)
    assert config.longrope_attention_factor == pytest.approx(1.5**0.5)
    assert ("for up to 16 tokens; --long-context" in capsys.readouterr().out) == (not flags)


REFUSED = {
    "gemma2": [
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        ({"attn_logit_softcapping": -1}, "attn_logit_softcapping is -1"),
        ({"sliding_window": None}, "has no sliding_window"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types has 'chunked_attention'"),
    ],
    "phi3": [
        ({"rope_scaling": {"type": "llama3"}}, "type is 'llama3'"),
        ({"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "expected 2 positive numbers"),
    ],
    "olmo2": [({"attention_bias": True}, "attention_bias is True"), ({"sliding_window": 4}, "sliding_window is 4")],
    "gpt_neox": [({"attention_bias": False}, "attention_bias is False"), ({"rotary_pct": 0.4}, "rotates 3 channels")],
    "smollm3": [
        ({"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ({"no_rope_layers": None, "no_rope_layer_interval": 0}, "no_rope_layer_interval is 0"),
    ],
}


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_key_that_cannot_be_honored_is_refused(tmp_path, model_type):
    exported(tmp_path, MODELS[model_type])
    path = tmp_path / "theirs" / "config.json"
    record = json.loads(path.read_text())
    for change, message in REFUSED[model_type]:
        path.write_text(json.dumps(record | change))
        with pytest.raises(SystemExit, match=message):
            run("import", tmp_path / "theirs", tmp_path / "again")
        assert not (tmp_path / "again").exists()
