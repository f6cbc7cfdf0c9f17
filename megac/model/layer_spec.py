"""The kinds of layer, and the patterns that stack them.

A kind is a LayerSpec, defined beside its layer and registered under one symbol: `M` is Mamba, `*` is attention, `-` is
an MLP and `E` a mixture of experts. The flags, checkpoints, FLOP counts and `megac plan` ask the specs, and do not know
the kinds themselves.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import TYPE_CHECKING, Any

from megac._C import Rotary
from megac.errors import InputError
from megac.nn import Module

if TYPE_CHECKING:
    from megac.model.config import ModelConfig

MAMBA, ATTENTION, MLP, EXPERTS, STAGE_SEPARATOR = "M*-E|"
DEPTH_SEPARATOR = "/"  # the layers of each depth of multi-token prediction follow one
GPT_LAYER = ATTENTION + MLP
MAX_LAYERS = 10_000

# Megatron's other symbols, for the message that refuses them.
_NOT_IMPLEMENTED = {
    "G": "a gated delta net",
    "D": "sparse attention",
    "+": "latent attention (write * and set multi_latent_attention)",
}


class LayerSpec(ABC):
    """Describes one kind of layer. If the layer has a decoding cache, it also derives from CachedLayer."""

    symbol: str  # its letter in a layer pattern
    name: str  # for messages, as in "attention layers"
    settings: tuple[str, ...] = ()  # the fields of ModelConfig that matter only if the model has such a layer
    flags: tuple[str, ...] = ()  # the same for attributes of `args` that are not named after a field

    @abstractmethod
    def build(self, config: "ModelConfig", number: int, rotary: Rotary | None) -> Module:
        """Returns a module that maps (hidden, batch) to hidden. `number` counts through the whole model."""

    @abstractmethod
    def multiply_adds(self, config: "ModelConfig", seq_length: int) -> float:
        """Returns the multiply-adds of one token's forward pass through one layer."""

    def check_config(self, config: "ModelConfig") -> None:  # noqa: B027
        """Raises InputError for settings that the layer cannot run with."""

    def resolved_settings(self, config: "ModelConfig") -> dict[str, Any]:
        """Returns the effective value of each setting that has several spellings, for comparing with a checkpoint."""
        return {}

    def tensor_parallel_sizes(self, config: "ModelConfig", ranks: int) -> dict[str, int]:
        """Returns the sizes that must divide by the number of tensor-parallel ranks, each under its flag."""
        return {}

    def slow_kernel_warning(self, config: "ModelConfig") -> str | None:
        """Returns a sentence for the startup log if the layer misses the default device's fastest kernels."""
        return None


LAYER_SPECS: dict[str, LayerSpec] = {}


def register_layer_spec(spec: type[LayerSpec]) -> type[LayerSpec]:
    """A class decorator, which makes the spec's symbol available in layer patterns."""
    if len(spec.symbol) != 1 or spec.symbol in (STAGE_SEPARATOR, DEPTH_SEPARATOR):
        raise ValueError(f"{spec.__name__}.symbol is {spec.symbol!r}, expected one character other than | and /")
    # A notebook cell that runs again registers a new class of the same name.
    if (taken := LAYER_SPECS.get(spec.symbol)) and type(taken).__name__ != spec.__name__:
        raise ValueError(f"{spec.__name__} cannot have the symbol {spec.symbol}, which stands for {taken.name} layers")
    LAYER_SPECS[spec.symbol] = spec()
    return spec


def specs_in(pattern: str | None) -> list[LayerSpec]:
    """Returns each kind of layer in a pattern once. A model without a pattern is a GPT."""
    return [spec for symbol, spec in LAYER_SPECS.items() if symbol in (pattern or GPT_LAYER)]


def settings_in(pattern: str | None) -> set[str]:
    """Returns the settings that the layers of a pattern read."""
    return {name for spec in specs_in(pattern) for name in spec.settings}


def unused_settings(pattern: str | None) -> set[str]:
    """Returns the settings that only kinds outside the pattern read."""
    return {name for spec in LAYER_SPECS.values() for name in spec.settings} - settings_in(pattern)


def uses_rope(pattern: str | None) -> bool:
    """Says whether any layer of a pattern applies RoPE when the model has it."""
    return "rotary_base" in settings_in(pattern)


def symbols_by_layer(config: "ModelConfig") -> list[str]:
    """Returns each layer's symbol, or for a GPT, each layer's two symbols."""
    if config.hybrid_layer_pattern:
        return list(layer_kinds(config.hybrid_layer_pattern))
    return [ATTENTION + (EXPERTS if config.has_experts(number) else MLP) for number in range(config.num_layers)]


def mtp_symbols(config: "ModelConfig") -> list[str]:
    """Returns the symbols of each depth of multi-token prediction. A GPT's are those of its last layer."""
    if config.hybrid_layer_pattern:
        return config.hybrid_layer_pattern.split(DEPTH_SEPARATOR)[1:]
    return symbols_by_layer(config)[-1:] * config.mtp_num_layers if config.mtp_num_layers else []


def check_mtp(config: "ModelConfig") -> None:
    count, pattern, factor = config.mtp_num_layers, config.hybrid_layer_pattern, config.mtp_loss_scaling_factor
    if not 0 <= (count or 0) <= MAX_LAYERS:
        raise InputError(f"mtp_num_layers is {count}, expected 0 to {MAX_LAYERS}")
    if factor < 0:
        raise InputError(f"mtp_loss_scaling_factor is {factor}, expected 0 or more")
    depths = mtp_symbols(config)
    if count is not None and count != len(depths):
        raise InputError(
            f"mtp_num_layers is {count}, but the layer pattern {pattern!r} has {len(depths)} depths of multi-token "
            "prediction; write each depth's layers after a slash, as in M*M-/*-/*-"
        )
    if config.mtp_use_repeated_layer and len(set(depths)) > 1:
        raise InputError(f"mtp_use_repeated_layer needs the same layers after each slash of the pattern {pattern!r}")
    if depths and config.position_embedding_type == "learned_absolute":
        raise InputError("multi-token prediction needs position_embedding_type rope or none")
    if depths and config.position_axes == 2:
        raise InputError("multi-token prediction does not work with GLM's 2-D positions")


def mtp_multiply_adds(config: "ModelConfig", seq_length: int, padded_vocab_size: int) -> float:
    """Each depth has its layers and the output layer. Megatron counts its projection and norms only in a GPT."""
    depths, size = mtp_symbols(config), config.hidden_size
    others = size * padded_vocab_size + (0 if config.hybrid_layer_pattern else 2 * size**2 + 3 * size)
    return multiply_adds(config, seq_length, depths) + len(depths) * others


def multiply_adds(config: "ModelConfig", seq_length: int, layers: list[str]) -> float:
    """Returns the multiply-adds of one token's forward pass through layers with these symbols."""
    counts = Counter("".join(layers))
    return sum(count * LAYER_SPECS[symbol].multiply_adds(config, seq_length) for symbol, count in counts.items())


def flops_per_sample(config: "ModelConfig", seq_length: int, padded_vocab_size: int | None = None) -> float:
    """Counts the forward and backward passes, without recomputation, by Megatron's 2026 formula.

    LoRA runs two of each weight's three GEMMs, and its own thin ones are not counted.
    """
    rows = padded_vocab_size or config.vocab_size_with_padding(1)

    def per_token(length: int) -> float:
        layers = multiply_adds(config, length, symbols_by_layer(config))
        return layers + config.hidden_size * rows + mtp_multiply_adds(config, length, rows)

    return 6 * seq_length * per_token(seq_length) - (2 * seq_length * per_token(0) if config.lora_rank else 0)


def without_stages(pattern: str) -> str:
    return pattern.replace(STAGE_SEPARATOR, "")


def layer_kinds(pattern: str, num_layers: int | None = None) -> str:
    """Checks a pattern, and that it has `num_layers` layers if that is given. Returns the decoder's symbols."""
    if len(pattern) > 2 * MAX_LAYERS:
        raise InputError(f"the layer pattern has {len(pattern)} symbols, and a model at most {MAX_LAYERS} layers")
    for position, symbol in enumerate(pattern, 1):
        if symbol not in LAYER_SPECS and symbol not in (STAGE_SEPARATOR, DEPTH_SEPARATOR):
            reason = f"stands for {_NOT_IMPLEMENTED[symbol]}, which is" if symbol in _NOT_IMPLEMENTED else "is"
            known = ", ".join(f"{spec.symbol} ({spec.name})" for spec in LAYER_SPECS.values())
            raise InputError(
                f"symbol {position} of the layer pattern {pattern!r}, {symbol!r}, {reason} not supported; "
                f"use {known}, | (the end of a pipeline stage) and / (the start of a depth of multi-token prediction)"
            )
    decoder, *depths = pattern.split(DEPTH_SEPARATOR)
    if not all(depth and STAGE_SEPARATOR not in depth for depth in depths):
        raise InputError(f"each slash of the layer pattern {pattern!r} needs layers after it, and no |")
    kinds = without_stages(decoder)
    _check_layer_count(len(kinds))
    if num_layers is not None and len(kinds) != num_layers:
        raise InputError(f"the layer pattern {pattern!r} has {len(kinds)} layers, but num_layers is {num_layers}")
    return kinds


def choose_pattern(num_layers: int, pattern: str | None, attention_ratio: float, mlp_ratio: float) -> str:
    """Returns the given pattern, or else the one that the ratios give. With both, their layer counts must agree."""
    from_ratios = pattern_from_ratios(num_layers, attention_ratio, mlp_ratio)
    if pattern is None:
        return from_ratios
    kinds = layer_kinds(pattern, num_layers)
    if (attention_ratio or mlp_ratio) and sorted(kinds) != sorted(from_ratios):
        raise InputError(
            f"the layer pattern {pattern!r} has other counts of each kind than {from_ratios!r}, which the attention "
            f"ratio {attention_ratio} and the MLP ratio {mlp_ratio} give"
        )
    return pattern


def pattern_from_ratios(num_layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Places layers as Megatron does: attention evenly between Mamba layers, then MLPs evenly among the rest."""
    _check_layer_count(num_layers)
    if not (attention_ratio >= 0 and mlp_ratio >= 0 and attention_ratio + mlp_ratio <= 1):
        raise InputError(
            f"the hybrid attention ratio {attention_ratio} and MLP ratio {mlp_ratio} must each be at least 0, "
            "and add up to at most 1"
        )
    attention, mlps = round(num_layers * attention_ratio), round(num_layers * mlp_ratio)
    kinds = [MAMBA] * num_layers
    _spread(kinds, (num_layers - attention) / (attention + 1), ATTENTION)
    if mlps:
        _spread(kinds, (num_layers - attention - mlps) / mlps, MLP)
    return "".join(kinds)


def _check_layer_count(layers: int) -> None:
    if not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"a layer pattern of {layers} layers must have from 1 to {MAX_LAYERS}")


def _spread(kinds: list[str], gap: float, symbol: str) -> None:
    """Replaces one Mamba layer by `symbol` after every `gap` Mamba layers."""
    remaining = gap
    for index in [index for index, kind in enumerate(kinds) if kind == MAMBA]:
        if remaining < 0.5:
            kinds[index] = symbol
            remaining += gap
        else:
            remaining -= 1
