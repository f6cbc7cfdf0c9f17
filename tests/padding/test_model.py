"""A model that is given a padding mask computes nothing for the padding, and the same for the tokens."""

from pathlib import Path

import numpy as np
import pytest
from support.glm import GLM, IDS, assert_close, losses_and_gradients, small_model
from support.ranks import needs_mpi

from megac.glm import build_mask_matrix
from megac.glm.objective import Objective, collate
from megac.testing import check_layout

COLUMNS = np.arange(16)
PADDINGS = {
    "right": np.array([[0], [1], [0], [6]]) > COLUMNS,
    "left": np.array([[16], [15], [0], [6]]) <= COLUMNS,
    "holes": COLUMNS % np.array([[1], [2], [3], [5]]) > 0,
}


@pytest.mark.parametrize("side", PADDINGS)
def test_a_padded_batch_matches_its_samples_run_alone(device, rng, side):
    """Empty and one-token samples. The padding's ids are no ids at all, so reading one would fail."""
    model, keep = small_model(), PADDINGS[side]
    tokens, labels = np.where(keep, rng.integers(96, size=(2, 4, 16)), -1)
    losses, gradients = losses_and_gradients(model, tokens, None, keep, labels, np.ones((4, 16)))

    expected, totals = np.zeros((4, 16)), dict.fromkeys(gradients, 0)
    for sample in np.flatnonzero(keep.any(axis=1)):
        cells = np.s_[sample : sample + 1, keep[sample]]
        inputs = tokens[cells], COLUMNS[None, keep[sample]], None, labels[cells], 1.0
        expected[cells], own = losses_and_gradients(model, *inputs)
        totals = {name: own[name] + totals[name] for name in own}
    assert_close(losses, expected, 1e-5)
    assert not losses[~keep].any()
    for name, gradient in gradients.items():
        assert_close(gradient, totals[name], 1e-5, name)


def test_a_batch_of_nothing_but_padding_has_no_loss_and_no_gradient(device):
    nothing = np.zeros((2, 4), np.int64)
    losses, gradients = losses_and_gradients(small_model(), nothing, None, nothing, nothing, 1.0)
    assert not losses.any()
    assert not any(gradient.any() for gradient in gradients.values())


def test_no_layer_is_given_padding():
    model, keep, rows = small_model(), PADDINGS["holes"], []
    for module in (*model.decoder.layers, model.output_layer):
        module.forward_wrapper = lambda forward, hidden, *rest: rows.append(hidden.size(0)) or forward(hidden, *rest)
    model(np.zeros((4, 16), np.int64), None, keep)
    assert rows == [keep.sum()] * 3


def test_id_zero_is_a_token_unless_a_mask_says_otherwise():
    zeros = np.zeros((1, 8), np.int64)
    assert small_model()(zeros, None, build_mask_matrix([3], 1, 8), labels=zeros + 1).numpy().all()


def test_dropping_glms_padding_changes_neither_loss_nor_gradients(device):
    objective = Objective(IDS, 32, aggregated_samples_per_sequence=2, gpt_prob=0.5, mask_prob=0.3)
    batch = collate([objective.corrupt(range(10, 26), number) for number in range(4)])
    assert set(batch["task_type"].flat) == {0, 1}
    model = small_model(**GLM, hidden_dropout=0.1, attention_dropout=0.1)

    def run(lengths):
        mask = build_mask_matrix(batch["attention_mask"], 4, 32, lengths)
        return losses_and_gradients(
            model, batch["text"], batch["position_id"], mask, batch["target"], batch["loss_mask"]
        )

    (padded, expected), (dropped, gradients) = run(None), run(batch["slot_lengths"])
    assert np.count_nonzero(dropped) == batch["slot_lengths"].sum() < np.count_nonzero(padded)
    assert_close(dropped * batch["loss_mask"], padded * batch["loss_mask"], 1e-5)
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], 1e-5, name)


def test_a_mask_of_the_wrong_rank_is_named():
    with pytest.raises(ValueError, match=r"shape \[2, 4, 4\], expected \[b, s\] or \[b, 1, s, s\]"):
        small_model()(np.zeros((2, 4), np.int64), None, np.ones((2, 4, 4), bool))


@needs_mpi
def test_seven_tokens_split_between_two_ranks():
    """Lengths 0, 1, 0 and 6 under tensor and sequence parallelism."""
    model = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --position-embedding-type rope --vocab-size 96"
    run = "--seq-length 16 --micro-batch-size 4 --train-iters 1 --lr 1e-3 --eval-iters 0 --device cpu"
    script, layout = (
        Path(__file__).with_name("pretrain_padded.py"),
        "--tensor-model-parallel-size 2 --sequence-parallel",
    )
    check_layout(script, f"{model} {run}", layout, ranks=2)
