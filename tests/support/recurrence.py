"""The Mamba-2 mixer in float64, one token at a time, with its gradients by the chain rule. It uses no chunks."""

from types import SimpleNamespace

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    """Returns SiLU and its derivative."""
    return x * sigmoid(x), sigmoid(x) * (1 + x * (1 - sigmoid(x)))


def scan(x, B, C, dt, A, D, starts):
    """x [t, h, p], B and C [t, h, n], dt [t, h]. Returns y, and a function from its gradient to the inputs'."""
    decay = np.exp(dt * A) * (starts != np.arange(len(x)))[:, None]
    states = [np.zeros((*x.shape[1:], B.shape[2]))]
    for t in range(len(x)):
        states.append(decay[t, :, None, None] * states[t] + (dt[t, :, None] * x[t])[:, :, None] * B[t, :, None])
    y = np.stack([np.einsum("hpn,hn->hp", state, c) for state, c in zip(states[1:], C, strict=True)]) + D[:, None] * x

    def backward(dy):
        d = SimpleNamespace(x=D[:, None] * dy, B=0 * B, C=0 * C, dt=0 * dt, A=0 * A, D=(dy * x).sum((0, 2)))
        d_state = 0 * states[0]
        for t in reversed(range(len(x))):
            d_state += dy[t, :, :, None] * C[t, :, None]
            du = np.einsum("hpn,hn->hp", d_state, B[t])
            d_log_decay = decay[t] * np.einsum("hpn,hpn->h", d_state, states[t])
            d.x[t] += dt[t, :, None] * du
            d.B[t] = np.einsum("hpn,hp->hn", d_state, dt[t, :, None] * x[t])
            d.C[t] = np.einsum("hpn,hp->hn", states[t + 1], dy[t])
            d.dt[t] = (du * x[t]).sum(1) + A * d_log_decay
            d.A += dt[t] * d_log_decay
            d_state *= decay[t, :, None, None]
        return d

    return y, backward


def convolve_and_scan(config, weights, projected, starts, rounded=lambda x: x):
    """Computes y from the output of in_proj. `rounded` is applied to the convolution's output."""
    heads, groups, size = config.mamba_heads, config.mamba_num_groups, config.mamba_head_dim
    tokens, inner, taps = len(projected), heads * size, config.mamba_conv_width
    v, raw = projected[:, inner:-heads], projected[:, -heads:] + weights["dt_bias"]
    source = np.arange(tokens)[:, None] + np.arange(1 - taps, 1)
    seen, source = (source >= starts[:, None])[:, :, None], np.maximum(source, 0)
    windows, kernel = v[source] * seen, weights["conv1d.weight"][:, 0].T
    xbc, slope = silu((windows * kernel).sum(1) + weights["conv1d.bias"])
    xbc = rounded(xbc)
    B, C = xbc[:, inner:].reshape(tokens, 2, groups, -1).repeat(heads // groups, 2).swapaxes(0, 1)
    unclamped, A = np.logaddexp(0, raw), -np.exp(weights["A_log"])
    dt = unclamped.clip(config.mamba_step_min, config.mamba_step_max)
    y, scan_backward = scan(xbc[:, :inner].reshape(tokens, heads, size), B, C, dt, A, weights["D"], starts)

    def backward(dy):
        d = scan_backward(dy.reshape(y.shape))
        shared = [part.reshape(tokens, groups, heads // groups, -1).sum(2) for part in (d.B, d.C)]
        dr = np.hstack([part.reshape(tokens, -1) for part in (d.x, *shared)]) * slope
        dv, d_raw = 0 * v, d.dt * sigmoid(raw) * (dt == unclamped)
        np.add.at(dv, source, dr[:, None] * kernel * seen)
        return {
            "input": np.hstack([np.zeros((tokens, inner)), dv, d_raw]),
            "conv1d.weight": (dr[:, None] * windows).sum(0).T[:, None],
            "conv1d.bias": dr.sum(0),
            "dt_bias": d_raw.sum(0),
            "A_log": d.A * A,
            "D": d.D,
        }

    return y.reshape(tokens, inner), backward


def mixer(config, weights, u, starts):
    """The whole mixer. The second result maps the output's gradient to those of "input" and each weight."""
    projected = u @ weights["in_proj.weight"].T
    y, scan_backward = convolve_and_scan(config, weights, projected, starts)
    gate, slope = silu(projected[:, : y.shape[1]])
    g = (y * gate).reshape(len(u), config.mamba_norm_groups or config.mamba_num_groups, -1)
    rstd = ((g * g).mean(2, keepdims=True) + config.mamba_norm_epsilon) ** -0.5
    normed = (g * rstd).reshape(y.shape)

    def backward(d_out):
        d_scaled = d_out @ weights["out_proj.weight"]
        m = (d_scaled * weights["norm.weight"]).reshape(g.shape)
        dg = (rstd * (m - g * rstd**2 * (m * g).mean(2, keepdims=True))).reshape(y.shape)
        d = scan_backward(dg * gate)
        d["input"][:, : y.shape[1]] = dg * y * slope
        return d | {
            "input": d["input"] @ weights["in_proj.weight"],
            "in_proj.weight": d["input"].T @ u,
            "norm.weight": (d_scaled * normed).sum(0),
            "out_proj.weight": d_out.T @ (normed * weights["norm.weight"]),
        }

    return (normed * weights["norm.weight"]) @ weights["out_proj.weight"].T, backward
