"""Adapters in a model: against the merged weights, in generation, and what they cost."""

import numpy as np
import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.lora import CASES, EXPERTS, adapted_model, randomize_adapters
from support.optimizers import muon_update, relative_error
from support.simulator import needs_simulator, take_counts
from support.steps import LLAMA, Run

import megac
from megac import _C
from megac.generation import Request, stream
from megac.model import add_lora, merge_lora
from megac.model.custom_layers import changed_layers
from megac.model.layer_spec import flops_per_sample
from megac.model.lora import adapted_linears
from megac.nn.lora import LoRA
from megac.tensor_parallel import ColumnParallelLinear

TOKENS = np.random.default_rng(0).integers(44, size=(2, 11))


def loss_of(model):
    loss = model.eval()(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean()
    loss.backward()
    return loss.item()


def assert_gradients_follow_from_the_merged_weights(case, tolerance=1e-4, **changes):
    """With W' = W + s B A, the chain rule gives dA = s B^T dW' and dB = s dW' A^T for each part."""
    model, merged = adapted_model(case, **changes), merge_lora(adapted_model(case, **changes)).requires_grad_()
    assert loss_of(model) == pytest.approx(loss_of(merged), rel=tolerance)
    weights = dict(merged.named_parameters())
    for path, linear in adapted_linears(model).items():
        lora, a, b, done = linear.lora, linear.lora_A.numpy(), linear.lora_B.numpy(), 0
        blocks = weights[f"{path}.weight"].grad.numpy().reshape(lora.groups, -1, a.shape[1])
        b, d_a, d_b = b.reshape(lora.groups, -1, b.shape[1]), [], []
        for (first, rows), own_a in zip(lora.parts, np.split(a, len(lora.parts)), strict=True):
            d_a.append(np.einsum("gor,goi->ri", b[:, done : done + rows], blocks[:, first : first + rows]))
            d_b.append(blocks[:, first : first + rows] @ own_a.T)
            done += rows
        for found, expected in ((linear.lora_A, np.concatenate(d_a)), (linear.lora_B, np.concatenate(d_b, 1))):
            expected = lora.scale * expected.reshape(found.shape)
            assert np.abs(found.grad.numpy() - expected).max() < tolerance * np.abs(expected).max(), path
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_gradients_are_those_of_the_merged_weights(case):
    model = assert_gradients_follow_from_the_merged_weights(case)
    assert all((p.grad is not None) == p.requires_grad == (".lora_" in name) for name, p in model.named_parameters())
    assert not changed_layers([model])


def test_cuda_gives_the_same(cuda):
    assert_gradients_follow_from_the_merged_weights("llama", num_layers=1)


@pytest.mark.parametrize("case, rank, parts", [("llama", 3, 3), ("gpt", 3, 1), ("gpt", 96, 1)])
def test_muon_orthogonalizes_each_part_of_an_adapter_alone(case, rank, parts):
    """At rank 96, A has as many rows as the fused weight, whose parts it does not have."""
    model = adapted_model(case, lora_rank=rank)
    qkv = model.decoder.layers[0].self_attention.linear_qkv
    optimizer = megac.optim.Muon(model, 1.0, weight_decay=0.0, fp32_matmul_prec="high")
    optimizer.zero_grad()
    loss_of(model)
    before, grads = zip(*((p.numpy(), p.grad.numpy()) for p in (qkv.lora_A, qkv.lora_B)), strict=True)
    optimizer.step()
    b_parts = np.tile(np.repeat(range(3), [16, 8, 8]), 2) if parts > 1 else np.zeros(96)
    for factor, old, grad, part_of in zip(
        (qkv.lora_A, qkv.lora_B), before, grads, (np.repeat(range(parts), rank), b_parts), strict=True
    ):
        for rows in (part_of == part for part in range(parts)):
            assert relative_error((old - factor.numpy())[rows], muon_update(grad[rows])) < 1e-3


def test_each_part_changes_only_its_own_rows():
    base, merged = small_model("llama").state_dict(), merge_lora(adapted_model("q and v")).state_dict()
    changed = {name: (merged[name] != base[name]).any(-1) for name in base if name.startswith("decoder.layers.0.")}
    assert {name.split(".", 4)[4]: rows.tolist() for name, rows in changed.items() if rows.any()} == {
        "linear_qkv.weight": ([True] * 16 + [False] * 8 + [True] * 8) * 2,
        "linear_fc1.weight": [False] * 32 + [True] * 32,
    }


def test_new_adapters_change_nothing_and_start_alike_from_the_config_and_from_add_lora():
    plain, added, built = small_model("llama").eval(), small_model("llama"), small_model("llama", lora_rank=4)
    add_lora(added, 4).eval()
    assert added.config == built.config
    np.testing.assert_equal(added.state_dict(), built.state_dict())
    np.testing.assert_array_equal(added(TOKENS).numpy(), plain(TOKENS).numpy())
    with pytest.raises(megac.InputError, match="adapters of rank 4 already"):
        add_lora(added, 2)


@pytest.mark.parametrize("rows", [5, 19])
def test_each_part_has_a_dropout_mask_of_its_own(device, rows):
    linear, batch = ColumnParallelLinear(8, 16, False, init_method=megac.nn.init.zeros_), megac.Batch(1, rows)
    linear.lora_A, linear.lora_B = (megac.nn.Parameter(np.tile(np.eye(8), (2, 1))) for _ in range(2))
    linear.lora = LoRA(3.0, 0.5, 7, 1, ((0, 8), (8, 8)))
    y = linear(megac.ones(rows, 8), batch)[0].numpy()
    assert set(y.flat) == {0, 6}
    assert (y[:, :8] != y[:, 8:]).any()
    x = megac.ones(rows, 8).requires_grad_()
    linear(x, batch)[0].sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), y[:, :8] + y[:, 8:])
    for parameter in (linear.lora_A, linear.lora_B):
        np.testing.assert_array_equal(parameter.grad.numpy(), np.repeat(y.sum(0).reshape(2, 8), 8, 0))
    assert set(linear.eval()(x, batch)[0].numpy().flat) == {3}


@pytest.mark.parametrize("case", ["llama", "hybrid", "deepseek"])
def test_decoding_follows_the_adapters(case):
    model, prompts = adapted_model(case, lora_dropout=0.5), prompts_of("llama", [1, 18])
    assert assert_steps_match(model, prompts, decoded(model, prompts, 3), 1e-4) == 6
    if case == "deepseek":
        assert model.decoder.layers[0].self_attention.cache_specs(megac.float32)["cache"].row_shape == (10 + 8,)


@needs_simulator
@pytest.mark.parametrize("case", ["q and v", "deepseek"])
def test_cuda_graphs_replay_the_adapters(cuda, case):
    model = adapted_model(case, num_layers=1, lora_dropout=0.5, params_dtype=megac.bfloat16)
    request = Request([1, 2, 3], 5, seed=1, top_logprobs=2)
    assert list(stream(model, request, cuda_graphs=False)) == list(stream(model, request))
    assert take_counts()["cudaGraphLaunch"]


def test_recomputation_changes_no_bit():
    settings = LLAMA | {"lora_rank": 4, "lora_dropout": 0.3, "hidden_size": 32}
    recomputed = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    assert Run("cpu", **settings).curve(3) == Run("cpu", **settings | recomputed).curve(3)


@pytest.mark.parametrize("targets", [None, "linear_fc1", "linear_fc2"])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_fp8_gives_gradients_near_those_of_bf16(recipe, targets):
    def gradients(**fp8):
        run = Run("cpu", **LLAMA, num_layers=1, params_dtype=megac.bfloat16, lora_rank=4, lora_targets=targets, **fp8)
        for parameter in run.optimizer.parameters:
            run.optimizer.write(parameter, "master", megac.randn(*parameter.shape) * 0.05)
        run.curve(1)  # for the delayed scales
        run.gradients()
        return np.concatenate([run.optimizer.read(p, "grad").numpy().ravel() for p in run.optimizer.parameters])

    found, expected = gradients(fp8="e4m3", fp8_recipe=recipe), gradients()
    assert 0 < np.linalg.norm(found - expected) < 0.25 * np.linalg.norm(expected)


def test_a_frozen_weight_runs_no_wgrad_gemm_and_saves_no_input():
    linear, x = ColumnParallelLinear(64, 1, False).requires_grad_(False), megac.randn(1000, 64).requires_grad_()
    linear(x)
    before = megac.memory_stats()["allocated"]
    y = linear(x + 1)[0]
    assert megac.memory_stats()["allocated"] - before < 64_000
    y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy()[0], linear.weight.numpy()[0])

    config = adapted_model("llama").config
    weights = 2 * (32 * 64 + 32 * 32 + 3 * 32 * 32) + 32 * 64
    assert flops_per_sample(merge_lora(adapted_model("llama")).config, 8) - flops_per_sample(config, 8) == 16 * weights


def test_the_routers_bias_is_frozen_too():
    settings = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "hidden_size": 32}
    run = Run("cpu", **LLAMA | EXPERTS | settings, lora_rank=2)
    run.curve(2)
    assert not run.model.decoder.layers[0].mlp.router.expert_bias.numpy().any()


def test_a_wrapped_layer_keeps_its_adapter_but_takes_no_new_one():
    class Wrapper(megac.nn.Module):
        def __init__(self, inner):
            self.inner = inner

        def forward(self, x, batch):
            return self.inner(x, batch)

    model, plain = adapted_model("llama", lora_dropout=0.3), small_model("llama")
    outputs = []
    for wraps in (False, True):
        for each in (model, plain) * wraps:
            each.decoder.layers[0].mlp.linear_fc2 = Wrapper(each.decoder.layers[0].mlp.linear_fc2)
        _C.set_random_state(1, 1)
        outputs.append(model(TOKENS).numpy())
    np.testing.assert_array_equal(*outputs)
    with pytest.raises(megac.InputError, match=r"layers\.0\.mlp\.linear_fc2 is a Wrapper"):
        add_lora(plain, 2)
    assert all(parameter.requires_grad for parameter in plain.parameters())
    randomize_adapters(add_lora(plain, 2, targets=["linear_fc1"]))(TOKENS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_targets": "in_proj"}, "has 'in_proj', but this model's targets are q_proj, k_proj"),
        ({"lora_targets": "c_attn v_proj"}, "all of linear_qkv as one matrix, and its part v_proj"),
        ({"lora_targets": "linear_fc1", "num_experts": 2}, "routed experts take no adapters"),
        ({"lora_targets": " ,"}, "lora_targets is empty"),
        ({"lora_rank": 0}, "lora_rank is 0"),
        ({"lora_alpha": -1.0}, "lora_alpha is -1"),
        ({"lora_dropout": 1.0}, "lora_dropout is 1"),
        ({"lora_rank": None}, "lora_alpha needs lora_rank"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(megac.InputError, match=message):
        adapted_model("llama", **settings)
