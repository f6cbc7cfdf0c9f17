"""The GPU's fusions and its activation cache: each gives the unfused result, and is really used."""

import gc

import numpy as np
import pytest
from support.simulator import ON_A_GPU, take_counts
from support.steps import GPT, MICRO_BATCHES, SIZES, Run

import megac
from megac import _C, nn
from megac.model import ModelConfig
from megac.model.embedding import OutputLayer

BF16 = {"params_dtype": megac.bfloat16}
NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
GLM = {"deepnorm_alpha": 2.0, "gate": "second", "position_embedding_type": "rope"}
HYBRID = {"hybrid_layer_pattern": "M-", "mamba_state_dim": 16, "mamba_head_dim": 32, "mamba_num_groups": 2}
HYBRID |= {"position_embedding_type": "none"}
ODD = GPT | {"hidden_size": 17, "num_attention_heads": 1, "ffn_hidden_size": 35, "gate": "first"}
FAMILIES = pytest.mark.parametrize("settings", [GPT, GLM, HYBRID, ODD], ids=["gpt", "glm", "hybrid", "odd"])
LAYERS = SIZES["num_layers"]


@FAMILIES
def test_without_dropout_every_gradient_matches_the_cpu(cuda, settings):
    want, got = (Run(device, **settings, **NO_DROPOUT).named_gradients() for device in ("cpu", cuda))
    for name in want:
        assert np.linalg.norm(got[name] - want[name]) <= 2e-5 * np.linalg.norm(want[name]), name


@FAMILIES
def test_caching_and_recomputing_activations_give_the_same_bits(cuda, settings):
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    kinds = full, {"recompute_granularity": "selective"}, {}
    runs = (Run(cuda, **settings, **NO_DROPOUT, **BF16, **kind) for kind in kinds)
    assert len({(*run.curve(1), run.digest()) for run in runs}) == 1


def launches(run):
    run.gradients()
    take_counts()
    run.gradients()
    return {name: count / MICRO_BATCHES for name, count in take_counts().items()}


@pytest.mark.skipif(ON_A_GPU, reason="only the simulator counts launches")
def test_a_warm_step_runs_no_pass_that_a_fusion_replaces(cuda):
    counts = launches(Run(cuda, **GPT, **NO_DROPOUT, **BF16))
    assert counts["add_norm_forward"] == 2 * LAYERS + 1
    assert counts["column_sums"] == LAYERS  # of QKV's gradient, which attention writes
    assert counts["activation_with_sums"] == LAYERS
    assert counts["loss_forward"] == 1 and "loss_backward" not in counts
    cached, recomputed = (
        launches(Run(cuda, **HYBRID, **BF16, recompute_granularity=kind)) for kind in (None, "selective")
    )
    assert recomputed["add_norm_forward"] - cached["add_norm_forward"] == LAYERS
    assert (cached["convolution"], recomputed["convolution"]) == (1, 2)


def test_the_gemm_adds_the_residual_only_without_dropout(cuda):
    def summed_by_the_norm(dropout):
        model = Run(cuda, **GPT, hidden_dropout=dropout).model
        batch = model.make_batch(megac.zeros(1, 8, dtype=megac.int64))
        hidden = megac.randn(8, SIZES["hidden_size"])
        with megac.no_grad():
            lazy_sum = model.decoder.layers[0](hidden, batch)
            before = _C.memory_stats(cuda)["allocated"]
            _C.reset_peak_memory(cuda)
            assert lazy_sum.shape == hidden.shape
        return _C.memory_stats(cuda)["max_allocated"] > before

    assert summed_by_the_norm(0.1) and not summed_by_the_norm(0.0)


@pytest.mark.parametrize("width", [24, 25, 20_000], ids=["vectorized", "odd", "too wide for shared memory"])
@pytest.mark.parametrize("uses", ["once", "also before", "also after"])
def test_a_bias_gradient_counts_every_use_of_the_layers_result(cuda, rng, width, uses):
    x, dy = (rng.integers(-8, 9, (19, cols)).astype(np.float32) for cols in (4, width))
    layer = nn.Linear(4, width, dtype=megac.bfloat16)
    for _ in range(2):
        y = layer(megac.tensor(x, megac.bfloat16))
        before = y * 2 if uses == "also before" else 0
        total = _C.residual_add(megac.ones(19, width).bfloat16(), y) + before
        (total + (y * 2 if uses == "also after" else 0)).backward(megac.tensor(dy, megac.bfloat16))
    np.testing.assert_array_equal(layer.bias.grad.numpy(), (2 if uses == "once" else 6) * dy.sum(0))


@pytest.mark.parametrize("vocab_size", [90, 70_001])
def test_the_fused_loss_applies_token_weights_and_a_weight_of_zero_hides_an_overflow(cuda, rng, vocab_size):
    """Token 1's logits overflow."""
    x, table = (rng.integers(-4, 5, (rows, 8)).astype(np.float32) / 4 for rows in (4, vocab_size))
    labels, weights = np.array([0, 1, vocab_size - 1, 7]), np.array([0.5, 0, -2, 3], np.float32)
    exact = np.exp(x @ table.T.astype(np.float64))
    exact = exact / exact.sum(1, keepdims=True) * weights[:, None]
    exact[np.arange(4), labels] -= weights
    want = exact @ table, exact.T @ x
    x[1] = 3e38

    def gradients():
        config = ModelConfig(num_layers=1, hidden_size=8, num_attention_heads=1, vocab_size=vocab_size, **GPT)
        padded = np.pad(table, ((0, -vocab_size % 8), (0, 0)))
        head = OutputLayer(config, nn.Parameter(megac.tensor(padded, megac.bfloat16)))
        hidden = megac.tensor(x, megac.bfloat16, requires_grad=True)
        head(hidden, labels).backward(megac.tensor(weights))
        return hidden.grad.numpy(), head.weight.grad.numpy()[:vocab_size]

    for got, wanted in zip(gradients(), want, strict=True):
        assert np.linalg.norm(got - wanted) <= 2**-7 * np.linalg.norm(wanted)
    weights[1] = 1
    assert all(np.isnan(gradient).any() for gradient in gradients())


def test_cached_activations_are_freed_when_memory_runs_out(cuda):
    run = Run(cuda, **GPT, **BF16)
    run.gradients()
    tokens = np.arange(160).reshape(4, 40) % 90

    def gradient(meanwhile):
        run.optimizer.zero_grad()
        megac.manual_seed(3)
        loss = run.model(tokens, labels=tokens).mean()
        meanwhile()
        loss.backward()
        return np.concatenate([p.grad.numpy().ravel() for p in run.model.parameters()])

    def ask_for_too_much():
        gc.collect()
        before = _C.memory_stats(cuda)["allocated"]
        _C.set_memory_limit(1, cuda)
        with pytest.raises(MemoryError):
            megac.zeros(1 << 24)
        _C.set_memory_limit(0, cuda)
        cached = LAYERS * 160 * (2 * SIZES["hidden_size"] + SIZES["ffn_hidden_size"]) * 2
        assert before - _C.memory_stats(cuda)["allocated"] == cached

    np.testing.assert_array_equal(gradient(ask_for_too_much), gradient(lambda: None))


def test_a_cached_norm_output_that_was_overwritten_is_recomputed(cuda):
    run = Run(cuda, **GPT)
    run.gradients()
    layer = run.model.decoder.layers[0]

    def gradient(overwrites):
        run.optimizer.zero_grad()
        normed = layer.pre_mlp_layernorm(megac.tensor(np.eye(5, SIZES["hidden_size"], dtype=np.float32)))
        loss = layer.mlp(normed).sum()
        if overwrites:
            normed.detach().fill_(7)
        loss.backward()
        return layer.mlp.linear_fc1.weight.grad.numpy()

    np.testing.assert_array_equal(gradient(True), gradient(False))
