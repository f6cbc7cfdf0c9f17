"""Model configurations and their builders, as Megatron's training scripts of 2026 use them."""

import pkgutil
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import GenericAlias
from typing import Any, ClassVar, TypeAlias

from megac import mpu
from megac.model.config import ModelConfig
from megac.model.from_args import resolve_config
from megac.model.language_model import LanguageModel
from megac.model.models import GPTModel, MambaModel
from megac.model.transformer_config import TransformerConfig, check_is_built_in, core_transformer_config_from_args
from megac.nn import Module

ChunksHook: TypeAlias = Callable[[list[Module]], list[Module] | None]

_UNSET: Any = object()
# These are keywords of a model's constructor, and the rest of a BuildConfig's settings are fields of `transformer`.
_KEYWORDS = (
    *("vocab_size", "seq_length", "share_embeddings_and_output_weights", "rope_scaling", "parallel_output"),
    *("transformer_layer_spec", "hybrid_stack_spec", "fp16_lm_cross_entropy", "logit_dtype"),
)


def _setting() -> Any:
    """A field that has the value of `transformer` until it is set."""
    return field(default_factory=lambda: _UNSET)


@dataclass(kw_only=True)
class BuildConfig:
    """A model's config, and the full name of the class that builds it. Other attributes are those of `transformer`.

    Each hook takes this rank's model chunks, before the optimizer is made, and may return others in their place.
    A subclass that is a dataclass may add fields for its builder.
    """

    builder: ClassVar[str]

    transformer: ModelConfig
    pre_wrap_hooks: list[ChunksHook] = field(default_factory=list)
    post_wrap_hooks: list[ChunksHook] = field(default_factory=list)
    transformer_layer_spec: object = None
    hybrid_stack_spec: object = None
    parallel_output: bool = True
    fp16_lm_cross_entropy: bool = False
    logit_dtype: object = None
    vocab_size: int = _setting()
    seq_length: int = _setting()
    share_embeddings_and_output_weights: bool = _setting()
    rope_scaling: bool = _setting()
    rope_scaling_factor: float | None = _setting()
    position_embedding_type: str = _setting()
    rotary_percent: float = _setting()
    rotary_base: float = _setting()
    seq_len_interpolation_factor: float | None = _setting()
    make_vocab_size_divisible_by: int = _setting()
    hybrid_layer_pattern: str | None = _setting()

    def __getattr__(self, name: str) -> Any:
        if name == "transformer" or name.startswith("__"):
            raise AttributeError(name)
        if name == "share_embeddings_and_output_weights":
            return not self.transformer.untie_embeddings_and_output_weights
        if name == "rope_scaling":
            return bool(self.transformer.rope_scaling_factor)
        return getattr(self.transformer, "max_position_embeddings" if name == "seq_length" else name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transformer":
            vars(self)[name] = value if isinstance(value, TransformerConfig) else TransformerConfig.copy_of(value)
        elif value is _UNSET:
            return
        elif name in _KEYWORDS or name == "builder" or self._is_own_field(name):
            vars(self)[name] = value
        else:
            setattr(self.transformer, name, value)

    def _is_own_field(self, name: str) -> bool:
        return name in self.__dataclass_fields__ and not TransformerConfig.has_field(name)

    def get_builder_cls(self) -> type["ModelBuilder"]:
        builder: type[ModelBuilder] = pkgutil.resolve_name(self.builder)
        return builder

    def model_config(self) -> ModelConfig:
        """Returns the config of the model that will be built."""
        check_is_built_in(self.transformer_layer_spec)
        changes = {name: x for name, x in vars(self).items() if name in _KEYWORDS and name != "parallel_output"}
        if "seq_length" in changes:
            changes["max_sequence_length"] = changes.pop("seq_length")
        config = resolve_config(self.transformer, changes)
        return config if changes.get("rope_scaling", True) else replace(config, rope_scaling_factor=None)


class GPTModelConfig(BuildConfig):
    builder = "megac.model.builders.GPTModelBuilder"


class HybridModelConfig(BuildConfig):
    builder = "megac.model.builders.HybridModelBuilder"

    def model_config(self) -> ModelConfig:
        """Without a pattern, every layer is a Mamba layer."""
        config = super().model_config()
        return replace(config, hybrid_layer_pattern=config.hybrid_layer_pattern or "M" * config.num_layers)


class ModelBuilder:
    """Builds one model chunk at a time. A subclass overrides `build_model`, and a config's `builder` names it."""

    model_class: Callable[..., LanguageModel]

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)

    def __init_subclass__(cls) -> None:
        if "build_distributed_models" in vars(cls):
            raise TypeError("megac would not call build_distributed_models: override build_model, or add a hook")

    def __init__(self, model_config: BuildConfig) -> None:
        self._model_config = model_config

    def build_model(
        self,
        pg_collection: None = None,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        vp_stage: int | None = None,
    ) -> LanguageModel:
        """By default, builds the current pipeline stage. The process groups are always those of `mpu`."""
        vp_stage = mpu.get_virtual_pipeline_model_parallel_rank() if vp_stage is None else vp_stage
        with mpu.virtual_stage(vp_stage or 0):
            return self.model_class(
                config=self._model_config.model_config(),
                pre_process=mpu.is_pipeline_first_stage() if pre_process is None else pre_process,
                post_process=mpu.is_pipeline_last_stage() if post_process is None else post_process,
                parallel_output=self._model_config.parallel_output,
                pg_collection=pg_collection,
            )


class GPTModelBuilder(ModelBuilder):
    model_class = GPTModel


class HybridModelBuilder(ModelBuilder):
    model_class = MambaModel


def gpt_config_from_args(
    args: Namespace, config: ModelConfig | None = None, model_config_cls: type[GPTModelConfig] = GPTModelConfig
) -> GPTModelConfig:
    return model_config_cls(transformer=config or core_transformer_config_from_args(args))


def hybrid_config_from_args(
    args: Namespace, config: ModelConfig | None = None, model_config_cls: type[HybridModelConfig] = HybridModelConfig
) -> HybridModelConfig:
    return model_config_cls(transformer=config or core_transformer_config_from_args(args))
