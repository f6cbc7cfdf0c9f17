"""Hooks on the built-in models' sublayers, and `output_hidden_states`."""

import copy
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.decoding import small_model
from support.latent import DEEPSEEK
from support.overrides import changed, override, patch, sublayers
from support.ranks import needs_mpi, on_ranks
from support.simulator import needs_simulator, take_counts

import megac
from megac.generation import Request, stream
from megac.model.custom_layers import changed_layers

TOKENS = np.random.default_rng(0).integers(40, size=(2, 7))
KEPT = np.arange(7) < [[7], [4]]
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
TOP_1 = {"num_experts": 16, "moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True}
MODELS = {
    "gpt": ("gpt", {"qk_layernorm": True}),
    "glm": ("glm 2-D learned", {"deepnorm_alpha": 2.0, "shrink_embedding_gradient_alpha": 0.25}),
    "hybrid": ("hybrid", {}),
    "experts with biases": ("gpt", {"num_layers": 1, "num_experts": 4, "moe_expert_capacity_factor": 0.5}),
    "one expert for each token": ("llama", {"num_layers": 1, **TOP_1}),
    "latent with experts": ("llama", DEEPSEEK | {"num_query_groups": None, "num_experts": 4}),
}
KINDS = "forward_pre", "forward", "full_backward_pre", "full_backward"


def model_of(name, **settings):
    return small_model(MODELS[name][0], **MODELS[name][1] | settings)


def run(model, **options):
    megac.manual_seed(0)
    positions = np.stack([TOKENS % 5, TOKENS % 3], 1) if model.config.position_axes == 2 else None
    return model(TOKENS, positions, KEPT, labels=TOKENS[:, ::-1], **options)


def gradients(model):
    model.zero_grad()
    run(model).mean().backward()
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in model.parameters()])


def assert_close(found, expected, tolerance=1e-5):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def hook_everything(model, stack):
    """Returns the counts of the calls of each sublayer's hooks."""
    calls, modules = Counter(), dict(model.named_modules())
    for key in ((path, kind) for path in sublayers(model) for kind in KINDS):
        register, calls[key] = getattr(modules[key[0]], f"register_{key[1]}_hook"), 0
        stack.enter_context(register(lambda *args, key=key: calls.update([key])))
    return calls


@pytest.mark.parametrize("recomputation", [{}, RECOMPUTED])
@pytest.mark.parametrize("name", MODELS)
def test_every_hook_runs_once_and_changes_only_the_rounding(name, recomputation):
    model = model_of(name, **recomputation)
    expected = gradients(model)
    with ExitStack() as stack:
        calls = hook_everything(model, stack)
        assert changed_layers([model]) == []
        assert_close(gradients(model), expected)
    assert_array_equal(gradients(model), expected)
    assert {key: count for key, count in calls.items() if count != 1} == {}


def test_hooks_run_on_the_gpu_in_16_bits(cuda):
    model = model_of("hybrid", params_dtype=megac.bfloat16, hybrid_layer_pattern="M*-E", num_experts=2)
    expected = gradients(model)
    with ExitStack() as stack:
        calls = hook_everything(model, stack)
        assert_close(gradients(model), expected, 0.05)
    assert set(calls.values()) == {1}


@pytest.mark.parametrize("recomputation", [{}, RECOMPUTED])
def test_a_hook_on_one_sublayer_can_replace_its_output_or_keep_it_for_its_gradient(recomputation):
    for path in sublayers(model_of("gpt", num_layers=1)):
        patched, hooked, keeping = (
            model_of("gpt", num_layers=1, **each) for each in ({}, recomputation, recomputation)
        )
        scale, kept = megac.ones((), requires_grad=True), []
        override(patched, path, patch, lambda y: 1.5 * y)
        dict(hooked.named_modules())[path].register_forward_hook(lambda _, x, y: changed(y, lambda y: 1.5 * y))
        assert_close(gradients(hooked), gradients(patched))

        override(patched := model_of("gpt", num_layers=1), path, patch, scale.mul)
        gradients(patched)
        dict(keeping.named_modules())[path].register_forward_hook(lambda _, x, y, kept=kept: kept.append(y))
        loss = run(keeping).mean()
        (output,) = (y[0] if isinstance(y, tuple) else y for y in kept)
        output.retain_grad()
        loss.backward()
        assert (output.grad * output).sum().item() == pytest.approx(scale.grad.item(), abs=1e-4), path


def double_gradient(module, args, y):
    y[0].register_hook(lambda grad: 2 * grad)


EFFECTS = {
    "gradient hook": double_gradient,
    "write": lambda module, args, y: (y[0].detach().mul_(2), None)[1],
    "loss": lambda module, args, y: args[1].add_loss("size", y[0].square().mean()),
    "draw": lambda module, args, y: (megac.rand(1), None)[1],
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_recomputation_loses_no_effect_of_a_hook(effect):
    found = []
    for model in (model_of("gpt"), model_of("gpt", **RECOMPUTED)):
        model.decoder.layers[0].mlp.linear_fc1.register_forward_hook(EFFECTS[effect])
        found.append(gradients(model))
    assert_array_equal(*found)


def test_a_layer_whose_hook_only_looks_is_still_recomputed_even_if_the_hook_is_removed_before_that():
    model, norms, runs = model_of("gpt", **RECOMPUTED), [], []
    mlp = model.decoder.layers[0].mlp
    override(model, "decoder.layers.0.input_layernorm", patch, lambda y: runs.append(1) or y)
    with mlp.linear_fc1.register_forward_hook(lambda _, args, y: norms.append(y[0].detach().norm())):
        loss = run(model).mean()
    loss.backward()
    assert (len(norms), len(runs)) == (1, 2)


def test_a_copy_of_a_model_shares_its_hooks():
    model, calls = model_of("gpt"), []
    handle = model.decoder.register_forward_hook(lambda module, *_: calls.append(module))
    clone = copy.deepcopy(model)
    handle.remove()
    run(model), run(clone)
    assert calls == [clone.decoder]


def test_generation_shows_a_hook_only_the_users_tokens_and_obeys_it():
    model, rows = model_of("hybrid"), []
    model.decoder.layers[1].self_attention.linear_qkv.register_forward_hook(lambda _, x, y: rows.append(len(x[0])))
    model.output_layer.register_forward_hook(lambda _, x, logits: logits + 1e4 * (np.arange(logits.size(-1)) == 9))
    assert megac.generate(model, [[1, 2, 3]], 3) == [[1, 2, 3, 9, 9, 9]] and rows == [3, 1, 1]
    model.register_forward_hook(lambda *args: None)
    with pytest.raises(megac.InputError, match="would skip the hook on the model itself"):
        megac.generate(model, [[1, 2, 3]], 3)


@needs_simulator
def test_decoding_leaves_its_cuda_graphs_while_a_hook_exists(cuda):
    model, calls = small_model("llama", num_layers=1), []
    tokens = stream(model, Request([1], 9, seed=1))

    def launches(steps):
        take_counts()
        for _ in range(steps):
            next(tokens)
        return take_counts().get("cudaGraphLaunch", 0)

    assert launches(4)
    with model.decoder.layers[0].mlp.linear_fc2.register_forward_hook(lambda *args: calls.append(1)):
        assert (launches(2), len(calls)) == (0, 2)
    assert (launches(2), len(calls)) == (2, 2)


def states_and_their_gradients(model):
    losses, states = run(model, output_hidden_states=True)
    for state in states:
        state.retain_grad()
    losses.mean().backward()
    return np.array([[state.numpy(), state.grad.numpy()] for state in states])


@pytest.mark.parametrize("recomputation", [{}, RECOMPUTED])
def test_hidden_states_are_the_layers_inputs_and_the_final_norms_output(recomputation):
    model, seen = model_of("gpt"), []
    for module in (model.embedding, model.decoder.layers[0], model.decoder.final_layernorm):
        module.register_forward_hook(lambda _, args, y: y.retain_grad() or seen.append(y))
    expected = gradients(model)
    found = states_and_their_gradients(other := model_of("gpt", **recomputation))
    assert found.shape == (3, 2, 2, 7, 32) and not found[:, :, ~KEPT].any()
    assert_allclose(found[:, :, KEPT], [[y.numpy(), y.grad.numpy()] for y in seen], atol=1e-6)
    assert_close(np.concatenate([parameter.grad.numpy().ravel() for parameter in other.parameters()]), expected)
    assert not any(module._hooks for module in other.modules())


def trained_under_hooks(zero_stage, **settings):
    """Returns the hidden states, and the weights after a step with hooks on every sublayer and parameter."""
    settings |= {"hybrid_layer_pattern": "M*-E", "num_experts": 4, "add_bias_linear": True}
    model = model_of("hybrid", hidden_dropout=0, attention_dropout=0, **settings)
    states = states_and_their_gradients(model)
    model.zero_grad()
    optimizer = megac.optim.SGD(model, lr=0.1, zero_stage=zero_stage)
    with ExitStack() as stack:
        calls = hook_everything(model, stack)
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: -2 * grad)
        optimizer.zero_grad()
        run(model).mean().backward()
        optimizer.step(1 / megac.mpu.get_data_parallel_world_size())
    assert set(calls.values()) == {1}
    return states, np.concatenate(list(model.state_dict().values()), axis=None)


def trained_in_several_layouts():
    results = []
    for tensor_ranks, zero_stage in ((2, 0), (1, 0), (1, 1), (1, 2), (1, 3)):
        megac.mpu.initialize_model_parallel(tensor_ranks)
        results.append(trained_under_hooks(zero_stage, sequence_parallel=tensor_ranks > 1, **RECOMPUTED))
        megac.mpu.destroy_model_parallel()
    return results


@needs_mpi
def test_hooks_and_hidden_states_agree_under_sequence_parallelism_and_zero():
    expected = trained_under_hooks(0)
    for results in on_ranks(2, trained_in_several_layouts):
        for states, weights in results:
            assert_close(states, expected[0])
            assert_close(weights, expected[1])
