"""Each architecture against transformers: logits, greedy tokens and gradients, in both directions."""

import numpy as np
import pytest
import torch
from support.checkpoints import assert_same_tensors, run, tensors_in
from support.families import GEMMA2, NEOX, OLMO2, PHI3, SMOLLM3
from support.models import TINY
from support.peers import CASES, TOKENS, VOCAB_SIZE, assert_agree, open_peer, random_peer

import megac
from megac.convert import weights
from megac.model import ModelConfig
from megac.model.models import build_model

LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 2, "rotary_base": 700}
MAMBA = {"normalization": "RMSNorm", "position_embedding_type": "none", "add_bias_linear": False}
MAMBA |= {"mamba_state_dim": 16, "mamba_head_dim": 8, "mamba_num_groups": 2}
SIGMOID = {"num_experts": 4, "moe_router_score_function": "sigmoid", "moe_ffn_hidden_size": 8}
YARN = {"rope_type": "yarn", "rotary_scaling_factor": 4, "yarn_original_max_position_embeddings": 16, "mscale": 0.5}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "num_query_groups": None, "norm_epsilon": 1e-6}
LATENT |= {"kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
OURS = {
    "gpt": ("gpt2", {}),
    "gpt 1p padded": ("gpt2", {"apply_layernorm_1p": True, "padded_vocab_size": 64, "padded_vocab_in_softmax": True}),
    "llama": ("llama", LLAMA | {"untie_embeddings_and_output_weights": True, "rope_scaling_factor": 8}),
    "geglu": ("llama", LLAMA | {"gate": "second", "activation": "gelu", "add_bias_linear": True}),
    "qkv bias, interleaved": ("qwen2", LLAMA | {"add_qkv_bias": True, "rotary_interleaved": True}),
    "qk norms": ("qwen3", LLAMA | {"qk_layernorm": True, "kv_channels": 12, "window_size": 3}),
    "all at once": ("qwen3", LLAMA | {"qk_layernorm": True, "rotary_interleaved": True, "apply_layernorm_1p": True}),
    "mamba": ("mamba2", MAMBA | {"hybrid_layer_pattern": "MM"}),
    "tied hybrid": ("nemotron_h", MAMBA | {"hybrid_layer_pattern": "M*|-M", "num_layers": 4, "activation": "gelu"}),
    "hybrid 1p": ("nemotron_h", MAMBA | {"hybrid_layer_pattern": "M*", "apply_layernorm_1p": True}),
    "yarn": ("llama", LLAMA | YARN),
    "sandwich": ("glm4", LLAMA | {"sandwich_norm": True, "rotary_percent": 0.75, "apply_layernorm_1p": True}),
    "geglu experts": ("mixtral", LLAMA | {"num_experts": 4, "gate": "second", "activation": "gelu"}),
    "sigmoid, no bias": ("glm4_moe", LLAMA | SIGMOID | {"rotary_interleaved": True, "rotary_percent": 0.75}),
    "dense latent": ("deepseek_v3", LLAMA | LATENT),
    "latent": ("deepseek_v3", LLAMA | LATENT | SIGMOID | YARN | {"mscale": 0, "mscale_all_dim": 0.7}),
    "gemma2": ("gemma2", GEMMA2 | {"apply_layernorm_1p": False, "rotary_interleaved": True, "gate": "second"}),
    "gemma2 without windows": ("gemma2", GEMMA2 | {"window_size": None, "softmax_scale": None}),
    "olmo2": ("olmo2", OLMO2 | {"apply_layernorm_1p": True, "rotary_interleaved": True}),
    "gpt with rope": ("gpt_neox", NEOX | {"parallel_residual": False, "rotary_percent": 0.5, "rotary_base": 700}),
    "smollm3": ("smollm3", SMOLLM3 | {"add_qkv_bias": True, "window_size": 3}),
    "longrope": ("phi3", PHI3 | {"window_size": 3}),
    "some windows": ("qwen2", LLAMA | {"add_qkv_bias": True, "window_size": 3, "window_attn_skip_freq": 2}),
}


def imported(peer, folder, **options):
    peer.save_pretrained(folder / "theirs", **options)
    run("import", folder / "theirs", folder / "ours")
    return megac.load(folder / "ours")


@pytest.mark.parametrize("case", CASES)
def test_an_imported_model_agrees_and_exports_unchanged(tmp_path, case):
    peer = random_peer(case)
    model = imported(peer, tmp_path)
    assert_agree(model, peer)
    run("export", tmp_path / "ours", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "theirs"))
    back = open_peer(tmp_path / "back")
    assert type(back) is type(peer)
    assert_agree(model, back)


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_every_gradient_agree(tmp_path, case):
    peer = random_peer(case)
    model = imported(peer, tmp_path)
    loss = model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean()
    expected = peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS), use_cache=False).loss
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for parameter in peer.parameters():
        parameter.data = parameter.grad
    gradients = imported(peer, tmp_path / "gradients").state_dict()
    for name, parameter in model.named_parameters():
        scale = np.abs(gradients[name]).max()
        np.testing.assert_allclose(parameter.gather(parameter.grad), gradients[name], 0, 1e-4 * scale, err_msg=name)


def test_the_long_factors_agree_beyond_the_original_length(tmp_path):
    peer = random_peer("phi3 longrope", original_max_position_embeddings=7)
    peer.save_pretrained(tmp_path / "theirs")
    run("import", tmp_path / "theirs", tmp_path / "ours", "--long-context")
    run("export", tmp_path / "ours", tmp_path / "back")
    for each in (peer, open_peer(tmp_path / "back")):
        assert_agree(megac.load(tmp_path / "ours"), each)


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_steps_of_clipped_adamw_agree(tmp_path, case):
    peer = random_peer(case)
    model = imported(peer, tmp_path)
    ours = megac.optim.AdamW(model, 1e-2, (0.9, 0.95), weight_decay=0.1, clip_grad=0.5)
    groups = [{"params": [each], "weight_decay": 0.1 * (each.ndim > 1)} for each in peer.parameters()]
    theirs = torch.optim.AdamW(groups, 1e-2, (0.9, 0.95))
    for _ in range(8):
        ours.zero_grad()
        theirs.zero_grad()
        (loss := model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean()).backward()
        (expected := peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.5)
        theirs.step()
        assert (loss.item(), ours.step()) == pytest.approx((expected.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize("case", OURS)
def test_a_megac_model_exports(tmp_path, rng, case):
    model_type, settings = OURS[case]
    model = build_model(ModelConfig(**TINY | {"vocab_size": VOCAB_SIZE} | settings)).eval()
    for parameter in model.parameters():
        parameter.assign(parameter.gather() + rng.normal(0, 0.2, parameter.whole_shape))
    megac.checkpoint.save(tmp_path / "ours", 1, model)
    run("export", tmp_path / "ours", tmp_path / "theirs")
    peer = open_peer(tmp_path / "theirs")
    assert peer.config.model_type == model_type
    assert_agree(model, peer)


@pytest.mark.parametrize("case", ["gpt2", "qwen3", "nemotron_h"])
def test_sharded_bf16_files_are_imported_and_exported(tmp_path, monkeypatch, case):
    monkeypatch.setattr(weights, "SHARD_BYTES", 5000)
    assert imported(random_peer(case).bfloat16(), tmp_path, max_shard_size=3000).config.params_dtype == megac.bfloat16
    run("export", tmp_path / "ours", tmp_path / "back")
    assert all(len(list((tmp_path / side).glob("*.safetensors"))) > 3 for side in ("theirs", "back"))
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "theirs"))
    assert_agree(megac.load(tmp_path / "ours", dtype=megac.float32), open_peer(tmp_path / "back"))
