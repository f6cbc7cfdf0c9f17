"""Norms and decompositions of matrices, under the names of torch.linalg. Leading axes are a batch.

The decompositions and their gradients are computed on the host, by NumPy's LAPACK in float64. So on a GPU each call
copies the matrix and synchronizes the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megac._C import Tensor
from megac.autograd import Function
from megac.core import math_ops
from megac.core.dtypes import FLOATS
from megac.core.tensor_ops import Axes, axis_of

__all__ = ["cholesky", "eigh", "inv", "matrix_norm", "norm", "qr", "solve", "svd", "svdvals", "vector_norm"]

Array = NDArray[Any]


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def _array(x: Tensor) -> Array:
    return x.detach().float().numpy().astype(np.float64)


def _t(x: Array) -> Array:
    return x.swapaxes(-1, -2)


class _OnHost(Function):
    """`compute` maps the input arrays to a tuple of outputs. `gradients` takes all three tuples, one after another."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], gradients: Callable[..., Any], *inputs: Tensor) -> Any:
        a = inputs[0]
        if a.ndim < 2 or a.dtype not in FLOATS.values():
            raise ValueError(f"linalg: expected floating-point matrices, got shape {list(a.shape)} and {a.dtype}")
        arrays = tuple(map(_array, inputs))
        outputs = compute(*arrays)
        ctx.gradients, ctx.arrays, ctx.device = gradients, (*arrays, *outputs), a.device
        return tuple(Tensor(output, a.dtype, a.device) for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *(Tensor(grad, None, ctx.device) for grad in ctx.gradients(*ctx.arrays, *map(_array, grads)))


def _divided(numerator: Array, denominator: Array) -> Array:
    """A zero numerator gives 0, so that an output that is not used adds no NaN to the gradient."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(numerator == 0, 0, numerator / denominator)


def _over_gaps(x: Array, values: Array) -> Array:
    """x[i, j] / (values[j] - values[i]), with zeros on the diagonal."""
    return _divided(x * (1 - np.eye(x.shape[-1])), values[..., None, :] - values[..., None])


def _diagonal(values: Array) -> Array:
    return values[..., None] * np.eye(values.shape[-1])


def _svd_gradients(a: Array, u: Array, s: Array, vh: Array, du: Array, ds: Array, dvh: Array) -> tuple[Array]:
    rank, row = s.shape[-1], s[..., None, :]
    if du[..., rank:].any() or dvh[..., rank:, :].any():
        raise RuntimeError("svd: only the singular vectors that full_matrices=False gives have a gradient")
    u, du, v, dv = (x[..., :rank] for x in (u, du, _t(vh), _t(dvh)))
    left, right = _t(u) @ du, _t(v) @ dv
    inside = _over_gaps((left - _t(left)) * row + _t(row) * (right - _t(right)), s * s) + _diagonal(ds)
    grad = u @ inside @ _t(v)
    if a.shape[-2] > rank:
        grad += _divided(du - u @ left, row) @ _t(v)
    if a.shape[-1] > rank:
        grad += u @ _t(_divided(dv - v @ right, row))
    return (grad,)


def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    return SVD(*_OnHost.apply(lambda a: np.linalg.svd(a, full_matrices), _svd_gradients, A))


def svdvals(A: Tensor) -> Tensor:
    return svd(A, full_matrices=False).S


def _qr_gradients(a: Array, q: Array, r: Array, dq: Array, dr: Array) -> tuple[Array]:
    """A wide matrix is a square one, and further columns, whose part of R is Q^T times them."""
    rank = q.shape[-1]
    square, extra = r[..., :rank], dr[..., rank:]
    dq = dq + a[..., rank:] @ _t(extra)
    m = square @ _t(dr[..., :rank]) - _t(dq) @ q
    grad = _t(np.linalg.solve(square, _t(dq + q @ (np.tril(m) + _t(np.tril(m, -1))))))
    return (np.concatenate([grad, q @ extra], -1),)


def qr(A: Tensor) -> QR:
    """The reduced decomposition."""
    return QR(*_OnHost.apply(np.linalg.qr, _qr_gradients, A))


def _eigh_gradients(a: Array, values: Array, v: Array, d_values: Array, dv: Array) -> tuple[Array]:
    rotation = _t(v) @ dv
    return (v @ (_over_gaps((rotation - _t(rotation)) / 2, values) + _diagonal(d_values)) @ _t(v),)


def eigh(A: Tensor) -> Eigh:
    """Reads the lower triangle of a symmetric matrix. The eigenvalues rise."""
    return Eigh(*_OnHost.apply(np.linalg.eigh, _eigh_gradients, A))


def _cholesky_gradients(a: Array, factor: Array, d_factor: Array) -> tuple[Array]:
    m, inverse = _t(factor) @ np.tril(d_factor), np.linalg.inv(factor)
    return (_t(inverse) @ (np.tril(m) + _t(np.tril(m, -1))) @ inverse / 2,)


def cholesky(A: Tensor) -> Tensor:
    """The lower factor of a symmetric, positive-definite matrix."""
    return _OnHost.apply(lambda a: (np.linalg.cholesky(a),), _cholesky_gradients, A)[0]


def inv(A: Tensor) -> Tensor:
    return _OnHost.apply(lambda a: (np.linalg.inv(a),), lambda a, x, dx: (-_t(x) @ dx @ _t(x),), A)[0]


def _solve_gradients(a: Array, b: Array, x: Array, dx: Array) -> tuple[Array, Array]:
    db = np.linalg.solve(_t(a), dx)
    return -db @ _t(x), db


def solve(A: Tensor, B: Tensor) -> Tensor:
    """X such that A @ X = B. B is a vector if it has one axis, or the shape of A without its last."""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return solve(A, B.unsqueeze(-1)).squeeze(-1)
    batch = np.broadcast_shapes(A.shape[:-2], B.shape[:-2])
    operands = (x.expand(*batch, *x.shape[-2:]) for x in (A, B))
    return _OnHost.apply(lambda a, b: (np.linalg.solve(a, b),), _solve_gradients, *operands)[0]


def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return math_ops.norm(x, ord, dim, keepdim)


def matrix_norm(A: Tensor, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False) -> Tensor:
    """`ord` is "fro", "nuc", or plus or minus 1, 2 or infinity."""
    axes = [axis_of(A, each) for each in dim]
    if len(set(axes)) != 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"matrix_norm: there is no norm {ord!r} over the axes {dim}")
    x = A.permute(*(axis for axis in range(A.ndim) if axis not in axes), *axes)
    if isinstance(ord, str):
        result = svdvals(x).sum(-1) if ord == "nuc" else math_ops.norm(x, 2, (-2, -1))
    else:
        candidates = svdvals(x) if abs(ord) == 2 else x.abs().sum(-2 if abs(ord) == 1 else -1)
        result = candidates.amax(-1) if ord > 0 else candidates.amin(-1)
    return result.view([1 if axis in axes else size for axis, size in enumerate(A.shape)]) if keepdim else result


def norm(A: Tensor, ord: float | str | None = None, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """With `ord`, a matrix norm over two axes, and a vector norm over one. Without, the 2-norm of the elements."""
    axes = range(A.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if ord is None or len(axes) == 1:
        return math_ops.norm(A, 2 if ord is None else ord, dim, keepdim)
    return matrix_norm(A, ord, axes, keepdim)
