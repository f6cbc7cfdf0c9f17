"""A small training run to save, and helpers that inspect and edit saved files."""

import json

import numpy as np
from safetensors.numpy import load_file
from support.models import tiny_gpt, train_step

import megac
from megac.cli import main

TOKENS = np.random.default_rng(0).integers(50, size=(8, 2, 9))


def trained(steps, kind=megac.optim.AdamW, **settings):
    """Returns a model and its optimizer after `steps` steps."""
    megac.manual_seed(1234)
    model = tiny_gpt(**settings)
    optimizer = kind(model, 1e-2)
    for step in range(steps):
        train_step(model, optimizer, TOKENS[step], step)
    return model, optimizer


def everything(model, optimizer=None):
    """Returns the bytes of every weight and optimizer state, and the step count."""
    found = {name: value.tobytes() for name, value in model.state_dict().items()}
    for parameter in optimizer.parameters if optimizer else ():
        for state in optimizer.state_names:
            found[parameter.name, state] = parameter.gather(optimizer.read(parameter, state)).tobytes()
    return found | {"steps": optimizer and optimizer.steps}


def resumed(directory, kind=megac.optim.AdamW, **settings):
    saved, model = megac.checkpoint.find(directory), tiny_gpt(**settings)
    saved.load_weights(model)
    saved.load_optimizer(optimizer := kind(model, 1e-2))
    return model, optimizer


def tensors_in(folder):
    """Reads all tensors below a folder with the safetensors library, independently of megac."""
    return {name: value for path in folder.rglob("*.safetensors") for name, value in load_file(path).items()}


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].tobytes() == value.tobytes(), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(*words):
    main(list(map(str, words)))
