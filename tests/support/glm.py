"""GLM's recorded values, and small models and batches to test with."""

import json
from functools import cache
from pathlib import Path

import numpy as np

import megac
from megac.glm.objective import Objective, SpecialIds
from megac.model import GPTModel, ModelConfig

IDS = SpecialIds(mask=90, gmask=91, smask=92, eod=93, sop=94, eop=95)
SIZES = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "ffn_hidden_size": 12, "vocab_size": 96}
GLM = {"deepnorm_alpha": 2.0, "deepnorm_beta": 0.5, "activation": "gelu", "gate": "second"}


@cache
def recorded(name):
    return json.loads((Path(__file__).parents[1] / "data" / "glm" / f"{name}.json").read_text())


def by_name(case):
    return case["name"]


def objective_of(config):
    settings = {name: value for name, value in config.items() if name != "positions"}
    return Objective(IDS, position_axes=int(config["positions"][0]), sentence_end_ids=(7, 8), **settings)


def assert_sample_is(sample, expected):
    assert {key: sample[key].tolist() for key in expected} == expected
    assert all(array.dtype == np.int64 for array in sample.values())


def small_model(**settings):
    no_dropout = {"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.3}
    return GPTModel(ModelConfig(**SIZES | no_dropout | {"position_embedding_type": "rope"} | settings))


def losses_and_gradients(model, tokens, positions, mask, labels, weights):
    """The losses [b, s], and the gradients of their weighted sum."""
    megac.manual_seed(7)
    model.zero_grad()
    losses = model(tokens, positions, mask, labels=labels)
    values = losses.numpy()
    (losses * megac.tensor(weights).float()).sum().backward()
    return values, {name: parameter.gather(parameter.grad) for name, parameter in model.named_parameters()}


def assert_close(found, expected, tolerance, what=""):
    """The error must be within `tolerance` times the largest expected magnitude."""
    expected = np.reshape(expected, np.shape(found))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=what)
