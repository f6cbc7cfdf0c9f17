"""The Mamba-2 mixer and its layer. Each tensor-parallel rank holds some of the heads, with their groups of B and C."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from megac import _C, mpu
from megac._C import Tensor
from megac.core.dtypes import DType, float32
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.layer_spec import MAMBA, LayerSpec, register_layer_spec
from megac.model.layers import (
    MIXER_SITE,
    CachedLayer,
    CacheSpec,
    ResidualLayer,
    build_norm,
    call_linear,
    can_fuse_linears,
    drop_padding_rows,
    mark_gradients_partial,
    output_init_std,
)
from megac.nn import Module, Parameter, Split, init
from megac.nn.batch import Batch
from megac.nn.functional import silu
from megac.nn.module import uses_forward_of
from megac.nn.split_batch import SplitBatch
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

_DT_INIT_RANGE = 0.001, 0.1
_A_INIT_RANGE = 1, 16
_LIMITS = {
    "mamba_conv_width": (2, _C.MAX_CONV_WIDTH),
    "mamba_state_dim": (1, _C.MAX_STATE_SIZE),
    "mamba_head_dim": (1, _C.MAX_HEAD_SIZE),
}
_SCAN_ATTRIBUTES = "heads", "head_size", "groups", "state_size", "dt_min", "dt_max", "dt_bias", "A_log", "D"


def _init_dt_bias(bias: Tensor) -> None:
    """Draws dt log-uniformly and inverts the softplus, log(exp(dt) - 1), by a series that is exact in fp32 to 0.1."""
    log_dt = bias.uniform_(*map(math.log, _DT_INIT_RANGE))
    dt = log_dt.exp()
    bias.copy_(log_dt + dt / 2 + dt * dt / 24)


def _init_a_log(a_log: Tensor) -> None:
    a_log.copy_(a_log.uniform_(*_A_INIT_RANGE).log())


class CausalConv(Module):
    """A depthwise causal conv1d, which restarts at each sequence. The scan applies the SiLU that follows it."""

    def __init__(self, weight: Parameter, bias: Parameter) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        rows, starts, width = np.arange(batch.tokens), batch.starts.numpy(), self.weight.size(2)
        x_fp32, y = x.float(), self.bias.float()
        for tap in range(width):
            source = rows - (width - 1 - tap)
            shifted = x_fp32[source.clip(0)].masked_fill((source < starts)[:, None], 0)
            y = y + shifted * self.weight[:, 0, tap].float()
        return y.to(x.dtype)


class GatedNorm(Module):
    """The RMSNorm of y * silu(z), over each of `groups` groups of channels."""

    def __init__(self, weight: Parameter, groups: int, eps: float) -> None:
        self.weight, self.groups, self.eps = weight, groups, eps

    def forward(self, y: Tensor, z: Tensor) -> Tensor:
        gated = (y.float() * silu(z.float())).view(len(y), self.groups, y.size(1) // self.groups)
        normed = gated * (gated.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normed.view(y.shape) * self.weight.float()).to(y.dtype)


class MambaMixer(_C.Mixer, CachedLayer):
    def __init__(self, config: ModelConfig) -> None:
        ranks, dtype = mpu.get_tensor_model_parallel_world_size(), config.params_dtype
        heads, groups, conv_width = config.mamba_heads, config.mamba_num_groups, config.mamba_conv_width
        norm_groups = config.gated_norm_groups
        for count, what in ((groups, "groups"), (norm_groups, "groups in the gated norm")):
            if count % ranks:
                raise InputError(f"Mamba's {count} {what} do not divide among {ranks} tensor-parallel ranks")
        inner, bc_size = config.mamba_inner_size, groups * config.mamba_state_dim
        xbc_sizes = inner, bc_size, bc_size
        in_proj_sizes = inner, *xbc_sizes, heads  # z, x, B, C, dt

        split = Split.evenly(0, in_proj_sizes, ranks)
        self.in_proj = ColumnParallelLinear(config.hidden_size, sum(in_proj_sizes), False, config=config, split=split)
        split, conv_init = Split.evenly(0, xbc_sizes, ranks), init.uniform(conv_width**-0.5)
        self.conv1d = CausalConv(
            Parameter.described((sum(xbc_sizes), 1, conv_width), conv_init, dtype, split),
            Parameter.described((sum(xbc_sizes),), conv_init, dtype, split),
        )
        # These three stay in fp32: near a typical dt_bias, bf16 could move dt only by 3% at a time.
        self.dt_bias, self.A_log, self.D = (
            Parameter.described((heads,), init_method, float32, Split.evenly(0, (heads,), ranks))
            for init_method in (_init_dt_bias, _init_a_log, init.ones_)
        )
        norm_weight = Parameter.described((inner,), init.ones_, dtype, Split.evenly(0, (inner,), ranks))
        self.norm = GatedNorm(norm_weight, norm_groups // ranks, config.mamba_norm_epsilon)
        output_init = init.normal(output_init_std(config))
        self.out_proj = RowParallelLinear(inner, config.hidden_size, False, config=config, init_method=output_init)

        self.heads, self.groups, self.norm_groups = heads // ranks, groups // ranks, norm_groups // ranks
        self.head_size, self.state_size = config.mamba_head_dim, config.mamba_state_dim
        self.dt_min, self.dt_max = config.mamba_step_min, config.mamba_step_max or math.inf
        self.eps = config.mamba_norm_epsilon

    def forward(self, x: Tensor, batch: _C.Batch, /) -> Tensor:
        if self._can_fuse():
            return super().forward(x, batch)
        projected = drop_padding_rows(call_linear(self.in_proj, x, batch), batch.tokens)
        scan = self._scan if uses_forward_of(self.conv1d, CausalConv) else self._call_conv_and_scan
        if not isinstance(batch, SplitBatch):
            y = scan(projected, batch)
        elif uses_forward_of(self.conv1d, CausalConv):
            y = self._scan_own_heads(projected, batch)
        else:
            y = batch.own_tokens(scan(batch.gather_tokens(projected), batch.whole))
        return call_linear(self.out_proj, self.norm(y, projected[:, : y.size(1)]), batch)

    def _can_fuse(self) -> bool:
        return (
            (mpu.get_context_parallel_world_size() == 1 or self.slots is not None)
            and can_fuse_linears(self.in_proj, self.out_proj)
            and uses_forward_of(self.conv1d, CausalConv)
            and uses_forward_of(self.norm, GatedNorm)
            and (self.norm.groups, float(np.float32(self.norm.eps))) == (self.norm_groups, self.eps)
        )

    def _scan_own_heads(self, projected: Tensor, batch: SplitBatch) -> Tensor:
        """Context parallelism: all-to-alls give each rank every token of some heads, and bring the results back."""
        ranks, rank, inner = batch.group.size, batch.group.rank, self.heads * self.head_size
        if self.heads % ranks:
            raise InputError(f"Mamba's {self.heads} heads do not divide among {ranks} context-parallel ranks")
        mixer, heads = self._bare_mixer(), self.heads // ranks
        mixer.heads, mixer.groups = heads, math.lcm(self.groups, ranks) // ranks
        for name in "dt_bias", "A_log", "D":
            setattr(mixer, name, getattr(self, name)[rank * heads : (rank + 1) * heads])
        weight, bias = (
            _C.cat(self._channels_by_rank(x, 0, ranks), 2)[:, rank]
            for x in (self.conv1d.weight[:, 0].transpose(0, 1), self.conv1d.bias.unsqueeze(0))
        )
        mixer.conv1d = SimpleNamespace(weight=weight.transpose(0, 1).unsqueeze(1), bias=bias[0])
        dt = projected[:, -self.heads :].view(batch.tokens, ranks, heads)
        own = batch.tokens_to_heads(_C.cat([*self._channels_by_rank(projected, inner, ranks), dt], 2))
        unread_z = _C.full((len(own), inner // ranks), 0, own.dtype, own.device)
        return batch.heads_to_tokens(mixer._scan(_C.cat([unread_z, own], 1), batch.whole))

    def _channels_by_rank(self, rows: Tensor, first: int, ranks: int) -> list[Tensor]:
        """Returns x, B and C from column `first` on, each [rows, ranks, width]. Ranks may need the same group."""
        count, inner, size = len(rows), self.heads * self.head_size, self.groups * self.state_size
        copies = math.lcm(self.groups, ranks) // self.groups
        parts = [rows[:, first : first + inner].view(count, ranks, inner // ranks)]
        for start in first + inner, first + inner + size:
            groups = rows[:, start : start + size].view(count, self.groups, self.state_size)
            parts.append(_C.cat([groups] * copies, 2).view(count, ranks, copies * size // ranks))
        return parts

    def _bare_mixer(self) -> Any:
        """A mixer with this one's scan settings, and without sublayers."""
        mixer = _C.Mixer()
        for name in _SCAN_ATTRIBUTES:
            setattr(mixer, name, getattr(self, name))
        return mixer

    def _call_conv_and_scan(self, projected: Tensor, batch: _C.Batch) -> Tensor:
        """Calls an overridden conv1d. The scan op always convolves too, so it is given an identity filter."""
        if self.slots is not None:
            raise InputError(
                "a Mamba mixer cannot decode with a conv1d that has a hook, or whose forward is overridden"
            )
        inner = self.heads * self.head_size
        channels, end = projected.size(1) - inner - self.heads, projected.size(1) - self.heads
        convolved = self.conv1d(projected[:, inner:end], batch)
        mixer = self._bare_mixer()
        identity = Tensor(np.tile([0.0, 1.0], (channels, 1, 1)), projected.dtype, projected.device)
        mixer.conv1d = SimpleNamespace(weight=identity, bias=identity[:, 0, 0])
        return mixer._scan(_C.cat([projected[:, :inner], convolved, projected[:, end:]], 1), batch)

    def cache_specs(self, dtype: DType) -> dict[str, CacheSpec]:
        channels, _, conv_width = self.conv1d.weight.local_shape
        return {
            "conv_states": CacheSpec((conv_width - 1, channels), self.conv1d.weight.stored_dtype),
            "scan_states": CacheSpec((self.heads, self.head_size, self.state_size), float32),
        }

    def _replace_token_mixing(self, stand_in: Callable[..., Tensor]) -> dict[str, Any]:
        return {"_can_fuse": lambda: False, "_scan": partial(stand_in, self.heads * self.head_size)}

    def _prepare_for_optimizer(self) -> None:
        mark_gradients_partial(self.conv1d, self.norm)


class MambaLayer(ResidualLayer):
    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__(config, number)
        self.norm, self.mixer = build_norm(config), MambaMixer(config)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.add_branch(self.norm, self.mixer, MIXER_SITE, hidden, batch)


@register_layer_spec
class MambaSpec(LayerSpec):
    symbol, name = MAMBA, "Mamba"
    settings = (
        *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads", "mamba_expand"),
        *("mamba_conv_width", "mamba_norm_groups", "mamba_norm_epsilon", "mamba_step_min", "mamba_step_max"),
    )

    def build(self, config: ModelConfig, number: int, rotary: _C.Rotary | None) -> Module:
        return MambaLayer(config, number)

    def multiply_adds(self, config: ModelConfig, seq_length: int) -> float:
        inner, state = config.mamba_inner_size, config.mamba_state_dim
        projections = 3 * inner + 2 * config.mamba_num_groups * state + config.mamba_heads
        return config.hidden_size * projections + 3.5 * inner * state

    def check_config(self, config: ModelConfig) -> None:
        for name, (least, most) in _LIMITS.items():
            if not least <= (value := getattr(config, name)) <= most:
                raise InputError(f"{name} is {value}, expected {least} to {most}")
        inner, head_size = config.mamba_inner_size, config.mamba_head_dim
        if inner % head_size:
            raise InputError(f"Mamba's width of {inner} does not divide into heads of mamba_head_dim {head_size}")
        if (heads := config.mamba_heads) % (groups := config.mamba_num_groups):
            raise InputError(f"{heads} Mamba heads do not divide into mamba_num_groups {groups}")
        if inner % (norm_groups := config.gated_norm_groups):
            raise InputError(f"Mamba's {inner} channels do not divide into mamba_norm_groups {norm_groups}")
        if not 0 <= config.mamba_step_min <= (dt_max := config.mamba_step_max or math.inf):
            raise InputError(f"mamba_step_min is {config.mamba_step_min}, expected 0 to {dt_max}")

    def resolved_settings(self, config: ModelConfig) -> dict[str, Any]:
        """The number of heads stands for mamba_expand too."""
        heads, norm_groups = config.mamba_heads, config.gated_norm_groups
        return {"mamba_num_heads": heads, "mamba_expand": None, "mamba_norm_groups": norm_groups}

    def tensor_parallel_sizes(self, config: ModelConfig, ranks: int) -> dict[str, int]:
        return {"--mamba-num-groups": config.mamba_num_groups, "--mamba-norm-groups": config.gated_norm_groups}

    def slow_kernel_warning(self, config: ModelConfig) -> str | None:
        return _C.why_slow_scan(config.params_dtype, config.mamba_head_dim, config.mamba_state_dim)
