"""GLM's model: recorded losses and gradients, the prefix mask, GLUs, DeepNorm, gradient shrink and the loss."""

import math

import numpy as np
import pytest
from support.glm import GLM, assert_close, by_name, losses_and_gradients, recorded, small_model

import megac
from megac.flags import parse_args
from megac.glm import build_mask_matrix, masked_loss
from megac.model import GPTModel
from megac.model.embedding import gradient_shrink
from megac.model.forward_context import ForwardContext, set_forward_context

RENAMED = {
    "layers": "decoder.layers",
    "final_layernorm": "decoder.final_layernorm",
    "query_key_value": "linear_qkv",
    "dense": "linear_proj",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
}
SMALL = "--glm --num-layers 2 --num-attention-heads 2 --seq-length 24 --position-embedding-type rotary"


def ours(name):
    return ".".join(RENAMED.get(part, part) for part in name.split("."))


def flags_of(text):
    return parse_args([*text.split(), "--vocab-size", 96, "--micro-batch-size", 2])


@pytest.mark.parametrize("case", recorded("tiny_model")["cases"], ids=by_name)
def test_losses_and_gradients_are_the_recorded_ones(device, case):
    model, weights = GPTModel(flags_of(case["flags"]).model_config), recorded("tiny_model")["weights"]
    model.load_state_dict(
        {ours(name): np.reshape(weights[name]["data"], weights[name]["shape"]) for name in case["grad"]}
    )
    batch = {key: np.array(value) for key, value in case["batch"].items()}
    mask = build_mask_matrix(batch["attention_mask"], 2, 24)
    losses = model(batch["text"], batch["position_id"], mask, labels=batch["target"])
    loss, _ = masked_loss(losses, batch["loss_mask"])
    assert_close(losses.numpy(), case["token_loss"], 1e-4)
    assert loss.item() == pytest.approx(case["loss"], abs=1e-4)
    loss.backward()
    parameters = dict(model.named_parameters())
    for name, expected in case["grad"].items():
        assert_close(parameters[ours(name)].gather(parameters[ours(name)].grad), expected, 1e-4, name)


def test_context_sees_all_context_and_an_answer_only_what_came_before(device, rng):
    """Two samples with contexts of 3 and 9 tokens keep their own masks on the fused attention."""
    model, tokens, mask = small_model(**GLM), rng.integers(90, size=(2, 12)), build_mask_matrix([3, 9], 2, 12)
    with megac.no_grad():
        before = model(tokens, None, mask).numpy()
        for column in (2, 3, 8, 9):
            changed = tokens + (np.arange(12) == column)
            moved = (model(changed, None, mask).numpy() != before).any(axis=2)
            assert moved.tolist() == [[column < context or i >= column for i in range(12)] for context in (3, 9)]


def test_recomputed_micro_batches_keep_their_own_masks_and_positions(device, rng):
    """Four forward passes come before any backward pass, as in a pipeline, and dropout is on."""
    tokens, labels, positions = rng.integers(12, size=(3, 4, 2, 12))

    def gradients(**settings):
        megac.manual_seed(5)
        model = small_model(**GLM, hidden_dropout=0.1, attention_dropout=0.1, **settings)
        masks = (build_mask_matrix([3 + i, 9 - i], 2, 12, [12 - i, 10]) for i in range(4))
        for loss in [model(*inputs).sum() for inputs in zip(tokens, positions, masks, labels, strict=True)]:
            loss.backward()
        return [parameter.grad.numpy() for parameter in model.parameters()]

    recomputed = gradients(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    np.testing.assert_equal(recomputed, gradients())


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("geglu", lambda g: g * (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2),
        ("swiglu", lambda g: g / (1 + np.exp(-g))),
        ("reglu", lambda g: np.maximum(g, 0)),
        ("liglu", lambda g: g),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_glu_activates_its_second_half(device, rng, name, activation):
    config = flags_of(f"{SMALL} --hidden-size 16 --glu-activation {name} --init-method-std 0.5").model_config
    mlp, x = GPTModel(config).decoder.layers[0].mlp, rng.normal(size=(5, 16))
    weights = mlp.state_dict()
    assert weights["linear_fc1.weight"].shape == (2 * 4 * 16, 16)
    first, second = np.split(x @ weights["linear_fc1.weight"].T, 2, axis=1)
    assert_close(mlp(megac.tensor(x)).numpy(), (first * activation(second)) @ weights["linear_fc2.weight"].T, 1e-5)


@pytest.mark.parametrize(("optimizer", "alpha"), [("adam", 2), ("sgd", math.sqrt(2))])
def test_deepnorm_is_initialized_as_in_its_paper(optimizer, alpha):
    more = "--hidden-size 256 --ffn-hidden-size 512 --glu-activation geglu --embedding-init-std 0.3"
    config = flags_of(f"{SMALL} {more} --deepnorm --optimizer {optimizer}").model_config
    model = GPTModel(config)
    layer = model.decoder.layers[1].state_dict()
    query, key, value = layer["self_attention.linear_qkv.weight"].reshape(2, 3, 128, 256).swapaxes(0, 1)
    found = query, key, value, layer["self_attention.linear_proj.weight"]
    assert [each.std() for each in found] == pytest.approx(np.divide([1, 1, 1 / alpha, 1 / alpha], 16), rel=0.02)
    for name in ("mlp.linear_fc1.weight", "mlp.linear_fc2.weight"):
        assert layer[name].std() == pytest.approx(math.sqrt(2 / 768) / alpha, rel=0.02)
    assert model.embedding.state_dict()["word_embeddings.weight"].std() == pytest.approx(0.3, rel=0.02)
    assert config.deepnorm_alpha == pytest.approx(alpha)


def test_the_shrink_factor_follows_the_recorded_schedule():
    schedule = recorded("schedules")["shrink"]
    steps = " ".join(map(str, schedule["steps"]))
    args = flags_of(
        f"{SMALL} --hidden-size 8 --shrink-embedding-gradient-alpha 0.1 --shrink-embedding-gradient-steps {steps}"
    )
    for step, alpha in schedule["step_to_alpha"]:
        with set_forward_context(ForwardContext(iteration=step - 1)):
            assert gradient_shrink(args.model_config) == pytest.approx(alpha, abs=1e-12)


def test_a_curriculum_truncates_the_tokens_the_mask_and_the_positions(rng):
    model = small_model(**GLM, position_axes=2)
    (tokens, labels), positions = rng.integers(90, size=(2, 2, 12)), rng.integers(12, size=(2, 2, 12))
    mask, clipped = (
        build_mask_matrix([[2, 4], [5, 1]], 2, 12),
        build_mask_matrix([[[2, 4], [6, 2]], [[5, 1], [6, 2]]], 2, 8),
    )
    expected = losses_and_gradients(model, tokens[:, :8], positions[..., :8], clipped, labels[:, :8], 1.0)
    with set_forward_context(ForwardContext(curriculum_seqlen=8)):
        np.testing.assert_equal(losses_and_gradients(model, tokens, positions, mask, labels, 1.0), expected)
        assert model.eval()(tokens, positions, mask, labels).shape == (2, 12)


def test_the_loss_ignores_masked_values_and_is_zero_if_all_are_masked(device):
    values = [[np.inf, 2.0], [np.nan, 4.0]]
    for mask, loss, counted in (([[0, 1], [0, 1]], 3, 1), ([[0, 0], [0, 0]], 0, 0)):
        losses = megac.tensor(values, requires_grad=True)
        found, report = masked_loss(losses, mask)
        found.backward()
        assert (found.item(), report["lm loss"][1].item()) == (loss, counted)
        np.testing.assert_array_equal(losses.grad.numpy(), np.divide(mask, 2))


def test_each_task_reports_the_sum_and_count_of_its_samples_means(device):
    losses, mask = megac.tensor([[1.0, 3], [5, 9], [7, 7], [8, 8]]), [[1, 1], [1, 0], [0, 1], [0, 0]]
    _, report = masked_loss(losses, mask, [[0], [1], [0], [3]])
    pairs = {key: tuple(map(float, pair)) for key, pair in report.items()}
    assert pairs == {"lm loss": (4, 1), "bert loss": (9, 2), "gpt loss": (5, 1), "sentence loss": (0, 0)}
