"""Adds LoRA adapters to a model's linear layers and freezes the rest, or merges the adapters into the weights."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from megac.autograd import no_grad
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.lora_targets import FUSED, PARTS, resolve_targets, split_targets
from megac.model.mamba import MambaMixer
from megac.model.mla import MultiLatentAttention
from megac.model.mlp import MLP
from megac.model.transformer import SelfAttention
from megac.nn import Module, Parameter, Split, init
from megac.nn.lora import LoRA
from megac.tensor_parallel import ColumnParallelLinear, RowParallelLinear

Model = TypeVar("Model", bound=Module)
Linear = ColumnParallelLinear | RowParallelLinear

_FIRST_SITE = 2**32  # above the layers' own dropout sites


class _Part(NamedTuple):
    target: str
    rows: int  # in each group of the whole weight
    local_rows: int  # and of this rank's


def _parts_of(owner: Module, name: str, linear: Linear, config: ModelConfig) -> list[_Part]:
    """Returns the parts of one group of a linear layer's rows, in order."""
    rows, local_rows, targets = linear.weight.whole_shape[0], linear.weight.local_shape[0], resolve_targets(config)
    if FUSED.get(name) in targets:
        return [_Part(FUSED[name], rows, local_rows)]
    if isinstance(owner, SelfAttention) and name == "linear_qkv":
        size, queries = config.head_size, config.num_attention_heads // config.query_groups
        width = size * (1 + owner.has_output_gate)  # a gate counts as a part of its query, as in Qwen3-Next
        query = _Part("q_proj", queries * width, owner.heads_per_group * width)
        return [query, _Part("k_proj", size, size), _Part("v_proj", size, size)]
    if name == "linear_fc1" and config.gate:
        order = PARTS[name] if config.gate == "first" else PARTS[name][::-1]
        return [_Part(target, rows // 2, local_rows // 2) for target in order]
    return [_Part(PARTS[name][-1], rows, local_rows)]


def _split_of_kept_rows(split: Split, is_kept: NDArray[np.bool_]) -> Split:
    """Shards some of a weight's rows as `split` shards all of them."""
    before = [0, *np.cumsum(is_kept).tolist()]
    ranges = tuple(
        tuple((before[start], before[end]) for start, end in own if before[end] > before[start]) for own in split.ranges
    )
    last = split.ranges[0][-1][1]
    return Split(0, ranges, sum(end - start for start, end in ranges[0]), before[last] - before[last - split.shared])


def _attach(linear: Linear, path: str, parts: list[_Part], config: ModelConfig) -> None:
    """Of A and B, one is sharded as the weight is. The other is replicated, and its gradient is a partial sum."""
    weight, rank, targets = linear.weight, config.lora_rank or 0, resolve_targets(config)
    (outputs, inputs), split, dtype = weight.whole_shape, weight.split, weight.stored_dtype
    starts = accumulate((part.local_rows for part in parts), initial=0)
    spans = tuple((at, part.local_rows) for at, part in zip(starts, parts, strict=False) if part.target in targets)
    if not spans:
        return
    is_kept = np.resize(np.repeat([part.target in targets for part in parts], [part.rows for part in parts]), outputs)
    a_split = split if split and split.axis == 1 else None
    b_split = _split_of_kept_rows(split, is_kept) if split and split.axis == 0 else None
    partial = True if split else None
    linear.lora_A = Parameter.described(
        (len(spans) * rank, inputs), init.uniform(inputs**-0.5), dtype, a_split, partial
    )
    linear.lora_B = Parameter.described((int(is_kept.sum()), rank), init.zeros_, dtype, b_split, partial)
    linear.lora_A.name, linear.lora_B.name = f"{path}.lora_A", f"{path}.lora_B"
    groups = weight.local_shape[0] // sum(part.local_rows for part in parts)
    site = _FIRST_SITE + zlib.crc32(path.encode())
    linear.lora = LoRA((config.lora_alpha or rank) / rank, config.lora_dropout, site, groups, spans)


def _targeted_linears(model: Module, config: ModelConfig) -> Iterator[tuple[Linear, str, list[_Part]]]:
    targets = set(resolve_targets(config))
    for prefix, owner in model.named_modules():
        if not isinstance(owner, SelfAttention | MultiLatentAttention | MLP | MambaMixer):
            continue
        for name, linear in owner.named_children():
            if targets.isdisjoint((*PARTS.get(name, ()), FUSED.get(name))):
                continue
            if not isinstance(linear, Linear):
                raise InputError(
                    f"{prefix}.{name} is a {type(linear).__name__}, which takes no adapter: add the adapters before "
                    "you wrap it, or leave it out of the targets"
                )
            yield linear, f"{prefix}.{name}", _parts_of(owner, name, linear, config)


def attach_adapters(model: Module, config: ModelConfig) -> None:
    """Freezes the model's parameters, and adds the adapters that `config` describes."""
    found = list(_targeted_linears(model, config))
    model.requires_grad_(False)
    for linear, path, parts in found:
        _attach(linear, path, parts, config)


def adapted_linears(model: Module) -> dict[str, Linear]:
    found = model.named_modules()
    return {path: module for path, module in found if isinstance(module, Linear) and module.lora is not None}


def without_lora(config: ModelConfig) -> ModelConfig:
    return replace(config, lora_rank=None, lora_alpha=None, lora_dropout=0.0, lora_targets=None)


def _set_config(model: Any, config: ModelConfig) -> None:
    old = model.config
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config


def add_lora(
    model: Model,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] | None = None,
) -> Model:
    """Freezes a GPTModel or MambaModel and adds adapters to it, in place. Do so before making an optimizer."""
    old = getattr(model, "config", None)
    if not isinstance(old, ModelConfig):
        raise TypeError(f"add_lora needs a GPTModel or a MambaModel, not a {type(model).__name__}")
    if old.lora_rank:
        raise InputError(f"the model has adapters of rank {old.lora_rank} already: call merge_lora first")
    config = replace(old, lora_rank=rank, lora_alpha=alpha, lora_dropout=dropout, lora_targets=split_targets(targets))
    attach_adapters(model, config)
    _set_config(model, config)
    return model


def merge_lora(model: Model) -> Model:
    """Adds each adapter to its weight and removes it, in place. The weights stay frozen. Every rank must call."""
    with no_grad():
        for linear in adapted_linears(model).values():
            shards = (parameter._read_shard() for parameter in (linear.weight, linear.lora_A, linear.lora_B))
            linear.weight._write_shard(linear.lora.merge(*shards))
            linear.lora = linear.lora_A = linear.lora_B = None
    if isinstance(config := getattr(model, "config", None), ModelConfig) and config.lora_rank:
        _set_config(model, without_lora(config))
    return model


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))
