"""The CUDA kernels against the CPU's, at the sizes where a launch changes shape: vectorized or scalar, one warp or
many, one part of a sum or several."""

import numpy as np
import pytest

import megac
from megac import _C, nn, optim
from megac.model import ModelConfig
from megac.model.transformer import MLP

DTYPES = pytest.mark.parametrize("dtype", [megac.float32, megac.bfloat16, megac.float16], ids=["f32", "bf16", "f16"])
# Relative to the largest value. The backends sum in different orders, so 16-bit results may round differently.
TOLERANCE = {megac.float32: 1e-5, megac.bfloat16: 2**-7, megac.float16: 2**-10}


@pytest.fixture
def agree(cuda):
    """Runs `work(draw)` on both backends with the same draws, and compares the tensors that it returns."""

    def results(work, device, dtype):
        megac.set_device(device)
        megac.manual_seed(1)
        rng = np.random.default_rng(0)
        found = work(lambda *shape: megac.tensor(rng.normal(size=shape), dtype, device, requires_grad=True))
        return [tensor.numpy().astype(np.float64) for tensor in found]

    def compare(work, dtype=megac.float32, exactly=False):
        for want, got in zip(results(work, "cpu", dtype), results(work, cuda, dtype), strict=True):
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=0 if exactly else TOLERANCE[dtype] * largest)

    return compare


def gradients(module, *inputs):
    return [tensor.grad for tensor in (*inputs, *module.parameters())]


@DTYPES
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(("rows", "cols"), [(70, 8), (19, 768), (3, 1001), (9, 2056), (2, 16384), (2, 16392)])
def test_residual_dropout_and_norm(agree, dtype, kind, rows, cols):
    def work(draw):
        norm, residual, branch = kind(cols, dtype=dtype), draw(rows, cols), draw(rows, cols)
        for parameter in norm.parameters():
            parameter.copy_(draw(cols).detach())
        y, x = norm.with_residual(_C.residual_add(residual, branch, 0.25, alpha=1.5))
        (y * draw(rows, cols) + x * draw(rows, cols)).sum().backward()
        return x, y, *gradients(norm, residual, branch)

    agree(work, dtype)


@DTYPES
@pytest.mark.parametrize("cols", [7, 2056])
def test_dropout_drops_the_same_elements(agree, dtype, cols):
    def work(draw):
        x = draw(5, cols)
        y = nn.functional.dropout(x, 0.5)
        y.backward(draw(5, cols).detach())
        return y, x.grad

    agree(work, dtype, exactly=True)


def test_a_row_too_wide_for_the_norm_is_refused(cuda):
    with pytest.raises(ValueError, match="up to 65536 columns"):
        nn.RMSNorm(65544)(megac.ones(1, 65544))


@DTYPES
@pytest.mark.parametrize("gate", [None, "first", "second"])
@pytest.mark.parametrize("width", [13, 264])
def test_activations_and_gemms(agree, dtype, gate, width):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "vocab_size": 1, "ffn_hidden_size": width}
    config = ModelConfig(**sizes, position_embedding_type="none", gate=gate, params_dtype=dtype, init_method_std=0.3)

    def work(draw):
        mlp, x = MLP(config), draw(45, 16)
        for parameter in mlp.parameters():
            parameter.copy_(0.3 * draw(*parameter.shape).detach())
        y = mlp(x)
        y.backward(draw(45, 16).detach())
        return y, *gradients(mlp, x)

    agree(work, dtype)


@DTYPES
@pytest.mark.parametrize(("cols", "vocab_size"), [(3, 3), (1031, 1031), (64, 3), (17000, 16997)])
def test_loss(agree, dtype, cols, vocab_size):
    def work(draw):
        head, x = _C.LMHead(), draw(4, 8)
        head.weight, head.size, head.grad_scale = draw(cols, 8), vocab_size, 1.0
        losses = head.forward(x, np.array([0, vocab_size - 1, 1, 2]))
        losses.backward(megac.tensor([1.0, 0.5, 0.0, -2.0]))
        return losses, x.grad, head.weight.grad

    agree(work, dtype)


def test_loss_ignores_logits_of_minus_infinity(agree):
    logits = np.full((2, 4096), -np.inf, np.float32)
    logits[:, -2:] = [[1, 2], [-300, -301]]
    agree(lambda draw: [_C.cross_entropy(megac.tensor(logits), np.array([4095, 4094]))])


@DTYPES
@pytest.mark.parametrize("cols", [3, 72])
def test_embedding_with_a_frequent_token(agree, dtype, cols):
    def work(draw):
        table, ids = draw(40, cols), np.arange(300) ** 2 % 8 * 5
        rows = table[megac.tensor(ids)]
        rows.backward(draw(300, cols).detach())
        return rows, table.grad

    agree(work, dtype)


@DTYPES
@pytest.mark.parametrize(("shape", "axis"), [((700, 264), 0), ((3, 130, 35), 1), ((2, 40001), 1), ((300, 3), 1)])
def test_reductions(agree, dtype, shape, axis):
    agree(lambda draw: [draw(*shape).sum(axis)], dtype)


@pytest.mark.parametrize(("shape", "axis"), [((2, 40001), 1), ((3, 130, 5), 1)])
def test_max_min_and_argmax_take_the_first_of_a_tie_and_propagate_nan(agree, shape, axis):
    def work(draw):
        x = (draw(*shape).detach().clamp(max=2) * 4) // 1
        x[0, 77] = float("nan")
        return x.amax(axis), x.amin(axis), x.argmax(axis), (x > 0).sum(axis), x[1].long().argmax(axis - 1)

    agree(work, exactly=True)


@DTYPES
@pytest.mark.parametrize("cols", [5, 264])
def test_elementwise_ops_with_broadcasts_and_views(agree, dtype, cols):
    def work(draw):
        x, row, column = draw(9, cols), draw(cols), draw(9, 1)
        return x + row, x * column, 2 - x, x.t().float(), x.view(-1)[1 : cols + 1] + row, x[:, 1:], (x * 9).int()

    agree(work, dtype, exactly=True)


def test_random_fills(agree):
    agree(lambda draw: [megac.randn(1000), megac.rand(1000)])


@DTYPES
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_clipped_updates(agree, dtype, kind):
    def work(draw):
        layer = nn.Linear(100, 93, dtype=dtype)
        for parameter in layer.parameters():
            parameter.copy_(draw(*parameter.shape).detach())
        optimizer, norms = kind(layer, lr=0.1, weight_decay=0.1, clip_grad=1.0), []
        for scale in (0.5, float("inf"), 0.5):
            optimizer.zero_grad()
            sum((parameter * draw(*parameter.shape).detach()).sum() for parameter in layer.parameters()).backward()
            norms.append(optimizer.step(scale))
        states = [optimizer.read(layer.weight, name) for name in optimizer.state_names]
        return megac.tensor(norms), layer.weight, layer.bias, *states

    agree(work, dtype)


def test_uploads_larger_than_the_staging_buffers_arrive_intact(cuda, rng):
    arrays = [rng.integers(0, 2**31, size, np.int32) for size in (3, 9_000_001, 5)]
    for array, tensor in zip(arrays, [megac.tensor(array, device=cuda) for array in arrays], strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)
