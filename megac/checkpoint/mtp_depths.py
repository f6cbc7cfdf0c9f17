"""Matches up the depths of multi-token prediction (MTP) of two models, since a fine-tune may drop some or add some."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from megac.model import ModelConfig
from megac.model.layer_spec import DEPTH_SEPARATOR, EXPERTS, mtp_symbols


def with_first_depths(config: ModelConfig, count: int) -> ModelConfig:
    if count >= len(mtp_symbols(config)):
        return config
    if not config.hybrid_layer_pattern:
        return replace(config, mtp_num_layers=count or None)
    pattern = DEPTH_SEPARATOR.join(config.hybrid_layer_pattern.split(DEPTH_SEPARATOR)[: count + 1])
    experts = config.num_experts if EXPERTS in pattern else None
    return replace(config, hybrid_layer_pattern=pattern, mtp_num_layers=None, num_experts=experts)


def depths_with_weights(config: ModelConfig) -> list[str]:
    """Returns the symbols of each depth that has weights of its own."""
    return mtp_symbols(config)[: 1 if config.mtp_use_repeated_layer else None]


def common_depths(saved: ModelConfig, wanted: ModelConfig) -> int:
    """Counts the leading depths for which both models have weights, of the same kinds of layer."""
    pairs = zip(depths_with_weights(saved), depths_with_weights(wanted), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def common_parts(saved: ModelConfig, wanted: ModelConfig) -> tuple[ModelConfig, ModelConfig]:
    """Returns both configs with only their common depths."""
    count = common_depths(saved, wanted)
    return with_first_depths(saved, count), with_first_depths(wanted, count)


def describe_changes(saved: ModelConfig, wanted: ModelConfig) -> Iterator[str]:
    count = common_depths(saved, wanted)
    for config, change in ((saved, "without its"), (wanted, "with random weights for")):
        if (total := len(depths_with_weights(config))) > count:
            yield f"{change} MTP " + (f"depths {count + 1} to {total}" if total > count + 1 else f"depth {total}")


def is_beyond(key: str, count: int) -> bool:
    """Whether a weight or buffer belongs to a depth after the first `count`."""
    match = re.match(r"(?:buffer/)?mtp\.layers\.([0-9]{1,6})\.", key)
    return match is not None and int(match[1]) >= count
