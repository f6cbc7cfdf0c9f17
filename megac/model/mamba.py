"""Stacks of Mamba-2, attention and MLP layers, in any order."""

from typing import Any

from megac import _C
from megac.model import patterns
from megac.model.config import ModelConfig
from megac.model.gpt import resolve_config
from megac.model.language_model import LanguageModel
from megac.model.mamba_mixer import MambaLayer
from megac.model.transformer import TransformerLayer
from megac.nn import Module


class MambaModel(LanguageModel):
    """Sized by `config`, or else by the running job's flags; other keywords change the config. With neither a pattern
    nor ratios, every layer is a Mamba layer. `mamba_stack_spec` is not read: there is one kind of stack."""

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
        if "mamba_ssm_ngroups" in settings:
            settings["mamba_num_groups"] = settings.pop("mamba_ssm_ngroups")
        config = resolve_config(config, settings)
        given = hybrid_override_pattern or config.hybrid_layer_pattern
        pattern = patterns.choose_pattern(config.num_layers, given, hybrid_attention_ratio, hybrid_mlp_ratio)
        if pattern != config.hybrid_layer_pattern:
            config = resolve_config(config, {"hybrid_layer_pattern": pattern})
        self.kinds = patterns.layer_kinds(pattern)
        super().__init__(config, pre_process, post_process, parallel_output)

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> Module:
        kind = self.kinds[number]
        if kind == patterns.MAMBA:
            return MambaLayer(self.config, number)
        return TransformerLayer(self.config, number, rotary, kind == patterns.ATTENTION, kind == patterns.MLP)
