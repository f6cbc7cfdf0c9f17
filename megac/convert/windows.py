"""The keys of a config.json that give some layers a sliding window: `sliding_window` and `layer_types`."""

from collections.abc import Sequence
from typing import Any

from megac.convert.architecture import ConfigReader
from megac.model import ModelConfig
from megac.model.attention_settings import window_in

_KINDS = "full_attention", "sliding_attention"


def read_windows(settings: ConfigReader, size: int | None, by_default: Sequence[bool]) -> dict[str, Any]:
    """`by_default` says whether each layer slides if there are no `layer_types`. `size` counts the query's own key."""
    kinds = settings.get("layer_types", list[str], [_KINDS[slides] for slides in by_default])
    if unsupported := [kind for kind in kinds if kind not in _KINDS]:
        settings.refuse(f"layer_types has {unsupported[0]!r:.80}, and only {' or '.join(_KINDS)} is supported")
    if len(kinds) != len(by_default):
        settings.refuse(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {len(by_default)}")
    if not any(slides := tuple(map(_KINDS.index, kinds))):
        return {}
    if size is None:
        settings.refuse("layer_types has sliding_attention, but the model has no sliding_window")
    return {"window_size": size - 1, "window_attn_skip_freq": None if all(slides) else slides}


def write_windows(config: ModelConfig) -> dict[str, Any]:
    return {
        "sliding_window": None if config.window_size is None else config.window_size + 1,
        "layer_types": [_KINDS[window_in(config, number) is not None] for number in range(config.num_layers)],
    }
