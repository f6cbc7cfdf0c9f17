"""Models with latent attention, YaRN and sandwich norms against float64 NumPy, in losses and in every gradient."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import definitions
from support.latent import DEEPSEEK, LLAMA, MLA, YARN, LatentReference, random_model

import megac
from megac.glm import build_mask_matrix
from megac.model import ModelConfig, rope
from megac.model.layer_spec import LAYER_SPECS
from megac.testing import check_gradients

TRANSFORMERS = {
    "mla_norm_epsilon": 0.05,
    "mla_bias": True,
    "mla_rotary_interleaved": False,
    "yarn_attention_factor": 1.4,
}
PACKS = {"kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 16, "v_head_dim": 24}
SETTINGS = {
    "deepseek": DEEPSEEK,
    "whole packs of channels": DEEPSEEK | PACKS,
    "no query latent": DEEPSEEK | {"q_lora_rank": None},
    "no norms, biases, learned positions": MLA | {"q_lora_rank": 7},
    "transformers' settings": DEEPSEEK | TRANSFORMERS,
    "plain partial RoPE, window": DEEPSEEK | {"rope_type": "rope", "rotary_percent": 0.5, "window_size": 2},
    "recomputed": DEEPSEEK | {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
    "YaRN in ordinary attention": LLAMA | YARN | {"kv_channels": 16},
    "glm4": LLAMA | {"sandwich_norm": True, "rotary_percent": 0.5, "rotary_interleaved": True, "kv_channels": 8},
}
SAMPLES, COLUMNS = 2, 9
COLUMN = np.broadcast_to(np.arange(COLUMNS), (SAMPLES, COLUMNS))
CAUSAL = COLUMN[:, :, None] >= COLUMN[:, None, :]


def check(model, rng, positions=COLUMN, seen=CAUSAL, mask=None, keep=True):
    def definition(weights, tokens, positions, _, labels):
        logits = LatentReference(model.config, weights).logits(tokens, positions, seen)
        return definitions.cross_entropy(logits, labels) * keep

    tokens, labels = rng.integers(50, size=(2, SAMPLES, COLUMNS))
    check_gradients(model, tokens, positions, mask, labels, definition=definition, directions=1)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_matches_its_definition(rng, name):
    check(random_model(rng, **SETTINGS[name]), rng)


@pytest.mark.parametrize("name", ["deepseek", "whole packs of channels"])
def test_a_model_matches_its_definition_on_cuda(cuda, rng, name):
    check(random_model(rng, **SETTINGS[name]), rng)


def test_packed_documents_match_the_definition(rng):
    starts = np.array([[0, 0, 0, 3, 4, 4, 4, 4, 4], [0, 0, 0, 0, 0, 0, 0, 0, 8]])
    mask = megac.AttentionMask(SAMPLES, COLUMNS, lo=megac.tensor(starts))
    check(random_model(rng, **DEEPSEEK), rng, COLUMN - starts, CAUSAL & (starts[:, :, None] <= COLUMN[:, None]), mask)


def test_padding_matches_the_definition(rng):
    keep = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0, 0, 0]], bool)
    seen = CAUSAL & keep[:, None] | np.eye(COLUMNS, dtype=bool)
    check(random_model(rng, **DEEPSEEK), rng, seen=seen, mask=keep, keep=keep)


def test_glm_prefixes_and_2d_positions_match_the_definition(rng):
    seen = CAUSAL | (COLUMN[:, None] < np.array([4, 6])[:, None, None])
    model = random_model(rng, **DEEPSEEK, position_axes=2, deepnorm_alpha=1.7)
    check(model, rng, rng.integers(20, size=(SAMPLES, 2, COLUMNS)), seen, build_mask_matrix(np.array([4, 6]), 2, 9))


def test_yarn_matches_megatron():
    recorded = np.load(Path(__file__).parents[1] / "data" / "experts" / "yarn.npz")
    cases = json.loads(str(recorded["cases"]))
    names = {"kv_channels", "rotary_base", "mscale", "mscale_all_dim"}
    for case, given in cases.items():
        settings = {name if name in names else f"yarn_{name}": value for name, value in given.items()}
        settings |= {"rope_type": "yarn", "rotary_scaling_factor": settings.pop("yarn_scaling_factor")}
        config = ModelConfig(num_layers=1, hidden_size=8, num_attention_heads=1, vocab_size=8, **LLAMA, **settings)
        np.testing.assert_allclose(rope.frequencies(config), recorded[f"{case}.frequencies"], rtol=2e-6)
        np.testing.assert_allclose(rope.multiplier(config), recorded[f"{case}.multiplier"], rtol=2e-6)
    assert len(cases) == 4


def test_scores_are_scaled_by_mscale_all_dim_and_not_by_mscale(rng):
    """Megatron took mscale until core 0.13."""
    attention = random_model(rng, **DEEPSEEK).decoder.layers[0].self_attention
    assert attention.softmax_scale == pytest.approx((1 + 0.1 * 0.7 * np.log(40)) ** 2 / np.sqrt(6 + 8))


def test_queries_without_a_latent_have_no_norm(rng):
    """With --qk-layernorm, Megatron has put one before linear_q_proj, which DeepSeek-V2-Lite's weights lack."""
    attention = random_model(rng, **DEEPSEEK | {"q_lora_rank": None}).decoder.layers[0].self_attention
    names = "linear_q_proj", "linear_kv_down_proj", "kv_layernorm", "linear_kv_up_proj", "linear_proj"
    assert set(dict(attention.named_parameters())) == {f"{name}.weight" for name in names}


def test_flops_count_each_weight_once_and_the_causal_scores(rng):
    model = random_model(rng, **DEEPSEEK)
    weights = sum(parameter.whole_size for parameter in model.decoder.layers[0].self_attention.parameters())
    assert LAYER_SPECS["*"].multiply_adds(model.config, 100) == weights + 100 * 4 * (6 + 8 + 5) / 2


def test_a_batch_of_only_padding_gives_no_gradient(rng):
    model, tokens = random_model(rng, **DEEPSEEK), np.ones((1, 4), int)
    model(tokens, attention_mask=np.zeros((1, 4), bool), labels=tokens).sum().backward()
    assert not model.decoder.layers[0].self_attention.linear_kv_up_proj.weight.grad.numpy().any()
