"""The expert layer in a model: its definition, its counts, generation, and routers of one's own."""

import numpy as np
import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.megatron_steps import assert_close
from support.models import tiny_gpt, train_step
from support.steps import LLAMA, Run

import megac
from megac import optim
from megac.model import MoELayer, Router
from megac.model.custom_layers import changed_layers
from megac.model.experts import expert_layers
from megac.model.layer_spec import flops_per_sample

SPARSE = {"num_experts": 4, "moe_ffn_hidden_size": 16}
BIASED = SPARSE | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
LOSSES = {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"], "moe_z_loss_coeff": 0.01}
LOSSES |= {"moe_aux_loss_coeff": [0.1, 0.2, 0.3]}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
TOKENS = np.random.default_rng(0).integers(50, size=(3, 11))


def loads(model):
    return np.array([layer.load.numpy() for layer in expert_layers([model])])


def biases(model):
    return np.array([layer.router.expert_bias.numpy() for layer in expert_layers([model])])


@pytest.mark.parametrize("on_input", [False, True])
def test_latent_and_shared_experts_with_biases_match_their_definition(device, rng, on_input):
    settings = {"moe_latent_size": 8, "moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True}
    settings |= {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": on_input}
    layer = MoELayer(tiny_gpt(**SPARSE, **settings, activation="squared_relu").config, 0)
    p = {name: rng.normal(0, 0.3, value.shape) for name, value in layer.state_dict().items()}
    layer.load_state_dict(p)

    def linear(name, x, e=...):
        return p[f"{name}.weight"][e] @ x + p[f"{name}.bias"][e]

    def mlp(name, x, e=...):
        return linear(f"{name}.linear_fc2", linear(f"{name}.linear_fc1", x, e).clip(0) ** 2, e)

    def definition(x):
        z, latent = linear("router", x), linear("fc1_latent_proj", x)
        e, w = z.argmax(), np.exp(z.max()) / np.exp(z).sum()
        routed = mlp("experts", w * latent, e) if on_input else w * mlp("experts", latent, e)
        gate = 1 / (1 + np.exp(-p["shared_experts.gate_weight"] @ x))
        return linear("fc2_latent_proj", routed) + gate * mlp("shared_experts", x)

    x = rng.normal(size=(9, 32))
    assert_close(layer(megac.tensor(x), megac.Batch(1, 9)).detach().numpy(), [*map(definition, x)])


@pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16])
def test_reruns_and_recomputation_give_the_same_bits_and_count_each_token_once(dtype):
    settings = LLAMA | BIASED | LOSSES | {"moe_input_jitter_eps": 0.1, "moe_expert_capacity_factor": 1.0}
    settings |= {"hidden_size": 32, "moe_shared_expert_intermediate_size": 8, "params_dtype": dtype}
    results = []
    for more in ({}, {}, RECOMPUTED, {"recompute_granularity": "selective"}):
        run = Run("cpu", **settings | more)
        results.append((run.curve(3), run.digest(), biases(run.model).tolist(), loads(run.model).tolist()))
    assert all(result == results[0] for result in results)
    assert loads(run.model).sum(1).tolist() == [2 * 2 * 37 * 2] * 2 and loads(run.model)[:, -1].all()


def test_the_bias_follows_the_load_of_real_tokens_in_training_once_a_step():
    model, keep = tiny_gpt(**BIASED), np.arange(11) < np.array([[11], [0], [4]])
    first, second = optim.SGD(model.decoder), optim.SGD(model.embedding)
    model.eval()(TOKENS)
    for _ in range(2):
        model.train()(TOKENS, None, keep, TOKENS).mean().backward()
    assert not biases(model).any()
    first.step(), second.step()
    load = loads(model)[:, :-1]
    assert load.sum(1).tolist() == [2 * 15 * 2] * 2
    assert (biases(model) == np.float32(1e-3) * np.sign(15 - load)).all() and biases(model).any()


def test_a_frozen_routers_bias_does_not_move():
    model = tiny_gpt(**BIASED)
    model.decoder.layers[0].mlp.router.requires_grad_(False)
    train_step(model, optim.AdamW(model), TOKENS)
    assert biases(model).any(1).tolist() == [False, True]


def test_each_layer_has_a_balance_loss_of_its_own():
    """Two layers send all tokens to different experts. Pooled, their counts would look balanced."""
    model = tiny_gpt(**SPARSE, moe_aux_loss_coeff=0.5)
    for layer, bias in zip(model.decoder.layers, ([30, 30, 0, 0], [0, 0, 30, 30]), strict=True):
        layer.mlp.router.bias.assign(np.float32(bias))
    optimizer = optim.AdamW(model)
    with megac.collect_aux_losses() as aux:
        losses = model(TOKENS, labels=TOKENS)
    (losses.mean() + aux.total()).backward()
    assert aux.by_name()["load_balancing_loss"].item() == pytest.approx(2)
    assert aux.total().item() == pytest.approx(2 * 0.5 * 2)
    assert np.isfinite(optimizer.step())
    assert loads(model).tolist() == [[33, 33, 0, 0, 0], [0, 0, 33, 33, 0]]


def test_a_micro_batch_of_padding_alone_adds_nothing(device):
    model = tiny_gpt(**BIASED, **LOSSES, moe_expert_capacity_factor=1.0, moe_input_jitter_eps=0.1)
    optimizer = optim.AdamW(model)
    model(TOKENS, None, np.zeros_like(TOKENS), TOKENS).mean().backward()
    assert optimizer.step() == 0 and not loads(model).any() and not biases(model).any()


def test_forced_routing_ignores_the_router_but_trains_it():
    def loads_of_two_steps(**settings):
        model = tiny_gpt(**SPARSE, **settings)
        router = model.decoder.layers[0].mlp.router
        router.bias.assign(np.float32([9, 9, 0, 0]))
        optimizer, found = optim.SGD(model, lr=0), []
        for step in range(2):
            train_step(model, optimizer, np.tile(TOKENS, (10, 1)), step)
            found.append(loads(model)[0, :-1])
        assert router.weight.grad.numpy().any()
        return np.array(found) / 150

    assert np.abs(loads_of_two_steps(moe_router_force_load_balancing=True) - 1).max() < 0.25
    assert (
        np.sort(loads_of_two_steps(moe_router_force_load_balancing=True, moe_router_force_biased=-50))[:, 0] == 0
    ).all()


def test_flops_count_the_active_experts():
    settings = {"moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 24, "gate": "first"}
    for latent, routed in ((None, 3 * 32 * 2 * 16), (8, 3 * 8 * 2 * 16 + 2 * 32 * 8)):
        sparse = tiny_gpt(**SPARSE, **settings, moe_latent_size=latent, ffn_hidden_size=24).config
        dense = tiny_gpt(gate="first", ffn_hidden_size=24).config
        assert flops_per_sample(sparse, 10) - flops_per_sample(dense, 10) == 6 * 10 * routed


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"moe_layer_freq": 2}), ("glm", {}), ("hybrid", {"hybrid_layer_pattern": "ME*E", "moe_latent_size": 8})],
)
def test_decoding_matches_full_passes_and_drops_no_token(family, settings):
    settings |= BIASED | {"moe_input_jitter_eps": 0.5, "moe_shared_expert_intermediate_size": 8}
    prompts = prompts_of(family, [2, 5, 20])
    answers = decoded(small_model(family, **settings, moe_expert_capacity_factor=0.5), prompts, 3)
    assert assert_steps_match(small_model(family, **settings), prompts, answers) >= 6


def test_decoding_in_bf16_does_not_depend_on_the_batch(device):
    settings = {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True, "num_layers": 1}
    model, prompts = small_model("llama", **BIASED, **settings, params_dtype=megac.bfloat16), prompts_of("", [2, 3])
    assert decoded(model, prompts, 4)[1] == decoded(model, prompts[1:], 4)[0]


class EvenExperts(Router):
    def routing(self, logits, batch):
        return super().routing(logits.masked_fill(np.arange(4) % 2 == 1, -np.inf), batch)


class Argmax(Router):
    def routing(self, logits, batch):
        return logits.softmax(-1).amax(-1, keepdim=True), logits.argmax(-1, keepdim=True)


@pytest.mark.parametrize(("kind", "choices"), [(EvenExperts, 2), (Argmax, 1)])
def test_a_subclassed_router_trains_is_counted_and_generates(kind, choices):
    model, prompts = small_model("llama", **SPARSE, **RECOMPUTED, moe_aux_loss_coeff=0.1), prompts_of("llama", [3, 6])
    assert changed_layers([model]) == []
    router = model.decoder.layers[1].mlp.router = kind(model.config, 1)
    train_step(model, optim.AdamW(model), TOKENS)
    load = model.decoder.layers[1].mlp.load.numpy()
    assert load.sum() == 30 * choices and (kind is Argmax or load.tolist() == [30, 0, 30, 0, 0])
    assert np.isfinite(router.weight.grad.numpy()).all() and router.weight.grad.numpy().any()
    assert changed_layers([model]) == [f"decoder.layers.1.mlp.router ({kind.__name__})"]
    assert assert_steps_match(model, prompts, decoded(model, prompts, 2)) == 4


def test_a_patched_linear_layer_of_the_experts_is_called():
    model = tiny_gpt(**SPARSE)
    mlp = model.decoder.layers[0].mlp
    mlp.experts.linear_fc2.forward = lambda x, counts: megac.zeros(sum(counts), model.config.hidden_size)
    mlp.shared_experts = None
    assert not mlp(megac.randn(6, model.config.hidden_size), megac.Batch(2, 3)).any()
