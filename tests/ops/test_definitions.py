"""Every op against a float64 reference, in values and gradients, from one table of cases."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from support import definitions as define

import megac
from megac import _C, nn
from megac.model.config import ACTIVATIONS, GATES
from megac.nn import functional
from megac.testing import check_gradients


class Case(NamedTuple):
    op: Callable
    definition: Callable
    shapes: list


def both(formula, *shapes):
    """A case whose one formula works both on tensors and on NumPy arrays."""
    return Case(formula, formula, list(shapes))


def unary(name, definition=None, prepare=lambda x: x):
    definition = definition or getattr(np, name)
    return Case(lambda x: getattr(megac, name)(prepare(x)), lambda x: definition(prepare(x)), [(3, 1031)])


def positive(x):
    return x * x + 0.5


def layer(kind, **parts):
    """One of the layer types of _C, with plain tensors as its weights."""
    made = type(kind.__name__, (kind, nn.Module), {})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def norm_layer(weight, bias=None, rms=False, gain_offset=0.0):
    return layer(_C.Norm, weight=weight, bias=bias, rms=rms, eps=1e-5, gain_offset=gain_offset)


def norm(rows, cols, rms, bias, gain_offset=0.0):
    return Case(
        lambda x, *weights: norm_layer(*weights, rms=rms, gain_offset=gain_offset)(x),
        lambda x, weight, *bias: define.norm(x, weight + gain_offset, *bias, rms=rms),
        [(rows, cols), *[(cols,)] * (1 + bias)],
    )


def add_norm(rows, cols, p, alpha, rms):
    def add(residual, branch):
        _C.set_random_state(7)
        return _C.residual_add(residual, branch, p, megac.Batch(1, rows), 3, alpha)

    def definition(residual, branch, weight):
        kept = add(None, megac.ones(rows, cols)).numpy() != 0
        total = alpha * residual + branch * define.like(branch, kept) / (1 - p)
        return define.norm(total, weight, rms=rms), total

    def op(residual, branch, weight):
        return norm_layer(weight, rms=rms).with_residual(add(residual, branch))

    return Case(op, definition, [(rows, cols), (rows, cols), (cols,)])


def head_norm(tokens, groups, heads_per_group, size, rms):
    def op(qkv, *weights):
        return _C.head_norm(qkv, (groups, heads_per_group, size), *weights, rms=rms)

    def definition(qkv, q_weight, k_weight, q_bias=None, k_bias=None):
        heads = qkv.reshape(tokens * groups, heads_per_group + 2, size)
        q, k = define.norm(heads[:, :-2], q_weight, q_bias, rms), define.norm(heads[:, -2], k_weight, k_bias, rms)
        return define.join([q.reshape(tokens * groups, -1), k, heads[:, -1]]).reshape(tokens, -1)

    return Case(op, definition, [(tokens, groups * (heads_per_group + 2) * size), *[(size,)] * (2 if rms else 4)])


def mlp(activation, gate, rows=7, hidden=10, width=37):
    def op(x, first, first_bias, second, second_bias):
        fc1 = layer(_C.ColumnLinear, weight=first / 2, bias=first_bias)
        fc2 = layer(_C.RowLinear, weight=second, bias=second_bias)
        function = ACTIVATIONS[activation]
        return layer(_C.MLP, linear_fc1=fc1, linear_fc2=fc2, activation=function, gate=GATES[gate])(x)

    def definition(x, first, first_bias, *second):
        return define.linear(define.activate(define.linear(x, first / 2, first_bias), activation, gate), *second)

    inner = width * (2 if gate else 1)
    return Case(op, definition, [(rows, hidden), (inner, hidden), (inner,), (hidden, width), (hidden,)])


def labels_for(rows, vocab_size):
    return np.arange(rows) * 7919 % vocab_size


def lm_head(rows, hidden, vocab_size, padded):
    labels = labels_for(rows, vocab_size)
    return Case(
        lambda x, weight: layer(_C.LMHead, weight=weight, size=vocab_size, grad_scale=1.0)(x, labels),
        lambda x, weight: define.cross_entropy(define.linear(x, weight[:vocab_size]), labels),
        [(rows, hidden), (padded, hidden)],
    )


def loss(rows, vocab_size):
    labels = labels_for(rows, vocab_size)
    op = partial(functional.cross_entropy, target=labels, reduction="none")
    return Case(op, partial(define.cross_entropy, labels=labels), [(rows, vocab_size)])


def linear(rows, inputs, outputs, bias=True):
    return Case(functional.linear, define.linear, [(rows, inputs), (outputs, inputs), (outputs,)][: 2 + bias])


IDS = np.array([[4, 0, 4], [10, 4, 1]])
SMALL = {
    **{name: unary(name) for name in ("abs", "exp", "tanh", "sin", "cos", "square")},
    **{name: unary(name, prepare=positive) for name in ("log", "sqrt")},
    "rsqrt": unary("rsqrt", lambda x: x**-0.5, positive),
    "erf": unary("erf", define.erf),
    "sigmoid": unary("sigmoid", define.sigmoid),
    "relu": unary("relu", define.ACTIVATIONS["relu"]),
    "softmax": unary("softmax", lambda x: np.exp(define.log_softmax(x))),
    "log_softmax": unary("log_softmax", define.log_softmax),
    "logsumexp": unary("logsumexp", lambda x: np.log(np.exp(x).sum(-1))),
    "gelu": Case(functional.gelu, define.ACTIVATIONS["gelu"], [(515,)]),
    "gelu tanh": Case(partial(functional.gelu, approximate="tanh"), define.ACTIVATIONS["gelu_tanh"], [(515,)]),
    "silu": Case(functional.silu, define.ACTIVATIONS["silu"], [(515,)]),
    "mse": Case(functional.mse_loss, lambda a, b: np.mean((a - b) ** 2), [(5, 9), (5, 9)]),
    "add": both(lambda a, b: a + b + 2, (3, 1, 5), (4, 1)),
    "subtract": both(lambda a, b: 1 - (-a - b), (), (2, 3)),
    "multiply": both(lambda a, b: 3 * a * b * a, (2, 1, 3, 1, 2, 1), (1, 2, 1, 3, 1, 2)),
    "multiply, many tasks": both(lambda a, b: a * b, (37, 1100), (1100,)),
    "divide": both(lambda a, b: (a / positive(b), 2 / positive(a), a / 3), (7, 9), (9,)),
    "power": both(lambda a, b: (positive(a) ** b, a**3, 2**b), (7, 9), (7, 1)),
    "remainder": both(lambda a, b: (a % positive(b), a % -0.7, a * (a // 0.7)), (7, 9), (9,)),
    "maximum": both(lambda a, b: (define.library(a).maximum(a, b), define.library(a).minimum(a, b)), (7, 9), (9,)),
    "where": both(lambda a, b: define.library(a).where(a > b, a * 2, b), (7, 9), (7, 1)),
    "clamp": Case(lambda x: x.clamp(-0.5, 1), lambda x: x.clip(-0.5, 1), [(99,)]),
    "masked_fill": Case(lambda x: x.masked_fill(x < 0, 3), lambda x: np.where(x < 0, 3, x), [(99,)]),
    **{f"sum over {axes}": both(lambda x, axes=axes: x.sum(axes), (70, 3, 33)) for axes in (None, 0, 1, -1, (0, 2))},
    "sum of long rows": both(lambda x: x.sum(1), (2, 20001)),
    "mean": both(lambda x: (x.mean(), x.mean(1), x.mean((0, 1))), (5, 1, 7)),
    "max and min": both(lambda x: (x.max(), x.min(), *(define.library(x).amax(x, i) for i in range(3))), (5, 3, 1030)),
    "amin": Case(lambda x: x.amin(0, keepdim=True) * x, lambda x: x.min(0) * x, [(5, 7)]),
    "reshape": both(lambda x: x.reshape(4, -1)[1:3].flatten(), (2, 6)),
    "permute": Case(lambda x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1), [(3, 35, 5)]),
    "transpose": Case(lambda x: x.transpose(0, -1), lambda x: x.swapaxes(0, -1), [(3, 1, 5)]),
    "slices": both(lambda x: (x[1:, ::2], x[-1], x[..., None, 3], x[:, 1:2], x[2:2]), (4, 7)),
    "narrow": Case(lambda x: x.narrow(1, 2, 3), lambda x: x[:, 2:5], [(4, 7)]),
    "expand": Case(lambda x: x.expand(2, 3, 4), lambda x: np.broadcast_to(x, (2, 3, 4)), [(3, 1)]),
    "cat": both(lambda a, b, c: define.join([a, b, c, a]), (3, 2), (3, 0), (3, 5)),
    "stack": both(lambda a, b: define.library(a).stack([a, b], 1), (3, 2), (3, 2)),
    "reversed": both(lambda x: (x[::-1], x[:, 5:0:-2], x.T), (4, 7)),
    "arrays among indices": both(lambda x: (x[:, IDS % 3], x[IDS[0], 1:, [0, 1, 1]], x[[-1, 0]]), (11, 3, 2)),
    "gather": Case(lambda x: megac.gather(x, -1, IDS), lambda x: np.take_along_axis(x, IDS, 1), [(2, 11)]),
    "split": Case(
        lambda x: (*megac.split(x, 3, 1), *x.chunk(2)), lambda x: (*np.hsplit(x, [3, 6]), x[:2], x[2:]), [(3, 7)]
    ),
    "triangles": both(lambda x: (define.library(x).tril(x, -1), define.library(x).triu(x, 1)), (2, 4, 5)),
    "variance": Case(lambda x: (x.var(), x.var(1, False)), lambda x: (x.var(ddof=1), x.var(1)), [(4, 9)]),
    "max and min along an axis": Case(lambda x: (x.max(1)[0], x.min(0)[0]), lambda x: (x.max(1), x.min(0)), [(4, 9)]),
    "rows by index": both(lambda x: x[IDS], (11, 3, 2)),
    **{
        f"matmul {a} {b}": both(lambda a, b: a @ b, a, b)
        for a, b in [
            ((1, 1), (1, 1)),
            ((3, 0), (0, 2)),
            ((1, 70), (70, 131)),
            ((67, 300), (300, 5)),
            ((2, 3, 5), (5, 7)),
            ((2, 1, 13, 5), (3, 5, 17)),
        ]
    },
}
FUSED = {
    **{
        f"linear {sizes}": linear(*sizes)
        for sizes in [(1, 3, 1), (1, 77, 35), (5, 33, 19, False), (16, 64, 24), (67, 45, 131)]
    },
    **{f"layer norm {shape}": norm(*shape, False, True) for shape in [(1, 8), (3, 7), (33, 1000), (2, 8200)]},
    **{f"rms norm {shape}": norm(*shape, True, False) for shape in [(5, 3), (130, 264)]},
    "norm without bias, zero-centered gain": norm(9, 40, False, False, 1.0),
    "add + norm": add_norm(19, 72, 0.0, 1.0, False),
    "add + dropout + norm": add_norm(19, 77, 0.25, 1.0, True),
    "DeepNorm's add + dropout + norm": add_norm(70, 264, 0.5, 1.5, False),
    "QK layer norm": head_norm(7, 3, 1, 10, False),
    "QK rms norm with GQA": head_norm(19, 2, 4, 16, True),
    **{f"mlp {name}, gate {gate}": mlp(name, gate) for name in ACTIVATIONS for gate in GATES},
    "mlp, aligned": mlp("silu", "first", 70, 16, 264),
    **{f"cross-entropy {shape}": loss(*shape) for shape in [(3, 2), (9, 1001), (2, 20008)]},
    **{f"LM head {sizes}": lm_head(*sizes) for sizes in [(1, 5, 3, 3), (37, 12, 100, 128), (530, 8, 257, 264)]},
    "embedding": Case(
        lambda table: layer(_C.Embedding, weight=table, size=11, grad_scale=1.0)(IDS),
        lambda table: table[IDS],
        [(12, 37)],
    ),
}


def draw(rng, case):
    return [np.asarray(rng.normal(size=shape)) for shape in case.shapes]


@pytest.mark.parametrize("name", [*SMALL, *FUSED])
def test_an_op_matches_its_definition_in_values_and_gradients(device, rng, name):
    case = (SMALL | FUSED)[name]
    check_gradients(case.op, *draw(rng, case), definition=case.definition, directions=2)


@pytest.mark.parametrize("seed", range(6))
def test_the_fused_ops_match_their_definitions_at_random_sizes(device, seed):
    rng = np.random.default_rng(seed)
    rows, inputs, outputs = map(int, rng.integers([1, 3, 3], 300 if device == "cpu" else 40))
    rms, bias = map(bool, rng.integers(2, size=2))
    for case in (
        linear(rows, inputs, outputs, bias),
        norm(rows, inputs, rms, bias and not rms),
        add_norm(rows, outputs, rng.choice([0, 0.4]), 1.5, rms),
        mlp(rng.choice(["gelu", "gelu_tanh", "silu"]), rng.choice([*GATES]), rows, inputs % 13 + 1, outputs),
        lm_head(rows, inputs % 13 + 1, outputs, outputs + int(rng.integers(9))),
    ):
        check_gradients(case.op, *draw(rng, case), definition=case.definition, directions=1)


def results(function, arrays, dtype):
    """The output and each input's gradient, for an output gradient that both 16-bit types hold exactly."""
    inputs = [megac.tensor(array, dtype, requires_grad=True) for array in arrays]
    outputs = function(*inputs)
    output = megac.cat([part.float().flatten() for part in (outputs if isinstance(outputs, tuple) else [outputs])])
    output.backward(megac.tensor(np.random.default_rng(1).integers(-16, 16, output.shape) / 16))
    return [part.detach().numpy().astype(np.float64) for part in (output, *(x.grad for x in inputs))]


@pytest.mark.parametrize("dtype", [megac.bfloat16, megac.float16], ids=str)
@pytest.mark.parametrize("name", [name for name, case in FUSED.items() if math.prod(case.shapes[0]) > 50])
def test_a_16_bit_op_has_at_most_twice_the_error_of_the_unfused_version(device, rng, name, dtype):
    case = FUSED[name]
    arrays = [array.astype(dtype) for array in draw(rng, case)]
    exact, fused = results(case.op, arrays, megac.float32), results(case.op, arrays, dtype)
    megac.set_device("cpu")
    for truth, ours, unfused in zip(exact, fused, results(case.definition, arrays, dtype), strict=True):
        assert np.linalg.norm(ours - truth) <= 2 * np.linalg.norm(unfused - truth) + 1e-6 * np.linalg.norm(truth)
