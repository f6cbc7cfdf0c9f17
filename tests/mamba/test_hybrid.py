"""Whole hybrids: recomputation, documents, padding, initial values, and what is refused."""

import gc
from itertools import product

import numpy as np
import pytest
from support.mixers import CHUNK, config_of, hybrid, starts_of

import megac
from megac import _C, AttentionMask, InputError
from megac.model import GPTModel, MambaModel

SHORT_PATTERNS = ["".join(kinds) for length in range(1, 5) for kinds in product("M*-", repeat=length)]
WITH_DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2, "position_embedding_type": "rope"}


def documents(*rows):
    return AttentionMask(len(rows), sum(rows[0]), lo=megac.tensor(np.stack([starts_of(row) for row in rows])))


def losses_and_gradients(model, tokens, mask, method=None, count=None):
    model.config.recompute_granularity = method and "full"
    model.config.recompute_method, model.config.recompute_num_layers = method, count
    model.zero_grad()
    _C.set_random_state(1, 0)
    losses = model(tokens[:, :-1], attention_mask=mask, labels=tokens[:, 1:])
    losses.mean().backward()
    return [losses.numpy(), *(parameter.grad.numpy() for parameter in model.parameters())]


def assert_recompute_changes_nothing(model, rng, counts):
    tokens, mask = rng.integers(50, size=(2, 13)), documents([5, 7], [1, 9, 2])
    plain = losses_and_gradients(model, tokens, mask)
    assert all(values.any() for values in plain)
    for method, count in product(["uniform", "block"], counts):
        for found, expected in zip(losses_and_gradients(model, tokens, mask, method, count), plain, strict=True):
            assert found.tobytes() == expected.tobytes(), (model.kinds, method, count)


def test_recompute_changes_no_bit_in_any_short_pattern(rng):
    """One layer in each segment, a count that does not divide, and one above the number of layers."""
    for pattern in SHORT_PATTERNS:
        assert_recompute_changes_nothing(hybrid(pattern, **WITH_DROPOUT), rng, [1, max(len(pattern) - 1, 2), 7])


@pytest.mark.parametrize(("pattern", "dtype"), [("MM*M-**--M", "float32"), ("M*M-M", "bfloat16")])
def test_recompute_changes_no_bit_whichever_kinds_are_neighbors(device, rng, pattern, dtype):
    assert_recompute_changes_nothing(hybrid(pattern, dtype=dtype, **WITH_DROPOUT), rng, [1, 3, 11])


def test_recomputing_each_layer_lowers_the_peak(rng):
    """A seven-layer hybrid's peak, with its weights and gradients, falls below 0.7."""
    gc.collect()
    others, peaks = megac.memory_stats()["allocated"], []
    model, tokens = hybrid("M-M*M-M", hidden_size=64, heads=8, size=16, state=16), rng.integers(50, size=(4, 257))
    for method in (None, "uniform"):
        megac.reset_peak_memory()
        losses_and_gradients(model, tokens, None, method, 1)
        peaks.append(megac.memory_stats()["max_allocated"] - others)
    assert peaks[1] < 0.7 * peaks[0], peaks


def test_a_document_does_not_reach_the_next(device, rng):
    """Attention, the convolution's window and the scan's state all restart."""
    model, tokens = hybrid("M*M-"), rng.integers(50, size=(1, CHUNK + 12))
    changed = tokens.copy()
    changed[0, 8] = (tokens[0, 8] + 1) % 50
    for mask in (documents([9, CHUNK + 3]), None):
        before, after = (model(ids, attention_mask=mask).numpy()[0] for ids in (tokens, changed))
        moved = (before != after).any(1)
        assert moved[:12].tolist() == [False] * 8 + [True] + [mask is None] * 3
        assert moved[12:].any() == (mask is None)


def test_padding_is_no_part_of_a_sequence(device, rng):
    model, tokens = hybrid("M*M-"), rng.integers(50, size=(3, 12))
    keep = np.arange(12) >= np.array([[5], [12], [0]])
    logits = model(tokens, attention_mask=keep).numpy()
    np.testing.assert_allclose(logits[0, 5:], model(tokens[:1, 5:]).numpy()[0], atol=1e-5)
    np.testing.assert_allclose(logits[2], model(tokens[2:]).numpy()[0], atol=1e-5)
    assert not logits[1].any()


def test_a_batch_of_nothing_but_padding_gives_zero_gradients(device):
    model, tokens = hybrid("M"), np.zeros((1, 4), int)
    model(tokens, attention_mask=tokens, labels=tokens).sum().backward()
    assert not any(parameter.grad.numpy().any() for parameter in model.parameters() if parameter.grad is not None)


def test_the_mixer_has_megatrons_initialization_and_weight_decay():
    model = hybrid("M---", hidden_size=64, heads=512, size=2, init_method_std=0.02, dtype="bfloat16")
    parameters = dict(model.decoder.layers[0].mixer.named_parameters())
    w = {name: parameter.float().numpy().astype(np.float64) for name, parameter in parameters.items()}
    spans = {"dt": (np.log10(np.log1p(np.exp(w["dt_bias"]))), -3, -1), "A": (np.exp(w["A_log"]), 1, 16)}
    spans |= {name: (w[name], -0.5, 0.5) for name in ("conv1d.weight", "conv1d.bias")}
    for name, (values, low, high) in spans.items():
        quartiles = (np.quantile(values, [0, 0.25, 0.5, 0.75, 1]) - low) / (high - low)
        np.testing.assert_allclose(quartiles, [0, 0.25, 0.5, 0.75, 1], atol=0.06, err_msg=name)
        assert -1e-6 < quartiles[0] < quartiles[-1] < 1 + 1e-6
    assert (w["in_proj.weight"].std(), w["out_proj.weight"].std()) == pytest.approx((0.02, 0.01), rel=0.02)
    assert {*w["D"], *w["norm.weight"]} == {1}
    assert {n for n, p in parameters.items() if p.decays} == {"in_proj.weight", "conv1d.weight", "out_proj.weight"}
    assert {n for n, p in parameters.items() if p.dtype == megac.float32} == {"dt_bias", "A_log", "D"}


def test_every_output_projection_has_the_scaled_initialization():
    weights = hybrid("M*-M", hidden_size=128, heads=32, init_method_std=0.02).state_dict()
    ends = [w for name, w in weights.items() if name.endswith(("_proj.weight", "fc2.weight")) and "in_" not in name]
    assert [w.std() for w in ends] == pytest.approx([0.01] * 4, rel=0.02)


def test_a_layer_of_the_8b_model_has_megatrons_size():
    layer = hybrid("M", hidden_size=4096, heads=None, size=64, groups=8, state=128).decoder.layers[0]
    assert sum(parameter.local_size for parameter in layer.parameters()) == 109_640_064


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hybrid_learns_a_sequence(rng, dtype):
    model, tokens = hybrid("M*M-", dtype=dtype, init_method_std=0.05), rng.integers(50, size=(2, 33))
    optimizer, losses = megac.optim.Optimizer(model, lr=0.01), []
    for _ in range(60):
        optimizer.zero_grad()
        loss = model(tokens[:, :-1], labels=tokens[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > 3.5 > 0.2 > losses[-1]


def test_the_constructor_takes_megatrons_keywords():
    config = config_of("M" * 8)
    config.hybrid_layer_pattern = None
    assert MambaModel(config).config.hybrid_layer_pattern == "M" * 8
    model = MambaModel(config, None, hybrid_attention_ratio=0.25, hybrid_mlp_ratio=0.25, mamba_ssm_ngroups=4)
    assert (model.kinds, model.config.mamba_num_groups) == ("MM*-M*M-", 4)
    assert MambaModel(config, hybrid_override_pattern="M-M-|M*M-", max_sequence_length=9).kinds == "M-M-M*M-"


def test_a_gpt_model_refuses_a_pattern():
    with pytest.raises(InputError, match="needs MambaModel"):
        GPTModel(config_of("M*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 6, "groups": 4}, "6 Mamba heads do not divide into mamba_num_groups 4"),
        ({"heads": None, "size": 5}, "width of 32 does not divide into heads of mamba_head_dim 5"),
        ({"num_layers": 3}, "has 1 layers, but num_layers is 3"),
        ({"mamba_norm_groups": 5}, "24 channels do not divide into mamba_norm_groups 5"),
        ({"mamba_conv_width": 5}, "mamba_conv_width is 5, expected 2 to 4"),
        ({"state": 5000}, "mamba_state_dim is 5000, expected 1 to 1024"),
        ({"mamba_step_min": 0.2, "mamba_step_max": 0.1}, "mamba_step_min is 0.2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_their_values(settings, message):
    with pytest.raises(InputError, match=message):
        config_of(**settings)
