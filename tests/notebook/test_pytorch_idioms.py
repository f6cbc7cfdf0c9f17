"""What a user of PyTorch types at a prompt works, or says what to type instead."""

import base64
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
def test_a_deep_copy_trains_like_the_model_and_independently_of_it(make):
    model = make()
    train_step(model, optim.AdamW(model), TOKENS)
    clone, weights = copy.deepcopy(model), model.state_dict()
    assert clone.output_layer.weight is clone.embedding.word_embeddings.weight
    of_clone = [train_step(clone, optim.AdamW(clone), TOKENS) for _ in range(2)]
    np.testing.assert_equal(model.state_dict(), weights)
    assert [train_step(model, optim.AdamW(model), TOKENS) for _ in range(2)] == of_clone


def test_pickling_keeps_a_parameters_values_and_requires_grad():
    layer = nn.Linear(2, 3)
    layer.bias.requires_grad = False
    clone = pickle.loads(pickle.dumps(layer))
    np.testing.assert_equal(clone.state_dict(), layer.state_dict())
    assert [parameter.requires_grad for parameter in clone.parameters()] == [True, False]


# A table of 3 rows, padded to 4, as megac 0.1.0 pickled it.
OLD_PICKLE = """
gASVpwEAAAAAAACMEm1lZ2FjLm5uLnBhcmFtZXRlcpSMCF9yZWJ1aWx0lJOUjBZudW1weS5fY29yZS5tdWx0aWFycmF5lIwMX3JlY29uc3RydWN0lJOUjAVu
dW1weZSMB25kYXJyYXmUk5RLAIWUQwFilIeUUpQoSwFLBEsChpRoBowFZHR5cGWUk5SMAmY0lImIh5RSlChLA4wBPJROTk5K/////0r/////SwB0lGKJQyAA
AIA/AACAPwAAgD8AAIA/AACAPwAAgD8AAAAAAAAAAJR0lGKIfZQojARuYW1llIwFdGFibGWUjAt3aG9sZV9zaGFwZZRLA0sChpSMDHN0b3JlZF9kdHlwZZRo
EowGZGVjYXlzlImMDF90ZW5zb3JfcmFua5RLAIwFX3NlZWSUTdIEjAdfZGV2aWNllIwDY3B1lIwFc3BsaXSUjA5tZWdhYy5ubi5zcGxpdJSMBVNwbGl0lJOU
KYGUfZQojARheGlzlEsAjAZyYW5nZXOUSwBLA4aUhZSFlIwFd2lkdGiUSwSMBnNoYXJlZJRLAHVijAdwYXJ0aWFslIl1h5RSlC4=
"""


def test_a_parameter_pickled_by_the_first_release_loads():
    table = pickle.loads(base64.b64decode(OLD_PICKLE))
    assert (table.name, table.shape, table.decays, table.requires_grad) == ("table", (4, 2), False, True)
    table.assign(table.gather() * 2)
    table[:3].sum().backward()
    optim.SGD([table], lr=0.5).step()
    assert table.tolist() == [[1.5, 1.5]] * 3 + [[0, 0]]


def test_to_converts_the_dtype_and_accepts_the_current_device():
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
def test_a_common_mistake_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_import_megac_gives_access_to_every_subpackage():
    code = "import megac; megac.training.pretrain, megac.utils, megac.glm, megac.testing, megac.data, megac.examples"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
