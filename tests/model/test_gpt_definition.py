"""Whole models against the float64 NumPy model, in losses and in every parameter's gradient."""

import numpy as np
import pytest
from support import definitions
from support.families import VARIANTS
from support.models import tiny_gpt
from support.reference_model import ReferenceModel

import megac
from megac.testing import check_gradients

BASE = {"num_layers": 1, "hidden_size": 24, "ffn_hidden_size": 40, "make_vocab_size_divisible_by": 8}
BASE |= {"hidden_dropout": 0, "attention_dropout": 0}
LLAMA = {"normalization": "RMSNorm", "activation": "silu", "gate": "first", "position_embedding_type": "rope"}
LLAMA |= {"add_bias_linear": False, "untie_embeddings_and_output_weights": True, "num_query_groups": 2}
SETTINGS = {
    "gpt": {"num_layers": 2},
    "llama": LLAMA | {"num_layers": 2},
    "one group, own head size, qkv bias": LLAMA | {"num_query_groups": 1, "kv_channels": 12, "add_qkv_bias": True},
    "qk layer norm, 1p": {"qk_layernorm": True, "apply_layernorm_1p": True, "norm_epsilon": 0.01, "activation": "gelu"},
    "qk rms norm, interleaved": LLAMA | {"qk_layernorm": True, "rotary_interleaved": True, "kv_channels": 16},
    "partial RoPE, interpolated": LLAMA | {"rotary_percent": 0.7, "rotary_seq_len_interpolation_factor": 2.5},
    "llama 3": LLAMA | {"kv_channels": 16, "rope_scaling_factor": 8.0, "rope_original_length": 64, "rotary_base": 500},
    "window, no positions": {"window_size": 2, "position_embedding_type": "none", "activation": "squared_relu"},
    "residual after the norm": {"apply_residual_connection_post_layernorm": True, "activation": "relu"},
    "deepnorm, geglu": {"deepnorm_alpha": 1.7, "activation": "gelu", "gate": "second"},
    "padding in the softmax": {"padded_vocab_size": 56, "padded_vocab_in_softmax": True},
    "recomputed": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    **VARIANTS,
}
SAMPLES, COLUMNS = 2, 9
COLUMN = np.broadcast_to(np.arange(COLUMNS), (SAMPLES, COLUMNS))
CAUSAL = COLUMN[:, :, None] >= COLUMN[:, None, :]


def random_model(rng, **settings):
    model = tiny_gpt(**BASE | settings)
    for name, parameter in model.named_parameters():
        parameter.assign(rng.normal(name.endswith("norm.weight"), 0.3, parameter.whole_shape))
    return model


def check(model, rng, positions=COLUMN, seen=CAUSAL, mask=None, keep=True):
    def definition(weights, tokens, positions, _, labels):
        logits = ReferenceModel(model.config, weights).logits(tokens, positions, seen)
        return definitions.cross_entropy(logits, labels) * keep

    tokens, labels = rng.integers(50, size=(2, SAMPLES, COLUMNS))
    check_gradients(model, tokens, positions, mask, labels, definition=definition, directions=1)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_matches_its_definition(device, rng, name):
    """Any grouping of heads, and a head size of its own."""
    check(random_model(rng, **SETTINGS[name]), rng)


def test_packed_documents_match_the_definition(device, rng):
    starts = np.array([[0, 0, 0, 3, 4, 4, 4, 4, 4], [0, 0, 0, 0, 0, 0, 0, 0, 8]])
    mask = megac.AttentionMask(SAMPLES, COLUMNS, lo=megac.tensor(starts))
    check(random_model(rng, **LLAMA), rng, COLUMN - starts, CAUSAL & (starts[:, :, None] <= COLUMN[:, None]), mask)


def test_padding_matches_the_definition(device, rng):
    keep = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0, 0, 0]], bool)
    check(random_model(rng), rng, seen=CAUSAL & keep[:, None] | np.eye(COLUMNS, dtype=bool), mask=keep, keep=keep)


def test_logits_match_the_definition(device, rng):
    model, tokens = random_model(rng, **LLAMA), rng.integers(50, size=(SAMPLES, COLUMNS))
    weights = {name: value.astype(np.float64) for name, value in model.state_dict().items()}
    expected = ReferenceModel(model.config, weights).logits(tokens, COLUMN, CAUSAL)
    np.testing.assert_allclose(model(tokens).numpy(), expected, atol=2e-5)


def test_vocabulary_padding_stays_out_of_the_softmax(device, rng):
    """With a head of zeros the loss is ln 100, not ln 128, and the padding gets no gradient."""
    model = random_model(rng, vocab_size=100, make_vocab_size_divisible_by=128, **LLAMA)
    head = model.output_layer.weight.zero_()
    losses = model(rng.integers(100, size=(2, 5)), labels=rng.integers(100, size=(2, 5)))
    losses.sum().backward()
    np.testing.assert_allclose(losses.numpy(), np.log(100), rtol=1e-6)
    assert head.shape[0] == 128
    assert head.grad.numpy()[:100].any(axis=1).all()
    assert not head.grad.numpy()[100:].any()


@pytest.mark.parametrize("dtype, position", [(megac.bfloat16, 256), (megac.float16, 2048), (megac.float32, 32767)])
def test_far_positions_stay_distinct(device, rng, dtype, position):
    """With RoPE, attention depends on distances alone, however far from 0 the positions lie."""
    model, tokens = random_model(rng, **LLAMA, params_dtype=dtype), rng.integers(50, size=(1, COLUMNS))
    near, far, merged = (
        model(tokens, positions).float().numpy()
        for positions in (COLUMN[:1], COLUMN[:1] + position, COLUMN[:1] // 2 * 2)
    )
    assert np.abs(far - near).max() < (1e-4 if dtype == megac.float32 else 0.1) * np.abs(merged - near).max()
