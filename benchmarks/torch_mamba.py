"""The peer's Mamba-2 mixer: mamba_ssm's where that is installed, or else a chunked scan for torch.compile."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HAS_MAMBA_SSM = torch.cuda.is_available() and all(map(find_spec, ("mamba_ssm", "causal_conv1d")))
CHUNK, TAPS = 128, 4


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Causal, over x [samples, length, channels], then SiLU. A sum of shifts compiles to one kernel."""
    padded, length = F.pad(x, (0, 0, TAPS - 1, 0)), x.shape[1]
    total = sum(padded[:, tap : tap + length].float() * weight[:, 0, tap] for tap in range(TAPS))
    return F.silu(total + bias).to(x.dtype)


def decays(ends: Tensor, starts: Tensor, diagonal: int = 0) -> Tensor:
    """exp(ends[i] - starts[j]) where j <= i + diagonal, and zero elsewhere."""
    index = torch.arange(ends.shape[-1], device=ends.device)
    return (ends[..., None] - starts[..., None, :]).masked_fill(index > index[:, None] + diagonal, -torch.inf).exp()


def scan(xbc: Tensor, steps: Tensor, rates: Tensor, skip: Tensor, groups: int, state: int) -> Tensor:
    """y [samples, length, channels] from the convolution's output, with `steps` [samples, length, heads] in fp32.

    Every contraction is a batched GEMM in the type of xbc. The largest array has CHUNK entries for each token and head.
    In the subscripts: b sample, c and z chunks, l and s tokens of a chunk, g group, h head of it, p channel, n state.
    """
    dtype, (samples, length, heads) = xbc.dtype, steps.shape
    xbc, steps = (F.pad(part, (0, 0, 0, -length % CHUNK)).unflatten(1, (-1, CHUNK)) for part in (xbc, steps))
    x, B, C = xbc.tensor_split([-2 * groups * state, -groups * state], -1)
    x, B, C = x.unflatten(-1, (groups, heads // groups, -1)), *(part.unflatten(-1, (groups, state)) for part in (B, C))
    steps, logs = (part.mT.unflatten(2, (groups, -1)) for part in (steps, steps * rates))
    logs = logs.cumsum(-1)  # [b, c, g, h, l]: the log of the decay since the chunk began

    def by_token(factors: Tensor) -> Tensor:
        return factors.movedim(-1, 2)[..., None]

    scores = torch.einsum("bclgn,bcsgn->bcgls", C, B)[:, :, :, None] * decays(logs, logs) * steps[..., None, :]
    within = torch.einsum("bcghls,bcsghp->bclghp", scores.to(dtype), x)
    fading = x * by_token((logs[..., -1:] - logs).exp() * steps)
    added = torch.einsum("bcsghp,bcsgn->bcghpn", fading.to(dtype), B)
    totals = logs[..., -1].movedim(1, -1)
    ends = totals.cumsum(-1)
    entering = torch.einsum("bghzc,bcghpn->bzghpn", decays(ends - totals, ends, -1).to(dtype), added)
    carried = torch.einsum("bclgn,bcghpn->bclghp", C, entering) * by_token(logs.exp())
    y = within + carried + x * skip.view(groups, -1, 1)
    return y.to(dtype).reshape(samples, -1, heads * x.shape[-1])[:, :length]


class ChunkedMamba2(nn.Module):
    """Takes the arguments of mamba_ssm's Mamba2, and gives its parameters the same names."""

    def __init__(self, hidden: int, d_state: int, headdim: int, ngroups: int) -> None:
        super().__init__()
        inner, self.groups, self.state = 2 * hidden, ngroups, d_state
        self.widths = _, channels, heads = inner, inner + 2 * ngroups * d_state, inner // headdim
        self.in_proj, self.out_proj = nn.Linear(hidden, sum(self.widths), False), nn.Linear(inner, hidden, False)
        self.conv1d, self.norm = nn.Conv1d(channels, channels, TAPS, groups=channels), nn.RMSNorm(inner)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.ones(heads)) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        z, v, raw = self.in_proj(x).split(self.widths, -1)
        xbc, steps = convolve(v, self.conv1d.weight, self.conv1d.bias), F.softplus(raw.float() + self.dt_bias)
        y = scan(xbc, steps, -self.A_log.exp(), self.D, self.groups, self.state)
        gated = (y.float() * F.silu(z.float())).unflatten(-1, (self.groups, -1))
        normed = F.rms_norm(gated, gated.shape[-1:], eps=1e-5).flatten(-2)
        return self.out_proj((normed * self.norm.weight).to(y.dtype))


def mixer_of(hidden: int, **sizes: int) -> nn.Module:
    if not HAS_MAMBA_SSM:
        return ChunkedMamba2(hidden, **sizes)
    from mamba_ssm.modules.mamba2 import Mamba2

    mixer = Mamba2(hidden, **sizes, chunk_size=CHUNK)
    mixer.forward = torch.compiler.disable(mixer.forward)
    return mixer
