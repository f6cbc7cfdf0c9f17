"""The ops as their papers define them. On float64 arrays these are the reference; on 16-bit tensors they are the
unfused version, which rounds after every step."""

import math

import numpy as np

import megac


def library(x):
    return megac if megac.is_tensor(x) else np


def join(parts):
    return megac.cat(parts, -1) if megac.is_tensor(parts[0]) else np.concatenate(parts, -1)


def like(x, values):
    """Converts `values` to a tensor of x's dtype, or to a float64 array if x is an array."""
    return megac.tensor(values, x.dtype) if megac.is_tensor(x) else np.asarray(values, np.float64)


def erf(x):
    return x.erf() if megac.is_tensor(x) else np.frompyfunc(math.erf, 1, 1)(x).astype(np.float64)


def sigmoid(x):
    return 1 / (1 + library(x).exp(-x))


ACTIVATIONS = {
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + library(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: x * (x > 0),
    "squared_relu": lambda x: x * x * (x > 0),
    "identity": lambda x: x,
}


def linear(x, weight, bias=None):
    y = x @ weight.swapaxes(0, 1) if isinstance(weight, np.ndarray) else x @ weight.t()
    return y if bias is None else y + bias


def norm(x, weight, bias=None, rms=False, eps=1e-5):
    centered = x if rms else x - x.mean(-1)[..., None]
    scaled = centered / library(x).sqrt((centered * centered).mean(-1)[..., None] + eps) * weight
    return scaled if bias is None else scaled + bias


def activate(x, activation, gate=None):
    function, half = ACTIVATIONS[activation], x.shape[-1] // 2
    if gate is None:
        return function(x)
    first, second = x[..., :half], x[..., half:]
    return function(first) * second if gate == "first" else first * function(second)


def log_softmax(x):
    shifted = x - library(x).amax(x, -1)[..., None]
    return shifted - library(x).log(library(x).exp(shifted).sum(-1))[..., None]


def cross_entropy(logits, labels):
    return -(log_softmax(logits) * like(logits, labels[..., None] == np.arange(logits.shape[-1]))).sum(-1)


def rotate(x, angles, interleaved=False):
    """Rotates the first pairs of x [..., channels] by angles [..., pairs]."""
    pairs = angles.shape[-1]
    cos, sin = like(x, np.cos(angles)), like(x, np.sin(angles))
    a, b = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    rotated = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        rotated = [join([part[..., None] for part in rotated]).reshape(*x.shape[:-1], 2 * pairs)]
    return join([*rotated, x[..., 2 * pairs :]])
