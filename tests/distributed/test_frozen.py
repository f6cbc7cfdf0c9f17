"""Frozen parameters: no gradient, no optimizer state, the same initial values, and sharded by ZeRO-3."""

import numpy as np
import pytest
from support.models import TINY, tiny_gpt
from support.ranks import needs_mpi, on_ranks

import megac
from megac import checkpoint, mpu, nn, optim
from megac.autograd import Function
from megac.model import GPTModel, MambaModel, ModelConfig

TOKENS = np.random.default_rng(0).integers(50, size=(2, 1, 8))
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
HYBRID = {"hybrid_layer_pattern": "M*-M", "mamba_head_dim": 8, "mamba_state_dim": 4, "position_embedding_type": "rope"}


def allocated():
    return megac.memory_stats()["allocated"]


@pytest.mark.parametrize(
    "touch",
    [
        lambda layer: layer.requires_grad_(False),
        lambda layer: [setattr(p, "requires_grad", not p.requires_grad) for p in layer.parameters()],
        lambda layer: [(p.shape, p.size(0), p.ndim, p.dim(), p.numel(), p.dtype, p.device) for p in layer.parameters()],
    ],
)
def test_freezing_or_inspecting_in_a_constructor_keeps_the_initial_weights(touch):
    class Model(GPTModel):
        def make_layer(self, number, rotary):
            touch(layer := super().make_layer(number, rotary))
            return layer

    model = Model(ModelConfig(**TINY))
    trains = [p.requires_grad for p in model.parameters()]
    np.testing.assert_equal(model.state_dict(), tiny_gpt().state_dict())
    assert [p.requires_grad for p in model.parameters()] == trains


def test_a_frozen_parameter_takes_no_memory_but_its_own():
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 1))
    before, optimizer = allocated(), optim.AdamW(model)
    model(megac.ones(1, 256)).sum().backward()
    optimizer.step()
    assert model[0].weight.grad is None
    assert allocated() - before < 1.1 * 4 * 256 * 256


def train(stage, samples, trains, **settings):
    megac.manual_seed(0)
    config = ModelConfig(**TINY | {"num_layers": 4}, hidden_dropout=0, attention_dropout=0, **settings)
    model = (MambaModel if config.hybrid_layer_pattern else GPTModel)(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = trains in name
    optimizer = optim.SGD([{"params": [p for p in model.parameters() if p.requires_grad]}], 0.5, zero_stage=stage)
    for _ in range(2):
        optimizer.zero_grad()
        for tokens in samples:
            model(tokens, labels=tokens).mean().backward()
        norm = optimizer.step()
    return model, optimizer, norm


# What trains: a part of each layer, nothing in any layer, one layer above frozen ones, and a part of a Mamba mixer.
CASES = [("layernorm", {}), ("embedding", RECOMPUTE), ("layers.2.", RECOMPUTE), ("conv1d", HYBRID)]


class Scale(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class Scaled(nn.Module):
    def __init__(self, size):
        self.weight = nn.Parameter.described((size,), lambda t: t.fill_(2), requires_grad=False)

    def forward(self, x):
        return Scale.apply(x, self.weight)


def memory_and_gradient_of_frozen_layers(size=1 << 16):
    """In units of one layer's weights: what stays allocated, and the peak of a recomputed backward pass."""
    before, model = allocated(), nn.Sequential(*(Scaled(size) for _ in range(16)))
    optim.SGD(model, zero_stage=3)
    resident, x = allocated() - before, nn.Parameter([1.0])
    y = x
    for layer in model:
        y = megac.tensor_parallel.checkpoint(lambda y, layer=layer: layer(y.expand(size)).mean(), y)
    megac.reset_peak_memory()
    y.backward()
    model(x.expand(size)).mean().backward()
    return resident / (4 * size), (megac.memory_stats()["max_allocated"] - before) / (4 * size), x.grad.item()


def unfreeze_and_refreeze():
    model = nn.Sequential(nn.Linear(4, 4, bias=False).requires_grad_(False), nn.Linear(4, 4, bias=False))
    for layer in model:
        layer.weight.assign(np.eye(4))
    norms = []
    for trains in ([False, True], [True, False], [True, True]):
        for layer, value in zip(model, trains, strict=True):
            layer.requires_grad_(value)
        optimizer = optim.SGD(model, lr=0, zero_stage=3)
        model(megac.ones(1, 4)).sum().backward()
        norms.append(optimizer.step(1 / 2) ** 2)
    return norms


def under_zero3(folder):
    mpu.initialize_model_parallel()
    results = []
    for trains, settings in CASES:
        model, optimizer, norm = train(3, [TOKENS[mpu.get_data_parallel_rank()]], trains, **settings)
        for parameter in model.decoder.layers.parameters():
            with pytest.raises(RuntimeError, match="under ZeRO-3"):
                parameter.numpy()
        results.append((norm, model.state_dict()))
    checkpoint.save(folder, 2, model, optimizer)
    return results, memory_and_gradient_of_frozen_layers(), unfreeze_and_refreeze()


@needs_mpi
def test_zero3_shards_frozen_weights_and_trains_the_rest_like_one_process(tmp_path):
    expected = [train(0, TOKENS, trains, **settings) for trains, settings in CASES]
    for results, (resident, peak, gradient), norms in on_ranks(2, under_zero3, tmp_path):
        for (norm, weights), (model, _, expected_norm) in zip(results, expected, strict=True):
            assert norm == pytest.approx(expected_norm, rel=1e-5)
            for name, value in model.state_dict().items():
                np.testing.assert_allclose(weights[name], value, rtol=0, atol=1e-5, err_msg=name)
        assert resident < 8.1 and peak < 8 + 7 and gradient == 2 * 2**16
        assert norms == pytest.approx([16, 16, 32])
    np.testing.assert_equal(megac.load(tmp_path).state_dict(), results[-1][1])
