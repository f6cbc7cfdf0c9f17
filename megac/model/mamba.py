"""The Mamba-2 mixer, and the layer around it. Each tensor rank holds some of the heads, with their groups."""

import math
from types import SimpleNamespace

import numpy as np

from megac import _C, mpu
from megac._C import Batch, Tensor
from megac.core.dtypes import float32
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.layers import can_fuse, project, sum_gradients_of, without_padding
from megac.model.transformer import MIXER_SITE, ResidualLayer, norm_of, residual_std
from megac.nn import Module, Parameter, Split, init
from megac.nn.functional import silu
from megac.nn.module import uses_forward_of
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

_FIRST_STEPS = 0.001, 0.1
_FIRST_RATES = 1, 16
_SCAN_SETTINGS = "heads", "head_size", "groups", "state_size", "step_min", "step_max", "dt_bias", "A_log", "D"


def _fill_step_bias(bias: Tensor) -> None:
    """The inverse softplus of log-uniform steps, log(exp(step) - 1), by a series that is exact to fp32 below 0.1."""
    log_step = bias.uniform_(*map(math.log, _FIRST_STEPS))
    step = log_step.exp()
    bias.copy_(log_step + step / 2 + step * step / 24)


def _fill_log_rate(log_rate: Tensor) -> None:
    log_rate.copy_(log_rate.uniform_(*_FIRST_RATES).log())


class CausalConv(Module):
    """Each channel's filter over the latest tokens of a sequence. The SiLU that follows belongs to the scan."""

    def __init__(self, weight: Parameter, bias: Parameter) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        rows, starts, taps = np.arange(batch.tokens), batch.starts.numpy(), self.weight.size(2)
        wide, y = x.float(), self.bias.float()
        for tap in range(taps):
            source = rows - (taps - 1 - tap)
            earlier = wide[source.clip(0)].masked_fill((source < starts)[:, None], 0)
            y = y + earlier * self.weight[:, 0, tap].float()
        return y.to(x.dtype)


class GatedNorm(Module):
    """The RMS norm of y * silu(z), over each of `groups` runs of channels."""

    def __init__(self, weight: Parameter, groups: int, eps: float) -> None:
        self.weight, self.groups, self.eps = weight, groups, eps

    def forward(self, y: Tensor, z: Tensor) -> Tensor:
        gated = (y.float() * silu(z.float())).view(len(y), self.groups, y.size(1) // self.groups)
        normed = gated * (gated.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normed.view(y.shape) * self.weight.float()).to(y.dtype)


class MambaMixer(_C.Mixer, Module):
    def __init__(self, config: ModelConfig) -> None:
        ranks, dtype = mpu.get_tensor_model_parallel_world_size(), config.params_dtype
        heads, groups, taps = config.mamba_heads, config.mamba_num_groups, config.mamba_conv_width
        norm_groups = config.gated_norm_groups
        for count, what in ((groups, "groups"), (norm_groups, "groups in the gated norm")):
            if count % ranks:
                raise InputError(f"Mamba's {count} {what} do not divide among {ranks} tensor-parallel ranks")
        inner, shared = config.mamba_inner_size, groups * config.mamba_state_dim
        convolved = inner, shared, shared
        projected = inner, *convolved, heads

        split = Split.evenly(0, projected, ranks)
        self.in_proj = ColumnParallelLinear(config.hidden_size, sum(projected), False, config=config, split=split)
        split, fill = Split.evenly(0, convolved, ranks), init.uniform(taps**-0.5)
        self.conv1d = CausalConv(
            Parameter.described((sum(convolved), 1, taps), fill, dtype, split),
            Parameter.described((sum(convolved),), fill, dtype, split),
        )
        # These three stay in fp32: near a typical dt_bias, bf16 could move the step only by 3% at a time.
        self.dt_bias, self.A_log, self.D = (
            Parameter.described((heads,), each, float32, Split.evenly(0, (heads,), ranks))
            for each in (_fill_step_bias, _fill_log_rate, init.ones_)
        )
        gain = Parameter.described((inner,), init.ones_, dtype, Split.evenly(0, (inner,), ranks))
        self.norm = GatedNorm(gain, norm_groups // ranks, config.mamba_norm_epsilon)
        fill = init.normal(residual_std(config))
        self.out_proj = RowParallelLinear(inner, config.hidden_size, False, config=config, init_method=fill)

        self.heads, self.groups, self.norm_groups = heads // ranks, groups // ranks, norm_groups // ranks
        self.head_size, self.state_size = config.mamba_head_dim, config.mamba_state_dim
        self.step_min, self.step_max = config.mamba_step_min, config.mamba_step_max or math.inf
        self.eps = config.mamba_norm_epsilon

    def _prepare_for_optimizer(self) -> None:
        sum_gradients_of(self.conv1d, self.norm)

    def _can_fuse(self) -> bool:
        return (
            can_fuse(self.in_proj, self.out_proj)
            and uses_forward_of(self.conv1d, CausalConv)
            and uses_forward_of(self.norm, GatedNorm)
            and (self.norm.groups, float(np.float32(self.norm.eps))) == (self.norm_groups, self.eps)
        )

    def _convolve_and_scan(self, projected: Tensor, batch: Batch) -> Tensor:
        """Calls the convolution. The scan's op has one built in, which gets a filter that passes its input on."""
        if self.slots is not None:
            raise InputError("a Mamba mixer cannot decode with a conv1d whose forward is overridden")
        inner = self.heads * self.head_size
        channels, end = projected.size(1) - inner - self.heads, projected.size(1) - self.heads
        convolved = self.conv1d(projected[:, inner:end], batch)
        core = _C.Mixer()
        for name in _SCAN_SETTINGS:
            setattr(core, name, getattr(self, name))
        identity = Tensor(np.tile([0.0, 1.0], (channels, 1, 1)), projected.dtype, projected.device)
        core.conv1d = SimpleNamespace(weight=identity, bias=identity[:, 0, 0])
        return core._scan(_C.cat([projected[:, :inner], convolved, projected[:, end:]], 1), batch)

    def forward(self, x: Tensor, batch: Batch, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        projected = without_padding(project(self.in_proj, x, batch), batch.tokens)
        y = (self._scan if uses_forward_of(self.conv1d, CausalConv) else self._convolve_and_scan)(projected, batch)
        return project(self.out_proj, self.norm(y, projected[:, : y.size(1)]), batch)

    def make_states(self, slots: int) -> None:
        """Makes room for decoding that many sequences. A sequence starts from a slot that holds zeros."""
        channels, _, taps = self.conv1d.weight.local_shape
        self.conv_states, self.scan_states = (  # both or, if memory runs out, neither
            _C.full((slots, taps - 1, channels), 0, self.conv1d.weight.stored_dtype, None),
            _C.full((slots, self.heads, self.head_size, self.state_size), 0, float32, None),
        )


class MambaLayer(ResidualLayer):
    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__(config, number)
        self.norm, self.mixer = norm_of(config), MambaMixer(config)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.add_branch(self.norm, self.mixer, MIXER_SITE, hidden, batch)
