"""GPTModel and MambaModel, with the constructors that Megatron's scripts call."""

from dataclasses import replace
from typing import Any

from megac import _C
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.from_args import resolve_config
from megac.model.language_model import LanguageModel
from megac.model.layer_spec import LAYER_SPECS, choose_pattern, layer_kinds, mtp_symbols
from megac.model.transformer import TransformerLayer
from megac.nn import Module


class GPTModel(LanguageModel):
    """GPT, Llama and GLM, which differ only in their settings.

    GPTModel(num_tokentypes=0, parallel_output=True, pre_process=True, post_process=True) is sized by the running
    job's flags, unless a `config` comes first. Other keywords change the config.
    """

    def __init__(self, *args: Any, config: ModelConfig | None = None, **keywords: Any) -> None:
        if args and isinstance(args[0], ModelConfig):
            config, args = args[0], args[1:]
        self._build(config, *args, **keywords)

    def _build(
        self,
        config: ModelConfig | None,
        num_tokentypes: int = 0,
        parallel_output: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        **settings: Any,
    ) -> None:
        if num_tokentypes:
            raise ValueError(f"num_tokentypes is {num_tokentypes}, but token types are not supported")
        config = resolve_config(config, settings)
        if config.hybrid_layer_pattern:
            raise InputError(f"the layer pattern {config.hybrid_layer_pattern} needs MambaModel, or pretrain_mamba.py")
        super().__init__(config, pre_process, post_process, parallel_output)

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> TransformerLayer:
        return TransformerLayer(self.config, number, rotary)


class MambaModel(LanguageModel):
    """A hybrid: layers of any registered kinds, in the order of a pattern.

    It is sized by `config`, or else by the running job's flags. Other keywords change the config. With neither a
    pattern nor ratios, every layer is a Mamba layer. `mamba_stack_spec` is accepted and not read.
    """

    def __init__(
        self,
        config: ModelConfig | None = None,
        mamba_stack_spec: object = None,
        *,
        pre_process: bool = True,
        post_process: bool = True,
        parallel_output: bool = True,
        hybrid_attention_ratio: float = 0.0,
        hybrid_mlp_ratio: float = 0.0,
        hybrid_override_pattern: str | None = None,
        **settings: Any,
    ) -> None:
        config = resolve_config(config, settings)
        given = hybrid_override_pattern or config.hybrid_layer_pattern
        pattern = choose_pattern(config.num_layers, given, hybrid_attention_ratio, hybrid_mlp_ratio)
        if pattern != config.hybrid_layer_pattern:
            config = replace(config, hybrid_layer_pattern=pattern)
        self.kinds = layer_kinds(pattern)
        self._mtp_kinds = "".join(mtp_symbols(config))
        super().__init__(config, pre_process, post_process, parallel_output)

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> Module:
        return LAYER_SPECS[(self.kinds + self._mtp_kinds)[number]].build(self.config, number, rotary)


def build_model(
    config: ModelConfig, pre_process: bool = True, post_process: bool = True, **changes: Any
) -> LanguageModel:
    """Returns the built-in model for a config, with `changes` to its fields. The parameters have no storage yet."""
    kind = MambaModel if config.hybrid_layer_pattern else GPTModel
    return kind(config=replace(config, **changes), pre_process=pre_process, post_process=post_process)
