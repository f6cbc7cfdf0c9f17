"""The dense NumPy definition of attention and its gradients, and the masks and problems to test the kernels with."""

from dataclasses import dataclass, field

import numpy as np

import megac
from megac import _C
from megac.nn.functional import attention

U64 = np.uint64


@dataclass
class Mask:
    """The arguments of a Batch, as arrays [samples, columns]."""

    samples: int
    columns: int
    arrays: dict = field(default_factory=dict)
    window: int = -1

    def batch(self):
        _C.set_random_state(SEED, STEP, FIRST_SAMPLE)
        return megac.Batch(self.samples, self.columns, window=self.window, **self.arrays)

    def coords(self):
        """Each token's sample and column."""
        return np.nonzero(self.arrays.get("keep", np.ones((self.samples, self.columns))))

    def seen(self):
        """The dense mask [queries, keys], computed from the definition and not from the batch's key ranges."""
        sample, column = self.coords()
        lo = self.arrays["lo"][sample, column] if "lo" in self.arrays else 0 * column
        hi = self.arrays["hi"][sample, column] if "hi" in self.arrays else column + 1
        if self.window >= 0:
            lo = np.maximum(lo, column - self.window)
        return (sample[:, None] == sample) & (lo[:, None] <= column) & (column < hi[:, None])


def causal(samples, columns):
    return Mask(samples, columns)


def window(columns, length):
    return Mask(1, columns, window=length)


def padded(columns, lengths, bidirectional=False):
    keep = np.arange(columns) < np.array(lengths)[:, None]
    ends = {"hi": np.full(keep.shape, columns)} if bidirectional else {}
    return Mask(len(lengths), columns, {"keep": keep, **ends})


def documents(*lengths):
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    return Mask(1, sum(lengths), {"lo": starts[None]})


def prefix(columns, contexts):
    """GLM's prefix mask: a sample's context is bidirectional, and the rest is causal."""
    return Mask(len(contexts), columns, {"hi": np.maximum(np.arange(1, columns + 1), np.array(contexts)[:, None])})


SEED, STEP, FIRST_SAMPLE, SITE, FIRST_HEAD = 5, 3, 11, 7, 2


def fold_in(key, coordinate):
    x = np.atleast_1d(key).astype(U64) + (np.atleast_1d(coordinate).astype(U64) + U64(1)) * U64(0x9E3779B97F4A7C15)
    x = (x ^ x >> U64(30)) * U64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> U64(27)) * U64(0x94D049BB133111EB)
    return x ^ x >> U64(31)


def hash32(key, coordinate):
    x = key.astype(np.uint32) + coordinate.astype(np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    return (x ^ x >> 15 ^ (key >> U64(32)).astype(np.uint32)) * np.uint32(0x735A2D97)


def dropout_factors(mask, heads, p, legacy_mask=False, site=SITE):
    """Each score's dropout factor, [heads, queries, keys], as kernels/random.h defines it."""
    sample, column = mask.coords()
    key = fold_in(fold_in(fold_in(0, SEED), STEP), site)
    rows = fold_in(fold_in(key, (FIRST_SAMPLE + sample) << 32 | column), FIRST_HEAD + np.arange(heads)[:, None])[
        ..., None
    ]
    if legacy_mask:
        draws = hash32(rows, column)
    else:
        draws = rows.astype(np.uint32) * hash32(key, column) + (rows >> U64(32)).astype(np.uint32)
    return (draws >= int(np.float32(p) * 2.0**32)) / (1 - p)


def rounding(dtype):
    return lambda x: x.astype(dtype).astype(np.float64)


def dense_attention(q, k, v, seen, d_out=None, factors=1.0, dtype=np.float64, scale=None, softcap=0):
    """The arrays are [tokens, groups, heads in a group or 1, size]. With a 16-bit dtype this is unfused attention,
    which rounds whatever a program of separate ops would store."""
    stored, scale = rounding(dtype), q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (x.transpose(1, 2, 0, 3) for x in (q, k, v))
    scores, slopes = stored(scale * q @ k.swapaxes(2, 3)), 1
    if softcap:
        scores, slopes = stored(softcap * np.tanh(scores / softcap)), 1 - np.tanh(scores / softcap) ** 2
    scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    p = stored(weights / weights.sum(-1, keepdims=True))
    dropped = stored(p * factors)
    results = {"out": dropped @ v}
    if d_out is not None:
        d_out = d_out.transpose(1, 2, 0, 3)
        dp = stored(d_out @ v.swapaxes(2, 3)) * factors
        d_scores = stored(slopes * p * (dp - (p * dp).sum(-1, keepdims=True)))
        results["dq"] = scale * d_scores @ k
        results["dk"] = stored(scale * d_scores.swapaxes(2, 3) @ q).sum(1, keepdims=True)
        results["dv"] = stored(dropped.swapaxes(2, 3) @ d_out).sum(1, keepdims=True)
    return {name: stored(x).transpose(2, 0, 1, 3) for name, x in results.items()}


def split(qkv):
    return qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1:]


class Problem:
    """Random inputs for a mask and heads = (groups, heads in a group, size)."""

    def __init__(self, rng, mask, heads, dtype, p=0.0, spread=1.0, legacy_mask=False, softcap=0):
        self.mask, self.heads, self.dtype, self.p = mask, heads, dtype, p
        self.options = {"legacy_mask": legacy_mask, "softcap": softcap}  # of _C.fused_qkv_attention
        (groups, per_group, size), self.tokens = heads, len(mask.coords()[0])
        self.qkv = rounding(dtype)(spread * rng.normal(size=(self.tokens, groups, per_group + 2, size)))
        self.d_out = rounding(dtype)(rng.normal(size=(self.tokens, *heads)))

    def dense(self, dtype=np.float64):
        groups, per_group, _ = self.heads
        factors = 1.0
        if self.p:
            factors = dropout_factors(self.mask, groups * per_group, self.p, self.options["legacy_mask"])
            factors = factors.reshape(groups, per_group, self.tokens, -1)
        return dense_attention(
            *split(self.qkv), self.mask.seen(), self.d_out, factors, dtype, softcap=self.options["softcap"]
        )

    def run(self):
        qkv = megac.tensor(self.qkv.reshape(self.tokens, -1).astype(self.dtype)).requires_grad_()
        out = _C.fused_qkv_attention(qkv, self.mask.batch(), self.heads, self.p, SITE, FIRST_HEAD, **self.options)
        out.backward(megac.tensor(self.d_out.reshape(self.tokens, -1).astype(self.dtype)))
        dq, dk, dv = split(qkv.grad.numpy().astype(np.float64).reshape(self.qkv.shape))
        return {"out": out.numpy().astype(np.float64).reshape(self.d_out.shape), "dq": dq, "dk": dk, "dv": dv}

    def check(self):
        assert_accurate(self.run(), self.dense, self.dtype)


def assert_accurate(results, dense, dtype):
    """fp32 must match up to rounding. A 16-bit kernel may have at most twice the error of unfused attention, both on
    average and in its worst row, where one wrong key would show."""
    exact, unfused = dense(np.float64), dtype != megac.float32 and dense(dtype)
    for name, got in results.items():
        if not unfused:
            np.testing.assert_allclose(got, exact[name], rtol=0, atol=1e-5 * max(1, abs(got).max()), err_msg=name)
            continue
        ours, theirs = (np.linalg.norm(x - exact[name], axis=-1) for x in (got, unfused[name]))
        assert np.linalg.norm(ours) <= 2 * np.linalg.norm(theirs), name
        assert ours.max() <= 2 * theirs.max(), name


USER_SITE = 1 << 32  # what nn.functional adds to a dropout site


def run_separate(inputs, d_out, mask, dtype, **options):
    """The arrays are [tokens, groups, heads in a group or 1, size]."""
    *tensors, d_out_tensor = (megac.tensor(x.reshape(len(x), -1, x.shape[-1]).astype(dtype)) for x in (*inputs, d_out))
    out = attention(*(x.requires_grad_() for x in tensors), mask.batch(), **options)
    assert out.shape == d_out_tensor.shape
    out.backward(d_out_tensor)
    results = zip(("out", "dq", "dk", "dv"), (out, *(x.grad for x in tensors)), (d_out, *inputs), strict=True)
    return {name: result.numpy().astype(np.float64).reshape(like.shape) for name, result, like in results}


def check_separate(rng, mask, heads, dtype, scale=None, p=0.0):
    (groups, per_group, qk_size, v_size), tokens = heads, len(mask.coords()[0])
    shapes = (per_group, qk_size), (1, qk_size), (1, v_size), (per_group, v_size)
    *inputs, d_out = (rounding(dtype)(rng.normal(size=(tokens, groups, *shape))) for shape in shapes)
    factors = dropout_factors(mask, groups * per_group, p, site=USER_SITE + 3).reshape(groups, per_group, tokens, -1)
    results = run_separate(inputs, d_out, mask, dtype, scale=scale, dropout_p=p, site=3, first_head=FIRST_HEAD)
    assert_accurate(results, lambda dtype: dense_attention(*inputs, mask.seen(), d_out, factors, dtype, scale), dtype)
    return results
