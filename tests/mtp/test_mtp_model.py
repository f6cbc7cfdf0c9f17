"""Multi-token prediction in one process, against its definition."""

import numpy as np
import pytest
from support.decoding import prompts_of, small_model

import megac
from megac.core.masks import AttentionMask
from megac.model import ModelConfig
from megac.model.layer_spec import flops_per_sample

NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}
MODELS = {"llama": {"mtp_num_layers": 2}, "hybrid": {"hybrid_layer_pattern": "M*-M/M-/*"}}
TEXT = np.random.default_rng(0).integers(1, 50, (2, 8))
TOKENS, LABELS, MASK = TEXT[:, :-1], TEXT[:, 1:], np.float32([[1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1, 1]])


def mtp_model(family="llama", **settings):
    return small_model(family, **MODELS[family] | NO_DROPOUT | settings)


def mtp_losses(model, tokens=TOKENS, labels=LABELS, **inputs):
    with megac.collect_aux_losses() as aux:
        model(tokens, labels=labels, **inputs)
    return aux


def values(losses):
    return [loss.value.item() for loss in losses]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: np.zeros(p.shape) if p.grad is None else p.grad.numpy() for name, p in model.named_parameters()}


def assert_close(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=2e-5 * np.abs(value).max() + 1e-7, err_msg=name)


def defined_losses(model):
    """Each depth's loss by the paper's formula, from the model's parts."""
    batch, losses = megac.Batch(*TOKENS.shape), []
    hidden = model.hidden_states(TOKENS, batch)
    for depth, layer in enumerate(model.mtp.layers, 1):
        tokens, labels, mask = (np.pad(x[:, depth:], ((0, 0), (0, depth))).ravel() for x in (TOKENS, LABELS, MASK))
        joined = megac.cat([layer.enorm(model.embedding.word_embeddings(tokens)), layer.hnorm(hidden)], 1)
        hidden = layer.final_layernorm(layer.mtp_model_layer(joined @ layer.eh_proj.weight.t(), batch))
        logits = model.logits(hidden, batch.tokens)
        each = logits.logsumexp(-1) - logits[np.arange(batch.tokens), labels]
        losses.append((each * megac.tensor(mask)).sum() / float(mask.sum()))
    return losses


@pytest.mark.parametrize("family", MODELS)
def test_losses_and_gradients_follow_the_definition(device, family):
    model = mtp_model(family, mtp_loss_scaling_factor=0.6)
    found, expected = mtp_losses(model, loss_mask=MASK), defined_losses(model)
    assert list(found.by_name()) == ["mtp_1 loss", "mtp_2 loss"]
    np.testing.assert_allclose(values(found), [loss.item() for loss in expected], rtol=1e-5)
    assert_close(gradients(model, found.total()), gradients(model, 0.3 * sum(expected)))


def test_the_models_own_losses_carry_the_gradient_but_keep_their_values():
    model, plain = mtp_model(), small_model("llama", **NO_DROPOUT)
    losses = model(TOKENS, labels=LABELS)
    np.testing.assert_array_equal(losses.numpy(), plain(TOKENS, labels=LABELS).numpy())
    attached = gradients(model, losses.mean())
    with megac.collect_aux_losses() as aux:
        assert_close(attached, gradients(model, model(TOKENS, labels=LABELS).mean() + aux.total()))
    assert attached["mtp.layers.1.eh_proj.weight"].any()
    assert not mtp_losses(model.eval())


@pytest.mark.parametrize("family", MODELS)
def test_no_token_is_shifted_across_a_document_or_from_padding(family):
    """A row of documents of 4 and 3 tokens, and the same as two padded rows, give the documents' own losses."""
    model, parts = mtp_model(family), (slice(0, 4), slice(4, 7))
    alone = np.array([values(mtp_losses(model, TOKENS[:1, part], LABELS[:1, part])) for part in parts])
    expected = np.average(alone, 0, weights=[[3, 2], [2, 1]])
    starts = np.array([[0] * 4 + [4] * 3])
    inputs = {"attention_mask": AttentionMask(1, 7, lo=megac.tensor(starts)), "position_ids": np.arange(7) - starts}
    np.testing.assert_allclose(values(mtp_losses(model, TOKENS[:1], LABELS[:1], **inputs)), expected, rtol=1e-5)
    tokens, labels = (np.stack([x[0, :5], np.r_[x[0, 4:], 9, 9]]) for x in (TOKENS, LABELS))
    padding = AttentionMask(2, 5, keep=megac.tensor(np.arange(5) < [[4], [3]]))
    np.testing.assert_allclose(values(mtp_losses(model, tokens, labels, attention_mask=padding)), expected, rtol=1e-5)


def test_a_depth_with_nothing_to_predict_has_a_loss_of_zero():
    model = mtp_model()
    losses = mtp_losses(model, TOKENS[:, :2], LABELS[:, :2])
    assert values(losses)[0] > 0 == values(losses)[1]
    assert all(np.isfinite(grad).all() for grad in gradients(model, losses.total()).values())


def test_a_repeated_layer_is_two_layers_with_one_set_of_weights():
    repeated, separate = mtp_model(mtp_use_repeated_layer=True), mtp_model()
    state = repeated.state_dict()
    assert not any(name.startswith("mtp.layers.1") for name in state)
    separate.load_state_dict(state | {name.replace("mtp.layers.0", "mtp.layers.1"): x for name, x in state.items()})
    found, both = (gradients(model, mtp_losses(model).total()) for model in (repeated, separate))
    for name in [name for name in both if name.startswith("mtp.layers.1")]:
        first = name.replace("mtp.layers.1", "mtp.layers.0")
        both[first] = both[first] + both.pop(name)
    assert_close(found, both)


def test_a_repeated_layer_has_new_dropout_masks_at_each_depth_and_its_losses_count_once():
    model, masks = mtp_model(mtp_use_repeated_layer=True), []

    def forward(hidden, batch):
        masks.append(megac.nn.functional.dropout(megac.ones(*hidden.shape), 0.5, batch=batch, site=0).numpy())
        batch.add_loss("balance", hidden.square().mean())
        return hidden

    model.mtp.layers[0].mtp_model_layer.forward = forward
    assert [loss.coefficient for loss in mtp_losses(model)] == [0.5, 0.5, 0.05, 0.05]
    assert 0.4 < (masks[0] != masks[1]).mean() < 0.6


@pytest.mark.parametrize("untied", [False, True])
def test_detached_heads_train_only_their_own_layers(untied):
    models = (mtp_model(mtp_detach_heads=on, untie_embeddings_and_output_weights=untied) for on in (True, False))
    detached, attached = (gradients(model, mtp_losses(model).total()) for model in models)
    assert all(grad.any() for grad in attached.values())
    assert_close(detached, {name: grad * name.startswith("mtp.") for name, grad in attached.items()})


@pytest.mark.parametrize("family", MODELS)
def test_recomputation_changes_no_bit(family):
    def run(**settings):
        model = small_model(family, **MODELS[family], **settings)
        return gradients(model, model(TOKENS, labels=LABELS, loss_mask=MASK).mean())

    recomputed = run(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    np.testing.assert_equal(recomputed, run())


@pytest.mark.parametrize("family", MODELS)
def test_generation_ignores_the_layers(device, family):
    prompts = prompts_of(family, [3])
    assert megac.generate(mtp_model(family), prompts, 4) == megac.generate(small_model(family), prompts, 4)


def test_flops_follow_megatrons_formula():
    def multiply_adds(layers, **settings):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 128, "position_embedding_type": "rope"}
        return flops_per_sample(ModelConfig(num_layers=layers, **sizes, **settings), 10) / 60

    head = 64 * 128
    assert multiply_adds(1, mtp_num_layers=2) == multiply_adds(3) + 2 * (2 * 64**2 + 3 * 64 + head)
    hybrid = multiply_adds(1, hybrid_layer_pattern="*/*-/-")
    assert hybrid == multiply_adds(4, hybrid_layer_pattern="**--") + 2 * head
