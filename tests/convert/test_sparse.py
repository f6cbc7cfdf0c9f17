"""Sparse models in and out of Hugging Face's formats. tests/parity compares each architecture with transformers."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import assert_same_tensors, edit_json, run, tensors_in
from support.models import TINY

import megac
from megac.model import ModelConfig
from megac.model.models import build_model

DATA = Path(__file__).parents[1] / "data" / "huggingface"
BASE = {"normalization": "RMSNorm", "add_bias_linear": False, "untie_embeddings_and_output_weights": True}
LLAMA = BASE | {"gate": "first", "activation": "silu", "position_embedding_type": "rope"}
SOFTMAX = {"num_experts": 4, "moe_ffn_hidden_size": 8}
SIGMOID = SOFTMAX | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SIGMOID |= {"moe_shared_expert_intermediate_size": 16}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "norm_epsilon": 1e-6, "kv_lora_rank": 8}
LATENT |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
HYBRID = BASE | {"position_embedding_type": "none", "mamba_state_dim": 8, "mamba_head_dim": 8, "mamba_num_groups": 2}
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 4, "yarn_original_max_position_embeddings": 16}
TOKENS = [range(0, 48, 4)]
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture
def deepseek(tmp_path):
    return shutil.copytree(DATA / "deepseek_v3", tmp_path / "theirs")


def saved(folder, rng, settings):
    model = build_model(ModelConfig(**TINY | settings)).eval()
    model.load_state_dict({name: x + rng.normal(0, 0.2, x.shape) for name, x in model.state_dict().items()})
    megac.checkpoint.save(folder, 1, model)
    return model


def rewrite(folder, changes):
    tensors = tensors_in(folder) | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("flags", [[], ["--stacked-experts"]])
@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("mixtral", LLAMA | SOFTMAX | YARN | {"window_size": 3}),
        ("qwen3_moe", LLAMA | SOFTMAX | {"qk_layernorm": True, "moe_layer_freq": 2, "moe_router_pre_softmax": True}),
        ("glm4_moe", LLAMA | SIGMOID | {"rotary_percent": 0.5, "mtp_num_layers": 1}),
        ("deepseek_v3", LLAMA | SIGMOID | LATENT | {"moe_layer_freq": (0, 1), "mtp_num_layers": 2}),
        ("nemotron_h", HYBRID | SIGMOID | {"hybrid_layer_pattern": "M*/*E/*E", "moe_latent_size": 8}),
        ("glm4", LLAMA | {"sandwich_norm": True, "rotary_interleaved": True, "rotary_percent": 0.5}),
        ("mistral", LLAMA | {"window_size": 3}),
    ],
)
def test_a_model_comes_back_unchanged(tmp_path, rng, model_type, settings, flags):
    model = saved(tmp_path / "first", rng, settings)
    run("export", tmp_path / "first", tmp_path / "theirs", *flags)
    assert json.loads((tmp_path / "theirs" / "config.json").read_text())["model_type"] == model_type
    is_stacked = any(name.endswith("down_proj") for name in tensors_in(tmp_path / "theirs"))
    assert is_stacked == bool(flags and model.config.num_experts)
    run("import", tmp_path / "theirs", tmp_path / "ours")
    assert_same_tensors(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "first"))
    assert np.array_equal(megac.load(tmp_path / "ours")(TOKENS).numpy(), model(TOKENS).numpy())
    run("export", tmp_path / "ours", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "theirs"))


def test_a_repeated_mtp_layer_is_written_for_each_depth(tmp_path, rng):
    repeated = {"mtp_num_layers": 2, "mtp_use_repeated_layer": True, "apply_layernorm_1p": True}
    weights = saved(tmp_path / "ours", rng, LLAMA | SIGMOID | repeated).state_dict()
    run("export", tmp_path / "ours", tmp_path / "theirs")
    found = tensors_in(tmp_path / "theirs")
    for layer in (2, 3):
        assert np.array_equal(found[f"model.layers.{layer}.hnorm.weight"], weights["mtp.layers.0.hnorm.weight"] + 1)
        assert np.array_equal(found[f"model.layers.{layer}.shared_head.head.weight"], found["lm_head.weight"])

    rewrite(tmp_path / "theirs", {"model.layers.3.eh_proj.weight": None})
    with pytest.raises(SystemExit, match=r"lacks the tensor model\.layers\.3\.eh_proj\.weight"):
        run("import", tmp_path / "theirs", tmp_path / "again")


@pytest.mark.parametrize("settings", [LLAMA | SOFTMAX, HYBRID | {"hybrid_layer_pattern": "MM/M"}])
def test_mtp_layers_without_a_place_are_reported(tmp_path, rng, capsys, settings):
    saved(tmp_path / "ours", rng, settings | {"mtp_num_layers": 1})
    run("export", tmp_path / "ours", tmp_path / "theirs")
    assert "has no place for this model's MTP layers" in capsys.readouterr().out
    assert not any("enorm" in name for name in tensors_in(tmp_path / "theirs"))


def test_a_key_may_promise_absent_mtp_layers(deepseek, tmp_path, capsys):
    edit_json(deepseek / "config.json", num_nextn_predict_layers=1)
    run("import", deepseek, tmp_path / "ours")
    assert "num_nextn_predict_layers is 1, but the weights have 0" in capsys.readouterr().out
    run("export", tmp_path / "ours", tmp_path / "back")
    assert json.loads((tmp_path / "back" / "config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    "change, message",
    [
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "quantization_config"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"num_key_value_heads": 2}, "no grouped queries"),
        ({"n_group": 3}, "8 does not divide by moe_router_num_groups 3"),
        ({"num_local_experts": 10**9}, "the limit is 2048"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"n_shared_experts": 0}, "n_shared_experts 0 is supported only if"),
        ({"sliding_window": 4}, "sliding_window is 4"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({EXPERT: None}, f"lacks the tensor {EXPERT}"),
        ({EXPERT: np.ones((12, 31), "f")}, rf"{EXPERT} is float32 \[12, 31\]"),
        ({"model.layers.1.mlp.gate.e_score_correction_bias": None}, "lacks the tensor .*e_score_correction_bias"),
    ],
)
def test_a_setting_or_tensor_is_refused_by_name(deepseek, tmp_path, change, message):
    if "." in next(iter(change)):
        rewrite(deepseek, change)
    else:
        edit_json(deepseek / "config.json", **change)
    with pytest.raises(SystemExit, match=message):
        run("import", deepseek, tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    "settings, message",
    [
        (SOFTMAX | {"moe_shared_expert_intermediate_size": 8}, r"mixtral, has moe_shared_expert_intermediate_size"),
        (SOFTMAX | {"moe_router_pre_softmax": True}, r"moe_router_pre_softmax|qk_layernorm"),
        (SIGMOID | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk": 1}, "score_topk 2"),
        (SIGMOID | {"moe_layer_freq": (1, 0)}, r"glm4_moe, has moe_layer_freq \[1, 1\] \(not \[1, 0\]\)"),
        (SIGMOID | LATENT | {"norm_epsilon": 1e-5}, r"deepseek_v3, has mla_norm_epsilon 1e-06 \(not 1e-05\)"),
        (LATENT | YARN | {"rope_type": "rope", "mscale_all_dim": 1}, r"rotary_scaling_factor 1.0 \(not 4\)"),
    ],
)
def test_a_model_that_no_format_expresses_is_refused(tmp_path, rng, settings, message):
    saved(tmp_path / "ours", rng, LLAMA | settings)
    with pytest.raises(SystemExit, match=f"the nearest.*({message})"):
        run("export", tmp_path / "ours", tmp_path / "theirs")


def test_an_import_trains_generates_and_exports(deepseek, tmp_path, capsys):
    run("import", deepseek, tmp_path / "ours", "--tokenizer-type", "NullTokenizer", "--vocab-size", 60)
    job = "--mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --eval-iters 0 --device cpu --bf16"
    flags = "--use-checkpoint-args", "--pretrained-checkpoint", tmp_path / "ours", "--save", tmp_path / "tuned"
    run("pretrain", "gpt", *job.split(), *flags)
    capsys.readouterr()
    run("generate", "--load", tmp_path / "tuned", "--device=cpu", "--prompt", "1 2", "--tokens-to-generate", 3)
    assert len(capsys.readouterr().out.split()) == 5
    run("export", tmp_path / "tuned", tmp_path / "back")
    before, after = tensors_in(deepseek), tensors_in(tmp_path / "back")
    assert before.keys() == after.keys()
    for name in (EXPERT, "model.layers.1.mlp.gate.e_score_correction_bias"):
        np.testing.assert_allclose(after[name].astype("f"), before[name].astype("f"), rtol=0, atol=5e-3)
    assert not np.array_equal(after[name], before[name])


@pytest.mark.parametrize("flags", [[], ["--stacked-experts"]])
def test_converting_holds_a_few_experts_at_a_time(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(megac.core.textfiles, "MAX_CHARACTERS", 10**5)  # a read reserves that much
    model = build_model(ModelConfig(**TINY | LLAMA | {"num_layers": 1}, num_experts=32, moe_ffn_hidden_size=1024))
    megac.checkpoint.save(tmp_path / "ours", 1, model)
    run("export", tmp_path / "ours", tmp_path / "imports the modules")
    tracemalloc.start()
    try:
        run("export", tmp_path / "ours", tmp_path / "theirs", *flags)
        run("import", tmp_path / "theirs", tmp_path / "again")
        assert tracemalloc.get_traced_memory()[1] < model.decoder.layers[0].mlp.experts.linear_fc1.weight.numel()
    finally:
        tracemalloc.stop()
