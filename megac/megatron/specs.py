"""Megatron Core's functions that return the specs of its own layers. Their choices of kernels do not apply."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from megac.flags.mamba import HYBRID_SPECS
from megac.model import ModelConfig
from megac.model.transformer_config import BuiltInSpec

hybrid_stack_spec = BuiltInSpec()


def get_gpt_layer_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool | None = False,
    qk_layernorm: bool | None = False,
    multi_latent_attention: bool | None = False,
    experimental_attention_variant: object = None,
    **options: Any,
) -> BuiltInSpec:
    layers = {
        "num_experts": num_experts,
        "qk_layernorm": qk_layernorm,
        "multi_latent_attention": multi_latent_attention,
    }
    spec = get_spec_of_config(None, experimental_attention_variant=experimental_attention_variant, **options)
    return BuiltInSpec(spec.settings | {name: bool(value) for name, value in layers.items()})


def get_spec_of_config(config: ModelConfig | None, *_: Any, **options: Any) -> BuiltInSpec:
    """The spec of a decoder, or of multi-token prediction, that has the layers which the config describes."""
    for name in ("experimental_attention_variant", "qk_l2_norm", "use_kitchen", "use_kitchen_attention"):
        if options.get(name):
            raise NotImplementedError(f"megac does not implement {name}")
    return BuiltInSpec({"normalization": options["normalization"]} if options.get("normalization") else {})


def get_gpt_decoder_layer_specs(config: ModelConfig, *_: Any, **options: Any) -> list[BuiltInSpec]:
    return [get_spec_of_config(config, **options)] * config.num_layers


def import_module(spec: Sequence[str]) -> BuiltInSpec:
    """Returns the spec that the words of --spec name."""
    if (name := " ".join(spec)) not in (*HYBRID_SPECS, "local"):
        raise NotImplementedError(f"megac cannot build the spec {name}: override the model's make_layer instead")
    return BuiltInSpec()


def refusal(feature: str) -> Callable[..., NoReturn]:
    """For a name that scripts import, and call only if a flag that megac refuses is given."""

    def refuse(*_: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"megac does not implement {feature}")

    return refuse
