"""The label -100 has a loss of 0 and no gradient, wherever a loss is computed. test_chunked_head.py has the head's."""

import numpy as np
import pytest
from support.models import tiny_gpt

import megac
from megac import nn
from megac.tensor_parallel import vocab_parallel_cross_entropy

TOKENS = np.arange(12).reshape(2, 6) % 7
LABELS = np.array([[-100, -100, 3, 4, -100, 1], [2, 5, -100, 6, 0, 3]])


@pytest.mark.parametrize(
    "loss", [vocab_parallel_cross_entropy, lambda *given: nn.functional.cross_entropy(*given, reduction="none")]
)
def test_cross_entropy_of_logits(device, rng, loss):
    values = rng.normal(size=(2, 6, 7))
    logits, kept = megac.tensor(values, megac.float32, requires_grad=True), LABELS != -100
    losses = loss(logits, LABELS)
    losses.sum().backward()
    probabilities, one_hot = np.exp(values) / np.exp(values).sum(-1, keepdims=True), np.eye(7)[LABELS * kept]
    np.testing.assert_allclose(losses.numpy(), -np.log((probabilities * one_hot).sum(-1)) * kept, rtol=1e-5)
    np.testing.assert_allclose(logits.grad.numpy(), (probabilities - one_hot) * kept[..., None], atol=1e-6)


@pytest.mark.parametrize("own_head", [False, True])
def test_a_model_and_its_mtp_treat_it_as_a_loss_mask(own_head):
    model, kept = (
        tiny_gpt(position_embedding_type="rope", mtp_num_layers=2, hidden_dropout=0, attention_dropout=0),
        LABELS != -100,
    )
    if own_head:
        model.output_layer = nn.Linear(model.config.hidden_size, model.config.softmax_vocab_size)
    results = []
    for labels, mask in ((LABELS, None), (LABELS * kept, kept)):
        with megac.collect_aux_losses() as aux:
            losses = model(TOKENS, labels=labels, loss_mask=mask).numpy()
        results.append([*(losses * (1 if mask is None else mask)).ravel(), *(loss.value.item() for loss in aux)])
    assert len(results[0]) == 14
    np.testing.assert_allclose(*results, rtol=1e-6)
    with pytest.raises(IndexError, match=r"label -99 (at position 2 )?is outside"):
        model.eval()(TOKENS, labels=np.where(LABELS == 3, -99, LABELS))
