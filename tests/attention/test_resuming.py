"""A run keeps the dropout mask that it began with, through any number of checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest

import megac
from megac import _C, checkpoint
from megac.model.models import build_model

FIRST_FORMAT = Path(__file__).parents[1] / "data" / "checkpoint_format_1"
# What logits() gave for that checkpoint in the release that hashed every score.
LEGACY_LOGITS = [0.64984256, -0.31861761, 1.95357180, 2.35540700]


def logits(model):
    _C.set_random_state(1, 3)
    return model.train()([list(b"attention drops scores")]).numpy()[0, -1, :4]


def loaded(folder, finetune=False):
    saved = checkpoint.find(folder)
    model = build_model(saved.config, params_dtype=megac.float32)
    saved.load_weights(model, finetune=finetune)
    return model


def test_a_checkpoint_that_names_no_mask_keeps_the_earlier_one(device, tmp_path):
    model = loaded(FIRST_FORMAT)
    np.testing.assert_allclose(logits(model), LEGACY_LOGITS, atol=1e-5)
    checkpoint.save(tmp_path, 4, model)
    np.testing.assert_array_equal(logits(loaded(tmp_path)), logits(model))


def test_fine_tuning_takes_the_current_mask_and_keeps_it(tmp_path):
    model = loaded(FIRST_FORMAT, finetune=True)
    assert abs(logits(model) - LEGACY_LOGITS).max() > 0.01
    checkpoint.save(tmp_path, 1, model)
    np.testing.assert_array_equal(logits(loaded(tmp_path)), logits(model))


def edit_manifest(folder, edit):
    (path,) = folder.glob("*/checkpoint.json")
    record = json.loads(path.read_text())
    edit(record)
    path.write_text(json.dumps(record))


def test_imported_weights_take_the_current_mask(tmp_path):
    model = loaded(FIRST_FORMAT, finetune=True)
    checkpoint.save(tmp_path, 0, model)
    edit_manifest(tmp_path, lambda record: record.pop("legacy_attention_dropout"))
    np.testing.assert_array_equal(logits(loaded(tmp_path)), logits(model))


def test_a_damaged_record_of_the_mask_is_refused(tmp_path):
    checkpoint.save(tmp_path, 1, loaded(FIRST_FORMAT))
    edit_manifest(tmp_path, lambda record: record.update(legacy_attention_dropout="no"))
    with pytest.raises(megac.InputError, match=r"Expected `bool.*legacy_attention_dropout"):
        checkpoint.find(tmp_path)
