"""A whole step of a small DeepSeek-V3, with latent attention, YaRN, experts and two MTP depths, against Megatron's."""

import pytest
from support.megatron_steps import (
    assert_all_close,
    assert_close,
    load_fixture,
    recorded_model,
    run_recorded_step,
    tensors_in,
)

import megac

MODEL = load_fixture("deepseek_model")
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def test_the_tokens_losses_match_megatron(device):
    with megac.no_grad():
        losses = recorded_model(MODEL)(MODEL["tokens"][0], labels=MODEL["labels"][0])
    assert_close(losses.numpy(), MODEL["token_losses"][0])


@pytest.mark.parametrize(
    ("device", "name", "settings"),
    [
        ("cpu", "deepseek_step", {}),
        ("cpu", "deepseek_step_per_token", {}),
        ("cpu", "deepseek_step", RECOMPUTE),
        pytest.param("cuda", "deepseek_step", {}, marks=pytest.mark.long),
        ("cuda", "deepseek_step_per_token", {}),
    ],
    indirect=["device"],
)
def test_losses_gradients_and_expert_biases_match_megatron(device, name, settings):
    model, step = recorded_model(MODEL, **settings), load_fixture(name)
    gradients, logged = run_recorded_step(model, MODEL, per_token_loss=name.endswith("per_token"))
    assert_all_close(logged, tensors_in(step, "log"))
    assert_all_close(gradients, tensors_in(step, "grad"))
    biases = {name: bias.numpy() for name, bias in model.named_buffers() if name.endswith("expert_bias")}
    assert_all_close(biases, tensors_in(step, "updated"))
