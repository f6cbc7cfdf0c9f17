"""A ModelConfig under the names of Megatron Core's TransformerConfig, and what stands for Core's layer specs."""

from argparse import Namespace
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, Self

from megac.errors import InputError
from megac.model.config import ModelConfig

_FIELDS = frozenset(field.name for field in fields(ModelConfig))
_FIELD_OF_NAME = {
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
# Core's builders read these to choose kernels, or to choose layers that megac refuses by their flags.
_ALWAYS_OFF = (
    *("transformer_impl", "moe_grouped_gemm", "experimental_attention_variant", "qk_l2_norm", "use_kitchen"),
    *("use_kitchen_attention", "kitchen_attention_backend", "use_te_activation_func"),
    *("use_grouped_gemm_for_dense_mlp", "inference_fuse_tp_communication"),
)
_FROM_ARGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"),
    *("calculate_per_token_loss", "fp16", "bf16"),
)
_REMEDY = "to change a layer, override the model's make_layer"


class TransformerConfig(ModelConfig):
    """A script may change it before it builds the model. A name that would change nothing cannot be set."""

    @classmethod
    def copy_of(cls, config: ModelConfig) -> Self:
        """Runs no checks, since Megatron's scripts make a config for every batch."""
        copy = object.__new__(cls)
        vars(copy).update(vars(config))
        return copy

    @staticmethod
    def has_field(name: str) -> bool:
        return _FIELD_OF_NAME.get(name, name) in _FIELDS

    def __getattr__(self, name: str) -> Any:
        if name in _FIELD_OF_NAME:
            return getattr(self, _FIELD_OF_NAME[name])
        if name in _ALWAYS_OFF:
            return None
        raise AttributeError(f"megac's model config has no {name!r}; its fields are named after the flags")

    def __setattr__(self, name: str, value: Any) -> None:
        if (name := _FIELD_OF_NAME.get(name, name)) not in _FIELDS:
            remedy = "pass its flag" if name in _FROM_ARGS else "its fields are named after the flags"
            raise AttributeError(f"setting {name!r} on megac's model config would change nothing; {remedy}")
        vars(self)[name] = value

    def checked(self) -> ModelConfig:
        """Returns the plain config, and so checks the values that were set."""
        return ModelConfig(**{name: vars(self)[name] for name in _FIELDS})


def core_transformer_config_from_args(args: Namespace, config_class: type | None = None) -> TransformerConfig:
    """Returns a copy of the job's model config."""
    if config_class not in (None, TransformerConfig):
        raise TypeError(f"config_class is {config_class!r}, but megac has only TransformerConfig")
    config = TransformerConfig.copy_of(args.model_config)
    vars(config).update({name: getattr(args, name) for name in _FROM_ARGS})
    return config


@dataclass(frozen=True)
class BuiltInSpec:
    """Stands for one of Core's specs of its own layers. megac builds the same layers from the config."""

    settings: dict[str, bool | str] = field(default_factory=dict)  # the config's fields that the spec decides too

    def check(self, config: ModelConfig) -> None:
        for name, value in self.settings.items():
            if type(value)(actual := getattr(config, name)) != value:
                raise InputError(f"the layer spec was made with {name}={value!r}, but the config has {actual!r}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"megac's layer specs have no {name!r}: {_REMEDY}")


def check_is_built_in(spec: object) -> None:
    if not isinstance(spec, BuiltInSpec | None):
        raise TypeError(f"megac cannot build layers from a spec of the type {type(spec).__name__}: {_REMEDY}")
