"""The router, its losses and a whole step, against values that Megatron computed."""

import json

import numpy as np
from support.megatron_steps import (
    assert_all_close,
    assert_close,
    load_fixture,
    recorded_model,
    run_recorded_step,
    tensors_in,
)

import megac
from megac.model import ModelConfig, Router

ROUTING, CAPACITY, LOSSES = map(load_fixture, ("routing", "capacity", "losses"))
FIELDS = {"use_pre_softmax": "pre_softmax", "scaling_factor": "topk_scaling_factor"}
FIELDS |= {"expert_bias": "enable_expert_bias"}


def cases(fixture):
    return json.loads(str(fixture["cases"])).items()


class GivenLogits(Router):
    def gating(self, x):
        return x


def router_of(fixture, **settings):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "vocab_size": 8, "num_experts": 16}
    router = GivenLogits(ModelConfig(**sizes, position_embedding_type="none", **{"moe_router_topk": 4} | settings), 0)
    if router.expert_bias is not None:
        router.expert_bias.copy_(fixture["expert_bias"])
    return router


def dense(weights, ids):
    """Megatron's form: the weights and a mask, each [tokens, experts]."""
    is_chosen = ids.numpy()[..., None] == np.arange(16)
    return (is_chosen * weights.detach().numpy()[..., None]).sum(1), is_chosen.any(1)


def test_routing_matches_megatron(device):
    for name, case in cases(ROUTING):
        router = router_of(ROUTING, **{f"moe_router_{FIELDS.get(key, key)}": value for key, value in case.items()})
        logits = megac.tensor(ROUTING["logits"], requires_grad=True)
        weights, ids = router(logits, megac.Batch(3, 8))
        weights.backward(np.take_along_axis(ROUTING["dweights"], ids.numpy(), 1))
        found, is_chosen = dense(weights, ids)
        assert (is_chosen == ROUTING[f"{name}.map"]).all(), name
        assert_close(found, ROUTING[f"{name}.weights"], name=name)
        assert_close(logits.grad.numpy(), ROUTING[f"{name}.dlogits"], name=name)


def test_dropping_matches_megatron_but_keeps_the_first_tokens_by_position(device):
    for name, case in cases(CAPACITY):
        policy = case.get("drop_policy", "probs")
        router = router_of(CAPACITY, moe_expert_capacity_factor=case["capacity_factor"], moe_token_drop_policy=policy)
        found, is_kept = dense(*router(megac.tensor(CAPACITY["logits"]), megac.Batch(3, 8)))
        expected = CAPACITY[f"{name}.weights"]
        if policy == "position":
            assert (is_kept.sum(0) == CAPACITY[f"{name}.map"].sum(0)).all()
            expected = CAPACITY["weights"] * (CAPACITY["map"].cumsum(0) <= CAPACITY[f"{name}.capacity"])
        assert (is_kept == (expected > 0)).all(), name
        assert_close(found, expected, name=name)


def test_losses_match_megatron(device):
    for name, case in cases(LOSSES):
        keep = ~LOSSES["padding"] if case.pop("padding", False) else np.ones(24, bool)
        weight = 24 if case.pop("calculate_per_token_loss", False) else 1
        router, counts = router_of(LOSSES, **case), 0
        for number in range(2):
            logits = megac.tensor(LOSSES["logits"][number][keep], requires_grad=True)
            with megac.collect_aux_losses() as aux:
                counts += dense(*router(logits, megac.Batch(3, 8, keep=keep.reshape(3, 8))))[1].sum(0)
            (aux.total() * weight).backward()
            logged = {key.partition(".")[2]: LOSSES[key] for key in LOSSES if key.startswith(f"{name}.")}
            expected = {key: values[number] for key, values in logged.items() if key.endswith("_loss")}
            assert_all_close({key: value.item() for key, value in aux.by_name().items()}, expected)
            assert_close(logits.grad.numpy(), logged["dlogits"][number][keep], name=name)
        assert "counts" not in logged or (counts == logged["counts"]).all()


def test_the_bias_update_matches_megatron_in_bf16_too(device):
    """The last layer has counts that bf16 cannot tell apart, and bf16 would also round the update away."""
    fixture = load_fixture("bias_update")
    settings = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    for counts, bias, updated in zip(fixture["counts"], fixture["bias"], fixture["updated"], strict=True):
        router = router_of({"expert_bias": bias}, **settings, moe_router_bias_update_rate=float(fixture["rate"]))
        router.bfloat16().update_bias(megac.tensor(counts).to(device))
        assert router.expert_bias.dtype == megac.float32
        assert (router.expert_bias.numpy() == updated).all()


def test_a_step_matches_megatron(device):
    fixture, step = load_fixture("softmax_model"), load_fixture("softmax_step")
    model = recorded_model(fixture)
    with megac.no_grad():
        losses = model.eval()(fixture["tokens"][0], labels=fixture["labels"][0])
    assert_close(losses.numpy(), fixture["token_losses"][0])
    gradients, logged = run_recorded_step(model.train(), fixture)
    assert_all_close(gradients, tensors_in(step, "grad"))
    assert_all_close(logged, tensors_in(step, "log"))
