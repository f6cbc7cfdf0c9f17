"""What a prompt shows for tensors, parameters, models, configs and histories."""

import copy
import pickle

import numpy as np
import pytest
from support.models import TINY, tiny_gpt

import megac
from megac.model import MambaModel, ModelConfig
from megac.training import History


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: megac.tensor([1 / 3, 2], requires_grad=True), "[0.3333, 2.    ], dtype=float32, requires_grad=True"),
        (lambda: megac.tensor(1.5).bfloat16(), "1.5, dtype=bfloat16"),
        (lambda: megac.arange(4).view(2, 2) > 1, "[[False, False],\n        [ True,  True]], dtype=bool"),
        (lambda: megac.zeros(0, 3), "[], shape=[0, 3], dtype=float32"),
        (lambda: megac.arange(2000), "[   0,    1,    2, ..., 1997, 1998, 1999], shape=[2000], dtype=int64"),
    ],
)
def test_a_tensor_prints_its_values_and_type(make, text):
    assert repr(make()) == f"tensor({text})"


def test_a_long_tensor_is_abridged_as_numpy_does_it(device):
    array = np.arange(7 * 6 * 50, dtype=np.int32).reshape(7, 6, 50)
    text = repr(megac.tensor(array, device=device))
    assert text.startswith("tensor(" + np.array2string(array, separator=", ", prefix="tensor("))
    assert text.endswith("device='cuda')") == (device == "cuda")


def test_a_scalar_takes_a_format_spec_and_a_tensor_can_be_copied():
    assert f"{megac.tensor(2 / 3):.2f}" == "0.67"
    weight = megac.randn(2, 3, requires_grad=True)
    for clone in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert clone.requires_grad and megac.equal(clone, weight) and not megac.equal(clone.zero_(), weight)


def test_printing_a_model_does_not_materialize_its_weights():
    before, model = megac.memory_stats()["allocated"], tiny_gpt(num_layers=40, params_dtype=megac.bfloat16)
    lines, bias = repr(model).splitlines(), model.decoder.final_layernorm.bias
    assert "      (0-39): TransformerLayer(" in lines and len(lines) < 30
    assert lines[-1] == f") with {(50 + 64 + 2) * 32 + 40 * (12 * 32 + 13) * 32:,} parameters in bfloat16"
    assert repr(bias) == "Parameter('decoder.final_layernorm.bias', shape=[32], dtype=bfloat16)"
    assert megac.memory_stats()["allocated"] <= before
    assert repr(bias.fill_(2)).splitlines()[1].startswith("tensor([2., 2., ")


def test_a_hybrid_prints_consecutive_layers_of_one_kind_as_one_entry():
    text = repr(MambaModel(ModelConfig(**TINY | {"num_layers": 4}, hybrid_layer_pattern="MM*M", mamba_head_dim=8)))
    assert all(part in text for part in ("(0-1): MambaLayer(", "(2): TransformerLayer(", "(3): MambaLayer("))


def test_a_config_prints_as_the_call_that_makes_it():
    config = ModelConfig(**TINY, activation="silu", params_dtype=megac.bfloat16)
    assert eval(repr(config)) == config and "rotary" not in repr(config)


def test_a_history_prints_its_first_and_last_loss_and_plots_it_under_any_name():
    history = History()
    assert repr(history) == "History(0 records, 0 evaluations)"
    history += [{"iteration": step, "kl": loss, "grad norm": 1.0} for step, loss in [(1, None), (2, 5.0), (4, 0.25)]]
    assert repr(history) == "History(3 records, 0 evaluations, kl from 5 at iteration 2 to 0.25 at iteration 4)"
    pytest.importorskip("matplotlib", reason="a plot needs the [notebook] extra")
    assert history.plot().axes[0].lines[0].get_xydata().tolist() == [[2, 5], [4, 0.25]]
    with pytest.raises(KeyError, match="no 'loss'; it has grad norm, iteration, kl"):
        history.plot("loss")
