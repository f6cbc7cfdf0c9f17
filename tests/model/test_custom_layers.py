"""Models with the user's own code: which of their layers count as changed, and which can decode with a KV cache."""

import numpy as np
import pytest
from support.decoding import FAMILIES, small_model
from support.overrides import Wrapper, override, patch, subclass, sublayers
from support.ranks import needs_mpi, on_ranks

import megac
from megac import _C, InputError, mpu, nn
from megac.model import GPTModel
from megac.model.custom_layers import changed_layers, check_decodable


def shifted(x):
    return x + 1e-2 * megac.cat([x[:1] * 0, x[:-1]])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_in_model_has_no_changes_after_training_and_conversion(family):
    model = small_model(family)
    megac.optim.AdamW(model)
    model.eval().bfloat16().requires_grad_(False)
    check_decodable(model)
    assert (changed_layers([model]), model.decoder.config.params_dtype) == ([], megac.bfloat16)


@pytest.mark.parametrize("family", ["hybrid", "glm 2-D learned"])
def test_every_overridden_sublayer_is_named(family):
    settings = {"qk_layernorm": True, "params_dtype": megac.bfloat16}
    settings |= {"num_layers": 3, "hybrid_layer_pattern": "M*-"} if family == "hybrid" else {"num_layers": 1}
    for number, path in enumerate(sublayers(small_model(family, **settings))):
        way, harmless, mixing = (subclass, patch, Wrapper)[number % 3], *(small_model(family, **settings) for _ in "ab")
        override(harmless, path, way, lambda y: y.tanh())
        override(mixing, path, way, shifted)
        assert [change.split()[0] for change in changed_layers([harmless])] == [path]
        with pytest.raises(InputError, match=path):
            check_decodable(mixing)
        if not path.endswith("conv1d"):
            check_decodable(harmless)
            assert harmless.training


class Layer(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, hidden, batch):
        return hidden + self.function(hidden, batch)


def shift_within_sequences(hidden, batch):
    rows = np.arange(batch.tokens)
    return hidden[(rows - 1).clip(0)] * (batch.starts.numpy() < rows)[:, None]


@pytest.mark.parametrize(
    "function",
    [
        shift_within_sequences,
        lambda hidden, batch: hidden.mean(0),
        lambda hidden, batch: hidden[np.arange(batch.tokens).clip(100) - 100] if batch.tokens > 100 else hidden,
        lambda hidden, batch: megac.arange(len(hidden))[:, None].float().sin(),
    ],
)
def test_decoding_refuses_a_layer_that_needs_more_than_its_token(function):
    model = small_model("gpt")
    model.decoder.layers.insert(1, Layer(lambda hidden, batch: batch.positions[0][:, None].float().sin()))
    check_decodable(model)
    model.decoder.layers[1].function = function
    with pytest.raises(InputError, match=r"decoder\.layers\.1 \(Layer\)"):
        check_decodable(model)


def test_decoding_refuses_attention_that_runs_twice():
    model = small_model("gpt")
    model.decoder.layers[1] = model.decoder.layers[0]
    with pytest.raises(InputError, match=r"layers\.0\.self_attention runs 2 times"):
        check_decodable(model)
    assert changed_layers([model])[0] == "decoder.layers.1.self_attention.linear_qkv.weight"


def test_a_model_cut_to_its_first_layers_still_has_them():
    model = small_model("gpt")
    model.decoder.layers = model.decoder.layers[:1]
    assert "decoder.layers.0.self_attention" in dict(model.named_modules())
    assert changed_layers([model]) == ["decoder.layers (1 layers, not 2)"]


def test_decoding_refuses_an_overridden_forward_only_if_it_changes_the_logits():
    class Weighted(GPTModel):
        def forward(self, *args, labels=None):
            return super().forward(*args, labels=labels) * (1 if labels is None else 2)

    class Capped(GPTModel):
        def forward(self, *args):
            return 30 * (super().forward(*args) / 30).tanh()

    config = small_model("gpt").config
    check_decodable(Weighted(config))
    with pytest.raises(InputError, match=r"the model \(Capped\)"):
        check_decodable(Capped(config))
    assert changed_layers([Capped(config)]) == ["the model (Capped)"]


@pytest.mark.parametrize(
    "name, value", [("rotary", None), ("rotary", _C.Rotary((1.0,))), ("q_layernorm", nn.RMSNorm(8)), ("head_size", 4)]
)
def test_a_changed_setting_is_named(name, value):
    model = small_model("llama")
    setattr(model.decoder.layers[1].self_attention, name, value)
    assert changed_layers([model]) == [f"decoder.layers.1.self_attention.{name}"]


def results_of_both_checks():
    mpu.initialize_model_parallel(2, 2)
    model, path, found = small_model("window", sequence_parallel=True), "decoder.layers.1.mlp.linear_fc1", []
    for change in (lambda y: y.tanh(), shifted):
        if model.post_process:
            override(model, "output_layer", patch, lambda y: y.tanh())
            override(model, path, patch, change)
        try:
            found.append(check_decodable(model))
        except InputError as error:
            found.append(path in str(error))
    return found, changed_layers([model])


@needs_mpi
def test_all_ranks_report_the_same_result():
    changes = ["decoder.layers.1.mlp.linear_fc1 (ColumnParallelLinear)", "output_layer (OutputLayer)"]
    assert on_ranks(4, results_of_both_checks) == [([None, True], changes)] * 4
