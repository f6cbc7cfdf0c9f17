"""What a user of PyTorch types at a prompt works, or says what to type instead."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.models import TINY, tiny_gpt, train_step

import megac
from megac import nn, optim
from megac.model import MambaModel, ModelConfig

TOKENS = np.arange(18).reshape(2, 9)


def test_each_call_has_its_own_dropout_and_a_seed_repeats_them_all():
    def losses():
        megac.manual_seed(3)
        model = tiny_gpt()
        return [model(TOKENS, labels=TOKENS).mean().item() for _ in range(3)]

    assert losses() == losses() and len(set(losses())) == 3


def hybrid():
    settings = {"hybrid_layer_pattern": "M*", "mamba_head_dim": 8, "position_embedding_type": "rope"}
    return MambaModel(ModelConfig(**TINY, **settings, params_dtype=megac.bfloat16))


@pytest.mark.parametrize("make", [tiny_gpt, hybrid])
def test_a_deep_copy_trains_like_the_model_and_apart_from_it(make):
    model = make()
    train_step(model, optim.AdamW(model), TOKENS)
    twin, weights = copy.deepcopy(model), model.state_dict()
    assert twin.output_layer.weight is twin.embedding.word_embeddings.weight
    ahead = [train_step(twin, optim.AdamW(twin), TOKENS) for _ in range(2)]
    np.testing.assert_equal(model.state_dict(), weights)
    assert [train_step(model, optim.AdamW(model), TOKENS) for _ in range(2)] == ahead


def test_a_pickled_parameter_stays_one():
    layer = nn.Linear(2, 3)
    layer.bias.requires_grad = False
    twin = pickle.loads(pickle.dumps(layer))
    np.testing.assert_equal(twin.state_dict(), layer.state_dict())
    assert [parameter.requires_grad for parameter in twin.parameters()] == [True, False]


def test_a_module_changes_its_type_and_takes_its_own_devices_name():
    model = tiny_gpt().half().to("cpu").float()
    assert model(TOKENS).dtype == megac.float32
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    optimizer.zero_grad(set_to_none=False)
    assert repr(optimizer) == "SGD(28 parameters, lr=0.5, weight_decay=0.0, clip_grad=0.0, steps=0)"


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tiny_gpt().cuda(), ValueError, r"set_device\('cuda'\) before building"),
        (lambda: optim.AdamW([{"lr": 1}]), TypeError, "group 0 must be a dict with the key 'params'"),
        (lambda: optim.AdamW([megac.ones(2, requires_grad=True)]), TypeError, "got a Tensor.*nn.Parameter"),
        (lambda: optim.AdamW(tiny_gpt(), lr=-1).step(), ValueError, "lr is -1"),
        (lambda: megac.trainer, AttributeError, "no attribute 'trainer'"),
    ],
)
def test_a_slip_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_import_megac_reaches_every_part():
    code = "import megac; megac.training.pretrain, megac.utils, megac.glm, megac.testing, megac.data, megac.examples"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
