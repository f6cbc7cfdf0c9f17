"""nn.functional.attention: separate queries, keys and values, a value head size, and a scale."""

import numpy as np
import pytest
from support.attention import (
    Problem,
    causal,
    check_separate,
    dense_attention,
    documents,
    padded,
    prefix,
    run_separate,
    split,
    window,
)
from support.simulator import needs_simulator, take_counts

import megac
from megac import _C, bfloat16, float16, float32, nn
from megac.model import GPTModel, ModelConfig
from megac.nn.functional import attention
from megac.testing import check_gradients


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("heads", [(1, 2, 192, 128), (2, 1, 5, 70), (2, 2, 70, 5), (1, 1, 1, 300)], ids=str)
def test_value_heads_of_another_size_on_the_cpu(heads, dtype, rng):
    """260 tokens are more than one block of keys. A sequence of one token takes the decode kernel."""
    check_separate(rng, documents(260, 1, 5), heads, dtype, scale=0.11)
    check_separate(rng, padded(40, [40, 7]), heads, dtype, p=0.3)


@pytest.mark.parametrize(
    "mask, heads, dtype, p",
    [
        (causal(2, 9), (2, 2, 5, 37), float32, 0.3),
        (causal(2, 9), (1, 2, 37, 5), float32, 0),
        (window(12, 4), (1, 1, 16, 136), bfloat16, 0),
        (documents(130, 9), (1, 2, 192, 128), bfloat16, 0),
        (prefix(40, [25]), (1, 1, 136, 16), float16, 0.3),
        (causal(1, 70), (2, 1, 24, 80), float16, 0),
        (causal(1, 70), (1, 2, 96, 40), bfloat16, 0.3),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "seen") else str(value),
)
def test_value_heads_of_another_size_on_cuda(cuda, mask, heads, dtype, p, rng):
    check_separate(rng, mask, heads, dtype, scale=0.11, p=p)


@pytest.mark.parametrize("kernel", ["cpu", "mma", "hopper"], indirect=True)
@pytest.mark.parametrize("scale", [None, 0.31, 0, -0.2])
def test_any_scale(kernel, scale, rng):
    check_separate(rng, causal(2, 10), (1, 2, 64, 64), bfloat16, scale)


@needs_simulator
@pytest.mark.parametrize(
    "sizes, expected", [((64, 64), "Hopper attention"), ((128, 192), "attention"), ((264, 128), "plain attention")]
)
def test_the_sizes_select_the_kernel(cuda, sizes, expected):
    q, v = (megac.zeros(4, 1, size, dtype=bfloat16) for size in sizes)
    for _ in range(2):  # the first call may run the Hopper kernels' self-check
        take_counts()
        attention(q, q, v, megac.Batch(1, 4))
    assert [name for name in take_counts() if "attention" in name] == [expected]


def test_separate_tensors_give_the_bits_of_the_fused_projection(device, rng):
    problem = Problem(rng, documents(20, 11), (2, 2, 64), bfloat16)
    np.testing.assert_equal(run_separate(split(problem.qkv), problem.d_out, problem.mask, bfloat16), problem.run())


def test_one_tensor_as_q_k_and_v_gets_the_sum_of_their_gradients(rng):
    x, d_out = rng.normal(size=(2, 6, 2, 1, 4))
    tensor, mask = megac.tensor(x[:, :, 0], float32, requires_grad=True), causal(1, 6)
    attention(tensor, tensor, tensor, mask.batch()).backward(megac.tensor(d_out[:, :, 0], float32))
    want = dense_attention(x, x, x, mask.seen(), d_out)
    np.testing.assert_allclose(tensor.grad.numpy(), (want["dq"] + want["dk"] + want["dv"])[:, :, 0], atol=1e-5)


def test_heads_sharded_over_ranks_keep_their_dropout_masks(rng):
    q, k, v = (megac.tensor(x, float32) for x in rng.normal(size=(3, 9, 4, 8)))
    batch = causal(1, 9).batch()
    shards = [
        attention(*(x[:, first : first + 2] for x in (q, k, v)), batch, dropout_p=0.5, first_head=first)
        for first in (0, 2)
    ]
    np.testing.assert_array_equal(_C.cat(shards, 1).numpy(), attention(q, k, v, batch, dropout_p=0.5).numpy())


class LatentAttention(nn.Module):
    """Two heads, whose keys of 6 channels and values of 4 come from one latent of 3."""

    def __init__(self, site):
        self.q, self.latent, self.site = nn.Linear(8, 2 * 6, bias=False), nn.Linear(8, 3, bias=False), site
        self.kv = nn.Linear(3, 2 * (6 + 4), bias=False)

    def forward(self, hidden, batch):
        q, kv = (x.view(len(hidden), 2, -1) for x in (self.q(hidden), self.kv(self.latent(hidden))))
        out = attention(q, kv[:, :, :6], kv[:, :, 6:], batch, scale=0.6, dropout_p=0.2, site=self.site)
        return hidden + out.view(hidden.shape)


def test_a_latent_attention_layer_matches_finite_differences(rng):
    layer = LatentAttention(0)
    for parameter in layer.parameters():
        parameter.copy_(megac.tensor(0.5 * rng.normal(size=parameter.shape), float32))
    check_gradients(layer, rng.normal(size=(6, 8)), megac.Batch(2, 3))


def test_recomputing_a_latent_attention_layer_gives_the_same_bits(device):
    class Model(GPTModel):
        def make_layer(self, number, rotary):
            return LatentAttention(number)

    def gradients(**recompute):
        megac.manual_seed(1)
        sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 9}
        model = Model(ModelConfig(**sizes, position_embedding_type="none", **recompute))
        model([[1, 2, 3, 4]], labels=[[2, 3, 4, 5]]).mean().backward()
        return [parameter.grad.numpy() for parameter in model.parameters()]

    recomputed = gradients(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    assert all(gradient.any() for gradient in recomputed)
    np.testing.assert_equal(recomputed, gradients())


def test_a_batch_of_only_padding_gives_no_rows():
    q, v = (megac.zeros(0, 2, size).requires_grad_() for size in (8, 4))
    out = attention(q, q, v, padded(4, [0]).batch())
    out.backward(out.detach())
    assert (out.shape, q.grad.shape, v.grad.shape) == (v.shape, q.shape, v.shape)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": (6, 32)}, ValueError, "q has shape [6, 32], expected [tokens, heads, head size]"),
        ({"v": (1, 6, 2, 4)}, ValueError, "v has shape [1, 6, 2, 4], expected [tokens, heads, head size]"),
        ({"q": (5, 4, 8)}, ValueError, "q has shape [5, 4, 8], but the batch has 6 tokens"),
        ({"k": (7, 2, 8)}, ValueError, "k has shape [7, 2, 8], expected [6, 2, 8]"),
        ({"k": (6, 2, 4)}, ValueError, "k has shape [6, 2, 4], expected [6, 2, 8]"),
        ({"v": (6, 4, 4)}, ValueError, "v has shape [6, 4, 4], expected [6, 2, 4]"),
        ({"q": (6, 3, 8)}, ValueError, "q has 3 heads, expected a multiple of k's 2"),
        ({"k": (6, 0, 8), "v": (6, 0, 4)}, ValueError, "q has 4 heads, expected a multiple of k's 0"),
        ({"v": (6, 2, 0)}, ValueError, "heads of size 0; each number must be from 1 to 1024"),
        ({"v": (6, 2, 1025)}, ValueError, "heads of size 1025; each number must be from 1 to 1024"),
        ({"k": megac.zeros(6, 2, 8, dtype=bfloat16)}, TypeError, "k is bfloat16, expected float32"),
        ({"scale": float("nan")}, ValueError, "the scale is nan"),
        ({"scale": 1e40}, ValueError, "the scale is inf"),
        ({"dropout_p": 1}, ValueError, "the dropout probability is 1"),
        ({"first_head": -1}, ValueError, "first_head is -1"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(changes, error, message):
    given = {"q": (6, 4, 8), "k": (6, 2, 8), "v": (6, 2, 4)} | changes
    arguments = {name: megac.zeros(*value) if isinstance(value, tuple) else value for name, value in given.items()}
    with pytest.raises(error) as raised:
        attention(batch=megac.Batch(2, 3), **arguments)
    assert message in str(raised.value)
