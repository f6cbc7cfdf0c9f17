"""Whole steps of models in FP8, on both devices."""

import gc
from collections import Counter

import numpy as np
import pytest
from support.steps import GPT, LLAMA, MICRO_BATCHES, Run

import megac
from megac import _C
from megac.tensor_parallel import ColumnParallelLinear

RECIPES = ["delayed", "tensorwise", "blockwise"]
SMALL = {"params_dtype": megac.bfloat16, "hidden_size": 32, "ffn_hidden_size": 48}
MIXER = {"mamba_head_dim": 4, "mamba_state_dim": 8, "mamba_num_groups": 2, "position_embedding_type": "none"}
FAMILIES = {
    "gpt": GPT,
    "llama": LLAMA | {"hidden_dropout": 0},
    "glm": GPT | {"gate": "second", "deepnorm_alpha": 2.0, "deepnorm_beta": 0.5},
    "hybrid": MIXER | {"hybrid_layer_pattern": "M*-", "num_layers": 3},
}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def start(family, recipe, device="cpu", **settings):
    return Run(
        device, **SMALL | FAMILIES[family] | {"fp8": recipe and "e4m3", "fp8_recipe": recipe or "delayed"} | settings
    )


def kernels_of_a_step(run):
    _C.start_profile()
    run.curve(1)
    return Counter(name for name, *_ in _C.stop_profile())


def distance(found, expected):
    found, expected = (np.concatenate([grad.ravel() for grad in grads.values()]) for grads in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_has_three_fp8_gemms_and_each_gradient_is_near_bf16s(family, recipe):
    """The first step shows that delayed scaling does not flush small gradients to zero before it has scales."""
    run, plain = start(family, recipe), start(family, None)
    for _ in range(2):
        found, expected = run.named_gradients(), plain.named_gradients()
        assert distance(found, expected) > 0
        for name in found:
            assert distance({name: found[name]}, {name: expected[name]}) < 0.15, name
        for each in (run, plain):
            each.optimizer.lr = 0
            each.optimizer.step()
    kernels, linears = kernels_of_a_step(run), 6 if family == "hybrid" else 8
    assert kernels["FP8 GEMM"] == 3 * linears * MICRO_BATCHES
    assert sum(n for name, n in kernels.items() if name.startswith("GEMM")) == 3 * MICRO_BATCHES  # the head's


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_reruns_and_recomputation_give_the_same_bits(family, recipe):
    runs = [start(family, recipe, **settings) for settings in ({}, {}, RECOMPUTE)]
    assert len({(*run.curve(3), run.digest()) for run in runs}) == 1


@pytest.mark.parametrize(
    "family, recipe",
    [
        ("llama", "delayed"),
        *(pytest.param(*case, marks=pytest.mark.long) for case in zip(("gpt", "glm", "hybrid"), RECIPES, strict=True)),
    ],
)
def test_cuda_follows_the_cpu_and_its_activation_cache_changes_no_bit(cuda, family, recipe):
    """A GPU caches the inputs' FP8 casts from its second backward pass on, but never under recomputation."""
    curves = [
        start(family, recipe, *device, **more).curve(2) for *device, more in ((cuda, {}), (cuda, RECOMPUTE), ({},))
    ]
    assert curves[0] == curves[1]
    np.testing.assert_allclose(curves[0], curves[2], rtol=0.02)


def test_the_kernels_that_write_tensors_find_their_amaxes():
    """Only the weights, and the results of attention's forward and backward kernels, need a pass of their own."""
    assert kernels_of_a_step(start("llama", "tensorwise"))["FP8 amax"] == 2 * (4 + 2 * MICRO_BATCHES)
    delayed = start("llama", "delayed")
    delayed.curve(1)
    assert kernels_of_a_step(delayed)["FP8 amax"] == kernels_of_a_step(start("llama", "blockwise"))["FP8 amax"] == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_saved_activations_shrink(device, recipe):
    def saved_bytes(recipe):
        run, tokens = start("llama", recipe, device, num_layers=1, ffn_hidden_size=128), np.zeros((4, 32), int)
        run.model(tokens, labels=tokens).mean().backward()
        gc.collect()
        before = _C.memory_stats()["allocated"]
        hidden = run.model.hidden_states(tokens, run.model.make_batch(megac.tensor(tokens)))
        return _C.memory_stats()["allocated"] - before - 2 * hidden.numel()

    assert saved_bytes(recipe) < 0.8 * saved_bytes(None)


def test_first_and_last_layers_stay_in_bf16_with_the_layers_that_a_user_adds():
    run = start("gpt", "delayed", num_layers=4, first_last_layers_bf16=True, num_layers_at_end_in_bf16=2)
    assert kernels_of_a_step(run)["FP8 GEMM"] == 3 * 4 * MICRO_BATCHES
    for layer in run.model.decoder.layers:
        layer.mlp.linear_fc1 = ColumnParallelLinear(32, 48, config=run.model.config)
    run.optimizer = megac.optim.AdamW(run.model)
    assert [layer.mlp.linear_fc1.fp8 is not None for layer in run.model.decoder.layers] == [False, True, False, False]


@pytest.mark.parametrize("recipe", RECIPES)
def test_overridden_sublayers_run_in_fp8(recipe):
    class Traced(ColumnParallelLinear):
        def forward(self, x, batch=None):
            return super().forward(x, batch)

    fused, run = start("gpt", recipe), start("gpt", recipe)
    for layer in run.model.decoder.layers:
        layer.mlp.linear_fc1.__class__ = layer.self_attention.linear_qkv.__class__ = Traced
    assert run.gradients().report() == fused.gradients().report()
    assert distance(run.named_gradients(), fused.named_gradients()) < 0.05
    assert kernels_of_a_step(run)["FP8 GEMM"] == 3 * 8 * MICRO_BATCHES
