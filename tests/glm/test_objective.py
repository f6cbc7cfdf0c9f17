from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.glm import IDS, assert_sample_is, by_name, objective_of, recorded

from megac import InputError
from megac.glm import build_mask_matrix
from megac.glm.objective import Objective, Task, collate


@pytest.mark.parametrize("case", recorded("samples")["cases"], ids=by_name)
def test_samples_are_the_recorded_ones(case):
    assert_sample_is(objective_of(case["config"]).corrupt(case["row"], case["index"]), case["expect"])


@pytest.mark.parametrize("case", recorded("multitask")["cases"], ids=by_name)
def test_pairs_are_laid_out_as_recorded(case):
    assert_sample_is(objective_of(case["config"]).lay_out_pairs(case["pairs"], case["greedy"]), case["expect"])


def assert_summary(values, expected):
    found = {"mean": np.mean(values), "std": np.std(values), "min": np.min(values), "max": np.max(values)}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("case", recorded("stats")["cases"], ids=by_name)
def test_thousands_of_rows_have_the_recorded_statistics(case):
    objective, length = objective_of(case["config"]), case["length_per_sample"]
    uncut = replace(objective, seq_length=2 * objective.seq_length)
    row, slots = 10 + np.arange(length) % 80, objective.aggregated_samples_per_sequence
    scored, first_scored, spans, real, cut = {Task.bert: [], Task.gpt: []}, [], [], 0, 0
    for number in range(case["first_index"], case["first_index"] + case["samples"]):
        sample = objective.corrupt(row, number)
        scored[sample["task_type"][0]].append(sample["loss_mask"].sum())
        first_scored.append(sample["loss_mask"].argmax())
        real += sample["slot_lengths"].sum()
        if sample["task_type"] == Task.bert:
            whole = uncut.corrupt(row, number)
            cut += (whole["slot_lengths"] > sample["slot_lengths"]).sum()
            for text, target, sep in zip(
                *(whole[key].reshape(slots, -1) for key in ("text", "target", "attention_mask")), strict=True
            ):
                spans.append((np.flatnonzero(target == IDS.eop) - np.flatnonzero(text == IDS.sop), sep[0]))

    lengths = np.concatenate([each for each, _ in spans])
    assert Counter(map(str, lengths.tolist())) == case["span_length_histogram"]
    assert (len(scored[Task.gpt]), len(spans)) == (case["gmask_samples"], case["mask_slots"])
    assert sum(map(sum, scored.values())) == case["loss_tokens_total"]
    assert_summary(scored[Task.bert], case["loss_tokens_per_mask_sample"])
    assert_summary(scored[Task.gpt], case["loss_tokens_per_gmask_sample"])
    assert_summary(np.divide(scored[Task.gpt], length), case["gmask_generated_fraction"])
    assert_summary([len(each) for each, _ in spans], case["spans_per_slot"])
    shares = [each.sum() / (sep + each.sum() - len(each)) for each, sep in spans]
    assert_summary(shares, case["masked_share_before_cut"])
    assert cut / len(spans) == pytest.approx(case["slots_cut_share"], abs=1e-5)
    assert 1 - real / (case["samples"] * objective.seq_length) == pytest.approx(case["pad_share"], abs=1e-5)
    for columns, share in case["no_loss_token_in_first"].items():
        assert np.mean(np.array(first_scored) >= int(columns)) == share


def restored(sample):
    """The text of a one-slot sample with 2-D positions, with each blank filled in."""
    sep, end = sample["attention_mask"][0], sample["slot_lengths"][0]
    fills = {}
    for position, target in zip(sample["position_id"][0, sep:end], sample["target"][sep:end], strict=True):
        fills.setdefault(position, []).extend([] if target == IDS.eop else [target])
    return [token for i in range(sep) for token in fills.get(i, [sample["text"][i]])]


@pytest.mark.parametrize("length", [1, 2, 5, 32])
@pytest.mark.parametrize(
    "settings",
    [
        {"mask_prob": 1},
        {"mask_prob": 0},
        {"single_span_prob": 1, "average_block_length": 30},
        {"short_seq_prob": 1},
        {"gpt_prob": 1, "min_gmask_ratio": 0},
        {"sent_prob": 1, "sentence_end_ids": (10, 12, 13), "mask_prob": 0.9},
    ],
    ids=str,
)
def test_no_token_is_lost_at_the_extremes(length, settings):
    objective, row = Objective(IDS, 100, position_axes=2, **settings), list(range(10, 10 + length))
    assert all(restored(objective.corrupt(row, number)) == row for number in range(50))


def test_a_row_number_beyond_32_bits_has_its_own_draws():
    objective, row = Objective(IDS, 80), range(10, 70)
    assert objective.corrupt(row, 5)["text"].tolist() != objective.corrupt(row, 5 + 2**32)["text"].tolist()


def test_an_answer_takes_the_position_of_its_prompts_own_mask():
    sample = Objective(IDS, 8, unified_multitask_encoding=True).lay_out_pairs([([11, IDS.mask, 12], [21, 22])])
    assert_sample_is(
        sample,
        {
            "text": [11, IDS.mask, 12, IDS.sop, 21, 22, 0, 0],
            "target": [11, IDS.mask, 12, 21, 22, IDS.eop, 0, 0],
            "position_id": [0, 1, 2, 1, 1, 1, 0, 0],
            "attention_mask": [3],
            "slot_lengths": [6],
        },
    )


def test_any_mix_of_tasks_makes_one_batch():
    objective, row = Objective(IDS, 24, aggregated_samples_per_sequence=2, short_seq_prob=0), range(10, 26)
    samples = [
        objective.corrupt(row, 0),
        replace(objective, gpt_prob=1).corrupt(row, 1),
        objective.lay_out_pairs([([11], [12]), ([13, 14], [15]), ([16], [17, 18])], greedy=True),
    ]
    batch = collate(samples)
    together = build_mask_matrix(batch["attention_mask"], 3, 24, batch["slot_lengths"]).numpy()
    for sample, mask in zip(samples, together, strict=True):
        alone = build_mask_matrix(sample["attention_mask"][None], 1, 24, sample["slot_lengths"][None])
        np.testing.assert_array_equal(mask, alone.numpy()[0])
    assert batch["task_type"].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_prob": 1.5}, "--mask-prob is 1.5"),
        ({"gpt_prob": float("nan")}, "--gpt-prob is nan"),
        ({"gpt_prob": 0.7, "sent_prob": 0.4}, "add up to more than 1"),
        ({"average_block_length": 0}, "--average-block-length is 0"),
        ({"aggregated_samples_per_sequence": 5}, "--seq-length 24 does not divide"),
        ({"aggregated_samples_per_sequence": 3}, "--length-per-sample 10 does not divide"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        Objective(IDS, 24, **settings).corrupt(range(10), 0)
