"""Which mask attention's dropout draws. A resumed run keeps its checkpoint's, so that its losses stay the same.

Runs whose checkpoints name no mask hashed every score, which is slower. See kernels/random.h.
"""

from collections.abc import Mapping
from typing import Any

from megac import _C, mpu
from megac.core.typed_json import get_field
from megac.nn import Module

KEY = "legacy_attention_dropout"


def _attention_layers(chunks: list[Module]) -> list[_C.Attention]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, _C.Attention)]


def for_manifest(chunks: list[Module]) -> dict[str, bool]:
    """Every rank must call: a pipeline stage may have no attention."""
    is_legacy = any(layer.legacy_mask for layer in _attention_layers(chunks))
    return {KEY: any(mpu.get_pipeline_model_parallel_group().all_gather_object(is_legacy))}


def is_legacy(manifest: Mapping[str, Any], where: object) -> bool:
    """Imported weights name no mask either, but they have no run to resume."""
    if KEY in manifest:
        return get_field(manifest, KEY, bool, where)
    return any(manifest.get(key) for key in ("iteration", "state", "optimizer"))


def choose(chunks: list[Module], legacy: bool) -> None:
    for layer in _attention_layers(chunks):
        layer.legacy_mask = legacy
