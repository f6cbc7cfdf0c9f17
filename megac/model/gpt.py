"""GPT, Llama and GLM: one model, under different settings."""

from dataclasses import replace
from typing import Any

from megac import _C
from megac.errors import InputError
from megac.global_vars import get_args
from megac.model.config import ModelConfig
from megac.model.language_model import LanguageModel
from megac.model.transformer import TransformerLayer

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
