"""A new kind of layer is one spec. Here it is a token shift, which has a decoding cache."""

import numpy as np
import pytest
from support.decoding import assert_steps_match, decoded, prompts_of, small_model
from support.jobs import TINY, train, words

import megac
from megac import InputError, cli, nn
from megac.flags import parse_args
from megac.model import CachedLayer, CacheSpec, LayerSpec, register_layer_spec
from megac.model.custom_layers import changed_layers
from megac.model.layer_spec import LAYER_SPECS, flops_per_sample
from megac.training.logging import slow_kernels


class TokenShift(CachedLayer):
    """Adds an MLP of the previous token's hidden state."""

    previous = None

    def __init__(self, config):
        self.size = config.hidden_size
        self.up, self.down = (
            nn.Linear(self.size, config.intermediate_size),
            nn.Linear(config.intermediate_size, self.size),
        )

    def cache_specs(self, dtype):
        return {"previous": CacheSpec((self.size,), dtype)}

    def forward(self, hidden, batch):
        rows = np.arange(batch.tokens)
        is_first = batch.starts.numpy() == rows
        shifted = hidden[(rows - 1).clip(0)].masked_fill(is_first[:, None], 0)
        if self.slots is not None:
            shifted[rows[is_first]] = self.previous[self.slots]
            self.previous[self.slots] = hidden[rows[np.roll(is_first, -1)]]
        return hidden + self.down(self.up(shifted).tanh())


class TokenShiftSpec(LayerSpec):
    symbol, name, settings = "S", "token shift", ("ffn_hidden_size",)

    def build(self, config, number, rotary):
        return TokenShift(config)

    def multiply_adds(self, config, seq_length):
        return 2 * config.hidden_size * config.intermediate_size

    def check_config(self, config):
        if config.intermediate_size % 2:
            raise InputError("ffn_hidden_size must be even")

    def tensor_parallel_sizes(self, config, ranks):
        return {"--ffn-hidden-size": config.intermediate_size}

    def slow_kernel_warning(self, config):
        return "token shift runs in Python"


@pytest.fixture(autouse=True)
def registered():
    register_layer_spec(TokenShiftSpec)
    yield
    del LAYER_SPECS["S"]


JOB = "--num-layers 3 --hybrid-layer-pattern S*S --ffn-hidden-size 24"
LIKE_NEMOTRON = "--position-embedding-type none --normalization RMSNorm --disable-bias-linear"


def test_it_trains_resumes_loads_and_is_not_exported(tmp_path, capsys):
    flags = words(JOB, "--train-iters 6 --lr-decay-style constant", LIKE_NEMOTRON)
    history = train(flags, "--save", tmp_path, "--save-interval 3", family="mamba").history
    assert history[-1]["lm loss"] < history[0]["lm loss"] - 0.1
    log = capsys.readouterr().out
    assert "WARNING: token shift runs in Python" in log
    assert "--ffn-hidden-size" not in log  # it is not among the flags without effect
    resumed = train(flags, "--load", tmp_path, "--ckpt-step 3", family="mamba").history
    assert resumed[-1]["lm loss"] == history[-1]["lm loss"]
    with pytest.raises(InputError, match="ffn_hidden_size"):
        train(flags, "--load", tmp_path, "--ffn-hidden-size 26", family="mamba")
    assert [type(layer).__name__ for layer in megac.load(tmp_path).decoder.layers][::2] == ["TokenShift"] * 2
    with pytest.raises(SystemExit, match="no Hugging Face architecture"):
        cli.main(["export", str(tmp_path), str(tmp_path / "exported")])


def test_its_flops_are_counted():
    with_shift, without = (
        parse_args(words(TINY, flags)).model_config for flags in (JOB, "--num-layers 1 --hybrid-layer-pattern *")
    )
    assert flops_per_sample(with_shift, 16) - flops_per_sample(without, 16) == 6 * 16 * 2 * (2 * 32 * 24)
    assert (slow_kernels(with_shift), slow_kernels(without)) == (["token shift runs in Python"], [])


def test_it_generates_with_its_cache():
    model, prompts = small_model("hybrid", hybrid_layer_pattern="SM*S"), prompts_of("hybrid", [1, 5, 20, 30])
    assert assert_steps_match(model, prompts, decoded(model, prompts, 4)) == 16


def test_only_a_changed_layer_of_the_kind_counts_as_changed():
    model = small_model("hybrid", hybrid_layer_pattern="SM*S")
    assert changed_layers([model]) == []
    model.decoder.layers[3].forward = lambda hidden, batch: hidden
    assert changed_layers([model]) == ["decoder.layers.3 (TokenShift)"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ffn-hidden-size 25", "--ffn-hidden-size must be even"),
        ("--ffn-hidden-size 26 --tensor-model-parallel-size 4", "--ffn-hidden-size 26 does not divide by"),
        ("--hybrid-layer-pattern SXS", r"'X', is not supported; use .*S \(token shift\)"),
        ("--mamba-expand 3", "--mamba-expand needs a model with Mamba layers"),
    ],
)
def test_the_flags_ask_the_spec(flags, message):
    with pytest.raises(InputError, match=message):
        parse_args(words(TINY, JOB, flags), world_size=4 if "parallel" in flags else 1)


@pytest.mark.parametrize(("symbol", "message"), [("M", "stands for Mamba layers"), ("|", "other than"), ("SS", "one")])
def test_a_symbol_that_is_taken_or_unusable_is_refused(symbol, message):
    with pytest.raises(ValueError, match=message):
        register_layer_spec(type("Other", (TokenShiftSpec,), {"symbol": symbol}))
