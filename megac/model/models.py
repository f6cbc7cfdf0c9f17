"""GPT, Llama and GLM: one model, under different settings.

Stacks of Mamba-2, attention and MLP layers, in any order.
"""

from dataclasses import replace
from typing import Any

from megac import _C
from megac.errors import InputError
from megac.global_vars import get_args
from megac.model import layer_spec
from megac.model.config import ModelConfig
from megac.model.language_model import LanguageModel
from megac.model.mamba import MambaLayer
from megac.model.transformer import TransformerLayer
from megac.nn import Module

_RENAMED = {
    "max_sequence_length": "max_position_embeddings",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}


def resolve_config(config: ModelConfig | None, settings: dict[str, Any]) -> ModelConfig:
    """The config, or the running job's, changed by the keywords that Megatron's core constructors take."""
    base: ModelConfig = config or get_args().model_config
    changes = {_RENAMED.get(name, name): value for name, value in settings.items()}
    for unused in ("transformer_layer_spec", "fp16_lm_cross_entropy", "vp_stage", "pg_collection"):
        changes.pop(unused, None)
    if "share_embeddings_and_output_weights" in changes:
        changes["untie_embeddings_and_output_weights"] = not changes.pop("share_embeddings_and_output_weights")
    if changes.get("vocab_size", 0) == base.padded_vocab_size:
        del changes["vocab_size"]
    if not changes.pop("rope_scaling", "rope_scaling_factor" in changes):
        changes.pop("rope_scaling_factor", None)
    elif not changes.get("rope_scaling_factor"):
        changes["rope_scaling_factor"] = base.rope_scaling_factor or 8.0
    return replace(base, **changes) if changes else base


class GPTModel(LanguageModel):
    """GPTModel(num_tokentypes=0, parallel_output=True, pre_process=True, post_process=True), sized by the running
    job's flags; or the same after a leading `config`. Other keywords change the config."""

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
        pattern = layer_spec.choose_pattern(config.num_layers, given, hybrid_attention_ratio, hybrid_mlp_ratio)
        if pattern != config.hybrid_layer_pattern:
            config = resolve_config(config, {"hybrid_layer_pattern": pattern})
        self.kinds = layer_spec.layer_kinds(pattern)
        super().__init__(config, pre_process, post_process, parallel_output)

    def make_layer(self, number: int, rotary: _C.Rotary | None) -> Module:
        kind = self.kinds[number]
        if kind == layer_spec.MAMBA:
            return MambaLayer(self.config, number)
        return TransformerLayer(self.config, number, rotary, kind == layer_spec.ATTENTION, kind == layer_spec.MLP)
