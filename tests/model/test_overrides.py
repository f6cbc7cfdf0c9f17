"""A sublayer whose `forward` is overridden is called, and gets the right gradient."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.decoding import small_model
from support.jobs import TINY, words
from support.overrides import WAYS, override, patch, sublayers
from support.ranks import needs_mpi, on_ranks

import megac
from megac import nn
from megac.model.mamba import MambaMixer
from megac.model.transformer import MLP, SelfAttention
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megac.testing.layouts import Comparison, compare_layouts

TOKENS = np.random.default_rng(0).integers(40, size=(2, 7))
KEPT = np.arange(7) < [[7], [4]]
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SHRUNK = {"shrink_embedding_gradient_alpha": 0.25, "shrink_logit_embedding_gradient": True}
FAMILIES = {
    "gpt": {"num_layers": 1, "qk_layernorm": True},
    "window": {"num_layers": 1, **RECOMPUTED},
    "glm 2-D learned": {"num_layers": 1, "deepnorm_alpha": 2.0, "activation": "gelu", "gate": "second", **SHRUNK},
    "hybrid": {"num_layers": 3, "hybrid_layer_pattern": "M*-"},
}


def loss_of(model):
    megac.manual_seed(0)
    positions = np.stack([TOKENS % 5, TOKENS % 3], 1) if model.config.position_axes == 2 else None
    return model(TOKENS, positions, KEPT, labels=TOKENS[:, ::-1]).mean()


def gradients(model):
    model.zero_grad()
    loss_of(model).backward()
    return {parameter.name: parameter.grad.numpy() for parameter in model.parameters()}


def assert_same_gradients(found, expected, where=""):
    scale = max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        assert_allclose(found[name], gradient, rtol=0, atol=1e-5 * scale, err_msg=f"{name} {where}")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_sublayer_is_called_however_it_is_overridden(family):
    """The override adds `shift` times a pattern. At 0 the model is as it was, and the slope is the shift's gradient."""
    stock = small_model(family, **FAMILIES[family])
    expected = gradients(stock)
    for path in sublayers(stock):
        for way in WAYS:
            model, shift = small_model(family, **FAMILIES[family]), megac.zeros((), requires_grad=True)

            def change(y, shift=shift):
                return y + shift * megac.arange(y.numel(), dtype=y.dtype).view(y.shape).cos()

            override(model, path, way, change)
            assert_same_gradients(gradients(model), expected, f"with {path} changed by {way.__name__}")
            above, below = (loss_of(model).item() for _ in map(shift.fill_, (2e-3, -2e-3)))
            slope = (above - below) / 4e-3 * (0.25 if path.endswith("word_embeddings") and "glm" in family else 1)
            assert shift.grad.item() == pytest.approx(slope, rel=0.01, abs=4e-4), (path, way)
            assert shift.grad.item() != 0


@pytest.mark.parametrize("dtype, tolerance", [(megac.float32, 1e-5), (megac.bfloat16, 0.05)])
def test_the_unfused_path_runs_on_every_device_and_type(device, dtype, tolerance):
    model = small_model("hybrid", **FAMILIES["hybrid"], qk_layernorm=True, params_dtype=dtype)
    expected = gradients(model)
    for path in sublayers(model):
        override(model, path, patch, lambda y: y)
    for name, found in gradients(model).items():
        assert np.linalg.norm(found - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name


def test_untouched_layers_keep_the_fused_path():
    """That holds beside an overridden layer, and for a subclass that leaves `forward` alone."""
    model, called = small_model("hybrid", qk_layernorm=True), []
    model.decoder.layers[0].mixer.in_proj.__class__ = type("Subclass", (ColumnParallelLinear,), {})
    override(model, "decoder.layers.2.mlp.linear_fc1", patch, lambda y: y)
    for path, module in model.named_modules():
        module.forward_wrapper = lambda forward, *args, path=path, **named: (
            called.append(path) or forward(*args, **named)
        )
    loss_of(model)
    parents = {path for path, m in model.named_modules() if isinstance(m, MLP | SelfAttention | MambaMixer)}
    inner = [path for path in called if path.rpartition(".")[0] in parents or path.endswith("norm")]
    assert inner == ["decoder.layers.2.mlp.linear_fc1", "decoder.layers.2.mlp.linear_fc2"]


@pytest.mark.parametrize("kind, method", [(nn.LayerNorm, "forward"), (RowParallelLinear, "__call__")])
def test_a_patch_of_a_class_is_called(monkeypatch, kind, method):
    monkeypatch.setattr(kind, method, lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(small_model("gpt"))


class OwnNorm(nn.Module):
    def __init__(self, weight):
        self.weight = weight

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight


def test_plain_layers_can_replace_the_built_in_ones():
    """They take one argument and return one tensor."""
    model = small_model("window")
    expected = gradients(model)

    def plain(module, change):
        if isinstance(module, nn.RMSNorm):
            return OwnNorm(module.weight)
        replacement = nn.Embedding(*module.weight.shape) if module is words else nn.Linear(1, 1, bias=False)
        replacement.weight = module.weight
        return replacement

    words = model.embedding.word_embeddings
    for path, module in list(model.named_modules()):
        if hasattr(module, "weight") and path != "output_layer":
            override(model, path, plain, None)
    weight = model.output_layer.weight
    model.output_layer = nn.Sequential(nn.Linear(1, 1, bias=False), lambda logits: logits[:, :50])
    model.output_layer[0].weight = weight
    assert_same_gradients(gradients(model), expected)
    with pytest.raises(IndexError, match="label 50 is outside"):
        model(TOKENS, labels=TOKENS * 0 + 50)


def test_linear_layers_may_leave_their_bias_to_the_caller():
    model = small_model("gpt")
    for module in model.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            module.bias.normal_()
    expected = gradients(model)
    for module in model.modules():
        module.skip_bias_add = True
    assert_same_gradients(gradients(model), expected)


def test_an_override_gets_the_batch_and_the_labels_if_it_names_them():
    model, seen = small_model("gpt"), []
    expected = loss_of(model).item()
    linear, head = model.decoder.layers[0].mlp.linear_fc1, model.output_layer
    model.decoder.layers[0].mlp.linear_fc1 = lambda x, batch: seen.append(batch.tokens) or linear(x, batch)
    model.output_layer = lambda x, labels, tokens: 2 * head(x, labels, tokens)
    assert (loss_of(model).item(), seen) == (2 * expected, [KEPT.sum()])


@needs_mpi
def test_overrides_train_alike_under_every_kind_of_parallelism():
    job = words(TINY, "--num-layers 4 --global-batch-size 6 --micro-batch-size 3 --seq-length 15 --qk-layernorm")
    job += words("--hybrid-override-pattern M*-M --mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2")
    job += words("--adam-eps 1e-2 --init-method-std 0.1")
    recomputed = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    layouts = [
        "--tensor-model-parallel-size 2",
        f"--tensor-model-parallel-size 2 --sequence-parallel {recomputed}",
        "--pipeline-model-parallel-size 2",
        f"--zero-stage 3 {recomputed}",
    ]
    script = Path(__file__).with_name("overriding_script.py")
    assert compare_layouts([Comparison(script, job, layout) for layout in layouts], 2, steps=2) == [[]] * 4


class Gained(nn.Module):
    """Each tensor-parallel rank computes the gain's gradient from its shard of the outputs."""

    def __init__(self, base, partial):
        self.base, self.gain = base, nn.Parameter.described((), nn.init.ones_, partial=partial)

    def forward(self, x):
        return self.base(x)[0] * self.gain


def errors_with_a_gain():
    megac.mpu.initialize_model_parallel(2)
    errors = []
    for partial in (None, True):
        model = small_model("gpt")
        model.decoder.layers[0].mlp.linear_fc1 = Gained(model.decoder.layers[0].mlp.linear_fc1, partial)
        optimizer = megac.optim.SGD(model)
        try:
            for _ in range(2):
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
        except RuntimeError as error:
            errors.append((partial, "each hold all of decoder.layers.0.mlp.linear_fc1.gain" in str(error)))
    return errors


@needs_mpi
def test_a_partial_gradient_that_is_not_all_reduced_is_refused():
    assert on_ranks(2, errors_with_a_gain) == [[(None, True)]] * 2
