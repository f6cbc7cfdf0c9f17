"""The models, their settings, and what a new kind of layer is declared with."""

from megac.model import mamba, transformer  # noqa: F401  (they register the built-in kinds of layer)
from megac.model.config import ModelConfig
from megac.model.language_model import LanguageModel
from megac.model.layer_spec import LayerSpec, register_layer_spec
from megac.model.layers import CachedLayer, CacheSpec
from megac.model.models import GPTModel, MambaModel

__all__ = [
    "CacheSpec",
    "CachedLayer",
    "GPTModel",
    "LanguageModel",
    "LayerSpec",
    "MambaModel",
    "ModelConfig",
    "register_layer_spec",
]
