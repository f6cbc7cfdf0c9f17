"""Expressions that mean the same with `m` as megac and as PyTorch, and the arrays that they read."""

import numpy as np

_rng = np.random.default_rng(0)
_SHAPES = {"x": (5, 7), "y": (5, 7), "v": (7,), "square": (2, 4, 4), "signal": (2, 4, 9), "filters": (6, 2, 3)}
_SHAPES |= {"q": (2, 4, 5, 8), "k": (2, 4, 5, 8), "w": (2, 4, 5, 6)}
ARRAYS = {name: _rng.normal(size=shape).astype(np.float32) for name, shape in _SHAPES.items()} | {
    "index": _rng.integers(5, size=(4, 3)),
    "ids": np.array([3, 0, 3, 1, 3]),
    "mask": np.tri(5, 5, -1, dtype=bool),
}
EXPRESSIONS = """
    x.sort()
    m.sort(signal, 1, descending=True)
    ids.sort(stable=True, descending=True)
    x.argsort(0)
    x.topk(3)
    m.topk(x, 2, dim=0, largest=False)
    x.cumsum(1), m.cumsum(signal, 0), v[:1].cumsum(0)
    ids.cumsum(0), mask.cumsum(1)
    x.scatter_add(0, index, y[:4, :3]), x.scatter_add(1, index, y[:4, 4:])
    m.zeros_like(ids).scatter_add_(0, ids, m.ones_like(ids))
    m.zeros_like(x).scatter(1, x.topk(2).indices, x.topk(2).values.softmax(-1)), x.scatter(0, index, -1.0)
    x.index_add(0, ids, y, alpha=0.5), m.index_add(x, 1, ids, y[:, :5]), x.index_add(0, ids[:0], y[:0])
    x.index_select(1, ids)
    F.one_hot(ids), F.one_hot(index, 6)
    ids.bincount(), m.bincount(ids, minlength=6), m.bincount(ids, v[:5].detach())
    mask.nonzero(), *m.nonzero(x.relu(), as_tuple=True)
    x.sign(), (ids - 1).sign()
    x.norm(), m.norm(x, 1, 0), x.norm(3, dim=-1, keepdim=True), x.norm(float("inf")), x.detach().norm(0)
    (0 * x).norm(), (0 * x).std()
    x.lerp(y, 0.25), m.lerp(x, y, v)
    x.add(y, alpha=2), x.sub(y), x.mul(v), x.div(2), x.addcmul(y, v, value=3), x.addcdiv(y, v.exp(), value=-1)
    x.detach().clone().mul_(0.9).add_(y.detach(), alpha=0.1).lerp_(v.detach(), 0.5).clamp_(min=0).sqrt_()
    m.eye(3), m.eye(2, 4)
    x.std(), m.std(x, 0, keepdim=True), x.std(-1, unbiased=False), x.var(1, correction=0)
    m.einsum("ij,kj->ik", x, y), m.einsum("ij,j", x, v), m.einsum("ij,ij->", x, y), m.einsum("ji", x)
    m.einsum("bhqd,bhkd,bhke->bqe", q, k, w), m.einsum("...qd,...kd->...qk", q, k[0, :1])
    m.einsum("bii->bi", square), m.einsum("...ii", square), m.einsum("i,j->ij", v, v), m.einsum("ij,ij->j", x, y[:1])
    F.scaled_dot_product_attention(q, k, w), F.scaled_dot_product_attention(q, k, w, is_causal=True, scale=0.3)
    F.scaled_dot_product_attention(q, k[:, :2], w[:, :2], is_causal=True, enable_gqa=True)
    F.scaled_dot_product_attention(q, k[:, :2], w[:, :2], mask, enable_gqa=True)
    F.scaled_dot_product_attention(q[0], k[0], w[0], x[:, :5]), F.scaled_dot_product_attention(q, k[:, :1], w[:, :1])
    F.scaled_dot_product_attention(q[:, :, :3], k, w, is_causal=True)
    F.rms_norm(x, (7,), v, 1e-2), F.rms_norm(signal, (4, 9))
    F.conv1d(signal, filters, v[:6], stride=2, padding=3, dilation=2, groups=2)
    F.conv1d(signal[0, :2], filters, padding="same"), F.conv1d(signal, filters[:4, :1], groups=4)
    F.pad(x, (1, 2)), F.pad(signal, (-1, 2, 0, 1), value=3.0), F.pad(ids, (1, 0))
    F.pad(signal, (2, 1), "reflect"), F.pad(signal, (2, 1), "replicate"), F.pad(signal, (2, 1), "circular")
    x.roll(2, 1), m.roll(x, -9), x.roll((1, 0), (0, -1))
    x.repeat_interleave(2), x.repeat_interleave(ids, dim=0)
    F.softplus(x), F.softplus(x, beta=2, threshold=1), F.softplus(v - 30).log(), F.softplus(0 * x)
    F.logsigmoid(x), F.logsigmoid(100 * v), (-F.logsigmoid(v + 30)).log()
    F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"), F.kl_div(x, y.detach().relu(), reduction="none")
    F.kl_div(x, y, reduction="sum", log_target=True)
    F.cross_entropy(x, ids, label_smoothing=0.2), F.cross_entropy(x, ids, ignore_index=3, label_smoothing=1.0)
    L.svdvals(x), L.svdvals(square), L.svd(x.detach()).Vh @ L.svd(x.detach()).Vh.T
    L.svd(x, False).U @ L.svd(x, False).Vh, L.svd(x.T, False).U @ L.svd(x.T, False).Vh, L.svd(square).U.abs()
    *L.qr(x), *L.qr(x.T), *L.qr(square)
    L.eigh(x @ x.T).eigenvalues, L.eigh(x @ x.T).eigenvectors.abs(), L.cholesky(x @ x.T + m.eye(5))
    L.inv(square + 4 * m.eye(4)), L.solve(square + 4 * m.eye(4), v[:4]), L.solve(square + 4 * m.eye(4), x[:4])
    L.vector_norm(signal, 1, (0, 2)), L.norm(signal), L.norm(x, 1), L.norm(x, 1, 1), L.norm(x, float("inf"))
    L.matrix_norm(square), L.matrix_norm(x, "nuc"), L.matrix_norm(x, 2), L.matrix_norm(signal, -1, (2, 0), True)
"""
EXPRESSIONS = [line.strip() for line in EXPRESSIONS.strip().splitlines()]


def evaluate(expression, m, tensors):
    """Returns the expression's values, as a tuple."""
    result = eval(f"({expression},)", {"m": m, "F": m.nn.functional, "L": m.linalg, **tensors})
    return tuple(part for value in result for part in (value if isinstance(value, tuple) else [value]))


def values_and_gradients(expression, m):
    """Returns the values as arrays, and then the gradients of one weighted sum of them."""
    tensors = {name: m.tensor(array, requires_grad=array.dtype == np.float32) for name, array in ARRAYS.items()}
    values, rng = evaluate(expression, m, tensors), np.random.default_rng(1)
    weights = [m.tensor(rng.normal(size=value.shape).astype(np.float32)) for value in values]
    if terms := [(x * weight).sum() for x, weight in zip(values, weights, strict=True) if x.requires_grad]:
        sum(terms).backward()
    return [x.detach().numpy() for x in (*values, *(x.grad for x in tensors.values() if x.grad is not None))]


def assert_same(found, expected):
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True, err_msg=f"result {number}")
