"""The models, their settings, and what a new kind of layer is declared with."""

from megac.model import experts_spec, mamba, transformer  # noqa: F401  (they register the built-in kinds of layer)
from megac.model.builders import (
    GPTModelBuilder,
    GPTModelConfig,
    HybridModelBuilder,
    HybridModelConfig,
    gpt_config_from_args,
    hybrid_config_from_args,
)
from megac.model.config import ModelConfig
from megac.model.experts import MoELayer
from megac.model.language_model import LanguageModel
from megac.model.layer_spec import LayerSpec, register_layer_spec
from megac.model.layers import CachedLayer, CacheSpec
from megac.model.lora import add_lora, merge_lora
from megac.model.models import GPTModel, MambaModel
from megac.model.router import Router

__all__ = [
    "CacheSpec",
    "CachedLayer",
    "GPTModel",
    "GPTModelBuilder",
    "GPTModelConfig",
    "HybridModelBuilder",
    "HybridModelConfig",
    "LanguageModel",
    "LayerSpec",
    "MambaModel",
    "MoELayer",
    "ModelConfig",
    "Router",
    "add_lora",
    "gpt_config_from_args",
    "hybrid_config_from_args",
    "merge_lora",
    "register_layer_spec",
]
